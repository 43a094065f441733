"""Where each setting comes from: a flag that is given, or else the checkpoint, or else the recipe."""

import dataclasses
import sys
import weakref
from typing import Any

from d4rl_tasks import Task, UserError, is_d4rl, load_task
from sajrip_utils import checkpoints, devices, flags, settings
from sajrip_utils.protocols import Args, Checkpoint

# Not the paper's: the defaults of --recipe tuned. `schedule` sets those that are None.
TUNED: dict[str, Any] = {
    **{"normalize": True, "layer_norm": True, "adaptive_q": True, "deterministic": True},
    **{"energy_weight": 300.0, "log_alpha": 0.0, "discriminator_shrink": 4},
    **{"policy_beta1": 0.9, "batch_size": 256, "num_smooth_states": 0},
    **dict.fromkeys(["total_timesteps", "warm_start_steps", "eval_frequency", "hidden_sizes", "policy_lr", "q_lr", "tau"]),
}
AGREE_IN_PART, AGREE_WELL = 0.5, 0.6  # from these values of the critics' agreement, Q moves the actor, and picks its actions

# By the id of an Args, so that vars(args) holds only flags.
_passed: dict[int, set[str]] = {}
_defaulted: dict[int, dict[str, Any]] = {}


def notes_what_is_given[T](cls: type[T]) -> type[T]:
    """Let `fill_in` tell `Args(batch_size=512)` from `Args()`."""

    def new(cls: type[T], *positional: Any, **given: Any) -> T:
        args = object.__new__(cls)
        _passed[id(args)] = {*given, *[field.name for field in dataclasses.fields(cls)][: len(positional)]}  # type: ignore[arg-type]
        for table in (_passed, _defaulted):
            weakref.finalize(args, table.pop, id(args), None)
        return args

    cls.__new__ = staticmethod(new)  # type: ignore[assignment]
    return cls


def fill_in(args: Any, **recipes: dict[str, Any]) -> None:
    """Choose the recipe if none is given, and set each flag that is not given to that recipe's default."""
    passed = {name for name in _passed[id(args)] if getattr(args, name, None) is not None}
    args.recipe = args.recipe or ("paper" if is_d4rl(args.env_id) else "tuned")
    vars(args).update({name: value for name, value in recipes.get(args.recipe, {}).items() if name not in passed})
    _defaulted[id(args)] = {name: value for name, value in vars(args).items() if name not in passed}


def given(args: Args) -> dict[str, Any]:
    """The flags that were passed to the constructor, or assigned since."""
    defaulted = _defaulted.get(id(args), {})
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
    return {name: value for name, value in values.items() if name not in defaulted or defaulted[name] != value}


def as_stored[A: Args](cls: type[A], saved: Checkpoint, **changes: Any) -> A:
    """The Args of a stored run."""
    names = {field.name for field in dataclasses.fields(cls) if field.init} - settings.OF_THE_COMMAND
    stored = {name: value for name, value in saved["args"].items() if name in names}
    stored["dataset_path"] = stored["dataset_path"] and saved["data"]["path"]  # which holds in any working directory
    return cls(**flags.checked(cls, stored | changes))


def prepare[A: Args](args: A) -> tuple[A, Task]:
    """Check the flags and load the data. The Args returned has every setting that the run will use."""
    cls = type(args)
    chosen = flags.checked(cls, {name: value for name, value in given(args).items() if value is not None or name != "recipe"})
    saved = checkpoints.read_if_begun(chosen["run_dir"].expanduser() if chosen.get("run_dir") else None)
    args = as_stored(cls, saved, **chosen) if saved else cls(**chosen)
    if args.mirrored_noise and (args.num_smooth_states == 0 or args.num_smooth_states % 2):
        raise UserError("--mirrored-noise draws pairs, so --num-smooth-states must be even and at least 2")
    if args.adaptive_q and not args.energy_weight:
        raise UserError("--adaptive-q acts through the energy score, so --energy-weight must be above 0")
    print(f"recipe: {args.recipe}" + ("" if args.recipe == "paper" else " (not the paper's settings)"), file=sys.stderr)
    task = load_task(args.env_id, args.dataset_path, args.original_d4rl)
    fit_to_log(args, task)
    devices.check_memory(args, task)
    return args, task


def schedule(task: Task) -> dict[str, Any]:
    """The tuned recipe's settings that follow the log's rows and columns. docs/tuned.md gives the reason for each."""
    rows, actions = task.transitions.actions.shape
    columns = task.spaces.state_dim + actions
    is_small, is_dense = columns <= 12, rows >= 500 * columns**2
    period = 600 if is_small and not is_dense else 50 * round(min(12, max(6, 0.45 * rows**0.25)))
    return {
        "total_timesteps": 20 * period,
        "warm_start_steps": (3 if is_dense else 8) * period,
        "eval_frequency": period,
        "hidden_sizes": (128, 128) if is_small else (256, 256),
        "tau": 0.03 if is_small and is_dense else 0.005,
        "q_lr": (5e-4 if is_small else 1e-3) if is_dense else 3e-4,
        "policy_lr": round(min(1e-3, max(3e-4, 8e-3 / actions)), 5),
    }


def fit_to_log(args: Args, task: Task) -> None:
    """Set what the recipe has left to the size of the log."""
    vars(args).update({name: value for name, value in schedule(task).items() if vars(args)[name] is None})


def steps_to_weigh_critics(args: Args) -> range:
    """Every 100th update, until 12,000 after the warm start. Later the agreement can sink although the critics stay good."""
    return range(100, args.warm_start_steps + 12_001, 100)
