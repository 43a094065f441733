"""The report's plots: learning curves and the sweep over sigma."""

import math
from pathlib import Path

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmark.reporting import scores

PALETTE = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])  # ten strong colours, then their pale forms
LEGEND_FOR_MARKS = (
    f"{scores.CHANGED} shortened, or other settings than the paper's    {scores.UNOFFICIAL} not D4RL's official file"
)


def learning_curves(runs: list[scores.Run], variants: list[str], path: Path) -> None:
    """A panel for each task: the running mean of five evaluations, averaged over seeds, in a band from worst to best."""
    cells = scores.by_cell(runs, variants)
    tasks = list(dict.fromkeys(task for task, _ in cells))
    columns = min(4, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(7, 3.6 * columns), 2.7 * rows + 1), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, i + 1) for i, task in enumerate(tasks)}
    colours = {variant: PALETTE[i % 20] for i, variant in enumerate(variants) if any(variant == name for _, name in cells)}
    for (task, variant), cell in cells.items():
        unit = "normalized_score" if all(run.has_score for run in cell) else "episodic_return"
        seeds = pd.concat([run.curve[unit].rolling(scores.LAST, min_periods=1).mean() for run in cell], axis=1).sort_index()
        seeds = seeds.interpolate("index", limit_area="inside")  # in case the seeds were evaluated at different steps
        x = seeds.index / 1000
        panels[task].plot(x, seeds.mean(axis=1), color=colours[variant], linewidth=1.3)
        panels[task].fill_between(x, seeds.min(axis=1), seeds.max(axis=1), color=colours[variant], alpha=0.18, linewidth=0)
        panels[task].set(xlabel="thousands of updates", ylabel=unit.replace("_", " "))
    for task, axes in panels.items():
        marks = scores.marks_of([run for (name, _), cell in cells.items() if name == task for run in cell])
        axes.set_title(f"{task} {marks}", fontsize=10, parse_math=False)
        axes.grid(alpha=0.25)
    marked = scores.marks_of([run for cell in cells.values() for run in cell])
    handles = [Line2D([], [], color=colour, label=variant) for variant, colour in colours.items()]
    title = LEGEND_FOR_MARKS if marked else None
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, title=title, title_fontsize=8)
    figure.savefig(path, dpi=110)


def sigma_sweep(table: pd.DataFrame, sigmas: dict[str, float], path: Path) -> None:
    """Table 7's average and interquartile mean against sigma."""
    average, iqm = (
        table[table["task"] == row].set_index("variant").rename(index=sigmas).sort_index() for row in ("average", "iqm")
    )
    marks = "".join(sorted(set("".join(average["marks"]))))
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(average["mean"], "o-", label=f"our average {marks}")
    axes.plot(iqm["mean"], "s-", label=f"our interquartile mean, with 95% interval {marks}")
    axes.fill_between(iqm.index, iqm["low"], iqm["high"], color="C1", alpha=0.18, linewidth=0)
    if average["paper_mean"].notna().any():
        axes.plot(average["paper_mean"], "k^--", label="the paper's average")
    axes.set_xscale("symlog", linthresh=1e-4, linscale=0.5)
    axes.set_xticks(sorted(sigmas.values()), [f"{sigma:g}" for sigma in sorted(sigmas.values())])
    axes.set(xlabel=r"$\sigma_B = \sigma_J$", ylabel="normalized score", title=f"Tasks in common: {average['n'].iloc[0]}")
    axes.legend(frameon=False)
    if marks:
        figure.supxlabel(LEGEND_FOR_MARKS, fontsize=8)
    figure.savefig(path, dpi=110)
