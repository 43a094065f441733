"""Evidence on whether each row leads to the next, for logs whose next states have to be inferred.

Each check looks at a sample of fixed size, is blind to the columns' units, and refuses only on positive evidence.
"""

import numpy as np

from d4rl_tasks.data.arrays import AS_IS, Log
from d4rl_tasks.data.ends import Ends
from d4rl_tasks.errors import UserError

SAMPLE = 1500  # rows
WINDOW = 20_000  # rows in a stretch that is searched for resets
MAX_COLUMNS = 48
ENV_COUNTS = (*range(2, 65), 80, 96, 100, 128, 200, 256, 500, 512, 1000, 1024, 2048, 4096)


def sample(rows: np.ndarray, size: int = SAMPLE) -> np.ndarray:
    return rows if len(rows) <= size else np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def _narrow(array: np.ndarray) -> np.ndarray:
    return array[:, :: array.shape[1] // MAX_COLUMNS + 1]


def _standard(array: np.ndarray) -> np.ndarray:
    centred = array - array.mean(axis=0, dtype=np.float64)
    return centred / np.where(np.ptp(array, axis=0) > 0, centred.std(axis=0), np.inf)


def _tamed(array: np.ndarray) -> np.ndarray:
    """Standardised with no heavy tails, in which two rare values that meet by chance would pass for a correlation."""
    low, high = np.quantile(array, [0.05, 0.95], axis=0)
    return _standard(array.clip(low, high))


def _inputs(log: Log, rows: np.ndarray) -> np.ndarray:
    return _standard(np.hstack([_narrow(log.observations[rows]), _narrow(log.actions[rows])]))


def _errors(inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
    """By how much a linear model of (state, action) misses each column of `states`, in that column's deviations."""
    targets = _standard(_narrow(states))
    weights = np.linalg.solve(inputs.T @ inputs + 1e-6 * np.eye(inputs.shape[1]), inputs.T @ targets)
    return np.abs(targets - inputs @ weights)


def _related(a: np.ndarray, b: np.ndarray, margin: float) -> bool:
    """Whether some column of `a` correlates with one of `b` by `margin` standard errors more than chance would give."""
    scores = np.abs(_tamed(a).T @ _tamed(b)) / np.sqrt(len(a))
    return bool(scores.max() > np.sqrt(2 * np.log(scores.size)) + margin)


def _fits_better(log: Log, rows: np.ndarray, lag: int) -> float:
    """How much better the rows predict the state `lag` rows on than their supposed next state; 0 unless clearly."""
    inputs = _inputs(log, rows)
    if len(rows) < 60 + 2 * inputs.shape[1]:
        return 0
    states, supposed, other = (log.observations[rows + offset] for offset in (0, log.envs, lag))
    errors = np.array([_errors(inputs, targets).mean(axis=0) + 1e-4 for targets in (supposed, other)])
    ratios = errors[0] / errors[1]
    voters = (errors.min(axis=0) < 0.5) & (_narrow(other != states).mean(axis=0) > 0.4)  # not noise, and not a clock
    moving = _narrow(supposed != states).mean(axis=0) > 0.6  # unlike a sensor that all envs share
    nearer = _narrow(np.abs(other - states)).mean(axis=0) < _narrow(np.abs(supposed - states)).mean(axis=0)
    in_favour = (voters & nearer & (ratios > 1.5)).sum()  # nearer, for a system that settles is easy to foresee far ahead
    against = (voters & moving & (ratios < 0.8)).sum()
    needed = max(voters.sum() / 4, 2 if len(voters) > 6 else 1)
    return float(np.log(ratios[voters]).mean()) if in_favour > 3 * against and in_favour >= needed else 0


def _check_interleaving(log: Log, rows: np.ndarray, last: np.ndarray) -> None:
    if log.envs > 1:
        if _fits_better(log, rows, 1):
            raise UserError(f"the arrays seem to be (envs, steps, size); swap the first two axes. {AS_IS}")
        return
    ends = np.append(np.flatnonzero(last), len(last) - 1)
    room = ends[np.searchsorted(ends, rows)] - rows  # episodes may resemble each other, so look within one
    gain, envs = max((_fits_better(log, rows[room >= lag], lag), lag) for lag in ENV_COUNTS if lag == 2 or lag <= room.max())
    if gain > 0:
        raise UserError(
            f"the rows seem to be those of {envs} envs or units, interleaved: a row leads to the one {envs} rows on, not to "
            f"the next. Save the arrays as (steps, envs, size), or add 'next_observations' (from a table: --episode). {AS_IS}"
        )


def _check_shuffling(log: Log, rows: np.ndarray, ends: Ends) -> None:
    """States that owe nothing to the row before may also be drawn afresh at each step, or be noise throughout."""
    inputs = _inputs(log, rows)
    now, then = (np.column_stack([_inputs(log, at), log.rewards[at]]) for at in (rows, rows + log.envs))
    if log.in_order or len(rows) < 100 or _related(now, then, margin=1.5):
        return
    marked = ends.last if ends.counted is None else ends.last & ~ends.counted
    lengths = np.diff(np.flatnonzero(marked[:: log.envs]), prepend=-1)
    in_step = (lengths == lengths.max(initial=0)).sum() >= max(2, len(lengths) / 4)  # shuffling scatters the ends
    half = _narrow(log.observations).shape[1] // 2
    states_related = half > 0 and _related(inputs[:, :half], inputs[:, half : 2 * half], margin=4)
    if not in_step and (states_related or _related(np.hstack([inputs, inputs**2]), log.rewards[rows, None], margin=4)):
        raise UserError(
            "the rows seem to be shuffled: no row depends on the one before it. "
            f"Put them in order, or add 'next_observations' (from a table: --episode and --time). {AS_IS}"
        )


def surprise(log: Log, rows: np.ndarray, next_states: np.ndarray) -> np.ndarray:
    """How far most columns of each next state are from a linear model's guess. Nine steps in ten are under 1."""
    inputs = _inputs(log, rows)
    errors = _errors(inputs, next_states)
    errors = errors[:, errors.any(axis=0)]
    if len(rows) < 2 * inputs.shape[1] or not errors.size:
        return np.zeros(len(rows))
    scores = np.sort(errors / (errors.mean(axis=0) + 1e-4), axis=1)[:, (errors.shape[1] - 1) // 2]
    return scores / max(np.quantile(scores, 0.9), 0.1)


def _restarts(states: np.ndarray, next_states: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Steps that land at once beside the log's first state. With few columns, that happens by chance."""
    spread = states.std(axis=0, dtype=np.float64)
    if (moving := np.ptp(states, axis=0) > 0).sum() < 6:
        return np.zeros(len(states), bool)
    before, after = (np.abs(array - first)[:, moving] @ (1 / spread[moving]) for array in (states, next_states))
    return (after < before / 3) & (after < np.median(after) / 4)


def _time_limit(resets: np.ndarray, marked: np.ndarray) -> tuple[int, np.ndarray]:
    """A length at which most episodes that get so far have a reset, and those resets; or (0, none)."""
    breaks = np.flatnonzero(resets | marked)
    lengths, unmarked = np.diff(breaks, prepend=-1), ~marked[breaks]
    length = int(np.bincount(lengths[unmarked & (lengths >= 10)], minlength=1).argmax())
    found = breaks[unmarked & (lengths == length)]
    enough = 2 if len(found) == unmarked.sum() else 4  # among other resets, a few are evenly spaced by chance
    return (length, found) if len(found) >= max(enough, 0.6 * (lengths >= length).sum()) else (0, found[:0])


def _misplaced_end(log: Log, rows: np.ndarray, ends: Ends) -> str | None:
    """Look in consecutive rows of one env for resets that are not ends, and for counted ends that are not resets."""
    counted = np.zeros(len(rows), bool) if ends.counted is None else ends.counted[rows]
    marked = ends.last[rows] & ~counted
    if marked.mean() > 0.5:
        return None
    states, next_states = (_narrow(log.observations[rows + offset]) for offset in (0, log.envs))
    steps, jumps = np.abs(next_states - states), np.zeros(len(rows), bool)
    leaps = (steps > 2 * np.quantile(steps[~marked], 0.95, axis=0)).sum(axis=1) > steps.any(axis=0).sum() / 2
    jumps[~marked] = surprise(log, rows[~marked], next_states[~marked]) > 2.5
    restarts = _restarts(states, next_states, _narrow(log.observations[:1]))
    seem_resets = jumps | leaps | restarts | (steps > 3 * steps[~marked & ~counted].max(axis=0, initial=0)).any(axis=1)
    for resets in restarts, jumps & leaps, jumps | (counted & seem_resets):
        length, found = _time_limit(resets, marked)
        if not length or (ends.counted is None and (leaps | restarts)[found].mean() < 0.3):  # flags are doubted less readily
            continue
        if not counted[found].all():
            return f"the state jumps every {length} steps, as after row {rows[found[counted[found].argmin()]]}"
        if seem_resets[counted].mean() < 0.6:
            return f"the state jumps only every {length} steps"
    hidden = np.flatnonzero(jumps & leaps & ~counted)
    if ends.counted is not None and len(hidden) > counted.sum() / 2 and seem_resets[counted].sum() <= 0.6 * counted.sum():
        return f"the state jumps after row {rows[hidden[0]]}"
    return None


def check_order(log: Log, ends: Ends) -> None:
    """Refuse a log in which the next row is evidently not the next state."""
    rows = sample(np.flatnonzero(~ends.last[: -log.envs]))
    if len(rows) < 30:
        return
    _check_interleaving(log, rows, ends.last if ends.counted is None else ends.last & ~ends.counted)
    _check_shuffling(log, rows, ends)
    steps = len(log.rewards) // log.envs - 1
    for start in np.linspace(0, max(steps - WINDOW, 0), min(steps // WINDOW + 1, 3), dtype=int):
        if found := _misplaced_end(log, np.arange(start, min(start + WINDOW, steps)) * log.envs, ends):
            basis = "the task's horizon" if ends.counted is not None and ends.counted.any() else "the file's flags"
            raise UserError(
                f"{found}, so episodes do not end as {basis} would have it. Set 'timeouts' at the last row of each episode "
                f"that was cut short (from a table: --episode or --timeout). {AS_IS}"
            )
