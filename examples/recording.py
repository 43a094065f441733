"""Running a controller on a plant, and the command line that saves its log."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

Policy = Callable[[np.ndarray], np.ndarray]
Controller = Callable[[np.random.Generator], Policy]  # called at each episode's start, so that it may keep a state
Log = dict[str, Any]


def record(env_id: str, controller: Controller, episodes: int) -> Log:
    """D4RL's arrays. Episode i has seed i, so every controller meets the same disturbances."""
    env: Any = gym.make(env_id)
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        s, act, over = env.reset(seed=episode)[0], controller(rng), False
        while not over:
            a = np.clip(act(s), env.action_space.low, env.action_space.high).astype(np.float32)
            s_next, r, terminated, truncated, _ = env.step(a)
            rows.append((s, a, r, terminated, truncated))
            s, over = s_next, terminated or truncated
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def as_csv(log: Log, columns: str, seconds_per_step: float) -> str:
    """A historian's table. `columns` names the episode, the time, each observation and action, the reward and the terminal."""
    import pandas as pd  # imported here, so that making the env need not load it

    ends = log["terminals"] | log["timeouts"]
    time = pd.date_range("2026-01-01", periods=len(ends), freq=pd.Timedelta(seconds=seconds_per_step))
    values = [ends.cumsum() - ends, time, *log["observations"].T, *log["actions"].T, log["rewards"], log["terminals"].astype(int)]
    return pd.DataFrame(dict(zip(columns.split(), values, strict=True))).to_csv(index=False)


def main(env_id: str, logged: Controller, reference: Controller, episodes: int, columns: str, seconds_per_step: float) -> None:
    parser = argparse.ArgumentParser(description=f"Write a log of {episodes} episodes of {env_id}.")
    parser.add_argument("path", type=Path, help="a new file: .csv for a table, or .npz for arrays")
    path = parser.parse_args().path
    if path.suffix not in (".csv", ".npz"):
        parser.error(f"{path} must end in .csv or .npz")
    log = record(env_id, logged, episodes)
    try:
        with path.open("xb") as file:
            if path.suffix == ".csv":
                file.write(as_csv(log, columns, seconds_per_step).encode())
            else:
                np.savez(file, **log)
    except OSError as error:
        parser.error(f"cannot write {path}: {error.strerror}")
    print(f"wrote {len(log['rewards']):,} steps in {episodes} episodes to {path}")
    for name, steps in ("logging", log), ("model-based", record(env_id, reference, episodes)):
        print(f"mean return of the {name} controller: {steps['rewards'].sum() / episodes:.0f}")
