"""A run's curves: the means of the losses, TensorBoard events, progress.csv and, on request, Weights & Biases."""

import csv
import importlib.util
import io
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from d4rl_tasks import UserError
from d4rl_tasks.files import write_whole
from sajrip_utils.protocols import Row

RETURN, SCORE, FAULT = "eval/episodic_return", "eval/normalized_score", "simulator_fault"
FIRST_COLUMNS = {  # of progress.csv, by tag; every other tag follows them
    "step": "step",
    RETURN: "episodic_return",
    SCORE: "normalized_score",
    "charts/SPS": "sps",
    "losses/qf_loss": "qf_loss",
    "losses/actor_loss": "actor_loss",
    "losses/discriminator_loss": "discriminator_loss",
}
EVENTS_SUFFIX = ".sajrip"


class Means:
    """The mean of each value since the last row. The sums stay on the device, so adding never waits for it."""

    def __init__(self, sums: dict[str, tuple[Any, int]]) -> None:
        self.sums = dict(sums)

    @torch.no_grad()
    def add(self, values: dict[str, Tensor]) -> None:
        for tag, value in values.items():
            total, count = self.sums.get(tag, (0.0, 0))
            self.sums[tag] = total + (value.float().mean() if getattr(value, "ndim", 0) else value), count + 1

    def state(self) -> dict[str, tuple[float, int]]:
        return {tag: (float(total), count) for tag, (total, count) in self.sums.items()}

    def means(self) -> dict[str, float]:
        return {tag: total / count for tag, (total, count) in self.state().items()}


def check_tracking() -> None:
    if not getattr(importlib.util.find_spec("wandb"), "origin", None):  # a folder of W&B logs has no origin
        raise UserError("--track needs Weights & Biases: pip install wandb")


def _columns(rows: list[Row]) -> dict[str, str]:
    """A tag's column is named by its last part, unless another's would be named so too."""
    tags = dict.fromkeys([*FIRST_COLUMNS, *(tag for row in rows for tag in row if tag not in ("time", FAULT))])
    short = {tag: FIRST_COLUMNS.get(tag, tag.rsplit("/")[-1]) for tag in tags}
    uses = Counter(short.values())
    return {tag: name if tag in FIRST_COLUMNS or uses[name] == 1 else tag for tag, name in short.items()}


def _as_csv(lines: list[list[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


class Logs:
    """Writes rows. It starts afresh from `rows`, so that the logs agree with the checkpoint."""

    def __init__(self, run_dir: Path, args: dict[str, Any], rows: list[Row], cleanup: ExitStack) -> None:
        self.table, self.rows = run_dir / "progress.csv", list(rows)
        self._rewrite_table()
        for events in run_dir.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"):
            events.unlink()
        if args["track"]:
            import wandb

            try:
                place = {"project": args["wandb_project_name"], "entity": args["wandb_entity"]}
                cleanup.enter_context(wandb.init(**place, dir=run_dir, name=run_dir.name, config=args, sync_tensorboard=True))
            except wandb.Error as error:
                raise UserError(f"--track: {error}") from error
        self.writer = cleanup.enter_context(SummaryWriter(str(run_dir), filename_suffix=EVENTS_SUFFIX))
        cells = "".join(f"|{name}|{str(value).replace('|', '&#124;')}|\n" for name, value in args.items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{cells}")
        for row in rows:
            self._add_scalars(row)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if _columns([row]).keys() <= self.columns.keys():
            with self.table.open("ab") as file:
                file.write(_as_csv([[row.get(tag) for tag in self.columns]]))
        else:
            self._rewrite_table()
        self._add_scalars(row)
        self.writer.flush()

    def _rewrite_table(self) -> None:
        self.columns = _columns(self.rows)
        write_whole(
            self.table, _as_csv([[*self.columns.values()], *([row.get(tag) for tag in self.columns] for row in self.rows)])
        )

    def _add_scalars(self, row: Row) -> None:
        for tag in self.columns:
            if tag != "step" and row.get(tag) is not None:
                self.writer.add_scalar(tag, row[tag], row["step"], walltime=row["time"])
