"""Updates per second of the script, of plain eager PyTorch and of JAX, side by side. Run it on an idle machine.

    python -m benchmark.update_speed

Each measurement has a fresh process, so none inherits another's settings or memory. The updates are those after the warm start.
"""

import importlib.util
import math
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import torch

from benchmark.eager import Eager
from benchmark.synthetic import SIZES, random_task
from d4rl_tasks import flags, plain_errors
from sajrip_continuous import Agent, Args, speed_up

VARIANTS: dict[str, dict[str, Any]] = {"full": {}, "basic": {"num_smooth_states": 0, "sigma_joint": 0.0}}
OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-no-compile": {"compile": False},
    "ours-float32": {"bfloat16_offsets": False},
    "ours-mirrored": {"mirrored_noise": True, "num_smooth_states": 20},
    "ours-cuda-graphs": {"cuda_graphs": True},
}


@dataclass
class Options:
    tasks: tuple[Literal["hopper", "halfcheetah", "pen", "maze2d"], ...] = ("hopper", "halfcheetah", "pen", "maze2d")
    """whose dimensions to use"""
    variants: tuple[Literal["full", "basic"], ...] = ("full", "basic")
    """the paper's defaults, or no state smoothing"""
    extras: tuple[Literal["no-compile", "float32", "mirrored"], ...] = ()
    """more settings of the script to time on the full variant"""
    repeats: flags.Size = 5
    """timed blocks in each measurement"""
    seconds: flags.Scale = 1.0
    """the least length of a block"""
    rows: flags.Count = 1_000_000
    """size of the dataset"""
    cuda: bool = True
    """use the GPU if there is one"""


def trainer(version: str, task_name: str, variant: str, rows: int, device: torch.device, updates: int) -> Callable[[], None]:
    args, task = Args(**VARIANTS[variant] | OURS.get(version, {})), random_task(*SIZES[task_name], rows=rows)
    if version == "jax":
        os.environ["JAX_PLATFORMS"] = device.type  # so that it fails rather than fall back to the CPU
        from benchmark.jax_version import Jax

        return Jax(args, task).trainer(updates)
    update = Eager(args, task, device).update if version == "eager" else speed_up(Agent(args, task, device))

    def train() -> None:
        for step in range(1, updates + 1):
            update(step % args.policy_frequency == 0, False)
        if device.type == "cuda":
            torch.cuda.synchronize()

    return train


def measure(version: str, task: str, variant: str, device: torch.device, options: Options) -> tuple[list[float], float, float]:
    """The rate in each block, the seconds until the first updates had run, and the peak host memory in MB."""
    updates = 500 if device.type == "cuda" else {"full": 4, "basic": 40}[variant]
    start = time.perf_counter()
    train = trainer(version, task, variant, options.rows, device, updates)
    train()
    ready = time.perf_counter()
    train()
    calls = max(1, math.ceil(options.seconds / (time.perf_counter() - ready)))
    rates = []
    for _ in range(options.repeats):
        block_start = time.perf_counter()
        for _ in range(calls):
            train()
        rates.append(calls * updates / (time.perf_counter() - block_start))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return rates, ready - start, peak / 1e6


def main() -> None:
    options = flags.parse(Options, __doc__)
    device = torch.device("cuda" if options.cuda and torch.cuda.is_available() else "cpu")
    baselines = ["eager", "jax"] if importlib.util.find_spec("optax") else ["eager"]
    if "jax" not in baselines:
        print("JAX is left out: pip install jax optax (on a GPU, 'jax[cuda12]')")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {hardware}\n")
    print("| task | variant | version | updates/s, median (range) | x eager | x JAX | start, s | peak MB |\n" + "|---" * 8 + "|")
    for variant in options.variants:
        versions = [*baselines, "ours", *(["ours-cuda-graphs"] if device.type == "cuda" else [])]
        versions += [f"ours-{extra}" for extra in options.extras if variant == "full"]
        for task in options.tasks:
            medians = {}
            for version in versions:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    rates, start, peak = process.submit(measure, version, task, variant, device, options).result()
                rate = medians[version] = statistics.median(rates)
                ratios = " | ".join(f"{rate / medians[name]:.1f}" if name in medians else "" for name in ("eager", "jax"))
                speed = f"{rate:.1f} ({min(rates):.1f}-{max(rates):.1f})"
                print(f"| {task} | {variant} | {version} | {speed} | {ratios} | {start:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    with plain_errors():
        main()
