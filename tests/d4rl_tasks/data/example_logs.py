"""Logs for the tests of the readers, and ways to change them."""

import functools

import numpy as np

from d4rl_tasks.data import generate


@functools.cache
def _pendulum(rows):
    return generate.roll_out("Pendulum-v1", lambda _, rng: rng.uniform(-2, 2, 1), rows, seed=0)


def pendulum(rows=1200):
    """Random actions, in episodes of 200 steps."""
    return {key: value.copy() for key, value in _pendulum(rows).items()}


def plant(lengths, seed=0, size=4, noise=0.0):
    """A linear system that each episode starts afresh, with its true next states."""
    rng, steps = np.random.default_rng(seed), []
    gain = rng.normal(0, 0.1, (2, size))
    for length in lengths:
        state = rng.normal(5, 2, size)
        for t in range(length):
            action = rng.uniform(-1, 1, 2)
            following = 0.98 * state + 0.1 + action @ gain + rng.normal(0, 0.01, size)
            steps.append((state + rng.normal(0, noise, size), action, -state @ state, following, False, t == length - 1))
            state = following
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(keys, map(np.float32, zip(*steps, strict=True)), strict=True))


def rows_of(arrays, rows):
    return {key: value[rows] for key, value in arrays.items()}


def renamed(arrays, **names):
    return {names.get(key, key): value for key, value in arrays.items()}


def without(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


def altered(arrays, key, row, value):
    array = arrays[key].astype(np.float64)
    array[row] = value
    return arrays | {key: array}
