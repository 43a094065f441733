import csv
import json
import sys
from pathlib import Path

import torch

from sajrip_utils import checkpoints
from sajrip_utils.flags import flag

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
TINY = {
    "env_id": "pendulum-random-generated",
    "recipe": "paper",
    "total_timesteps": 12,
    "warm_start_steps": 5,
    "eval_frequency": 4,
    "eval_episodes": 1,
    "eval_workers": 0,
    "batch_size": 16,
    "num_smooth_states": 2,
    "cuda": False,
}


def command(run_dir, **changes):
    values = TINY | {"run_dir": run_dir} | changes
    words = [word for key, value in values.items() if key != "cuda" for word in (flag(key), str(value))]
    return [sys.executable, str(ROOT / "sajrip_continuous.py"), "--no-cuda", *words]


def result(run_dir):
    return json.loads((run_dir / "result.json").read_text())


def progress(run_dir):
    """progress.csv without the column that depends on the clock."""
    with (run_dir / "progress.csv").open() as file:
        return [{key: value for key, value in row.items() if key != "sps"} for row in csv.DictReader(file)]


def assert_same_training(first, second):
    a, b = checkpoints.read(first), checkpoints.read(second)
    for part in ("step", "networks", "optimizers", "rng"):
        torch.testing.assert_close(a[part], b[part], rtol=0, atol=0)
    assert str(a["others"]) == str(b["others"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}
