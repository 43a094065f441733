"""What run_all.sh does: fetch the data, hand the unfinished runs to xargs or Slurm, write the report, list the failures."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from benchmark import report
from benchmark.grid.jobs import Job, select
from d4rl_tasks import UserError, load_task, plain_errors

MEMORY_PER_RUN = 2e9


def with_data(jobs: list[Job]) -> list[Job]:
    """Fetch and check each dataset once. The jobs whose data cannot be had are left out, with the reason in their logs."""
    errors: dict[str, str | None] = {}
    for job in jobs:
        task = job.args.env_id
        if task not in errors:
            try:
                load_task(task, job.args.dataset_path, job.args.original_d4rl)
                errors[task] = None
            except (UserError, OSError) as error:
                errors[task] = f"error: {error}"
                print(errors[task], file=sys.stderr)
        job.log.parent.mkdir(parents=True, exist_ok=True)
        if errors[task]:
            with job.log.open("a", encoding="utf-8") as log:
                print(errors[task], file=log)
    return [job for job in jobs if not errors[job.args.env_id]]


def slots(cores: list[int], gpus: list[str], workers: int) -> list[str]:
    """For each worker, the words before a command that give it its share of the cores and its GPU."""
    prefixes = []
    for i in range(workers):
        share = cores[i * len(cores) // workers : (i + 1) * len(cores) // workers] or [cores[i * len(cores) // workers]]
        gpu = f" CUDA_VISIBLE_DEVICES={gpus[i % len(gpus)]}" if gpus else ""
        prefixes.append(f"taskset -c {','.join(map(str, share))} env OMP_NUM_THREADS={1 if gpus else len(share)}{gpu}")
    return prefixes


def logged(job: Job) -> str:
    return f"exec {job.command} >> {shlex.quote(str(job.log))} 2>&1"


def run_here(jobs: list[Job], workers: int | None) -> None:
    if sys.platform != "linux":
        raise UserError("running the grid needs Linux's xargs and taskset; DRY_RUN=1 prints the commands")
    cores, count = sorted(os.sched_getaffinity(0)), torch.cuda.device_count() if jobs[0].args.cuda else 0
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).replace(" ", "").split(",")[:count]
    fit = max(1, int(psutil.virtual_memory().available / MEMORY_PER_RUN))
    workers = min(len(jobs), workers or min(fit, len(gpus) or len(cores)))
    print(f"{workers} at a time, on {f'{len(gpus)} GPUs' if gpus else f'{len(cores)} cores'}", file=sys.stderr)
    env = os.environ | {f"SLOT_{i}": prefix for i, prefix in enumerate(slots(cores, gpus, workers))}
    # It always exits with 0, because xargs would give up on the rest after a run that was killed.
    one = 'pin=SLOT_$SLOT; if ${!pin} bash -c "$1"; then echo "finished $0"; else echo "failed   $0"; fi >&2'
    pairs = b"".join(os.fsencode(f"{job.args.run_dir}\0{logged(job)}\0") for job in jobs)
    xargs = subprocess.Popen(
        ["xargs", "-0", "-n2", f"-P{workers}", "--process-slot-var=SLOT", "bash", "-c", one], stdin=subprocess.PIPE, env=env
    )
    try:
        xargs.communicate(pairs)
    finally:  # when we are stopped, the runs save and stop too
        children = psutil.Process().children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()
        psutil.wait_procs(children, timeout=10)


def run_on_slurm(jobs: list[Job], workers: int | None) -> None:
    """Submit one job array and wait for it. A requeued job runs the same command, and so resumes."""
    cases = "".join(f"{i}) {logged(job)} ;;\n" for i, job in enumerate(jobs))
    script = f"#!/bin/bash\nexport OMP_NUM_THREADS=${{SLURM_CPUS_PER_TASK:-1}}\ncase $SLURM_ARRAY_TASK_ID in\n{cases}esac\n"
    options = [f"--array=0-{len(jobs) - 1}%{workers or 16}", "--job-name=sajrip", "--requeue", "--wait", "--output=/dev/null"]
    subprocess.run(["sbatch", *options, *shlex.split(os.environ.get("SBATCH_ARGS", ""))], input=os.fsencode(script))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    env = {name: value for name, value in os.environ.items() if value}
    runs_dir = Path(env.get("RUNS_DIR", "runs/grid")).expanduser().absolute()
    if not env.get("WORKERS", "1").isdecimal() or int(env.get("WORKERS", "1")) < 1:
        raise UserError(f"WORKERS must be a whole number above 0, not {env['WORKERS']!r}")
    jobs = select(env, sys.argv[1:], runs_dir)
    left = [job for job in jobs if not job.is_finished()]
    print(f"{len(left)} of {len(jobs)} runs left", file=sys.stderr)
    if env.get("DRY_RUN", "0") != "0":
        sys.stdout.writelines(f"{job.command}\n" for job in left)
        return

    if ready := with_data(left):
        run = run_on_slurm if env.get("SLURM", "0") != "0" else run_here
        run(ready, int(env["WORKERS"]) if "WORKERS" in env else None)
    failed = [job for job in left if not job.is_finished()]
    try:
        if len(failed) < len(jobs):
            report.write(runs_dir, Path(env.get("REPORT_DIR", "report")).expanduser())
    finally:
        if failed:
            print(
                f"{len(failed)} of {len(jobs)} runs failed. Their logs:",
                *(job.log for job in failed),
                sep="\n  ",
                file=sys.stderr,
            )
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    with plain_errors():
        main()
