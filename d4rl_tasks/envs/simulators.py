"""Gymnasium's simulators, corrected to behave as those that D4RL's data and scores come from."""

import contextlib
import io
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.registration import EnvSpec

from d4rl_tasks.data.catalog import CATALOG, unknown_id
from d4rl_tasks.envs.adroit import EndWhenPenDrops, corrected
from d4rl_tasks.envs.antmaze import AntMazeEnv
from d4rl_tasks.envs.locomotion import LOCOMOTION
from d4rl_tasks.envs.maze import MazeEnv
from d4rl_tasks.envs.physics import restore_contacts
from d4rl_tasks.errors import UserError


class ClipToUnit(gym.ActionWrapper):
    """D4RL clips actions before anything else, so the control cost is that of the clipped action."""

    def action(self, action: np.ndarray) -> np.ndarray:
        return np.asarray(action).clip(-1, 1)


def register_robotics() -> None:
    """Import gymnasium-robotics, which adds its ids to Gymnasium's and prints a notice about its older versions."""
    with contextlib.redirect_stderr(io.StringIO()):
        from gymnasium_robotics.utils import mujoco_utils
    # Its kitchen, Fetch and Shadow Hand envs compare joint types with NumPy integers, which mujoco 4.2's enums never equal.
    joints = SimpleNamespace(**{name: int(value) for name, value in mujoco.mjtJoint.__members__.items()})
    mujoco_utils.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": joints})


def make_env(env_id: str, render_mode: str | None = None) -> gym.Env:
    """The simulator of a catalog id, or any Gymnasium id as it is."""
    if env_id not in CATALOG:
        return _make_gymnasium(env_id, render_mode)
    entry = CATALOG[env_id]
    if entry.family == "pendulum":
        return gym.make("Pendulum-v1", render_mode=render_mode)
    env: Any
    if entry.family == "maze2d":
        env = MazeEnv(env_id.split("-")[1], dense="-dense" in env_id, render_mode=render_mode)
    elif entry.family == "antmaze":
        env = AntMazeEnv(env_id.split("-")[1], render_mode)
    elif entry.family in LOCOMOTION:
        env = ClipToUnit(LOCOMOTION[entry.family](render_mode=render_mode))
    else:
        register_robotics()
        env = gym.make(f"AdroitHand{entry.family.title()}-v1", render_mode=render_mode).unwrapped
        env = EndWhenPenDrops(env) if entry.family == "pen" else corrected(env)
    restore_contacts(env.unwrapped.model)
    return gym.wrappers.TimeLimit(env, entry.horizon)


def _make_gymnasium(env_id: str, render_mode: str | None) -> gym.Env:
    if env_id not in gym.registry:
        register_robotics()
    try:
        env = make_quietly(env_id, render_mode)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise unknown_id(env_id, tuple(gym.registry)) from error
    except (gym.error.Error, ImportError, ValueError) as error:
        raise UserError(f"cannot build --env-id {env_id!r}: {error}") from error
    return flattened(env, env_id)


def make_quietly(spec: str | EnvSpec, render_mode: str | None) -> gym.Env:
    """`gym.make`, without its advice to an env's authors, and without the file that gymnasium-robotics' mazes leave behind."""
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    with warnings.catch_warnings(action="ignore"):
        env = gym.make(spec, disable_env_checker=True, **options)
    maze: Any = env.unwrapped
    if type(maze).__module__.startswith("gymnasium_robotics.envs.maze"):
        Path(maze.tmp_xml_file_path).unlink(missing_ok=True)
    return env


def flattened(env: gym.Env, env_id: str) -> gym.Env:
    """Check that the actions are a bounded vector, and make the observations a vector."""
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
        raise UserError(f"{env_id} has discrete actions, {actions}; the algorithm needs continuous (Box) ones")
    if len(actions.shape) != 1 or not actions.is_bounded():
        raise UserError(f"{env_id} has actions {actions}; the actor's tanh needs a vector with finite bounds")
    return gym.wrappers.FlattenObservation(env)
