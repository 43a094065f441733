"""Kill a run at random moments, resume it each time, and compare it bit for bit with a run that was left alone.

    python -m benchmark.kill_and_resume --kills 30

Checkpoints are made frequent, so that some of the kills fall on a write or an evaluation.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sajrip_utils import checkpoints

FLAGS = "--env-id pendulum-random-generated --no-cuda --no-compile --batch-size 32 --num-smooth-states 8 --warm-start-steps 100"
FLAGS += " --eval-frequency 10 --eval-episodes 1"
SCRIPT = Path(__file__).parents[1] / "sajrip_continuous.py"


def command(run_dir: Path, recipe: str, updates: int, workers: int = 0) -> list[str]:
    changing = ["--run-dir", str(run_dir), "--total-timesteps", str(updates), "--eval-workers", str(workers)]
    return [sys.executable, str(SCRIPT), *FLAGS.split(), "--recipe", recipe, *changing]


def main(kills: int = 30, seed: int = 0, recipe: Literal["paper", "tuned"] = "paper") -> None:
    rng, in_a_write, step = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        killed, alone = Path(scratch, "killed"), Path(scratch, "alone")
        for kill in range(kills):
            with subprocess.Popen(command(killed, recipe, 10**6, workers=kill % 2), stderr=subprocess.PIPE, text=True) as process:
                assert process.stderr and any(line.startswith(("training on", "resuming on")) for line in process.stderr)
                try:
                    sys.exit(f"the script ended by itself: {process.communicate(timeout=rng.uniform(0, 1.5))[1]}")
                except subprocess.TimeoutExpired:
                    process.kill()
            saved = checkpoints.read(killed)
            assert saved["step"] >= step, "a checkpoint was lost"
            step = saved["step"]
            in_a_write += (killed / ".partial-checkpoint.pt").exists()
        for folder in (killed, alone):
            subprocess.run(command(folder, recipe, step + 20), check=True, capture_output=True)

        first, second = checkpoints.read(killed), checkpoints.read(alone)
        for part in ("networks", "optimizers", "rng"):
            torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)
        ours, theirs = (pd.read_csv(folder / "progress.csv").drop(columns="sps") for folder in (killed, alone))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
        events = EventAccumulator(str(killed), purge_orphaned_data=False).Reload().Scalars("losses/qf_loss")
        assert [event.step for event in events] == list(ours["step"])
    print(f"{kills} kills: {in_a_write} left a half-written checkpoint")
    print(f"after {step + 20:,} updates, the networks, optimizers, random state and {len(ours)} log rows are identical")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
