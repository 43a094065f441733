"""Rows that are not data: a buffer's unwritten end, sentinel values, lost observations and autoreset steps."""

from collections.abc import Iterator

import numpy as np

from d4rl_tasks.data.arrays import AS_IS, Log
from d4rl_tasks.data.ends import Ends
from d4rl_tasks.data.order import sample, surprise
from d4rl_tasks.errors import UserError

HUGE = 1e19  # its square overflows float32
MISSING = np.array([-999, -999.25, -999.9, -9999, -9999.9, -9999.99, -99999, -999999], np.float32)
CODES = np.append(MISSING, np.array([999, 9999, 99999, 999999, -32768, 32767, 65535], np.float32))  # these may be limits
FAR = {"observations": 1e6, "actions": 1e3, "rewards": 1e9}  # times the spread of the column's other values


def _zero_rows(array: np.ndarray) -> np.ndarray:
    zero = array[:, 0] == 0
    zero[zero] = ~array[zero].any(axis=1)
    return zero


def extremes(array: np.ndarray) -> np.ndarray:
    """The columns' least and greatest values. NumPy finds them ten times as fast in wide rows."""
    whole = len(array) // 256 * 256
    wide = array[:whole].reshape(-1, 256 * array.shape[1])
    parts = [extreme(wide, axis=0).reshape(256, -1) for extreme in (np.min, np.max) if whole]
    candidates = np.vstack([*parts, array[whole:]])
    return np.stack([candidates.min(axis=0), candidates.max(axis=0)])


