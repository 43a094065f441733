"""From a file's arrays to a log: the names in use, and the types, shapes and values that each may have."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from d4rl_tasks import machine
from d4rl_tasks.data.stored import Stored
from d4rl_tasks.errors import UserError

# The spellings of each role, in any case. Of several in one file the first is read, except that flags add up.
NAMES = {
    "observations": "observations observation obs states state",
    "next_observations": "next_observations next_observation next_obs obs_next new_obs obs2 next_states next_state",
    "actions": "actions action acts act",
    "rewards": "rewards reward rews rew",
    "terminated": "terminated terminations termination terminateds",
    "terminals": "terminals terminal",
    "dones": "dones done dones_float",
    "masks": "masks not_dones not_done",
    "timeouts": "timeouts timeout time_outs truncated truncations truncation truncateds infos/timelimit.truncated",
    "episode_terminals": "episode_terminals",
    "episode_starts": "episode_starts episode_start",
    "episode_ids": "episode_ids episode_id episode_index episode_idx episodes episode eps_id traj_id trajectory_id",
}
ROLES = {name: role for role, names in NAMES.items() for name in names.split()}
VECTORS = ("observations", "next_observations", "actions")
REQUIRED = (("observations",), ("actions",), ("rewards",), ("terminals", "terminated", "dones", "masks"))
ABOUT_NEXT_STATES = r"(next|new).*(obs|state)|(obs|state).*(next|prime|tp1)|^s_?(next|prime|2)$|^next_?s$"
ABOUT_ENDS = (
    r"done|(?<!de)termin|trunc|time_?(out|limit)|^valids$|^discounts?$|(^|_)(ends?|resets?|last|first)$|"
    r"^(ep|traj|path)\w*(end|start|len|bound)"
)
AS_IS = "If the data is right as it is, add `as_is=True` to the file's arrays (from a table: --as-is)"


@dataclass
class Log:
    """Finite float32 arrays and boolean flags, a row for each step."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    flags: dict[str, np.ndarray]  # by their roles in NAMES; `episode_terminals` also holds the ends that ids and starts give
    next_observations: np.ndarray | None = None
    envs: int = 1  # row i + envs is the same env's next step
    as_is: bool = False  # the rows are vouched for: no guess is made about them
    in_order: bool = False  # they were sorted by time, so they are not shuffled
    columns: dict[str, list[str]] | None = None


def _roles(stored: Mapping[str, Stored]) -> dict[str, str]:
    """The role of each key that is read."""
    spelled = {key.lower(): key for key in stored}
    roles: dict[str, str] = {}
    for name, role in ROLES.items():
        if name in spelled and not (role in (*VECTORS, "rewards") and role in roles.values()):
            roles[spelled[name]] = role
    for needed in REQUIRED:
        if not set(needed) & set(roles.values()):
            held = [f"{key} {array.shape}" for key, array in stored.items()]
            raise UserError(
                f"no {' or '.join(map(repr, needed))} array at the top level, in any usual spelling. "
                f"The file has: {', '.join(held[:24]) or 'no arrays'}{' and more' if held[24:] else ''}"
            )
    steps = stored[next(iter(roles))].shape[:1]
    roles = {key: role for key, role in roles.items() if role != "episode_ids" or stored[key].shape[:1] == steps}
    for key, (shape, _, _) in stored.items():
        if key.lower() in ROLES or "/" in key or not shape:
            continue
        if re.search(ABOUT_NEXT_STATES, key.lower()):
            unread = "next_observations" not in roles.values() and "'next_observations'"
        else:
            adds_to_the_flags = shape in (steps, (*steps, 1)) or "timeouts" not in roles.values()
            unread = bool(re.search(ABOUT_ENDS, key.lower())) and adds_to_the_flags and "'terminated' or 'truncated'"
        if unread:
            raise UserError(
                f"'{key}' {shape} seems to say how steps follow each other, but is not a name that is read. "
                f"Save it as {unread}, with a row for each step, or leave it out"
            )
    return roles


