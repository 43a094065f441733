"""Running jobs: here, under xargs, or on Slurm. Each job's output goes to its log."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from benchmark.grid.jobs import Job
from d4rl_tasks import UserError, machine

MEMORY_PER_RUN = 2e9


def slots(cores: list[int], quota: int, gpus: list[str], workers: int) -> list[str]:
    """For each worker, the words before a command that give it its GPU, and its share of the cores and of the CPU quota."""
    prefixes = []
    for i in range(workers):
        share = cores[i * len(cores) // workers : (i + 1) * len(cores) // workers] or [cores[i * len(cores) // workers]]
        allowed = max(1, len(share) * quota // len(cores))  # LOKY_MAX_CPU_COUNT bounds machine.cores() in the run
        gpu = f" CUDA_VISIBLE_DEVICES={gpus[i % len(gpus)]}" if gpus else ""
        variables = f"LOKY_MAX_CPU_COUNT={allowed} OMP_NUM_THREADS={1 if gpus else allowed}{gpu}"
        prefixes.append(f"taskset -c {','.join(map(str, share))} env {variables}")
    return prefixes


def logged(job: Job) -> str:
    return f"exec {job.command} >> {shlex.quote(str(job.log))} 2>&1"


def run_here(jobs: list[Job], workers: int | None, on_gpus: bool) -> None:
    if sys.platform != "linux":
        raise UserError("running these needs Linux's xargs and taskset; a dry run prints the commands")
    count, quota = torch.cuda.device_count() if on_gpus else 0, machine.cores()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).replace(" ", "").split(",")[:count]
    workers = min(len(jobs), workers or min(max(1, int(machine.free_memory() / MEMORY_PER_RUN)), len(gpus) or quota))
    print(f"{workers} at a time, on {f'{len(gpus)} GPUs' if gpus else f'{quota} cores'}", file=sys.stderr)
    prefixes = slots(sorted(os.sched_getaffinity(0)), quota, gpus, workers)
    env = os.environ | {f"SLOT_{i}": prefix for i, prefix in enumerate(prefixes)}
    # It always exits with 0, because xargs would give up on the rest after a run that was killed.
    one = 'pin=SLOT_$SLOT; if ${!pin} bash -c "$1"; then echo "finished $0"; else echo "failed   $0"; fi >&2'
    pairs = b"".join(os.fsencode(f"{job.args.run_dir}\0{logged(job)}\0") for job in jobs)
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    xargs = subprocess.Popen(
        ["xargs", "-0", "-n2", f"-P{workers}", "--process-slot-var=SLOT", "bash", "-c", one], stdin=subprocess.PIPE, env=env
    )
    try:
        xargs.communicate(pairs)
    finally:  # when we are stopped, the runs save and stop too
        children = [] if xargs.poll() == 0 else psutil.Process().children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()
        psutil.wait_procs(children, timeout=10)
        signal.signal(signal.SIGTERM, handler)


def largest_array() -> int:
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", subprocess.getoutput("scontrol show config"))
    return max(1, min(map(int, limits), default=1001))


def run_on_slurm(jobs: list[Job], workers: int | None, runs_dir: Path, sbatch_args: list[str]) -> None:
    """Submit job arrays, each to follow the one before, and wait for the last. A requeued job resumes."""
    # Slurm can name its own output only by a job's number, so links with those names lead to the jobs' logs.
    links, size = Path(tempfile.mkdtemp(prefix=".slurm-", dir=runs_dir)), largest_array()
    after: list[str] = []
    for start in range(0, len(jobs), size):
        array = jobs[start : start + size]
        for i, job in enumerate(array):
            (links / f"{start}-{i}").symlink_to(job.log)
        cases = "".join(f"{i}) {logged(job)} ;;\n" for i, job in enumerate(array))
        script = f"#!/bin/bash\nexport OMP_NUM_THREADS=${{SLURM_CPUS_PER_TASK:-1}}\ncase $SLURM_ARRAY_TASK_ID in\n{cases}esac\n"
        options = [f"--array=0-{len(array) - 1}%{workers or 16}", "--job-name=sajrip", "--requeue", "--parsable", *after]
        options += [f"--output={str(links).replace('%', '%%')}/{start}-%a", "--open-mode=append"]
        options += ["--wait"] * (start + size >= len(jobs))
        print(f"submitting runs {start + 1} to {start + len(array)}", file=sys.stderr)
        answer = subprocess.run(["sbatch", *options, *sbatch_args], input=os.fsencode(script), stdout=subprocess.PIPE).stdout
        if not (number := re.search(rb"^\d+", answer, re.MULTILINE)):
            raise UserError("sbatch refused the runs, for the reason above" + "; those before them are queued" * bool(start))
        after = [f"--dependency=afterany:{number[0].decode()}"]
    shutil.rmtree(links)


def list_failures(jobs: list[Job], failed: list[Job]) -> None:
    if failed:
        print(f"{len(failed)} of {len(jobs)} runs failed. Their logs:", *(job.log for job in failed), sep="\n  ", file=sys.stderr)
