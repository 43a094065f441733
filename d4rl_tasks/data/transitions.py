"""From a log of steps to (s, a, r, s', done)."""

from typing import NamedTuple

import numpy as np

from d4rl_tasks.data import filler
from d4rl_tasks.data.arrays import Log
from d4rl_tasks.data.ends import Ends, official_ends, user_ends
from d4rl_tasks.data.order import check_order
from d4rl_tasks.errors import UserError


class Transitions(NamedTuple):
    """float32 arrays, a row per transition."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray


class Steps(NamedTuple):
    """A log, and what has been worked out about its rows."""

    log: Log
    ends: Ends
    usable: np.ndarray  # the row is data
    kept: np.ndarray  # the row is a transition
    dropped: dict[str, int]  # the rows that are not data, by cause


def official_steps(log: Log, horizon: int) -> Steps:
    """As `d4rl.qlearning_dataset`: it ignores 'next_observations', and drops the timeouts and the last row."""
    log.next_observations = None
    ends = official_ends(log, horizon)
    kept = ends.terminals | ~ends.last
    kept[-1] = False
    return Steps(log, ends, np.ones_like(kept), kept, {})


def _cut(log: Log, rows: slice) -> None:
    log.observations, log.actions, log.rewards = log.observations[rows], log.actions[rows], log.rewards[rows]
    log.next_observations = None if log.next_observations is None else log.next_observations[rows]
    log.flags = {role: flag[rows] for role, flag in log.flags.items()}


def _not_data(log: Log, ends: Ends) -> dict[str, np.ndarray]:
    coded = filler.sentinel_rows(log.observations, "observations") | filler.sentinel_rows(log.actions, "actions")
    coded |= filler.sentinel_rows(log.rewards[:, None], "rewards", exempt=ends.terminals)  # where it is a penalty
    if log.next_observations is not None:
        coded |= filler.sentinel_rows(log.next_observations, "observations") & ~ends.terminals
    zero = filler.lost_observations(log, ends, ~coded) & ~coded
    return {"sentinel": coded, "all-zero": zero, "autoreset": filler.autoreset_rows(log, ends) & ~coded & ~zero}


def user_steps(log: Log, horizon: int | None) -> Steps:
    """Keep every row that is data and has a next state or needs none."""
    stored_rows = len(log.rewards)
    if not log.as_is:
        _cut(log, slice(filler.written_rows(log)))
    ends = user_ends(log, horizon)
    causes = {} if log.as_is else _not_data(log, ends)
    usable = np.ones_like(ends.last)
    for rows in causes.values():
        usable &= ~rows
    kept = usable
    if log.next_observations is None:
        paired = usable & ~ends.last & np.append(usable[log.envs :], np.zeros(log.envs, bool))
        if not log.as_is:
            check_order(log, ends._replace(last=~paired))
        kept = paired | (usable & ends.terminals)
    dropped = {"unwritten": stored_rows - len(log.rewards)} | {cause: int(rows.sum()) for cause, rows in causes.items()}
    return Steps(log, ends, usable, kept, {cause: count for cause, count in dropped.items() if count})


def to_transitions(steps: Steps) -> Transitions:
    """Pair each kept row with its next state. Cuts the log down on the way, so that no array is held twice for long."""
    log = steps.log
    if not steps.kept.any():
        raise UserError("no row has a next state: every row is the last of its episode. Add 'next_observations'")
    rows = slice(None) if steps.kept.all() else np.flatnonzero(steps.kept)
    if log.next_observations is None:
        following = np.flatnonzero(steps.kept) + log.envs
        following[following >= len(steps.kept)] -= log.envs  # a terminal's next state is never used, but must be a state
        if steps.dropped:
            following[~steps.usable[following]] -= log.envs
        log.next_observations = log.observations[following]
    else:
        log.next_observations = log.next_observations[rows]
    log.observations = log.observations[rows]
    log.actions = log.actions[rows]
    terminals = steps.ends.terminals[rows].astype(np.float32)
    return Transitions(log.observations, log.actions, log.rewards[rows], log.next_observations, terminals)
