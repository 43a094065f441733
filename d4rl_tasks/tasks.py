"""A task, ready to train on: transitions, action bounds, a simulator and the scale of its scores."""

import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from d4rl_tasks.data import cache, minari_source
from d4rl_tasks.data.arrays import in_memory, open_arrays, read_arrays
from d4rl_tasks.data.catalog import CATALOG, PENDULUM, owner
from d4rl_tasks.data.transitions import Transitions, check_sizes, clip_actions, episode_ends, mean_return, to_transitions
from d4rl_tasks.envs import original_d4rl
from d4rl_tasks.envs.simulators import make_env
from d4rl_tasks.errors import UserError
from d4rl_tasks.files import sha256

NO_SIMULATOR = "none"
ORIGINS = {
    "official": "D4RL's official file",
    "unverified": "D4RL's file, not verified: its SHA-256 is not a published one",
    "generated": "generated data, not D4RL's",
    "custom": "not the official file",
    "minari": "Minari's data, not D4RL's official file",
}


@dataclass(frozen=True)
class Simulator:
    """How to build a task's env. Plain values, so that it fits in a checkpoint and reaches worker processes."""

    env_id: str
    original_d4rl: bool = False
    minari_spec: str | None = None  # a Minari dataset's own EnvSpec, as JSON

    def make(self, render_mode: str | None = None) -> gym.Env:
        if self.original_d4rl:
            return original_d4rl.OldGymEnv(self.env_id)
        if self.minari_spec:
            return minari_source.make_env(self.minari_spec, render_mode)
        return make_env(self.env_id, render_mode)


@dataclass(frozen=True)
class Spaces:
    state_dim: int
    action_low: list[float]
    action_high: list[float]

    @property
    def action_dim(self) -> int:
        return len(self.action_low)


@dataclass(frozen=True)
class Task:
    env_id: str
    transitions: Transitions
    spaces: Spaces
    simulator: Simulator | None
    reference: tuple[float, float] | None  # the returns that score 0 and 100
    data: dict[str, Any]  # where the transitions came from; result.json's "data"


def is_adroit(env_id: str) -> bool:
    return bool(re.search(r"(^|/)(pen|door|hammer|relocate)[-/]|^AdroitHand", env_id))


def is_d4rl(env_id: str) -> bool:
    """Whether the task is D4RL's: one of its ids, Minari's copy of one, or one of its mazes with generated data."""
    return env_id.startswith("D4RL/") or (env_id in CATALOG and env_id != PENDULUM)


def normalize(episodic_return: float | None, reference: tuple[float, float] | None) -> float | None:
    """D4RL's score: 0 for a random policy and 100 for an expert."""
    if episodic_return is None or reference is None:
        return None
    return 100 * (episodic_return - reference[0]) / (reference[1] - reference[0])


@contextmanager
def _naming(source: object, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}\n{advice}".rstrip()) from error


def load_task(env_id: str, dataset_path: Path | None = None, use_original_d4rl: bool = False) -> Task:
    """Find, read and check the data of a catalog, Minari or original-D4RL id, or the user's own file."""
    entry = CATALOG.get(env_id)
    simulator = None if env_id == NO_SIMULATOR else Simulator(env_id, use_original_d4rl)
    reference = entry.reference if entry else None
    dataset = None
    if minari_source.is_minari_id(env_id) and not use_original_d4rl:
        dataset = minari_source.Dataset(env_id)
        simulator, reference = Simulator(env_id, minari_spec=dataset.spec) if dataset.spec else None, dataset.reference
    env: Any = simulator.make() if simulator else None
    horizon = entry.horizon if entry else env and env.spec and env.spec.max_episode_steps
    if use_original_d4rl and env:
        reference, horizon = env.reference, env.horizon

    advice = ""
    if dataset_path is not None:
        path, origin = dataset_path.expanduser(), "custom"
    elif dataset:
        path, origin = dataset.path, "minari"
    elif use_original_d4rl and env:
        path, origin = env.download(), "unverified"
    elif entry:
        path, origin, advice = cache.fetch(entry), "unverified" if entry.url else "generated", cache.way_round(entry)
    else:
        raise UserError(f"--env-id {env_id} has no dataset of its own; pass one with --dataset-path")

    with _naming(path, advice):
        if dataset and origin == "minari":
            arrays = read_arrays(in_memory(dataset.arrays()))
        elif use_original_d4rl and origin == "unverified":
            arrays = read_arrays(in_memory(env.arrays()))
        else:
            with open_arrays(path) as stored:
                arrays = read_arrays(stored)
        digest = cache.checked_hash(path, entry) if entry else sha256(path)
        if owner(digest) == env_id:
            origin = "official"
        if owner(digest) and not use_original_d4rl:
            arrays.pop("next_observations", None)  # published scores rest on d4rl.qlearning_dataset, which ignores it

        actions = arrays["actions"]
        low, high = (env.action_space.low, env.action_space.high) if env else (actions.min(axis=0), actions.max(axis=0))
        spaces = Spaces(env.observation_space.shape[0] if env else arrays["observations"].shape[1], low.tolist(), high.tolist())
        check_sizes(arrays, spaces.state_dim, spaces.action_dim, env_id)
        clipped = 0 if origin in ("official", "unverified") else clip_actions(actions, low, high)
        del actions
        terminals, timeouts = episode_ends(arrays, horizon, as_d4rl=bool(entry and entry.url) or use_original_d4rl)
        # A maze2d log is one long drive, so its return is taken over stretches as long as an evaluation episode.
        is_maze = entry and entry.family == "maze2d"
        ends = np.arange(1, len(terminals) + 1) % horizon == 0 if is_maze else terminals | timeouts
        data_return = mean_return(arrays, ends)
        transitions = to_transitions(arrays, terminals, timeouts)

    contents = hashlib.sha256()
    for array in transitions:
        contents.update(array.data)
    data = {
        "path": str(path.absolute()),
        "rows": len(transitions.rewards),
        "sha256": digest,
        "transitions_sha256": contents.hexdigest(),
        "official": origin == "official",
        "origin": origin,
        "clipped_actions": clipped,
        "episodic_return": data_return,
        "normalized_score": normalize(data_return, reference),
    }
    note = f"; clipped {clipped:,} action values to the task's bounds" if clipped else ""
    print(f"{env_id}: {data['rows']:,} transitions from {path} ({ORIGINS[origin]}){note}", file=sys.stderr)
    return Task(env_id, transitions, spaces, simulator, reference, data)
