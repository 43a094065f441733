"""A log's actions against the task's bounds."""

import sys

import numpy as np

from d4rl_tasks.data.arrays import first_row
from d4rl_tasks.errors import UserError


def clip_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> int:
    """Clip in place, as the simulator would have, and count the values changed. Refuse what clipping cannot mend."""
    outside = int(np.count_nonzero((actions < low) | (actions > high)))
    if not np.allclose([-low, high], 1, atol=0.1) and -1 <= actions.min() < -0.9 and 0.9 < actions.max() <= 1:
        scaled = (
            f"the actions fill only [-1, 1], and the task's bounds are {low} to {high}. If they were saved scaled, as "
            "Stable-Baselines3's buffers are, save low + (actions + 1) * (high - low) / 2 instead"
        )
        if outside > 0.05 * actions.size:
            raise UserError(scaled)
        print(f"note: {scaled}", file=sys.stderr)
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
