"""Claiming a run folder: naming a new one, locking it, and refusing to mix two runs in it."""

import dataclasses
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock

from d4rl_tasks import Task, UserError
from d4rl_tasks.files import folder_name
from sajrip_utils import checkpoints, settings
from sajrip_utils.protocols import Args, Checkpoint

SCRIPTS = {"implicit": "sajrip_continuous.py", "gaussian": "sajrip_gaussian_ablation.py"}


def _new_folder(args: Args) -> Path:
    """Make the default folder. Of two runs that start in the same second, one takes the next second's name."""
    name, second = folder_name(f"{args.env_id}__{args.exp_name}__{args.seed}"), int(time.time())
    Path("runs").mkdir(exist_ok=True)
    while True:
        try:
            (folder := Path("runs", f"{name}__{second}")).mkdir()
            return folder
        except FileExistsError:
            second += 1


def claim(args: Args, cleanup: ExitStack) -> Path:
    folder = args.run_dir.expanduser() if args.run_dir else _new_folder(args)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        cleanup.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout:
        raise UserError(f"another process is using {folder}") from None
    if not (folder / "checkpoint.pt").exists():
        for pattern in ("progress.csv", *checkpoints.OF_THE_END, "events.out.tfevents.*"):
            for path in folder.glob(pattern):
                raise UserError(f"{folder} holds {path.name} but no checkpoint.pt to resume from; choose another --run-dir")
    return folder


def check_actor(folder: Path, saved: Checkpoint, kind: str) -> None:
    if saved["actor"] != kind:
        raise UserError(f"{folder} holds a run of {SCRIPTS.get(saved['actor'], 'a script')}, with the {saved['actor']} actor")


def check_same_run(folder: Path, saved: Checkpoint, args: Args, task: Task) -> None:
    changed, before = settings.differences(saved["args"], settings.as_plain_values(args)), saved["data"]
    if before["transitions_sha256"] != task.data["transitions_sha256"] and before["sha256"] != task.data["sha256"]:
        changed.append(f"other data ({before['rows']:,} transitions from {before['path']})")
    if changed:
        raise UserError(f"{folder} holds a run made with {', '.join(changed)}. Match it, or choose another --run-dir.")
    if saved["step"] > args.total_timesteps:
        raise UserError(f"{folder} is at update {saved['step']}, past --total-timesteps {args.total_timesteps}")


def data_record(folder: Path, saved: Checkpoint, task: Task) -> dict[str, Any]:
    """result.json's "data" for a resumed run. An earlier release may have read other transitions from the same file."""
    before = saved["data"]
    if before["transitions_sha256"] == task.data["transitions_sha256"]:
        return before | task.data
    change = (
        f"this release reads {task.data['rows']:,} transitions from {task.data['path']}, and not the run's {before['rows']:,}"
    )
    if saved["spaces"] != dataclasses.asdict(task.spaces):
        raise UserError(
            f"{folder} cannot be resumed: {change}, with other action bounds (see CHANGELOG.md). "
            "It can still be evaluated and reported; train again in another --run-dir."
        )
    print(f"{change} (see CHANGELOG.md); any further updates use them", file=sys.stderr)
    return task.data | {"read_differently_until": saved["step"]}
