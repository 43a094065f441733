"""The return that a dataset's own episodes earned, on the terms of an evaluation episode."""

import numpy as np

from d4rl_tasks.data.catalog import Entry
from d4rl_tasks.data.transitions import Steps

ANTMAZE_CELL = 4.0


def _success_rate(steps: Steps) -> float | None:
    """An antmaze episode ends at its first reward. The logs go on, with a terminal for each step spent at the goal."""
    log, terminals = steps.log, steps.ends.terminals
    moved = np.linalg.norm(np.diff(log.observations[:, :2], axis=0, append=np.inf), axis=1) > ANTMAZE_CELL
    last = np.flatnonzero(steps.ends.last & (~terminals | moved) | log.flags.get("timeouts", False))
    reached = np.diff(np.cumsum(terminals | (log.rewards > 0))[last], prepend=0) > 0
    return float(reached.mean()) if len(last) else None


def mean_return(steps: Steps, entry: Entry | None) -> float | None:
    """The mean over the log's finished episodes; None if it has none, or its rows are in no order."""
    last, stride = steps.ends.last, steps.ends.stride
    if stride is None:
        return None
    if entry and entry.family == "antmaze" and stride == 1:
        return _success_rate(steps)
    if entry and entry.family == "maze2d":  # one long drive, taken in stretches as long as an evaluation episode
        last = (np.arange(len(last)) // stride + 1) % entry.horizon == 0
    rewards = np.where(steps.usable, steps.log.rewards, 0) if steps.dropped else steps.log.rewards
    total = 0.0
    for env in range(stride):
        if len(ends := np.flatnonzero(last[env::stride])):
            total += rewards[env::stride][: ends[-1] + 1].sum(dtype=np.float64)
    episodes = int((last & steps.usable).sum())
    return float(total / episodes) if episodes else None
