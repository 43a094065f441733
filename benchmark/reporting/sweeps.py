"""One task and dataset as a table: a row for each setting, and a column for each flag that varies."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmark.reporting import markdown, plots, scores
from benchmark.reporting.scores import Run
from sajrip_utils.flags import flag

LOSSES = ("qf_loss", "actor_loss", "discriminator_loss")
IMITATION = "imitation only: the Q term never ran"


def _order(value: Any) -> tuple:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def _outcome(cell: list[Run]) -> dict[str, str]:
    """The score, or without a simulator the verdict and the last losses."""
    if unit := cell[0].unit:
        values = scores.last(cell, unit)
        return {unit.replace("_", " "): markdown.number(values.mean(), values.std())}
    verdicts = [run.result["verdict"] for run in cell if run.result.get("verdict")]
    numbers = {"critic agreement": [verdict["critic_agreement"] for verdict in verdicts]}
    for column in verdicts[0]["action_distance"] if verdicts else ():
        numbers[f"distance of {column}"] = [verdict["action_distance"].get(column) for verdict in verdicts]
    numbers |= {name: [run.curve[name].iloc[-1] for run in cell if name in run.curve] for name in LOSSES}
    arrays = {name: np.array(values, float) for name, values in numbers.items() if values}
    acting = {"acting": "; ".join(sorted({verdict["acting"] for verdict in verdicts}))} if verdicts else {}
    return acting | {name: f"{values.mean():.3g} ± {values.std():.2g}" for name, values in arrays.items()}


def section(cells: list[list[Run]], plot: Path) -> str:
    """`cells` are the settings of one task and dataset. Returns Markdown, and draws their curves."""
    first = cells[0][0]
    names = dict.fromkeys(name for cell in cells for name in cell[0].setting)
    varying = [name for name in names if name == "name" or len({repr(cell[0].setting.get(name)) for cell in cells}) > 1]
    cells = sorted(cells, key=lambda cell: [_order(cell[0].setting.get(name)) for name in varying])
    rows, lines = [], {}
    for number, cell in enumerate(cells, 1):
        shown = {name if name in ("name", "actor", "script") else flag(name): cell[0].setting.get(name, "") for name in varying}
        note = {} if cell[0].q_term_ran else {"note": IMITATION}
        rows.append({"row": number} | shown | _outcome(cell) | {"n": len(cell)} | note)
        flags = [f"{name} {value}" for name, value in shown.items() if name != "name" and value != "" and len(shown) <= 3]
        lines[" ".join([f"{number}: {shown['name']}", *flags, *["(imitation only)"] * bool(note)])] = cell

    logged = [name for name in ("critic_agreement", *LOSSES) if any(name in run.curve for cell in cells for run in cell)]
    columns = dict.fromkeys(cell[0].unit for cell in cells if cell[0].unit) or logged
    panels = [plots.by_updates(first.task, column, lines) for column in columns]
    plots.curves(panels, list(lines), plots.UPDATES, plot)

    data, table = first.result["data"], pd.DataFrame(rows, dtype=object).fillna("")
    own = data[first.unit] if first.unit else data["episodic_return"]
    about = f"{data['rows']:,} transitions ({data['origin']}, SHA-256 {first.data[:8]})."
    about += "" if own is None else f" The log's own {(first.unit or 'return').replace('_', ' ')}: {markdown.number(own)}."
    about += "" if first.unit else " There is no simulator, so no score: none of these figures ranks the policies."
    body = markdown.table(list(map(markdown.as_text, table.columns)), table.map(markdown.as_text).to_numpy().tolist())
    title = markdown.as_text(f"{first.task}, {Path(data['path']).name}")
    return f"## {title}\n\n{markdown.as_text(about)}\n\n{body}\n![Their curves]({plot.name})\n"
