"""Minari datasets, such as D4RL/door/human-v2, read through the `minari` library."""

import json
import os
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from d4rl_tasks.data.catalog import CATALOG
from d4rl_tasks.envs.adroit import corrected
from d4rl_tasks.envs.simulators import flattened, make_quietly, register_robotics
from d4rl_tasks.errors import UserError

# Wrappers that change nothing for a policy that keeps within the bounds. Any other is part of the task.
PASSIVE_WRAPPERS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo", "ClipAction")


def data_folder(path: Path) -> Path | None:
    """Where a Minari dataset keeps its files, given the dataset's folder, that folder, or the data file in it."""
    folders = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def _local(dataset_id: str) -> Path | None:
    return data_folder(Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser() / dataset_id)


def is_minari_id(env_id: str) -> bool:
    """An id with a namespace, or one that is on disk. Gymnasium's ids are registered or name their module."""
    if not re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", env_id) or env_id in gym.registry or env_id in CATALOG:
        return False
    return "/" in env_id or _local(env_id) is not None


def make_env(spec_json: str, render_mode: str | None = None) -> gym.Env:
    register_robotics()
    spec = EnvSpec.from_json(spec_json)
    env = make_quietly(spec, render_mode)
    return flattened(corrected(env), spec.id)  # Adroit's datasets and reference scores have the original rewards


def _flatten(space: gym.Space, batch: Any) -> np.ndarray:
    """`gymnasium.spaces.flatten` for a whole episode at once."""
    if isinstance(space, gym.spaces.Dict):
        return np.hstack([_flatten(part, batch[key]) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return np.hstack([_flatten(part, rows) for part, rows in zip(space, batch, strict=True)])
    if isinstance(space, gym.spaces.Box):
        return np.reshape(batch, (len(batch), -1)).astype(np.float32)
    return np.array([gym.spaces.flatten(space, row) for row in batch], np.float32)


def _is_continuous(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return all(map(_is_continuous, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _without_passive_wrappers(spec_json: str) -> str:
    spec = json.loads(spec_json)
    wrappers = [wrapper for wrapper in spec.get("additional_wrappers", []) if wrapper["name"] not in PASSIVE_WRAPPERS]
    return json.dumps(spec | {"additional_wrappers": wrappers})


class Dataset:
    def __init__(self, source: str | Path) -> None:
        """`source` is an id, which is downloaded unless it is on disk, or a dataset's data folder."""
        folder = source if isinstance(source, Path) else _local(source)
        try:
            import minari

            self.dataset = minari.MinariDataset(folder) if folder else minari.load_dataset(str(source), download=True)
        except ImportError as error:
            raise UserError(f"{source} is a Minari dataset and needs: pip install 'minari[hdf5,hf]' ({error})") from error
        except Exception as error:  # Minari checks its files with assertions, and may build the user's env
            raise UserError(f"Minari cannot load {source}: {error!r}") from error
        if not _is_continuous(self.dataset.action_space):
            raise UserError(f"{source} has discrete actions, {self.dataset.action_space}; the algorithm needs continuous ones")
        metadata = self.dataset.storage.metadata
        spec = metadata.get("eval_env_spec") or metadata.get("env_spec")
        self.spec = _without_passive_wrappers(spec) if spec else None
        has_reference = "ref_min_score" in metadata and "ref_max_score" in metadata
        self.reference = (float(metadata["ref_min_score"]), float(metadata["ref_max_score"])) if has_reference else None
        folder = Path(self.dataset.storage.data_path)
        self.path = next(folder.glob("main_data.*"), folder / "metadata.json")  # Arrow storage has no single data file

    def _steps(self, episode: Any) -> dict[str, np.ndarray]:
        states, steps = _flatten(self.dataset.observation_space, episode.observations), len(episode.rewards)
        if len(states) == steps:  # the last observation was not saved, and only a terminal does without it
            states, steps = (np.vstack([states, states[-1:]]), steps) if episode.terminations[-1] else (states, steps - 1)
        if len(states) != steps + 1:
            raise UserError(f"episode {episode.id} has {steps} steps and {len(states)} observations, not {steps + 1}")
        return {
            "observations": states[:-1],
            "next_observations": states[1:],
            "actions": _flatten(self.dataset.action_space, episode.actions)[:steps],
            "rewards": episode.rewards[:steps],
            "terminated": episode.terminations[:steps],
            "truncated": np.arange(steps) == steps - 1,
        }

    def arrays(self) -> dict[str, np.ndarray]:
        try:
            episodes = [self._steps(episode) for episode in self.dataset.iterate_episodes() if len(episode.rewards)]
        except (OSError, KeyError, ValueError, TypeError, AssertionError) as error:
            raise UserError(f"the dataset is damaged, or its observations are not numbers ({error!r})") from error
        if not episodes:
            raise UserError("the dataset has no episodes")
        return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
