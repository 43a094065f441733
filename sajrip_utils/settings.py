"""Which flags and which code make a run the run it is, and which flags only say where and how fast it goes."""

import ast
import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sajrip_utils.flags import flag
from sajrip_utils.protocols import Agent, Args

# These belong to one command on one machine, so a resumed run does not take them from its checkpoint.
OF_THE_COMMAND = {"run_dir", "eval_only", "eval_workers", "capture_video", "track", "cuda", "compile", "cuda_graphs"}
# These may change when a run is resumed. The data is compared by its contents, so its file may move.
INCIDENTAL = OF_THE_COMMAND | {
    *("exp_name", "dataset_path", "total_timesteps", "max_episode_steps", "bfloat16_offsets"),
    *("wandb_project_name", "wandb_entity"),
}
# For each flag that format 1 lacks, the value that does what was done then.
NEWER_THAN_FORMAT_1 = {
    "recipe": "paper",
    "normalize": False,
    "reward_shift": 0.0,
    "hidden_sizes": [400, 300],
    "layer_norm": False,
    "discriminator_shrink": 1,
    "policy_beta1": 0.4,
    "energy_weight": 0.0,
    "adaptive_q": False,
    "deterministic": False,
    "max_episode_steps": 2**32 - 1,
}


def as_plain_values(args: Args) -> dict[str, Any]:
    """As they are stored, in JSON's types."""
    return {name: _plain(value) for name, value in dataclasses.asdict(args).items()}


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value


def completed(saved: dict[str, Any]) -> dict[str, Any]:
    """A stored run's flags, with those that are newer than the run."""
    return saved | {name: value for name, value in NEWER_THAN_FORMAT_1.items() if name not in saved}


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    saved, now = completed(saved), completed(now)
    names = [name for name in now if name not in INCIDENTAL and _plain(saved.get(name, now[name])) != _plain(now[name])]
    return [f"{flag(name)} {saved[name]} (now {now[name]})" for name in names]


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _describe(code: Any) -> str:
    if isinstance(code, CodeType):
        return repr((code.co_code, code.co_names, [_describe(constant) for constant in code.co_consts]))
    return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)


def script_hash(module: ModuleType) -> str:
    """Of a script's code, whatever its comments and layout. In a notebook, of the functions and classes defined there."""
    try:
        return _digest([ast.unparse(ast.parse(inspect.getsource(module)))])
    except (OSError, TypeError):
        own = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
        members = [member for value in own for member in (vars(value).values() if inspect.isclass(value) else [value])]
        return _digest(sorted({_describe(inspect.unwrap(member).__code__) for member in members if inspect.isfunction(member)}))


def combined(hashes: Iterable[str]) -> str | None:
    """One script's hash is itself. Code from several, such as a script and a subclass, has a hash of its own."""
    distinct = sorted(set(hashes))
    return _digest(distinct) if len(distinct) > 1 else next(iter(distinct), None)


def code_hashes(agent: Agent) -> set[str]:
    """Of the modules that define the agent's class and its base classes."""
    names = {cls.__module__ for cls in type(agent).__mro__[:-1]}
    return {script_hash(sys.modules[name]) for name in names if name in sys.modules}
