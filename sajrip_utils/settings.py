"""Which flags make a run the run it is, and which only say where and how fast it goes."""

import dataclasses
from pathlib import Path
from typing import Any

from sajrip_utils.flags import flag

# These may change when a run is resumed. The data is compared by its contents, so its file may move.
INCIDENTAL = {
    *("run_dir", "exp_name", "dataset_path", "total_timesteps", "eval_only", "eval_workers", "capture_video"),
    *("cuda", "compile", "bfloat16_offsets", "cuda_graphs", "track", "wandb_project_name", "wandb_entity"),
}


def as_plain_values(args: Any) -> dict[str, Any]:
    return {name: str(value) if isinstance(value, Path) else value for name, value in dataclasses.asdict(args).items()}


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    names = [name for name in now if name not in INCIDENTAL and saved.get(name) != now[name]]
    return [f"{flag(name)} {saved.get(name)} (now {now[name]})" for name in names]
