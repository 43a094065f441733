"""From a log of steps to (s, a, r, s', done): episode ends, next states and action bounds."""

from typing import NamedTuple

import numpy as np

from d4rl_tasks.data.arrays import TERMINAL_KEYS, TIMEOUT_KEYS, first_row
from d4rl_tasks.errors import UserError


class Transitions(NamedTuple):
    """float32 arrays, a row per transition."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray


def count_timeouts(terminals: np.ndarray, horizon: int, as_d4rl: bool) -> np.ndarray:
    """Find timeouts by counting steps. After a terminal, `d4rl.qlearning_dataset` counts from 1 instead of 0."""
    timeouts = np.zeros_like(terminals)
    start = 0
    for end in (*np.flatnonzero(terminals), len(terminals) - 1):
        timeouts[start + horizon - 1 : end + 1 : horizon] = True
        start = end if as_d4rl and not timeouts[end] else end + 1
    return timeouts


def episode_ends(arrays: dict[str, np.ndarray], horizon: int | None, as_d4rl: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows at which an episode terminated, and those at which one was cut short. No row is both."""
    terminals = next(arrays[key] for key in TERMINAL_KEYS if key in arrays)
    timeouts = next((arrays[key] for key in TIMEOUT_KEYS if key in arrays), None)
    if timeouts is None:
        if "episode_terminals" in arrays:  # d3rlpy marks ends of both kinds
            timeouts = arrays["episode_terminals"] & ~terminals
        elif "next_observations" in arrays:
            timeouts = count_timeouts(terminals, horizon, as_d4rl=False) if horizon else np.zeros_like(terminals)
            if not _in_order(arrays, terminals | timeouts):  # counting means nothing, and the next states need none
                timeouts[:] = False
        elif horizon:
            timeouts = count_timeouts(terminals, horizon, as_d4rl)
        else:
            raise UserError(
                "cannot tell where episodes end: there is no 'timeouts', no 'next_observations' and no known horizon. "
                "Add 'timeouts', true at the last row of each episode that was cut short (all false if none was)"
            )
    if "dones" in arrays and "dones" != next(key for key in TERMINAL_KEYS if key in arrays):
        timeouts = timeouts | (arrays["dones"] & ~terminals)  # beside true terminals, 'dones' marks ends of both kinds
    return terminals & ~timeouts, timeouts


def _in_order(arrays: dict[str, np.ndarray], ends: np.ndarray) -> bool:
    """Whether each row within an episode starts where the one before it led."""
    if "next_observations" not in arrays:
        return True
    return bool(((arrays["next_observations"][:-1] == arrays["observations"][1:]).all(axis=1) | ends[:-1]).all())


def mean_return(arrays: dict[str, np.ndarray], ends: np.ndarray) -> float | None:
    """The mean return of the log's finished episodes; None if it has none, or its rows are shuffled."""
    if not ends.any() or not _in_order(arrays, ends):
        return None
    return float(arrays["rewards"][: np.flatnonzero(ends)[-1] + 1].sum(dtype=np.float64) / ends.sum())


def to_transitions(arrays: dict[str, np.ndarray], terminals: np.ndarray, timeouts: np.ndarray) -> Transitions:
    """Pair each row with its next state. Empties `arrays` on the way, so that no array is held twice for long."""
    rows: slice | np.ndarray = slice(None)
    if "next_observations" in arrays:
        next_observations = arrays.pop("next_observations")
    else:  # as d4rl.qlearning_dataset: the last row, and the last of each episode cut short, have no next state
        rows = np.flatnonzero(~timeouts[:-1])
        if not len(rows):
            raise UserError("no row has a next state: every row is the last of its episode. Add 'next_observations'")
        next_observations = arrays["observations"][rows + 1]
    observations, actions, rewards = (arrays.pop(key)[rows] for key in ("observations", "actions", "rewards"))
    return Transitions(observations, actions, rewards, next_observations, terminals[rows].astype(np.float32))


def check_sizes(arrays: dict[str, np.ndarray], state_dim: int, action_dim: int, env_id: str) -> None:
    for key, size in (("observations", state_dim), ("actions", action_dim), ("next_observations", state_dim)):
        if key in arrays and arrays[key].shape[1] != size:
            raise UserError(f"'{key}' has {arrays[key].shape[1]} columns, but --env-id {env_id} needs {size}")


def clip_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> int:
    """Clip in place, as the simulator would have, and count the values changed. Refuse what clipping cannot mend."""
    if actions.min() >= 0 and actions.max() > 0 and (actions == np.rint(actions)).all():
        raise UserError("'actions' holds only whole numbers from 0 up: discrete actions are not supported")
    outside = int(np.count_nonzero((actions < low) | (actions > high)))
    if outside:
        width = high - low
        far = (actions < low - width / 4) | (actions > high + width / 4)
        bad = (far & (far.mean(axis=0) > 0.05)) | (actions < low - 2 * width) | (actions > high + 2 * width)
        if bad.any():
            row = first_row(bad)
            column = int(bad[row].argmax())
            raise UserError(
                f"'actions' row {row}, column {column} is {actions[row, column]:g}, far outside the task's bounds "
                f"[{low[column]:g}, {high[column]:g}]. Are the actions in other units?"
            )
        actions.clip(low, high, out=actions)
    return outside
