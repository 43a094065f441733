"""Minari datasets, such as D4RL/door/human-v2, read through the `minari` library."""

import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from d4rl_tasks.envs.simulators import DoorReward, flattened, register_robotics
from d4rl_tasks.errors import UserError


def is_minari_id(env_id: str) -> bool:
    """Minari's ids have a namespace. So may Gymnasium's, which are registered or name their module."""
    return bool(re.fullmatch(r"([\w-]+/)+[\w-]+-v\d+", env_id)) and env_id not in gym.registry


def make_env(spec_json: str, render_mode: str | None = None) -> gym.Env:
    register_robotics()
    spec = EnvSpec.from_json(spec_json)
    env = gym.make(spec, **({"render_mode": render_mode} if render_mode else {}))  # type: ignore[arg-type]
    if spec.name == "AdroitHandDoor" and spec.kwargs.get("reward_type", "dense") == "dense":
        env = DoorReward(env)  # the dataset's rewards and reference scores have the original sign
    return flattened(env, spec.id)


def _flatten(space: gym.Space, batch: Any) -> np.ndarray:
    """`gymnasium.spaces.flatten` for a whole episode at once."""
    if isinstance(space, gym.spaces.Dict):
        return np.hstack([_flatten(part, batch[key]) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return np.hstack([_flatten(part, rows) for part, rows in zip(space, batch, strict=True)])
    if isinstance(space, gym.spaces.Box):
        return np.reshape(batch, (len(batch), -1)).astype(np.float32)
    return np.array([gym.spaces.flatten(space, row) for row in batch], np.float32)


class Dataset:
    def __init__(self, dataset_id: str) -> None:
        try:
            import minari

            self.dataset = minari.load_dataset(dataset_id, download=True)
        except ImportError as error:
            raise UserError(f"{dataset_id} is a Minari id and needs: pip install 'minari[hdf5,hf]' ({error})") from error
        except (OSError, ValueError) as error:
            raise UserError(f"Minari cannot load {dataset_id}: {error}") from error
        metadata = self.dataset.storage.metadata
        self.spec: str | None = metadata.get("eval_env_spec") or metadata.get("env_spec")
        has_reference = "ref_min_score" in metadata and "ref_max_score" in metadata
        self.reference = (float(metadata["ref_min_score"]), float(metadata["ref_max_score"])) if has_reference else None
        folder = Path(self.dataset.storage.data_path)
        self.path = next(folder.glob("main_data.*"), folder / "metadata.json")  # Arrow storage has no single data file

    def arrays(self) -> dict[str, np.ndarray]:
        episodes = []
        for episode in self.dataset.iterate_episodes():
            states = _flatten(self.dataset.observation_space, episode.observations)
            is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
            episodes.append(
                {
                    "observations": states[:-1],
                    "next_observations": states[1:],
                    "actions": episode.actions,
                    "rewards": episode.rewards,
                    "terminals": episode.terminations,
                    "timeouts": is_last & ~episode.terminations,
                }
            )
        if not episodes:
            raise UserError("the dataset has no episodes")
        return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
