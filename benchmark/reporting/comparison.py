"""Methods side by side: scores with intervals, and how soon in CPU time each gets there."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmark.reporting import markdown, plots, scores
from benchmark.reporting.scores import Run

OURS = "tuned"
Cells = dict[str, dict[str, list[Run]]]  # by task, then method
Scale = tuple[float, float]  # the returns that score 0 and 100
SECONDS = "CPU seconds of training"
COLUMNS = "task method unit mean low high n cpu_seconds cpu_seconds_to_better_peer lead lead_low lead_high".split()
ABOUT_TIME = """\
## CPU time

The seconds after which a method's mean curve first reaches the better peer's final score, of the seconds that its runs took.
"""
INTRODUCTION = """\
# Comparison

A run's score is the mean of its last five evaluations. A cell is the mean over n seeds, with a 95% Student's t interval. Those of
the mean over tasks and of its differences are Welch's: they cover the seeds' luck on these tasks, and say nothing of other tasks.
CPU time is that of training on one thread, without start-up and evaluation.
"""


def interval(samples: list[np.ndarray], weights: list[float]) -> tuple[float, float, float]:
    """A weighted sum of the means of independent samples, and its 95% interval (Welch and Satterthwaite)."""
    sizes, estimate = np.array([len(sample) for sample in samples]), float(np.dot(weights, [x.mean() for x in samples]))
    if sizes.min() < 2:
        return estimate, np.nan, np.nan
    variances = np.square(weights) * [sample.var(ddof=1) for sample in samples] / sizes
    if not variances.any():
        return estimate, estimate, estimate
    half = stats.t.ppf(0.975, variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()) * variances.sum() ** 0.5
    return estimate, estimate - half, estimate + half


def against_time(run: Run, scale: Scale | None) -> pd.Series:
    """The running mean of five evaluations, by CPU seconds. Its last value is the run's score."""
    returns = scores.smoothed(run, "episodic_return").set_axis(run.curve["cpu_seconds"])
    return 100 * (returns - scale[0]) / (scale[1] - scale[0]) if scale else returns


def aligned(curves: list[pd.Series]) -> pd.DataFrame:
    """Each curve's latest value, from when all have one. A run that has ended keeps its score."""
    return pd.concat([curve.groupby(level=0).last() for curve in curves], axis=1, sort=True).ffill().dropna()


def time_to_reach(curve: pd.Series, target: float) -> float:
    return curve.index[curve >= target - 1e-9].min()


def summary(title: str, tasks: list[dict[str, list[pd.Series]]], unit: str) -> tuple[pd.DataFrame, plots.Panel]:
    """A row for each method, and its curve, as the mean over `tasks`. Each task has each method's curves, one for each seed."""
    finals = {name: [np.array([curve.iloc[-1] for curve in task[name]]) for task in tasks] for name in tasks[0]}
    weights = [1 / len(tasks)] * len(tasks)
    target = max((interval(finals[name], weights)[0] for name in finals if name != OURS), default=np.nan)
    rows, lines = [], {}
    for name in finals:
        by_task = [aligned(task[name]) for task in tasks]
        lines[name] = (
            by_task[0] if len(tasks) == 1 else aligned([seeds.mean(axis=1) for seeds in by_task]).mean(axis=1).to_frame()
        )
        row = {"task": title, "method": name, "unit": unit, "n": min(map(len, finals[name]))}
        row |= zip(("mean", "low", "high"), interval(finals[name], weights), strict=True)
        row["cpu_seconds"] = np.mean([np.mean([curve.index[-1] for curve in task[name]]) for task in tasks])
        row["cpu_seconds_to_better_peer"] = time_to_reach(lines[name].mean(axis=1), target)
        if OURS in finals and name != OURS:
            lead = interval(finals[OURS] + finals[name], weights + [-weight for weight in weights])
            row |= zip(("lead", "lead_low", "lead_high"), lead, strict=True)
        rows.append(row)
    return pd.DataFrame(rows, columns=COLUMNS), plots.Panel(title, unit, lines)


def write(cells: Cells, scales: dict[str, Scale], notes: list[str], output: Path) -> None:
    """Tasks that lack a scale keep their raw returns. They, and those that lack a method, stay out of the mean."""
    methods = list(dict.fromkeys(name for task in cells for name in cells[task]))
    curves = {
        task: {name: [against_time(run, scales.get(task)) for run in cell] for name, cell in cells[task].items()}
        for task in cells
    }
    summaries = [summary(task, [curves[task]], "score" if task in scales else "return") for task in cells]
    shared = [task for task in cells if task in scales and len(cells[task]) == len(methods)]
    if outside := [task for task in cells if task not in shared]:
        notes = [*notes, f"Not in the mean, for want of a scale (--best) or of a method's runs: {', '.join(outside)}."]
    if len(shared) > 1:
        summaries.append(summary(f"mean of {len(shared)} tasks", [curves[task] for task in shared], "score"))
    tables, panels = zip(*summaries, strict=True)
    pd.concat(tables).to_csv(output / "comparison.csv", index=False, float_format="%.4f")
    plots.curves(list(panels), methods, SECONDS, output / "comparison.png")
    if len(shared) > 1:
        plots.curves([panels[-1]], methods, SECONDS, output / "mean.png")

    score_lines, time_lines = [], []
    for table in tables:
        rows, first = {row.method: row for row in table.itertuples()}, table.iloc[0]
        title = markdown.as_text(first.task + " (raw return)" * (first.unit == "return"))
        score = {name: f"{markdown.number(row.mean, low=row.low, high=row.high)} (n={row.n})" for name, row in rows.items()}
        lead = {name: markdown.number(row.lead, low=row.lead_low, high=row.lead_high) for name, row in rows.items()}
        score_lines.append([title, *(score.get(name, "") for name in methods), *(lead.get(name, "") for name in _peers(methods))])
        time = {
            name: f"{markdown.number(row.cpu_seconds_to_better_peer) or 'never'} of {row.cpu_seconds:.1f}"
            for name, row in rows.items()
        }
        time_lines.append([title, *(time.get(name, "") for name in methods)])
    parts = [INTRODUCTION, markdown.table(["task", *methods, *(f"{OURS} minus {name}" for name in _peers(methods))], score_lines)]
    parts += [markdown.notes(notes), "![Score against CPU time](comparison.png)\n"]
    if methods != [OURS]:
        parts += [ABOUT_TIME, markdown.table(["task", *methods], time_lines)]
    (output / "comparison.md").write_text("\n".join(filter(None, parts)), encoding="utf-8")


def _peers(methods: list[str]) -> list[str]:
    """Those that ours can be set against."""
    return [name for name in methods if name != OURS and OURS in methods]
