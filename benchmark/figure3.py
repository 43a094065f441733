"""The paper's Figure 3: densities of the first two action dimensions of a dataset, a Gaussian actor and an implicit one.

    python -m benchmark.figure3 --implicit runs/implicit --gaussian runs/gaussian --output figure3.png

Each actor draws one action at each of a random sample of the dataset's states.
"""

from pathlib import Path

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

import sajrip_continuous
import sajrip_gaussian_ablation
from d4rl_tasks import Spaces, UserError, plain_errors
from sajrip_utils.saved_runs import load_data, load_policy

SAMPLES = 10_000


def draw(actions: dict[str, np.ndarray], spaces: Spaces, caption: str, output: Path) -> None:
    low, high = np.array(spaces.action_low[:2]), np.array(spaces.action_high[:2])
    x, y = np.meshgrid(*np.linspace(low - 0.2 * (high - low), high + 0.2 * (high - low), 90).T)
    rng = np.random.default_rng(0)  # a trace of noise, because the estimate needs spread in both dimensions
    densities = [
        gaussian_kde(rng.normal(a[:, :2], 1e-3 * (high - low) + 1e-9).T)([x.ravel(), y.ravel()]) for a in actions.values()
    ]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, name, density in zip(figure.subplots(1, 3, sharex=True, sharey=True), actions, densities, strict=True):
        shade = np.sqrt(density / np.max(densities)).reshape(x.shape)
        axes.contourf(x, y, shade, levels=np.linspace(0.08, 1, 15), cmap="Blues", vmin=-0.1)
        axes.set(title=name, xlabel="action 1", box_aspect=1)
    figure.axes[0].set_ylabel("action 2")
    figure.suptitle(caption, fontsize=10, parse_math=False)
    output.parent.mkdir(parents=True, exist_ok=True)
    for suffix in (".png", ".pdf"):
        figure.savefig(output.with_suffix(suffix), dpi=130)


def main(implicit: Path, gaussian: Path, output: Path = Path("figure3.png"), dataset_path: Path | None = None) -> None:
    """Write `output` as PNG and PDF. `dataset_path` is needed only if the runs' data has moved."""
    implicit_policy, first = load_policy(implicit, sajrip_continuous.Args, sajrip_continuous.make_policy)
    gaussian_policy, second = load_policy(gaussian, sajrip_gaussian_ablation.Args, sajrip_gaussian_ablation.make_policy)
    for folder in (implicit, gaussian):
        if not (folder / "result.json").exists():
            raise UserError(f"the run in {folder} has not finished")
    if first["data"]["transitions_sha256"] != second["data"]["transitions_sha256"]:
        raise UserError(f"the runs were made on different data: {first['data']['path']} and {second['data']['path']}")
    task = load_data(first, dataset_path)
    if task.spaces.action_dim < 2:
        raise UserError(f"the figure shows two action dimensions, and {task.env_id} has one")

    torch.manual_seed(0)
    rows = torch.randperm(task.data["rows"])[:SAMPLES].numpy()
    states = torch.from_numpy(task.transitions.observations[rows])

    def sample(policy: sajrip_continuous.Policy) -> np.ndarray:
        return policy.units.actions(policy.actor(policy.units.states(states))).numpy()

    with torch.no_grad():
        actions = {
            "Dataset": task.transitions.actions[rows],
            f"Gaussian actor, {second['step']:,} updates": sample(gaussian_policy),
            f"Implicit actor, {first['step']:,} updates": sample(implicit_policy),
        }
    draw(actions, task.spaces, task.env_id + ("" if task.data["official"] else " (not D4RL's official file)"), output)
    print(f"wrote {output.with_suffix('.png')} and {output.with_suffix('.pdf')}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
