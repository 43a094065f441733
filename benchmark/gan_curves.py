"""Plot the signs of the GAN's health for some runs, finished or not, on shared axes.

python -m benchmark.gan_curves runs/first runs/second --output gan.png
"""

from pathlib import Path

import pandas as pd
import tyro
from matplotlib.figure import Figure

from d4rl_tasks import plain_errors
from sajrip_utils import checkpoints

TAGS = ["losses/discriminator_loss", "gan/d_fake", "gan/action_spread", "charts/critic_agreement", "eval/episodic_return"]


def main(runs: list[Path], /, output: Path = Path("gan.png")) -> None:
    figure = Figure(figsize=(15, 3.2), layout="constrained")
    panels = figure.subplots(1, len(TAGS))
    for run in runs:
        saved = checkpoints.read(run)
        rows = pd.DataFrame(saved["rows"], columns=["step", *TAGS], dtype=float)
        for axes, tag in zip(panels, TAGS, strict=True):
            axes.plot(rows["step"], rows[tag], label=f"{run.name}: log alpha {saved['args']['log_alpha']:g}")
            axes.set(title=tag, xlabel="updates")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
