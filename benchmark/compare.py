"""Train the tuned recipe beside d3rlpy's TD3+BC and IQL, and write a table and the curves of score against CPU time.

python -m benchmark.compare pendulum-random-generated hopper-medium-v2=hopper.hdf5 --best pendulum-random-generated -150

All get the same transitions, simulator and evaluation episodes, and one thread each. Run it again to go on after a stop.
"""

import importlib.util
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

import sajrip_continuous
from benchmark import report
from benchmark.baselines import peers
from benchmark.grid import workers
from benchmark.grid.jobs import Job, flags_for
from benchmark.reporting import comparison, scores
from d4rl_tasks import UserError, load_task, plain_errors
from d4rl_tasks.files import folder_name
from sajrip_utils import flags, recipes

EVALUATIONS = 20  # as many as the tuned recipe makes
INSTALL = "pip install --no-deps d3rlpy==2.8.1 && pip install gym structlog colorama dataclasses-json scikit-learn click"


@dataclass
class Args:
    tasks: tyro.conf.Positional[list[str]]
    """each an id that has data, or ID=FILE"""
    methods: tuple[Literal["tuned", "td3bc", "iql"], ...] = ("tuned", "td3bc", "iql")
    """what to train and report"""
    seeds: tuple[int, ...] = (0, 1, 2)
    """a run of each method on each task for each of these"""
    best: dict[str, float] = field(default_factory=dict)
    """pairs of an id without D4RL's score and the best return known on it, which scores 100; the log's own return scores 0"""
    updates: flags.Count | None = None
    """of the tuned recipe, a multiple of 20; None is its default, which follows the size of the log"""
    peer_updates: flags.Count = 16_000
    """of TD3+BC and IQL, a multiple of 20"""
    eval_episodes: flags.Size = 10
    """episodes in each of a run's 20 evaluations"""
    runs_dir: Path = Path("runs/compare")
    """each run goes to {method}/{task}/seed{n} under it"""
    output: Path = Path("report/compare")
    """where the tables and plots go"""
    workers: flags.Size | None = None
    """runs at a time; None is one for each core"""
    dry_run: bool = False
    """print the command of each run that is left, and run nothing"""


