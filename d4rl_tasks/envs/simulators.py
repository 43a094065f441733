"""Gymnasium's simulators, corrected to behave as those that D4RL's data and scores come from."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import half_cheetah_v4, hopper_v4, walker2d_v4

from d4rl_tasks.data.catalog import CATALOG, unknown_id
from d4rl_tasks.envs.maze import MazeEnv
from d4rl_tasks.errors import UserError

LOCOMOTION: dict[str, Callable[..., Any]] = {
    "hopper": hopper_v4.HopperEnv,
    "walker2d": walker2d_v4.Walker2dEnv,
    "halfcheetah": half_cheetah_v4.HalfCheetahEnv,
}


class ClipToUnit(gym.ActionWrapper):
    """D4RL clips actions before anything else, so the control cost is that of the clipped action."""

    def action(self, action: np.ndarray) -> np.ndarray:
        return np.asarray(action).clip(-1, 1)


class EndWhenPenDrops(gym.Wrapper):
    def step(self, action: np.ndarray) -> tuple:
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, bool(observation[26] < 0.075), truncated, info


class DoorReward(gym.Wrapper):
    """The original dense reward. gymnasium-robotics 1.4.2 pays the hand for keeping away from the handle."""

    def step(self, action: np.ndarray) -> tuple:
        observation, _, terminated, truncated, info = self.env.step(action)
        angle, reach = observation[28], np.linalg.norm(observation[35:38])
        velocity = self.get_wrapper_attr("data").qvel
        reward = -0.1 * reach - 0.1 * (angle - 1.57) ** 2 - 1e-5 * velocity @ velocity
        reward += 2 * (angle > 0.2) + 8 * (angle > 1.0) + 10 * (angle > 1.35)
        return observation, float(reward), terminated, truncated, info


def _restore_capsule_inertia(env: Any) -> None:
    """Up to MuJoCo 2.1.0, a capsule weighed as much as a cylinder of half-length h + r/2."""
    spec = mujoco.MjSpec.from_file(env.fullpath)
    compiled = spec.compile()
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            capsule = compiled.geom(geom.name)
            radius, half_length = capsule.size[:2]
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [radius, half_length + radius / 2, 0]
            if not np.isnan(geom.fromto[0]):
                geom.fromto, geom.pos, geom.quat = np.full(6, np.nan), capsule.pos, capsule.quat
    cylinders = spec.compile()
    for field in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(env.model, field)[:] = getattr(cylinders, field)
    mujoco.mj_setConst(env.model, env.data)


def _restore_contacts(model: Any) -> None:
    """Undo the changes to collision detection that came after MuJoCo 3.2."""
    version = tuple(map(int, mujoco.__version__.split(".")[:2]))
    if version >= (3, 3):
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD)
    if version >= (3, 5):
        model.geom_margin[:] /= 2
    if version >= (3, 8):
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)


def register_robotics() -> None:
    """Import gymnasium-robotics, which adds its ids to Gymnasium's and prints a notice about its older versions."""
    with contextlib.redirect_stderr(io.StringIO()):
        import gymnasium_robotics  # noqa: F401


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
    elif entry.family in LOCOMOTION:
        env = ClipToUnit(LOCOMOTION[entry.family](render_mode=render_mode))
        _restore_capsule_inertia(env.unwrapped)
    else:
        register_robotics()
        name, correction = {"pen": ("Pen", EndWhenPenDrops), "door": ("Door", DoorReward)}[entry.family]
        env = correction(gym.make(f"AdroitHand{name}-v1", render_mode=render_mode).unwrapped)
    _restore_contacts(env.unwrapped.model)
    return gym.wrappers.TimeLimit(env, entry.horizon)


def _make_gymnasium(env_id: str, render_mode: str | None) -> gym.Env:
    if env_id not in gym.registry:
        register_robotics()
    try:
        env = gym.make(env_id, **({"render_mode": render_mode} if render_mode else {}))  # type: ignore[arg-type]
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise unknown_id(env_id, tuple(gym.registry)) from error
    except (gym.error.Error, ImportError, ValueError) as error:
        raise UserError(f"cannot build --env-id {env_id!r}: {error}") from error
    return flattened(env, env_id)


def flattened(env: gym.Env, env_id: str) -> gym.Env:
    """Check that the actions are a bounded vector, and make the observations a vector."""
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
        raise UserError(f"{env_id} has discrete actions, {actions}; the algorithm needs continuous (Box) ones")
    if len(actions.shape) != 1 or not actions.is_bounded():
        raise UserError(f"{env_id} has actions {actions}; the actor's tanh needs a vector with finite bounds")
    return gym.wrappers.FlattenObservation(env)
