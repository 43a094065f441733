"""Time the script from its first second to its last, and watch its memory. Run it on an idle machine.

    python -m benchmark.whole_run --task halfcheetah --rows 2000000 -- --total-timesteps 5000

It trains on random data of the task's dimensions and evaluates in the task's simulator. Flags after `--` go to the script.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import psutil
import tyro

from benchmark.baselines.synthetic import SIZES, random_arrays
from d4rl_tasks import UserError, load_task, plain_errors
from d4rl_tasks.data import generate
from sajrip_utils import flags

ENV_IDS = {
    "hopper": "hopper-medium-v0",
    "halfcheetah": "halfcheetah-medium-v0",
    "pen": "pen-expert-v0",
    "maze2d": "maze2d-umaze-v1",
}
SCRIPT = Path(__file__).parents[1] / "sajrip_continuous.py"


@dataclass
class Options:
    script_flags: tyro.conf.Positional[tuple[str, ...]] = ("--total-timesteps", "5000")
    task: Literal["hopper", "halfcheetah", "pen", "maze2d"] = "halfcheetah"
    """whose dimensions and simulator to use"""
    rows: flags.Count = 2_000_000
    """size of the dataset"""


def watch(command: list[str], run_dir: Path) -> tuple[float, pd.DataFrame]:
    """The command's seconds, and samples of its memory in GB with the number of evaluations logged by then."""
    start, process, samples = time.perf_counter(), psutil.Popen(command, stdout=subprocess.DEVNULL), []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            table = run_dir / "progress.csv"
            logged = table.read_text().count("\n") - 1 if table.exists() else 0
            samples.append(
                (logged, process.memory_info().rss / 1e9, sum(child.memory_info().rss for child in process.children()) / 1e9)
            )
        time.sleep(0.1)
    if process.returncode:
        raise UserError("the script failed")
    return time.perf_counter() - start, pd.DataFrame(samples, columns=["logged", "trainer", "children"])


def main() -> None:
    options = flags.parse(Options, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        data, run_dir, env_id = Path(scratch, "data.hdf5"), Path(scratch, "run"), ENV_IDS[options.task]
        generate.save(data, random_arrays(*SIZES[options.task], rows=options.rows))
        start = time.perf_counter()
        load_task(env_id, data)
        loading = time.perf_counter() - start
        own = ["--env-id", env_id, "--dataset-path", str(data), "--run-dir", str(run_dir)]
        seconds, memory = watch([sys.executable, str(SCRIPT), *options.script_flags, *own], run_dir)
        rows = pd.read_csv(run_dir / "progress.csv")
    training = (np.diff(rows["step"], prepend=0) / rows["sps"]).sum()
    between = memory.groupby("logged")["trainer"].median().loc[1 : len(rows) - 1]
    print(f"{options.task}, {options.rows:,} rows, {rows['step'].iloc[-1]:,} updates, median {rows['sps'].median():.1f} a second")
    print(f"whole run {seconds:.1f} s, training {training:.1f} s (+{seconds / training - 1:.0%}), loading {loading:.1f} s")
    print(f"peak memory {memory['trainer'].max():.2f} GB, and {memory['children'].max():.2f} GB in child processes")
    print("memory between evaluations, GB:", *(f"{value:.2f}" for value in between.iloc[:: max(1, len(between) // 10)]))


if __name__ == "__main__":
    with plain_errors():
        main()
