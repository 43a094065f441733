"""D4RL's antmaze simulator: Gymnasium's ant in the mazes of maze2d, four metres to a cell."""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

from d4rl_tasks.envs.maze import GOAL_RADIUS, cells
from d4rl_tasks.envs.physics import compile_with_old_masses, runge_kutta_step

CELL = 4.0
GOALS = {"umaze": (3, 1), "medium": (6, 6), "large": (7, 9)}  # row and column


def _centre(cell: Any) -> np.ndarray:
    """The (x, y) of a (row, column). The ant starts at the origin, in cell (1, 1)."""
    return CELL * (np.flip(cell) - 1)


class AntMazeEnv(MujocoEnv):
    """Observes positions and velocities, but not the goal. Only the goal pays or ends an episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, layout: str, render_mode: str | None = None) -> None:
        self.grid, self.goal_cell = cells(layout), GOALS[layout]
        middle = _centre(np.subtract(self.grid.shape, 1) / 2)
        camera: Any = {"lookat": np.array([*middle, 0]), "distance": 1.4 * CELL * max(self.grid.shape), "elevation": -90}
        observations = gym.spaces.Box(-np.inf, np.inf, (29,), np.float64)
        super().__init__("ant.xml", 5, observations, render_mode, camera_id=-1, default_camera_config=camera)
        self.goal = self.model.site("goal").pos[:2]  # a view, so that the marker in a video follows it

    def _initialize_simulation(self) -> tuple[Any, Any]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        spec.option.timestep = 0.02
        spec.geom("floor").material, spec.geom("floor").rgba = "", [0.03, 0.05, 0.1, 1]  # a plain one, so that the ant shows
        spec.worldbody.add_site(name="goal", pos=[*_centre(self.goal_cell), 0], size=[GOAL_RADIUS] * 3, rgba=[0.9, 0.2, 0.2, 1])
        for wall in np.argwhere(self.grid == "#"):
            box = {"type": mujoco.mjtGeom.mjGEOM_BOX, "pos": [*_centre(wall), 1], "size": [CELL / 2, CELL / 2, 1]}
            spec.worldbody.add_geom(**box, conaffinity=1, rgba=[0.3, 0.3, 0.35, 1])
        for geom in spec.geoms:
            geom.solimp[:3] = 0.8, 0.8, 0.01
        for motor in spec.actuators:
            motor.gear[0] = 30
        return compile_with_old_masses(spec)

    def reset_model(self) -> np.ndarray:
        rng = self.np_random
        self.goal[:] = _centre(self.goal_cell) + rng.uniform(0, 1, 2) + rng.uniform(0, 0.5, 2)
        qpos = self.init_qpos + rng.uniform(-0.1, 0.1, self.model.nq)
        mujoco.mj_normalizeQuat(self.model, qpos)  # MuJoCo 2.1.0 did so before the first observation
        self.set_state(qpos, rng.normal(0, 0.1, self.model.nv))
        return self.state_vector()

    def step(self, action: np.ndarray) -> tuple:
        self.data.ctrl = action  # MuJoCo clips it to ctrlrange
        for _ in range(self.frame_skip):
            runge_kutta_step(self.model, self.data)
        arrived = bool(np.linalg.norm(self.data.qpos[:2] - self.goal) <= GOAL_RADIUS)
        return self.state_vector(), float(arrived), arrived, False, {}
