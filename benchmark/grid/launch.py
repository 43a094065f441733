"""What run_all.sh does: fetch the data, hand the unfinished runs to xargs or Slurm, write the report, list the failures."""

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmark import report
from benchmark.grid import workers
from benchmark.grid.jobs import Job, select
from d4rl_tasks import UserError, load_task, plain_errors
from sajrip_utils import devices


def with_data(jobs: list[Job]) -> list[Job]:
    """Fetch and check each task once. The jobs whose data or env cannot be had are left out, with the reason in their logs."""
    errors: dict[str, str | None] = {}
    for job in jobs:
        task = job.args.env_id
        if task not in errors:
            try:
                load_task(task, job.args.dataset_path, job.args.original_d4rl)
                errors[task] = None
            except Exception as error:  # a user's env may raise anything
                errors[task] = f"error: {error}" if isinstance(error, UserError) else f"error: {task} raised {error!r}"
                print(errors[task], file=sys.stderr)
        job.log.parent.mkdir(parents=True, exist_ok=True)
        if errors[task]:
            with job.log.open("a", encoding="utf-8") as log:
                print(errors[task], file=log)
    return [job for job in jobs if not errors[job.args.env_id]]


def main(environ: Mapping[str, str], extra_flags: list[str]) -> int:
    """Returns the exit status."""
    env = {name: value for name, value in environ.items() if value}
    runs_dir = Path(env.get("RUNS_DIR", "runs/grid")).expanduser().absolute()
    if not env.get("WORKERS", "1").isdecimal() or int(env.get("WORKERS", "1")) < 1:
        raise UserError(f"WORKERS must be a whole number above 0, not {env['WORKERS']!r}")
    at_once = int(env["WORKERS"]) if "WORKERS" in env else None
    jobs = select(env, extra_flags, runs_dir)
    left = [job for job in jobs if not job.is_finished()]
    print(f"{len(left)} of {len(jobs)} runs left", file=sys.stderr)
    if env.get("DRY_RUN", "0") != "0":
        sys.stdout.writelines(f"{job.command}\n" for job in left)
        return 0

    on_slurm = env.get("SLURM", "0") != "0"  # a login node's GPU says nothing of the jobs'
    on_gpus = bool(left) and not on_slurm and devices.choose(jobs[0].args.cuda).type == "cuda"
    if (ready := with_data(left)) and on_slurm:
        workers.run_on_slurm(ready, at_once, runs_dir, shlex.split(env.get("SBATCH_ARGS", "")))
    elif ready:
        workers.run_here(ready, at_once, on_gpus)
    failed = [job for job in left if not job.is_finished()]
    try:
        if len(failed) < len(jobs):
            report.write(runs_dir, Path(env.get("REPORT_DIR", "report")).expanduser())
    finally:
        workers.list_failures(jobs, failed)
    return 1 if failed else 0


if __name__ == "__main__":
    with plain_errors():
        sys.exit(main(os.environ, sys.argv[1:]))
