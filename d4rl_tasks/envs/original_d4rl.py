"""Data, simulator and score from the original `gym` and `d4rl` packages, where the user has them."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import gymnasium
import numpy as np

from d4rl_tasks.errors import UserError


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """gym and d4rl print pages of notices about their age and about missing task families, and antmaze prints each goal."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        with warnings.catch_warnings(action="ignore"):
            yield


class OldGymEnv(gymnasium.Env):
    """A `d4rl` env behind Gymnasium's reset and step."""

    def __init__(self, env_id: str) -> None:
        try:
            with _quietly():
                import d4rl
                import d4rl.gym_mujoco  # `import d4rl` skips these two when mjrl is missing
                import d4rl.pointmaze
                import gym

                self.env = cast(Any, gym.make(env_id))  # its annotations are of a later API than d4rl has
        except ImportError as error:
            raise UserError(
                f"--original-d4rl needs gym==0.23.1, d4rl==1.1, mujoco-py and MuJoCo 2.1.0 ({error}). "
                "docs/tasks.md has the steps; without the flag, D4RL's tasks run in Gymnasium"
            ) from error
        except Exception as error:  # mujoco-py raises bare Exceptions when its binaries are missing
            raise UserError(f"the gym and d4rl packages cannot build {env_id}: {str(error).strip()}") from error
        self.qlearning_dataset = d4rl.qlearning_dataset
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.env.observation_space.shape)
        self.action_space = gymnasium.spaces.Box(self.env.action_space.low, self.env.action_space.high)
        self.horizon = self.env.spec.max_episode_steps
        low, high = getattr(self.env, "ref_min_score", None), getattr(self.env, "ref_max_score", None)
        self.reference = None if low is None or high is None else (float(low), float(high))

    def download(self) -> Path:
        from d4rl.offline_env import download_dataset_from_url

        if not getattr(self.env, "dataset_url", None):
            raise UserError(f"d4rl has no dataset for {self.env.spec.id}; pass one with --dataset-path")
        try:
            return Path(download_dataset_from_url(self.env.dataset_url))
        except OSError as error:
            raise UserError(
                f"d4rl could not download {self.env.dataset_url} ({error}). "
                f"Put the file at {self.env.dataset_filepath}, or pass it with --dataset-path"
            ) from error

    def arrays(self) -> dict[str, np.ndarray]:
        return self.qlearning_dataset(self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        with _quietly():
            np.random.seed(seed)  # antmaze draws its goal from NumPy's global stream
            getattr(self.env, "wrapped_env", self.env).seed(seed)  # and d4rl's wrapper passes no seed on to the ant
            return self.env.reset(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, done, info = self.env.step(action)
        truncated = info.get("TimeLimit.truncated", False)
        return observation, reward, done and not truncated, truncated, info

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")
