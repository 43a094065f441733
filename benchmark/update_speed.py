"""Updates per second of the script, of plain eager PyTorch and of JAX, side by side. Run it on an idle machine.

    python -m benchmark.update_speed

Each version has its own process, so none inherits another's settings or memory, and they take turns, so a change in the
machine's speed falls on all. The updates are those after the warm start.
"""

import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import psutil
import torch

from benchmark.baselines.eager import Eager
from benchmark.baselines.synthetic import SIZES, random_task
from d4rl_tasks import Task, plain_errors
from sajrip_continuous import Agent, Args, speed_up
from sajrip_utils import devices, flags, recipes, speed

VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "basic": {"num_smooth_states": 0, "sigma_joint": 0.0},
    "tuned": {"recipe": "tuned"},
}
OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-no-compile": {"compile": False},
    "ours-float32": {"bfloat16_offsets": False},
    "ours-mirrored": {"mirrored_noise": True, "num_smooth_states": 16},
    "ours-no-cuda-graphs": {"cuda_graphs": False},
}


@dataclass
class Options:
    tasks: tuple[Literal["hopper", "halfcheetah", "pen", "maze2d"], ...] = ("hopper", "halfcheetah", "pen", "maze2d")
    """whose dimensions to use"""
    variants: tuple[Literal["full", "basic", "tuned"], ...] = ("full", "basic", "tuned")
    """the paper's defaults, no state smoothing, or the tuned recipe, which has no baselines"""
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
    profile: bool = False
    """show where the script's time goes, and compare nothing"""


class Case(NamedTuple):
    version: str
    task: str
    variant: str
    rows: int
    device: torch.device

    @property
    def updates_per_call(self) -> int:
        return 100 if self.device.type == "cuda" else 4 if self.variant == "full" else 20


def start_jax(device: torch.device) -> bool:
    """Whether JAX can run on `device`. It is allowed no other, or a build without CUDA would be timed on the CPU."""
    os.environ["JAX_PLATFORMS"] = device.type
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other versions share the GPU
    try:
        from benchmark.baselines.jax_version import jax

        return bool(jax.devices(device.type))
    except (ImportError, RuntimeError, AssertionError):
        return False


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@functools.cache
def settings(case: Case) -> tuple[Args, Task]:
    args, task = Args(**VARIANTS[case.variant] | OURS.get(case.version, {})), random_task(*SIZES[case.task], rows=case.rows)
    recipes.fit_to_log(args, task)
    return args, task


@functools.cache
def trainer(case: Case) -> Callable[[], None]:
    args, task = settings(case)
    if case.version == "jax":
        start_jax(case.device)
        from benchmark.baselines.jax_version import Jax

        return Jax(args, task).trainer(case.updates_per_call)
    update = Eager(args, task, case.device).update if case.version == "eager" else speed_up(Agent(args, task, case.device))

    def train() -> None:
        for step in range(1, case.updates_per_call + 1):
            update(step % args.policy_frequency == 0, False)
        if case.device.type == "cuda":
            torch.cuda.synchronize()

    return train


def block(case: Case, seconds: float) -> tuple[float, float, float]:
    """Train for at least `seconds`. Returns the updates per second, the time taken, and the process's peak memory in MB."""
    on_gpu = case.device.type == "cuda"  # there eager needs the settings too, to keep TF32 off; on the CPU they are tuning
    threads = speed.threads(settings(case)[0])
    with devices.use(on_gpu, threads) if case.version in OURS or (on_gpu and case.version == "eager") else nullcontext():
        start, calls, elapsed = time.perf_counter(), 0, 0.0
        while not calls or elapsed < seconds:
            trainer(case)()
            calls, elapsed = calls + 1, time.perf_counter() - start
    return calls * case.updates_per_call / elapsed, elapsed, peak_bytes() / 1e6


def compare(cases: list[Case], options: Options) -> None:
    with ExitStack() as stack:
        processes = {case: stack.enter_context(new_process()) for case in cases}
        first = {case: process.submit(block, case, 0).result() for case, process in processes.items()}
        rounds = [
            {case: process.submit(block, case, options.seconds).result() for case, process in processes.items()}
            for _ in range(options.repeats)
        ]
    rates = {case.version: [blocks[case][0] for blocks in rounds] for case in cases}
    medians = {version: statistics.median(values) for version, values in rates.items()}
    for case in cases:
        rate = f"{medians[case.version]:.1f} ({min(rates[case.version]):.1f}-{max(rates[case.version]):.1f})"
        ratios = [f"{medians[case.version] / medians[name]:.1f}" if name in medians else "" for name in ("eager", "jax")]
        cells = [case.task, case.variant, case.version, rate, *ratios, f"{first[case][1]:.0f}", f"{rounds[-1][case][2]:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def profile(case: Case) -> None:
    block(case, 0)
    with torch.profiler.profile(record_shapes=True) as profiler:
        rate, seconds, _ = block(case, 1)
    print(f"{case.task}, {case.variant}: {1000 / rate:.1f} ms an update under the profiler, of which")
    times = {
        f"{event.key[:30]} {event.input_shapes[:3]}": event.self_device_time_total or event.self_cpu_time_total
        for event in profiler.key_averages(group_by_input_shape=True)
    }
    for name, microseconds in Counter(times).most_common(16):
        print(f"{microseconds / 1000 / (rate * seconds):7.2f} ms  {name}")


def main() -> None:
    options = flags.parse(Options, __doc__)
    device = devices.choose(options.cuda)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {hardware}\n")
    if options.profile:
        for variant, task in itertools.product(options.variants, options.tasks):
            profile(Case("ours", task, variant, options.rows, device))
        return
    with new_process() as process:
        baselines = ["eager", "jax"] if process.submit(start_jax, device).result() else ["eager"]
    if "jax" not in baselines:  # JAX and PyTorch share NVIDIA's libraries, so they need the same major version of CUDA
        package = f"'jax[cuda{str(torch.version.cuda).split('.')[0]}]'" if device.type == "cuda" else "jax"
        print(f"JAX is left out, as it cannot run on {device}: pip install {package} optax\n")
    print("| task | variant | version | updates/s, median (range) | x eager | x JAX | start, s | peak MB |\n" + "|---" * 8 + "|")
    for variant, task in itertools.product(options.variants, options.tasks):
        versions = [*baselines * (variant != "tuned"), "ours", *["ours-no-cuda-graphs"] * (device.type == "cuda")]
        versions += [f"ours-{extra}" for extra in options.extras if variant == "full"]
        compare([Case(version, task, variant, options.rows, device) for version in versions], options)


if __name__ == "__main__":
    with plain_errors():
        main()
