"""Write the paper's Tables 1 and 3 to 7 from run folders, ours beside the paper's, as Markdown and CSV with plots.

python -m benchmark.report runs/grid --output report
"""

import re
import shlex
from pathlib import Path
from typing import Any

import pandas as pd
import tyro

from benchmark.grid import variants as grid
from benchmark.reporting import plots, scores
from d4rl_tasks import UserError, plain_errors
from sajrip_utils.flags import flag

SUMMARIES = {"average": "**Average**", "rank": "**Mean rank**", "iqm": "**Interquartile mean**"}
INTRODUCTION = f"""\
A cell is the mean ± standard deviation over the last five evaluations of each of its n seeds. The summary rows cover
only the tasks that every variant with runs in the table has, and the paper's average is over those same tasks. Rank 1 is the
best of our variants. The interquartile mean has a 95% stratified bootstrap interval when every task has two seeds or more.
An empty cell has no finished run, or no published figure that we could read.

{scores.CHANGED} shortened, or with other settings than the paper's. {scores.UNOFFICIAL} not D4RL's official file.
**A marked figure is not a reproduction of the paper's.**
"""


def as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", lambda match: f"\\{match[0]}", " ".join(text.split()))


def number(mean: float, std: float) -> str:
    return "" if pd.isna(mean) else f"{mean:.1f}" + ("" if pd.isna(std) else f" ± {std:.1f}")


def our_cell(row: Any) -> str:
    interval = "" if pd.isna(row.low) else f" [{row.low:.1f}, {row.high:.1f}]"
    count = f"{row.n} task{'s' * (row.n > 1)}" if row.task in SUMMARIES else f"n={row.n}"
    return f"{number(row.mean, row.std)}{interval} ({count}){row.marks}"


def markdown(table: pd.DataFrame, variants: list[str], raw: bool) -> str:
    if table.empty:
        return "No finished runs.\n"
    lines = [["task", *(title for variant in variants for title in (variant, "paper"))], ["---"] * (1 + 2 * len(variants))]
    for task, group in table.groupby("task", sort=False):
        cells = {row.variant: [our_cell(row), number(row.paper_mean, row.paper_std)] for row in group.itertuples()}
        note = " (raw return)" if not raw and (group["unit"] == "episodic_return").any() else ""
        lines.append(
            [SUMMARIES.get(task, as_text(task) + note), *(text for name in variants for text in cells.get(name, ["", ""]))]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def command(result: dict[str, Any]) -> str:
    """The command that makes a run: its script, and the flags that are not at their defaults."""
    script = grid.SCRIPTS[result["actor"]]
    args, words = result["args"], ["python", Path(script.__file__).name]
    for name, default in (vars(script.Args(env_id=args["env_id"])) | {"env_id": None}).items():
        value = args.get(name, default)
        if value != default:
            words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return shlex.join(words)


def listing(runs: list[scores.Run]) -> pd.DataFrame:
    return pd.DataFrame(
        {"task": run.task, "variant": run.variant, "seed": run.result["args"]["seed"], "updates": run.curve.index[-1]}
        | {key: run.result[key] for key in ("episodic_return", "normalized_score", "device")}
        | {"data_score": run.result["data"]["normalized_score"], "data": run.result["data"]["origin"]}
        | {"marks": run.marks, "command": command(run.result)}
        for run in runs
    )


def write(runs_dir: Path = Path("runs/grid"), /, output: Path = Path("report")) -> None:
    """Report on the finished runs anywhere under `runs_dir`."""
    runs = scores.read_runs(runs_dir)
    if not runs:
        raise UserError(f"there is no finished run with a score under {runs_dir}")
    output.mkdir(parents=True, exist_ok=True)
    listing(runs).to_csv(output / "runs.csv", index=False)
    in_grid = sum(run.variant in grid.VARIANTS for run in runs)
    parts = [f"# Report\n\nFinished runs: {len(runs)}, listed in runs.csv. Of the grid's variants: {in_grid}.\n", INTRODUCTION]
    for name, (subject, variants) in grid.TABLES.items():
        raw = name == "3"
        table = scores.table(runs, variants, raw)
        table.to_csv(output / f"table{name}.csv", index=False, float_format="%.4f")
        parts += [f"## Table {name}: {subject}\n", markdown(table, variants, raw)]
        if not raw and not table.empty:
            plots.learning_curves(runs, variants, output / f"curves{name}.png")
            parts.append(f"![Learning curves of Table {name}](curves{name}.png)\n")
        if name == "7" and (table["task"] == "average").any():
            sigmas = {variant: scores.paper_args(variant, "", 0)["sigma_bellman"] for variant in variants}
            plots.sigma_sweep(table, sigmas, output / "sigma.png")
            parts.append("![Score against sigma](sigma.png)\n")
    plots.learning_curves(runs, sorted({run.variant for run in runs}), output / "curves.png")
    parts.append("## Every run, experiments included\n\n![All learning curves](curves.png)\n")
    (output / "report.md").write_text("\n".join(parts), encoding="utf-8")
    print(f"wrote {output / 'report.md'}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(write, description=__doc__)
