"""D4RL's hopper, walker2d and halfcheetah: Gymnasium's v4 envs with the masses of MuJoCo 2.1.0."""

from typing import Any

import mujoco
from gymnasium.envs.mujoco import MujocoEnv, half_cheetah_v4, hopper_v4, walker2d_v4

from d4rl_tasks.envs.physics import compile_with_old_masses


def _load(env: MujocoEnv) -> tuple[Any, Any]:
    """Replaces the method with which a MujocoEnv loads its model: the v4 envs take no model as an argument."""
    return compile_with_old_masses(mujoco.MjSpec.from_file(env.fullpath))


class Hopper(hopper_v4.HopperEnv):
    _initialize_simulation = _load


class Walker2d(walker2d_v4.Walker2dEnv):
    _initialize_simulation = _load


class HalfCheetah(half_cheetah_v4.HalfCheetahEnv):
    _initialize_simulation = _load


LOCOMOTION = {"hopper": Hopper, "walker2d": Walker2d, "halfcheetah": HalfCheetah}
