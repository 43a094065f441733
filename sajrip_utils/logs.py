"""A run's curves: TensorBoard events, progress.csv and, on request, Weights & Biases."""

import importlib.util
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from d4rl_tasks.errors import UserError
from d4rl_tasks.files import write_whole

COLUMNS = {  # of progress.csv, after `step`, with their TensorBoard tags
    "episodic_return": "eval/episodic_return",
    "normalized_score": "eval/normalized_score",
    "sps": "charts/SPS",
    "qf_loss": "losses/qf_loss",
    "actor_loss": "losses/actor_loss",
    "discriminator_loss": "losses/discriminator_loss",
}
EVENTS_SUFFIX = ".sajrip"


def _line(row: dict[str, Any]) -> str:
    return ",".join("" if row.get(key) is None else repr(row[key]) for key in ["step", *COLUMNS.values()]) + "\n"


def check_tracking() -> None:
    if not getattr(importlib.util.find_spec("wandb"), "origin", None):  # a folder of W&B logs has no origin
        raise UserError("--track needs Weights & Biases: pip install wandb")


class Logs:
    """Writes rows of {"step", "time", tag: value}. It starts afresh from `rows`, so the logs agree with the checkpoint."""

    def __init__(self, run_dir: Path, args: dict[str, Any], rows: list[dict[str, Any]], cleanup: ExitStack) -> None:
        self.table = run_dir / "progress.csv"
        write_whole(self.table, (",".join(["step", *COLUMNS]) + "\n" + "".join(map(_line, rows))).encode())
        for events in run_dir.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"):
            events.unlink()
        if args["track"]:
            import wandb

            try:
                project, entity = args["wandb_project_name"], args["wandb_entity"]
                cleanup.enter_context(wandb.init(entity, project, run_dir, name=run_dir.name, config=args, sync_tensorboard=True))
            except wandb.Error as error:
                raise UserError(f"--track: {error}") from error
        self.writer = cleanup.enter_context(SummaryWriter(str(run_dir), filename_suffix=EVENTS_SUFFIX))
        cells = "".join(f"|{name}|{str(value).replace('|', '&#124;')}|\n" for name, value in args.items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{cells}")
        for row in rows:
            self._add_scalars(row)

    def add(self, row: dict[str, Any]) -> None:
        with self.table.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        self._add_scalars(row)
        self.writer.flush()

    def _add_scalars(self, row: dict[str, Any]) -> None:
        for tag, value in row.items():
            if "/" in tag and value is not None:
                self.writer.add_scalar(tag, value, row["step"], walltime=row["time"])
