"""The plots: curves in panels, and the sweep over sigma."""

import math
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from benchmark.reporting import scores
from benchmark.reporting.scores import Run

PALETTE = matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])  # ten strong colours, then their pale forms
DASHES = ("-", "--", ":", "-.")  # for when the colours run out
UPDATES = "thousands of updates"


class Panel(NamedTuple):
    title: str
    unit: str
    lines: dict[str, pd.DataFrame]  # by label: a column for each seed, indexed by x


def explain(marks: str) -> str:
    return "    ".join(f"{mark} {meaning}" for mark, meaning in scores.MARKS.items() if mark in marks)


def by_updates(title: str, column: str, cells: dict[str, list[Run]]) -> Panel:
    """The running mean of five evaluations."""
    lines = {}
    for label, cell in cells.items():
        if seeds := [scores.smoothed(run, column) for run in cell if column in run.curve]:
            lines[label] = pd.concat(seeds, axis=1, join="inner")  # an extended run may have a row that its fellows lack
            lines[label].index /= 1000
    return Panel(title, column.replace("_", " "), lines)


@matplotlib.rc_context({"text.parse_math": False, "font.size": 9})
def curves(panels: list[Panel], labels: list[str], x_label: str, path: Path, note: str = "") -> None:
    """Each line is the mean over seeds, in a band from the worst to the best. Sizes are in inches."""
    labels = [label for label in labels if any(label in panel.lines for panel in panels)]
    columns = len(panels) if len(panels) < 4 else 2 if len(panels) == 4 else 4
    rows, width = math.ceil(len(panels) / columns), max(7.6, 3.8 * columns)
    across = max(1, int(width / (0.8 + 0.075 * max(map(len, labels)))))
    legend = 0.2 * math.ceil(len(labels) / across) + 0.25 * bool(note) + 0.2
    height = (4 if len(panels) == 1 else 2.8 * rows) + legend
    figure = Figure(figsize=(width, height))
    styles = {label: {"color": PALETTE[i % 20], "linestyle": DASHES[i // 20 % 4]} for i, label in enumerate(labels)}
    across_one, down_one = width / columns, (height - legend) / rows
    for i, panel in enumerate(panels):  # placed by hand: Matplotlib's layout engines are slow with many panels
        left, top = i % columns * across_one + 0.8, height - i // columns * down_one - 0.4
        axes = figure.add_axes(
            (left / width, (top - down_one + 0.9) / height, (across_one - 1) / width, (down_one - 0.9) / height)
        )
        for label, seeds in panel.lines.items():
            x, y = seeds.index.to_numpy(), seeds.to_numpy()
            axes.plot(x, y.mean(axis=1), linewidth=1.3, marker="o" if len(x) == 1 else "", **styles[label])
            axes.fill_between(x, y.min(axis=1), y.max(axis=1), color=styles[label]["color"], alpha=0.18, linewidth=0)
        axes.set_title(panel.title, fontsize=10, y=1)
        axes.set(xlabel=x_label, ylabel=panel.unit)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, labels, loc="lower center", ncols=across, frameon=False, title=note or None, title_fontsize=8)
    figure.savefig(path, dpi=110, pil_kwargs={"compress_level": 3})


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
        figure.supxlabel(explain(marks), fontsize=8)
    figure.savefig(path, dpi=110)
