"""Write the paper's Tables 1 and 3 to 7 from run folders, ours beside the paper's, and a table for each sweep.

python -m benchmark.report runs/grid --output report
"""

import shlex
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import tyro

from benchmark.grid import variants as grid
from benchmark.grid.jobs import flags_for
from benchmark.reporting import markdown, plots, scores, sweeps, tables
from benchmark.reporting.scores import Run
from d4rl_tasks import UserError, plain_errors
from sajrip_utils.settings import as_plain_values

INTRODUCTION = """\
A score is the mean ± standard deviation over the last five evaluations of each of n seeds. Runs share a cell only if they
differ in nothing but the seed.
"""
ABOUT_THE_TABLES = f"""\
The summary rows cover only the tasks that every variant with runs in the table has, and the paper's average is over those
same tasks. Rank 1 is the best of our variants. The interquartile mean has a 95% stratified bootstrap interval when every task
has two seeds or more. An empty cell has no run that counts, or no published figure that we could read.

{" ".join(f"{mark} {meaning}." for mark, meaning in scores.MARKS.items())}
**A marked figure is not a reproduction of the paper's.**
"""


def command(result: dict[str, Any]) -> str:
    """The command that makes a run: its script, and the flags that are not at their defaults."""
    args = result["args"]
    if script := grid.SCRIPTS.get(result["actor"]):
        words = [Path(script.__file__).name]
        defaults = as_plain_values(script.Args(env_id=args["env_id"], recipe=args["recipe"])) | {"env_id": None, "recipe": None}
    else:
        words, defaults = ["-m", "benchmark.baselines.peers"], {}
    return shlex.join(["python", *words, *flags_for({name: args[name] for name in args if args[name] != defaults.get(name)})])


def write_listing(runs: list[Run], path: Path) -> None:
    pd.DataFrame(
        {"task": run.task, "variant": run.variant, "seed": run.result["args"]["seed"], "updates": run.setting["total_timesteps"]}
        | {key: run.result[key] for key in ("episodic_return", "normalized_score", "device")}
        | {"data_score": run.result["data"].get("normalized_score"), "data": run.result["data"]["origin"]}
        | {"marks": run.marks, "command": command(run.result)}
        | {"q_term_ran": run.q_term_ran, "cpu_seconds": run.result.get("cpu_seconds"), "script": run.script}
        for run in runs
    ).to_csv(path, index=False)


def learning_curves(cells: tables.Cells, variants: list[str], path: Path) -> str:
    panels, shown = [], [run for (_, variant), cell in cells.items() if variant in variants for run in cell]
    for task, unit in {run.task: str(run.unit) for run in shown}.items():
        lines = {variant: cells[task, variant] for variant in variants if (task, variant) in cells}
        panels.append(plots.by_updates(f"{task} {scores.marks_of([run for run in shown if run.task == task])}", unit, lines))
    plots.curves(panels, variants, plots.UPDATES, path, plots.explain(scores.marks_of(shown)))
    return f"![Learning curves]({path.name})\n"


def papers_tables(cells: tables.Cells, output: Path) -> list[str]:
    parts = [ABOUT_THE_TABLES]
    for name, (subject, variants) in grid.TABLES.items():
        raw = name == "3"
        table = tables.table(cells, variants, raw)
        table.to_csv(output / f"table{name}.csv", index=False, float_format="%.4f")
        parts += [f"## Table {name}: {subject}\n", tables.as_markdown(table, variants, raw)]
        if not raw and not table.empty:
            parts.append(learning_curves(cells, variants, output / f"curves{name}.png"))
        if name == "7" and (table["task"] == "average").any():
            sigmas = {variant: scores.paper_args(variant, "", 0)["sigma_bellman"] for variant in variants}
            plots.sigma_sweep(table, sigmas, output / "sigma.png")
            parts.append("![Score against sigma](sigma.png)\n")
    return [*parts, "## Every variant\n", learning_curves(cells, list(grid.VARIANTS), output / "curves.png")] if cells else []


def remarks(settings: list[list[Run]], cells: tables.Cells) -> list[str]:
    """What a reader of a cell could not tell from it."""
    lines = []
    for cell in settings:
        run, scripts = cell[0], sorted({run.script for run in cell})
        name, chosen = f"{run.variant} on {run.task}", cells.get((run.task, run.variant))
        if len(scripts) > 1:
            lines.append(f"{name} pools runs of different scripts ({', '.join(scripts)}): 0.1.0 recorded no hash to compare.")
        if not run.q_term_ran:
            lines.append(f"{name} has runs that ended before the Q term began. They imitate, and are not the method's score.")
        elif chosen and chosen is not cell:
            other = "different scripts" if run.setting["script"] != chosen[0].setting["script"] else "different settings or data"
            lines.append(f"{name} has runs of {other}. Its cell holds those nearest to the paper's; the task's table has all.")
    return list(dict.fromkeys(lines))


def write(runs_dir: Path = Path("runs/grid"), /, output: Path = Path("report")) -> None:
    """Report on the finished runs anywhere under `runs_dir`."""
    found = scores.read_runs(runs_dir)
    left_out = [f"{run.folder}: {run.problem}" for run in found if run.problem]
    sys.stderr.writelines(f"left out {line}\n" for line in left_out)
    settings = scores.pooled(found)
    if not settings:
        raise UserError(f"there is no finished run under {runs_dir}")
    runs, cells = [run for cell in settings for run in cell], tables.choose(settings)
    output.mkdir(parents=True, exist_ok=True)
    write_listing(runs, output / "runs.csv")

    counts = f"Finished runs: {len(runs)}, listed in runs.csv. In the paper's tables: {sum(map(len, cells.values()))}."
    parts = [f"# Report\n\n{counts} Left out: {len(left_out)}.\n", INTRODUCTION, markdown.notes(remarks(settings, cells))]
    parts += papers_tables(cells, output)
    outside = [cell[0] for cell in settings if cells.get((cell[0].task, cell[0].variant)) is not cell]
    for number, dataset in enumerate(dict.fromkeys((run.task, run.data) for run in outside), 1):
        on_it = [cell for cell in settings if (cell[0].task, cell[0].data) == dataset]
        parts.append(sweeps.section(on_it, output / f"sweep{number}.png"))
    if left_out:
        parts += ["## Left out\n", markdown.notes(left_out)]
    (output / "report.md").write_text("\n".join(filter(None, parts)), encoding="utf-8")
    print(f"wrote {output / 'report.md'}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(write, description=__doc__)