def sentinels(array: np.ndarray, role: str, exempt: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray, bool]]:
    """(column, rows, sure) for values that stand apart from their column as a code for "no reading" does."""
    limits, some = extremes(array), array[:: len(array) // 10_000 + 1].astype(np.float64)
    for column in np.flatnonzero(np.abs(limits).max(axis=0) >= 999):
        usual = some[:, column][~np.isin(some[:, column].astype(np.float32), CODES) & (np.abs(some[:, column]) < HUGE)]
        low, high = np.quantile(usual, [0.01, 0.99], method="nearest") if len(usual) else np.zeros(2)
        reach = FAR[role] * (high - low) if high > low else HUGE
        low, high = np.clip([low - reach, high + reach], -HUGE, HUGE)
        if low < limits[0, column] and limits[1, column] < high and not np.isin(limits[:, column], CODES).any():
            continue
        values = array[:, column]
        coded, far = np.isin(values, CODES), (values <= low) | (values >= high)
        rest = values[~coded & ~far]
        if len(rest):
            margin = (rest.max() - rest.min()) / 4
            far |= coded & ((values < rest.min() - margin) | (values > rest.max() + margin))
        rows = np.flatnonzero(far if exempt is None else far & ~(exempt & (np.abs(values) < HUGE)))
        if len(rows):
            plain = np.isin(values[rows], MISSING) & (role != "rewards") | (np.abs(values[rows]) >= HUGE)
            sure = bool(plain.all()) and len(rows) < len(values) / 2
            yield int(column), rows if sure or plain.all() else rows[~plain], sure


def sentinel_rows(array: np.ndarray, role: str, exempt: np.ndarray | None = None) -> np.ndarray:
    found = np.zeros(len(array), bool)
    for column, rows, sure in sentinels(array, role, exempt):
        if not sure:
            raise UserError(
                f"'{role}' row {rows[0]}, column {column} holds {array[rows[0], column]:g}, which looks like a code for a "
                f"missing value. Delete such rows, and set 'timeouts' at the row before each. {AS_IS}"
            )
        found[rows] = True
    return found


def _leaps(log: Log, states: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each of `states` is too far from zero for one step, going by the `known` rows. Coarse columns have no say."""
    if log.next_observations is None:
        rows = sample(np.flatnonzero(known[: -log.envs] & known[log.envs :]))
        steps = log.observations[rows + log.envs] - log.observations[rows]
    else:
        rows = sample(np.flatnonzero(known))
        steps = log.next_observations[rows] - log.observations[rows]
    if len(rows) < 10:
        return np.zeros(len(states), bool)
    sizes = np.abs(log.observations[rows])
    fine = np.array([len(np.unique(column)) >= 10 and (column == 0).mean() < 0.05 for column in sizes.T])
    far = (np.abs(states) > 2 * np.quantile(np.abs(steps), 0.95, axis=0))[:, fine].any(axis=1)
    if fine.sum() >= 4:  # however fast the system, this many readings do not reach exactly 0 at once from afar
        far |= (np.abs(states) > np.median(sizes, axis=0) / 2)[:, fine].mean(axis=1) > 0.4
    return far


def written_rows(log: Log) -> int:
    """The number of rows above a buffer's unwritten end: rows of nothing but zeros, which no step leads into."""
    arrays = [log.observations, log.actions, log.rewards[:, None], *(flag[:, None] for flag in log.flags.values())]
    arrays += [] if log.next_observations is None else [log.next_observations]
    if any(array[-log.envs :].any() for array in arrays):
        return len(log.rewards)
    blank = np.logical_and.reduce([_zero_rows(array) for array in arrays])
    if blank.all():
        raise UserError("every row is all zeros: the buffer was never written")
    written = (int(np.flatnonzero(~blank)[-1]) // log.envs + 1) * log.envs
    before = slice(written - log.envs, written)
    if log.next_observations is not None:
        at_rest = bool(_zero_rows(log.next_observations[before]).all())
    else:
        states = log.observations[sample(np.flatnonzero(~blank))]
        near = bool((np.abs(log.observations[before]) <= np.abs(states).max(axis=0) / 4).all())
        at_rest = int(blank[:written].sum()) >= (len(blank) - written) / 2 or (
            near and not _leaps(log, log.observations[before], ~blank).any()
        )
    ended = any(flag[before].all() for role, flag in log.flags.items() if role != "masks")
    return len(blank) if at_rest and not ended else written


def lost_observations(log: Log, ends: Ends, usable: np.ndarray) -> np.ndarray:
    """Rows whose observation, or given next observation, is all zeros although the system was somewhere else."""
    zero, none = _zero_rows(log.observations), np.zeros_like(usable)
    if log.next_observations is None:
        following = log.observations[log.envs :]
        zero_next, paired = np.append(zero[log.envs :], none[: log.envs]), ~ends.last
        paired[-log.envs :] = False
    else:
        following = log.next_observations
        zero_next, paired = _zero_rows(following) & ~ends.terminals, ~ends.terminals
    into, out_of = (np.flatnonzero(edge & paired & usable) for edge in (~zero & zero_next, zero & ~zero_next))
    idle = zero & _zero_rows(log.actions) if zero.any() else none
    if log.observations.shape[1] == 1 or not (len(into) or idle[out_of].any()):  # or zero is only where episodes start
        return none
    neighbours = np.vstack([log.observations[into], following[out_of]])
    if _leaps(log, neighbours, usable & ~zero & ~zero_next & paired).mean() < 0.75:  # zero is reached like any other state
        return none
    if _zero_rows(log.actions[into]).sum() > len(into) / 2:  # switched off
        return none
    if idle.any() and not idle[out_of].any():  # at rest until it is switched on
        return none
    if idle.any() or zero.sum() > 3 * max(len(into), len(out_of)) or zero.mean() > 0.05:
        raise UserError(
            f"'observations' row {(zero if zero.any() else zero_next).argmax()} is all zeros, far from the rows around it. If "
            f"such rows are padding or lost readings, delete them and set 'timeouts' at the row before each. {AS_IS}"
        )
    return zero if log.next_observations is None else zero | zero_next


def autoreset_rows(log: Log, ends: Ends) -> np.ndarray:
    """Gymnasium's vector envs spend the step after an end on the reset: it pays 0, and leads out of the last state."""
    found, unpaid = np.zeros_like(ends.last), log.rewards == 0
    flagged = np.zeros_like(found)
    for role, flag in log.flags.items():
        flagged |= flag if role != "masks" else False
    if ends.stride:
        rows = np.flatnonzero(flagged[: -ends.stride]) + ends.stride
    elif log.next_observations is not None and unpaid.sum() <= flagged.sum():  # shuffled, with rewards that are rarely 0
        finals = {state.tobytes() for state in log.next_observations[flagged]}
        found[[row for row in np.flatnonzero(unpaid & ~flagged) if log.observations[row].tobytes() in finals]] = True
        return found
    else:
        return found
    if not len(rows) or not unpaid[rows].all() or flagged[rows].any():
        return found
    found[rows] = True
    if log.next_observations is not None:
        if (log.next_observations[rows - ends.stride] != log.observations[rows]).any():
            return np.zeros_like(found)
        if unpaid[~found].mean() < 0.01:
            return found
    # Rewards of 0 prove little, so the jump to a first state must come in these rows, and not in the ends before them.
    usable = len(found) - (ends.stride if log.next_observations is None else 0)
    rows = sample(rows[rows < usable], 50)
    others = sample(np.flatnonzero(~(found | flagged)[:usable]))
    tested = np.concatenate([rows, rows - ends.stride, others])
    following = log.observations[tested + ends.stride] if log.next_observations is None else log.next_observations[tested]
    after, at_ends = surprise(log, tested, following)[: 2 * len(rows)].reshape(2, -1)
    return found & bool(len(rows) and np.median(after) > max(1.5, 2 * np.median(at_ends)))