def check_headers(stored: Mapping[str, Stored]) -> tuple[dict[str, str], tuple[int, ...]]:
    """Refuse all that can be refused without reading the data. Gives each key's role, and (steps,) or (steps, envs)."""
    roles = _roles(stored)
    first = next(iter(roles))
    states = stored[first].shape
    rewards = next(stored[key].shape for key, role in roles.items() if role == "rewards")
    steps = states[:2] if len(states) == 3 and (rewards[1:2] or (1,)) == states[1:2] else states[:1]
    for key, role in roles.items():
        shape, dtype, _ = stored[key]
        if dtype.hasobject:
            raise UserError(f"'{key}' holds pickled or ragged objects, which are never loaded; save it as a numeric array")
        if dtype.kind not in "biuf" and role != "episode_ids":
            raise UserError(f"'{key}' has type {dtype}, not numbers")
        if shape and steps and shape[0] != steps[0]:
            raise UserError(f"'{key}' has {shape[0]:,} rows, but '{first}' has {steps[0]:,}")
        size = shape[len(steps) :]
        fits = len(size) < 2 and 0 not in size if role in VECTORS else size in ((), (1,))
        if not shape or not fits or math.prod(shape[: len(steps)]) != math.prod(steps):
            expected = "(rows, size) or (steps, envs, size)" if role in VECTORS else "(rows,) or (steps, envs)"
            raise UserError(f"'{key}' has shape {shape}; expected {expected}, with the same steps and envs in every array")
        if role == "actions" and dtype.kind != "f":
            raise UserError(f"'{key}' has type {dtype}: discrete actions are not supported. Save set points as floats")
    if 0 in steps:
        raise UserError(f"'{first}' has no rows")
    # At the peak we hold every array as float32, the next states, and the largest array once more as it is stored.
    needed = 4 * (sum(math.prod(stored[key].shape) for key in roles) + math.prod(states))
    needed += max(math.prod(stored[key].shape) * stored[key].dtype.itemsize for key in roles)
    if not machine.has_room(needed):
        raise UserError(
            f"'{first}' has {math.prod(steps):,} rows, which need {needed / 1e9:,.1f} GB to load; "
            f"{machine.free_memory() / 1e9:,.1f} GB is free"
        )
    return roles, steps


def first_row(bad: np.ndarray) -> int:
    """The first row in which the mask is set."""
    return int(np.unravel_index(bad.argmax(), bad.shape)[0])


def _numbers(key: str, stored: Stored, shape: tuple[int, ...], is_flag: bool = False) -> np.ndarray:
    with np.errstate(over="ignore"):  # too large for float32 becomes infinity, refused below
        array = np.ascontiguousarray(stored.read(), np.float32).reshape(shape)
    good = (array == 0) | (array == 1) if is_flag else np.isfinite(array)
    if not good.all():
        expected = "0 or 1" if is_flag else "a finite float32 number"
        raise UserError(f"'{key}' row {first_row(~good)} holds {array.flat[good.argmin()]:g}, not {expected}")
    return array.astype(bool) if is_flag else array


def _is_set(stored: Mapping[str, Stored], key: str) -> bool:
    return key in stored and stored[key].dtype.kind in "biuf" and bool(stored[key].read().all())


def read_log(stored: Mapping[str, Stored]) -> Log:
    """The arrays that have a role. (steps, envs, size) becomes (steps x envs, size)."""
    roles, steps = check_headers(stored)
    if _is_set(stored, "discrete_action"):  # d3rlpy 1.x
        raise UserError("'discrete_action' is set: discrete actions are not supported")
    rows, envs = math.prod(steps), math.prod(steps[1:])
    arrays: dict[str, np.ndarray] = {}
    flags: dict[str, np.ndarray] = {}
    for key, role in roles.items():
        if role in (*VECTORS, "rewards"):
            arrays[role] = _numbers(key, stored[key], (rows, -1) if role in VECTORS else (rows,))
            continue
        if role == "episode_ids":
            ids = stored[key].read().reshape(rows)
            role, flag = "episode_terminals", np.append(ids[envs:] != ids[:-envs], np.ones(envs, bool))
        else:
            flag = _numbers(key, stored[key], (rows,), is_flag=True)
        if role == "episode_starts":
            role, flag = "episode_terminals", np.append(flag[envs:], np.zeros(envs, bool))
        flags[role] = flag | flags.get(role, False)
    log = Log(arrays["observations"], arrays["actions"], arrays["rewards"], flags, arrays.get("next_observations"), envs)
    log.as_is, log.in_order = _is_set(stored, "as_is"), _is_set(stored, "in_order")
    if log.next_observations is not None and log.next_observations.shape != log.observations.shape:
        raise UserError(f"the next states have {log.next_observations.shape[1]} columns, the states {log.observations.shape[1]}")
    if "observation_names" in stored and "action_names" in stored:
        names = {f"{part}s": np.ravel(stored[f"{part}_names"].read()) for part in ("observation", "action")}
        if any(len(names[role]) != arrays[role].shape[1] for role in names):
            raise UserError("'observation_names' and 'action_names' must hold one name for each column")
        log.columns = {
            role: [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names[role]] for role in names
        }
    return log
