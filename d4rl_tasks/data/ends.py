"""Where a log's episodes end, and which of those ends are terminals."""

from typing import NamedTuple

import numpy as np

from d4rl_tasks.data.arrays import Log
from d4rl_tasks.errors import UserError


class Ends(NamedTuple):
    terminals: np.ndarray  # the future is worth 0
    last: np.ndarray  # the next row belongs to another episode
    stride: int | None  # row i + stride is the step after row i; None if the rows are in no order
    counted: np.ndarray | None = None  # the ends that rest only on counting to the horizon


def count_timeouts(ends: np.ndarray, horizon: int, as_d4rl: bool = False) -> np.ndarray:
    """Find timeouts by counting steps. After a terminal, `d4rl.qlearning_dataset` counts from 1 instead of 0."""
    timeouts = np.zeros_like(ends)
    start = 0
    for end in (*np.flatnonzero(ends), len(ends) - 1):
        timeouts[start + horizon - 1 : end + 1 : horizon] = True
        start = end if as_d4rl and not timeouts[end] else end + 1
    return timeouts


def official_ends(log: Log, horizon: int) -> Ends:
    """As `d4rl.qlearning_dataset`, on which the published scores rest: a timeout wins over a terminal."""
    if "terminals" not in log.flags:
        raise UserError("it has no 'terminals' array, so it is not one of D4RL's files")
    terminals = log.flags["terminals"]
    timeouts = log.flags["timeouts"] if "timeouts" in log.flags else count_timeouts(terminals, horizon, as_d4rl=True)
    return Ends(terminals & ~timeouts, terminals | timeouts, stride=1)


def _stride(log: Log, next_states: np.ndarray, ended: np.ndarray) -> int | None:
    """The distance at which most rows' next states come up as states: 1, or the number of interleaved envs."""
    rows = np.flatnonzero(~ended[:-1])
    rows = rows[:: len(rows) // 64 + 1]
    if not len(rows):
        return log.envs
    strides = np.arange(1, 4097)
    hits = np.zeros(len(strides))
    for row in rows:
        matches = (log.observations[row + 1 : row + 1 + len(strides)] == next_states[row]).all(axis=1)
        hits[: len(matches)] += matches
    best = log.envs if log.envs <= len(strides) and hits[log.envs - 1] > len(rows) / 2 else int(strides[hits.argmax()])
    return best if hits.max() > len(rows) / 2 else None


def user_ends(log: Log, horizon: int | None) -> Ends:
    """Read each flag as the tools that write it mean it. docs/data-files.md has the rules."""
    flags, never = log.flags, np.zeros(len(log.rewards), bool)
    terminals, timeouts = flags.get("terminals", never), flags.get("timeouts", never)
    if "episode_terminals" in flags and log.envs == 1:  # d3rlpy's buffer flags the last two rows of a terminated episode
        marked = flags["episode_terminals"]
        terminals = terminals & (marked | ~np.append((terminals & marked)[1:], False))
    last = terminals | timeouts
    for role in ("terminated", "dones", "episode_terminals"):
        last = last | flags.get(role, never)
    if flags.keys() & {"terminals", "terminated", "dones"} == set():  # the masks are all that there is
        last = last | ~flags["masks"]

    stride: int | None = log.envs
    if log.next_observations is not None and (stride := _stride(log, log.next_observations, last)):
        last[:-stride] |= (log.next_observations[:-stride] != log.observations[stride:]).any(axis=1)
    counted = None
    if not flags.keys() & {"timeouts", "episode_terminals"} and not ("masks" in flags and "terminals" in flags):
        if horizon and stride:
            timeouts = np.zeros_like(never)
            for env in range(min(stride, len(last))):
                timeouts[env::stride] = count_timeouts(last[env::stride], horizon)
            counted, last = timeouts & ~last, last | timeouts
        elif log.next_observations is None and "dones" not in flags and not last.all():
            raise UserError(
                "cannot tell where episodes end: there is no 'timeouts', no 'next_observations' and no known horizon. "
                "Add 'timeouts', true at the last row of each episode that was cut short (all false if none was)"
            )
        elif log.next_observations is None:
            counted = never

    if "masks" in flags or "terminated" in flags:
        terminals = flags.get("terminated", never) | ~flags.get("masks", ~never)
    elif "terminals" not in flags:
        terminals = flags["dones"] & ~timeouts
    elif terminals[timeouts].all():  # set at every timeout, it marks ends of both kinds
        terminals = terminals & ~timeouts
    return Ends(terminals, last, stride, counted)
