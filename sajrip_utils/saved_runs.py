"""Using a stored run without training it: its policy, its data, and --eval-only."""

from pathlib import Path
from typing import Any

from d4rl_tasks import Spaces, Task, UserError, load_task
from d4rl_tasks.tasks import Simulator, normalize
from sajrip_utils import checkpoints, evaluation, flags, folders, recipes, results, video
from sajrip_utils.protocols import Args, Checkpoint, MakePolicy
from sajrip_utils.units import Units


def load_policy(run_dir: Path, cls: type[Args], make_policy: MakePolicy) -> tuple[Any, Checkpoint]:
    """The policy of a run's checkpoint, on the CPU, and the checkpoint. `cls` is a script's Args."""
    saved = checkpoints.read(run_dir)
    args = recipes.as_stored(cls, saved)
    policy: Any = make_policy(Units(Spaces(**saved["spaces"]), args.normalize), args)
    folders.check_actor(run_dir, saved, policy.actor.kind)
    try:
        policy.load_state_dict(saved["networks"]["policy"])
    except RuntimeError as error:
        raise UserError(f"the policy in {run_dir} does not fit this script's; was the script changed?\n{error}") from None
    return policy.eval(), saved


def load_data(saved: Checkpoint, dataset_path: Path | None = None) -> Task:
    """The task that a checkpoint was trained on. `dataset_path` is for data that has moved since."""
    args, data = saved["args"], saved["data"]
    task = load_task(args["env_id"], dataset_path or (args["dataset_path"] and Path(data["path"])), args["original_d4rl"])
    if task.data["sha256"] != data["sha256"] and task.data["transitions_sha256"] != data["transitions_sha256"]:
        raise UserError(f"{task.data['path']} does not hold the data that the run was trained on")
    return task


def evaluate_saved(args: Args, make_policy: MakePolicy) -> float:
    """--eval-only: print and return a checkpoint's mean return. It needs no dataset, and writes nothing but a video."""
    given = flags.checked(type(args), recipes.given(args))
    if not given.get("run_dir"):
        raise UserError("--eval-only needs the --run-dir of a run")
    run_dir = given["run_dir"].expanduser()
    policy, saved = load_policy(run_dir, type(args), make_policy)
    args, step = recipes.as_stored(type(args), saved, **given), saved["step"]
    simulator, reference = saved["simulator"] and Simulator(**saved["simulator"]), saved["reference"]
    if simulator is None:
        raise UserError(f"{run_dir} was trained without a simulator, so there is nothing to evaluate it in")
    if args.env_id != simulator.env_id:
        raise UserError(f"{run_dir} was trained on --env-id {simulator.env_id}, and is evaluated only there")
    if args.capture_video:
        with video.open_camera(simulator) as camera:
            video.record(policy, camera, run_dir, args, step)
    episodic_return = evaluation.mean_return(policy, simulator, args.eval_episodes, args.seed, step, args.max_episode_steps)
    score = results.describe(episodic_return, normalize(episodic_return, reference))
    print(f"{simulator.env_id} after {step:,} updates, over {args.eval_episodes} episodes: {score}")
    return episodic_return