def job(args: Args, method: str, task: str, seed: int, ours: dict[str, Any]) -> Job:
    """`ours` is the tuned recipe's schedule on this task."""
    env_id, _, file = task.partition("=")
    folder = args.runs_dir.expanduser().absolute() / method / folder_name(title(task)) / f"seed{seed}"
    own: dict[str, Any] = {
        "env_id": env_id,
        "seed": seed,
        "exp_name": method,
        "run_dir": folder,
        "eval_episodes": args.eval_episodes,
    }
    own |= {"dataset_path": Path(file).expanduser().absolute()} if file else {}
    if method == comparison.OURS:
        made = Job.of_script(sajrip_continuous, flags_for(own | ours | {"recipe": "tuned", "cuda": False, "eval_workers": 0}))
    else:
        own |= {"total_timesteps": args.peer_updates, "eval_frequency": args.peer_updates // EVALUATIONS}
        argv = flags_for(own | {"episodes_every": ours["eval_frequency"]})
        made = Job(flags.parse(peers.Args, argv=argv), method, [sys.executable, "-m", peers.__name__, *argv], ("episodes_every",))
    made.words[:0] = ["env", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"]
    return made


def title(task: str) -> str:
    env_id, _, file = task.partition("=")
    return f"{env_id}={Path(file).name}" if file else env_id


def plan(args: Args) -> tuple[list[tuple[str, Job]], dict[str, comparison.Scale]]:
    """Check each task. Returns the runs, seed by seed, each with its task's title; and the scales of the tasks that have one."""
    if not (args.tasks and args.methods and args.seeds):
        raise UserError("name at least one task, one method and one seed")
    if len(set(map(title, args.tasks))) < len(args.tasks):
        raise UserError("two of the tasks have the same id and file name")
    if (args.updates or 0) % EVALUATIONS or args.peer_updates % EVALUATIONS:
        raise UserError(f"--updates and --peer-updates must be multiples of {EVALUATIONS}, the number of evaluations")
    if unknown := args.best.keys() - {task.partition("=")[0] for task in args.tasks}:
        raise UserError(f"--best names {min(unknown)}, which is not the id of one of the tasks")
    schedules = {}
    scales: dict[str, comparison.Scale] = {}
    for task in args.tasks:
        env_id, _, file = task.partition("=")
        loaded = load_task(env_id, Path(file) if file else None)
        if loaded.simulator is None:
            raise UserError(f"{env_id} has no simulator to compare the methods in")
        ours = schedules[task] = recipes.schedule(loaded)
        if args.updates:
            ours |= {"total_timesteps": args.updates, "eval_frequency": args.updates // EVALUATIONS}
            ours["warm_start_steps"] = min(ours["warm_start_steps"], args.updates // 10)
        scale = (loaded.data["episodic_return"], args.best[env_id]) if env_id in args.best else loaded.reference
        if scale and (scale[0] is None or not scale[0] < scale[1] < math.inf):
            raise UserError(f"--best {env_id} must be above the log's own mean return, which is {scale[0] or 'not known'}")
        scales |= {title(task): scale} if scale else {}
    choices = [(method, task, seed) for seed in args.seeds for task in args.tasks for method in args.methods]
    return [
        (title(task), job(args, method, task, seed, schedules[task])) for method, task, seed in dict.fromkeys(choices)
    ], scales


def write(finished: list[tuple[str, Job]], scales: dict[str, comparison.Scale], output: Path) -> None:
    cells: comparison.Cells = {}
    notes = []
    for task, done in finished:
        (run,) = scores.read_runs(done.args.run_dir)
        cell = cells.get(task, {}).get(done.args.exp_name)
        if run.problem or (cell and cell[0].script != run.script):
            notes.append(f"Left out {run.folder}: {run.problem or 'made by another script than the seeds before it'}.")
            continue
        cells.setdefault(task, {}).setdefault(done.args.exp_name, []).append(run)
        run.curve["cpu_seconds"] = run.result["cpu_seconds"] * run.curve.index / run.curve.index[-1]  # updates cost about alike
        if scores.OTHER_SCRIPT in run.marks:
            notes.append(f"{run.variant} on {task} was not trained by this checkout's script.")
        if run.result["args"].get("episodes_every") != getattr(done.args, "episodes_every", None):
            notes.append(
                f"{run.variant} on {task} played other episodes than the tuned recipe now does, from the same simulator."
            )
    if not cells:
        raise UserError(" ".join(notes))
    output.mkdir(parents=True, exist_ok=True)
    report.write_listing([run for row in cells.values() for cell in row.values() for run in cell], output / "runs.csv")
    comparison.write(cells, scales, list(dict.fromkeys(notes)), output)
    print(f"wrote {output / 'comparison.md'}")


def main(args: Args) -> int:
    """Returns the exit status."""
    planned, scales = plan(args)
    jobs = [each for _, each in planned]
    left = [each for each in jobs if not each.is_finished()]
    print(f"{len(left)} of {len(jobs)} runs left", file=sys.stderr)
    if args.dry_run:
        sys.stdout.writelines(f"{each.command}\n" for each in left)
        return 0
    if any(each.args.exp_name != comparison.OURS for each in left) and not importlib.util.find_spec("d3rlpy"):
        raise UserError(f"TD3+BC and IQL need d3rlpy, without the old Gymnasium that it asks for:\n{INSTALL}")
    for each in left:
        each.log.parent.mkdir(parents=True, exist_ok=True)
    if left:
        workers.run_here(left, args.workers, on_gpus=False)
    failed = [each for each in left if not each.is_finished()]
    workers.list_failures(jobs, failed)
    if finished := [(task, each) for task, each in planned if each not in failed]:
        write(finished, scales, args.output.expanduser())
    return 1 if failed else 0


if __name__ == "__main__":
    with plain_errors():
        sys.exit(main(flags.parse(Args, __doc__)))
