"""Random data with the dimensions of real tasks. An update's cost does not depend on what the numbers mean."""

import numpy as np

from d4rl_tasks import Spaces, Task
from d4rl_tasks.data.transitions import Transitions

SIZES = {"hopper": (11, 3), "halfcheetah": (17, 6), "pen": (45, 24), "maze2d": (4, 2)}  # state, action


def random_arrays(state_dim: int, action_dim: int, rows: int, seed: int = 0) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        "observations": rng.standard_normal((rows, state_dim), np.float32),
        "actions": 2 * rng.random((rows, action_dim), np.float32) - 1,
        "rewards": rng.standard_normal(rows, np.float32),
        "terminals": rng.random(rows) < 0.01,
        "timeouts": np.arange(1, rows + 1) % 100 == 0,
    }


def random_task(state_dim: int, action_dim: int, rows: int, seed: int = 0) -> Task:
    s, a, r, terminals, _ = random_arrays(state_dim, action_dim, rows, seed).values()
    transitions = Transitions(s, a, r, np.roll(s, -1, axis=0), terminals.astype(np.float32))
    return Task("none", transitions, Spaces(state_dim, [-1.0] * action_dim, [1.0] * action_dim), None, None, {})
