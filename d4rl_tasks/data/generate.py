"""Datasets in D4RL's layout, made in our simulators without any download."""

from collections import deque
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
from tqdm import trange

from d4rl_tasks.data.catalog import PENDULUM
from d4rl_tasks.envs.maze import MazeEnv
from d4rl_tasks.envs.simulators import make_env

Arrays = dict[str, np.ndarray]
Cell = tuple[int, int]
PENDULUM_ROWS, MAZE_ROWS = 40_000, 1_000_000


def generate(env_id: str) -> Arrays:
    """The data of a `-generated` id."""
    if env_id != PENDULUM:
        return wander(env_id.split("-")[1], MAZE_ROWS, seed=0)
    return roll_out(env_id, lambda _, rng: rng.uniform(-2, 2, 1), PENDULUM_ROWS, seed=0)


def save(path: Path, arrays: Arrays) -> None:
    with h5py.File(path, "w") as file:
        file.update(arrays)


def _empty(rows: int, state_dim: int, action_dim: int) -> Arrays:
    return {
        "observations": np.zeros((rows, state_dim), np.float32),
        "actions": np.zeros((rows, action_dim), np.float32),
        "rewards": np.zeros(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.zeros(rows, bool),
    }


def roll_out(env_id: str, act: Callable[[np.ndarray, np.random.Generator], np.ndarray], rows: int, seed: int) -> Arrays:
    """Record `rows` steps of the policy `act(observation, rng)`, episode after episode."""
    env, rng = make_env(env_id), np.random.default_rng([seed, 1])  # not the stream that the env's resets draw from
    observation, _ = env.reset(seed=seed)
    data = _empty(rows, len(observation), len(env.action_space.sample()))
    for t in trange(rows, desc=f"generating {env_id}", leave=False, disable=None):
        data["observations"][t], data["actions"][t] = observation, act(observation, rng)
        observation, data["rewards"][t], terminated, truncated, _ = env.step(data["actions"][t])
        data["terminals"][t], data["timeouts"][t] = terminated, truncated and not terminated
        if terminated or truncated:
            observation, _ = env.reset()
    return data


def shortest_path(free: set[Cell], start: Cell, goal: Cell) -> list[Cell]:
    """The cells after `start`, up to `goal`, by breadth-first search. From the goal itself, just the goal."""
    paths: dict[Cell, list[Cell]] = {start: []}
    queue = deque([start])
    while goal not in paths:
        i, j = cell = queue.popleft()
        for neighbour in ((i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)):
            if neighbour in free and neighbour not in paths:
                paths[neighbour] = [*paths[cell], neighbour]
                queue.append(neighbour)
    return paths[goal] or [goal]


def wander(layout: str, rows: int, seed: int) -> Arrays:
    """D4RL's maze2d recipe: one long drive by a noisy PD controller from each random cell to the next."""
    env, rng = MazeEnv(layout), np.random.default_rng([seed, 1])
    cells = [(int(i), int(j)) for i, j in env.free_cells]
    observation, _ = env.reset(seed=seed)
    cell = (round(observation[0]), round(observation[1]))
    data, noise = _empty(rows, 4, 2), rng.normal(0, 0.5, (rows, 2))
    waypoints: deque[np.ndarray] = deque()
    for t in trange(rows, desc=f"generating maze2d-{layout}", leave=False, disable=None):
        if not waypoints:
            *passed, cell = shortest_path(set(cells), cell, cells[rng.integers(len(cells))])
            waypoints.extend([*(np.subtract(c, rng.uniform(0, 0.2, 2)) for c in passed), np.array(cell)])
        error = waypoints[0] - observation[:2]
        action = ((10 * error - observation[2:]).clip(-1, 1) + noise[t]).clip(-1, 1)
        if error @ error < 0.1**2:
            waypoints.popleft()
        data["observations"][t], data["actions"][t], data["timeouts"][t] = observation, action, not waypoints
        observation = env.step(data["actions"][t])[0]
    data["rewards"][:] = env.reward(data["observations"][:, :2])
    return data
