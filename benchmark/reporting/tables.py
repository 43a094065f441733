"""The paper's tables: which runs fill each cell, the cells' statistics, and the published figures beside them."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from benchmark.grid import variants as grid
from benchmark.reporting import markdown, scores
from benchmark.reporting.scores import Run

Cells = dict[tuple[str, str], list[Run]]  # by task and variant
SUMMARIES = {"average": "**Average**", "rank": "**Mean rank**", "iqm": "**Interquartile mean**"}


def choose(settings: list[list[Run]]) -> Cells:
    """For each task one dataset, and on it for each variant the setting nearest to the paper's. Scores play no part."""

    def distance(cell: list[Run]) -> tuple:
        run = cell[0]
        return scores.OTHER_SCRIPT in run.marks, run.changes, -run.setting["total_timesteps"], -len(cell)

    eligible = [cell for cell in settings if cell[0].variant in grid.VARIANTS and cell[0].unit and cell[0].q_term_ran]
    runs_on = Counter((run.task, run.data) for cell in eligible for run in cell)
    data: dict[str, str] = {}
    for run, *_ in sorted(eligible, key=lambda cell: (scores.UNOFFICIAL in cell[0].marks, -runs_on[cell[0].task, cell[0].data])):
        data.setdefault(run.task, run.data)
    rivals: dict[tuple[str, str], list[list[Run]]] = {}
    for cell in eligible:
        if cell[0].data == data[cell[0].task]:
            rivals.setdefault((cell[0].task, cell[0].variant), []).append(cell)
    return {key: min(cells, key=distance) for key, cells in rivals.items()}


def interquartile_mean(scores_by_task: list[np.ndarray]) -> tuple[float, float, float]:
    """The mean of the middle half of all runs' scores, and a 95% interval from resampling the seeds within each task."""

    def iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    if min(map(len, scores_by_task)) < 2:
        return float(iqm(*scores_by_task)), np.nan, np.nan
    resampled = stats.bootstrap(scores_by_task, iqm, n_resamples=2000, method="percentile", rng=np.random.default_rng(0))
    return float(iqm(*scores_by_task)), *map(float, resampled.confidence_interval)  # type: ignore[return-value]


def table(cells: Cells, variants: list[str], raw: bool = False) -> pd.DataFrame:
    """A row for each cell; then each variant's `average`, `rank` and `iqm`, over the tasks that all the variants have."""
    paper = pd.read_csv(Path(__file__).with_name("paper_scores.csv"), index_col=["task", "variant"])
    cells = {key: cell for key, cell in cells.items() if key[1] in variants}
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for key, cell in cells.items():
        unit = "episodic_return" if raw else str(cell[0].unit)
        values = scores.last(cell, unit)
        rows[key] = {"unit": unit, "mean": values.mean(), "std": values.std(), "n": len(cell), "marks": scores.marks_of(cell)}
        if unit == "normalized_score" and key in paper.index:
            rows[key] |= {"paper_mean": paper["mean"][key], "paper_std": paper["std"][key]}

    present = [variant for variant in variants if any(variant == name for _, name in cells)]
    scored = {key for key, row in rows.items() if row["unit"] == "normalized_score"}
    shared = [task for task in dict.fromkeys(task for task, _ in cells) if all((task, name) in scored for name in present)]
    if shared:
        means = np.array([[rows[task, variant]["mean"] for task in shared] for variant in present])
        for variant, mean, rank in zip(present, means.mean(axis=1), stats.rankdata(-means, axis=0).mean(axis=1), strict=True):
            common = {"n": len(shared), "marks": scores.marks_of([run for task in shared for run in cells[task, variant]])}
            keys = [("average", variant)] if shared == grid.TASKS else [(task, variant) for task in shared]
            published = paper["mean"].reindex(keys).mean(skipna=False)
            finals = [scores.last(cells[task, variant], "normalized_score").mean(axis=1) for task in shared]
            iqm = dict(zip(("mean", "low", "high"), interquartile_mean(finals), strict=True))
            rows["average", variant] = common | {"unit": "normalized_score", "mean": mean, "paper_mean": published}
            rows["rank", variant] = common | {"unit": "rank", "mean": rank}
            rows["iqm", variant] = common | {"unit": "normalized_score", **iqm}
    columns = ["task", "variant", "unit", "mean", "std", "low", "high", "n", "marks", "paper_mean", "paper_std"]
    return pd.DataFrame([{"task": task, "variant": variant, **row} for (task, variant), row in rows.items()], columns=columns)


def as_markdown(table: pd.DataFrame, variants: list[str], raw: bool) -> str:
    def ours(row: Any) -> str:
        count = f"{row.n} task{'s' * (row.n > 1)}" if row.task in SUMMARIES else f"n={row.n}"
        return f"{markdown.number(row.mean, row.std, row.low, row.high)} ({count}){row.marks}"

    if table.empty:
        return "No finished runs.\n"
    lines = []
    for task, group in table.groupby("task", sort=False):
        cells = {row.variant: [ours(row), markdown.number(row.paper_mean, row.paper_std)] for row in group.itertuples()}
        note = " (raw return)" if not raw and (group["unit"] == "episodic_return").any() else ""
        title = SUMMARIES.get(task, markdown.as_text(task) + note)
        lines.append([title, *(text for name in variants for text in cells.get(name, ["", ""]))])
    return markdown.table(["task", *(title for variant in variants for title in (variant, "paper"))], lines)
