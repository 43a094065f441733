"""A task, ready to train on: transitions, action bounds, a simulator and the scale of its scores."""

import hashlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from d4rl_tasks.data import cache, minari_source, sources
from d4rl_tasks.data.actions import clip_actions
from d4rl_tasks.data.arrays import Log
from d4rl_tasks.data.catalog import CATALOG, PENDULUM, owner
from d4rl_tasks.data.filler import extremes
from d4rl_tasks.data.returns import mean_return
from d4rl_tasks.data.sources import Source
from d4rl_tasks.data.transitions import Steps, Transitions, official_steps, to_transitions, user_steps
from d4rl_tasks.envs import original_d4rl
from d4rl_tasks.envs.simulators import make_env
from d4rl_tasks.errors import UserError, naming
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


@dataclass(frozen=True)
class Setting:
    """What an id says about a task, whichever data it is trained on."""

    simulator: Simulator | None = None
    env: gym.Env | None = None
    horizon: int | None = None
    reference: tuple[float, float] | None = None
    find_data: Callable[[], Source] | None = None  # the id's own


def _original_setting(env_id: str) -> Setting:
    env = original_d4rl.OldGymEnv(env_id)

    def find_data() -> Source:
        return Source(env.download(), "unverified", env.arrays)

    return Setting(Simulator(env_id, original_d4rl=True), env, env.horizon, env.reference, find_data)


def _minari_setting(env_id: str) -> Setting:
    dataset = minari_source.Dataset(env_id)
    setting = Setting(reference=dataset.reference, find_data=lambda: Source(dataset.path, "minari", dataset.arrays))
    if not dataset.spec:
        return setting
    simulator = Simulator(env_id, minari_spec=dataset.spec)
    try:
        env = simulator.make()
    except Exception as error:  # the spec names other people's code, which may raise anything
        print(f"{env_id}: its env cannot be built ({error}), so there will be no evaluation", file=sys.stderr)
        return setting
    return replace(setting, simulator=simulator, env=env, horizon=env.spec.max_episode_steps if env.spec else None)


def _setting(env_id: str, use_original_d4rl: bool) -> Setting:
    if env_id == NO_SIMULATOR:
        return Setting()
    if use_original_d4rl:
        return _original_setting(env_id)
    if minari_source.is_minari_id(env_id):
        return _minari_setting(env_id)
    simulator, env = Simulator(env_id), make_env(env_id)
    if entry := CATALOG.get(env_id):
        return Setting(simulator, env, entry.horizon, entry.reference, lambda: sources.from_catalog(entry))
    return Setting(simulator, env, env.spec.max_episode_steps if env.spec else None)


def _check_sizes(log: Log, env: gym.Env, env_id: str) -> None:
    for key, array, space in (
        ("observations", log.observations, env.observation_space),
        ("actions", log.actions, env.action_space),
    ):
        if array.shape[1] != (size := gym.spaces.flatdim(space)):
            raise UserError(f"'{key}' has {array.shape[1]} columns, but --env-id {env_id} needs {size}")


def _steps(log: Log, source: Source, digest: str, horizon: int | None) -> Steps:
    official_id = owner(digest)
    if source.origin == "unverified" and source.arrays:  # d4rl.qlearning_dataset has paired the rows itself
        log.as_is, log.flags = True, {"terminated": log.flags["terminals"]}
    elif official_id:
        return official_steps(log, CATALOG[official_id].horizon)
    elif source.origin == "unverified" and horizon:
        return official_steps(log, horizon)
    log.as_is |= source.origin == "generated"
    return user_steps(log, horizon)


def _spaces(steps: Steps, env: Any) -> Spaces:
    """The simulator's sizes and bounds, or else the data's."""
    actions = steps.log.actions
    if steps.dropped:
        actions[~steps.usable] = actions[steps.usable.argmax()]  # neither to set a bound nor to break one
    low, high = (env.action_space.low, env.action_space.high) if env else extremes(actions)
    return Spaces(steps.log.observations.shape[1], low.tolist(), high.tolist())


def _fingerprint(transitions: Transitions) -> str:
    contents = hashlib.sha256()
    for array in transitions:
        contents.update(array.data)
    return contents.hexdigest()


def _announce(env_id: str, data: dict[str, Any]) -> None:
    notes = [f"dropped {count:,} {cause} rows" for cause, count in data["dropped_rows"].items()]
    if data["clipped_actions"]:
        notes.append(f"clipped {data['clipped_actions']:,} action values to the task's bounds")
    found = f"{env_id}: {data['rows']:,} transitions from {data['path']} ({ORIGINS[data['origin']]})"
    print(found, *notes, sep="; ", file=sys.stderr)


def load_task(env_id: str, dataset_path: Path | str | None = None, use_original_d4rl: bool = False) -> Task:
    """Find, read and check the data of a catalog, Minari or original-D4RL id, or the user's own file."""
    setting, entry = _setting(env_id, use_original_d4rl), CATALOG.get(env_id)
    if dataset_path is not None:
        source = sources.from_path(Path(dataset_path).expanduser())
    elif setting.find_data:
        source = setting.find_data()
    else:
        raise UserError(f"--env-id {env_id} has no dataset of its own; pass one with --dataset-path")

    with naming(source.path, source.advice):
        log = source.read()
        digest = cache.checked_hash(source.path, entry) if entry else sha256(source.path)
        origin = "official" if owner(digest) == env_id else source.origin
        if setting.env:
            _check_sizes(log, setting.env, env_id)
        steps = _steps(log, source, digest, setting.horizon)
        spaces, clipped = _spaces(steps, setting.env), 0
        if setting.env and origin not in ("official", "unverified"):
            clipped = clip_actions(log.actions, *np.array([spaces.action_low, spaces.action_high], np.float32))
        data_return = mean_return(steps, entry)
        transitions = to_transitions(steps)

    data = {
        "path": str(source.path.absolute()),
        "rows": len(transitions.rewards),
        "sha256": digest,
        "transitions_sha256": _fingerprint(transitions),
        "official": origin == "official",
        "origin": origin,
        "clipped_actions": clipped,
        "dropped_rows": steps.dropped,
        "columns": log.columns,
        "episodic_return": data_return,
        "normalized_score": normalize(data_return, setting.reference),
    }
    _announce(env_id, data)
    return Task(env_id, transitions, spaces, setting.simulator, setting.reference, data)
