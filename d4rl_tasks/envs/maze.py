"""D4RL's maze2d simulator: a ball pushed through a grid of walls."""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

LAYOUTS = {
    "umaze": "##### #GOO# ###O# #OOO# #####",
    "medium": "######## #OO##OO# #OO#OOO# ##OOO### #OO#OOO# #O#OO#O# #OOO#OG# ########",
    "large": "############ #OOOO#OOOOO# #O##O#O#O#O# #OOOOOO#OOO# #O####O###O# #OO#O#OOOOO# ##O#O#O#O### "
    "#OO#OOO#OGO# ############",
}
MAX_SPEED = 5.0
GOAL_RADIUS = 0.5


def cells(layout: str) -> np.ndarray:
    return np.array([list(row) for row in LAYOUTS[layout].split()])


def _mjcf(grid: np.ndarray, goal: np.ndarray) -> str:
    walls = "".join(f'<geom type="box" pos="{i + 1} {j + 1} 0" size=".5 .5 .2"/>' for i, j in np.argwhere(grid == "#"))
    return f"""
    <mujoco>
      <option timestep="0.01" gravity="0 0 0" iterations="20" integrator="Euler"/>
      <default>
        <joint type="slide" damping="1"/>
        <geom condim="1" margin="0.002" rgba=".6 .6 .7 1"/>
        <motor gear="100" ctrllimited="true" ctrlrange="-1 1"/>
      </default>
      <worldbody>
        {walls}
        <site name="goal" pos="{goal[0] + 1.2} {goal[1] + 1.2} -.2" size=".2" rgba=".9 .2 .2 1"/>
        <body name="ball" pos="1.2 1.2 0">
          <geom type="sphere" size="0.1" density="1000" rgba=".2 .9 .3 1"/>
          <joint name="x" axis="1 0 0"/>
          <joint name="y" axis="0 1 0"/>
        </body>
      </worldbody>
      <actuator><motor joint="x"/><motor joint="y"/></actuator>
    </mujoco>"""


class MazeEnv(gym.Env):
    """Observes position and velocity. Never terminates."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 100}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, layout: str, dense: bool = False, render_mode: str | None = None) -> None:
        grid = cells(layout)
        self.free_cells = np.argwhere(grid != "#")
        self.goal = np.argwhere(grid == "G")[0]
        self.dense = dense
        self.model = mujoco.MjModel.from_xml_string(_mjcf(grid, self.goal))
        ball = self.model.body("ball")
        ball.invweight0[0] = (2 / 3) / ball.mass[0]  # as MuJoCo 2.1 computed it; it sets how soft the walls are
        self.data = mujoco.MjData(self.model)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.render_mode = render_mode
        camera = {"lookat": np.array([*(np.add(grid.shape, 1) / 2), 0]), "distance": 1.4 * max(grid.shape), "elevation": -90}
        self.renderer = MujocoRenderer(self.model, self.data, camera, width=480, height=480)

    def reward(self, position: np.ndarray) -> np.ndarray:
        distance = np.linalg.norm(position - self.goal, axis=-1)
        return np.exp(-distance) if self.dense else 1.0 * (distance <= GOAL_RADIUS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos = self.np_random.choice(self.free_cells) + self.np_random.uniform(-0.1, 0.1, 2)
        self.data.qvel = self.np_random.normal(0, 0.1, 2)
        mujoco.mj_forward(self.model, self.data)
        return np.concatenate([self.data.qpos, self.data.qvel]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.data.ctrl = action  # MuJoCo clips it to ctrlrange
        self.data.qvel = self.data.qvel.clip(-MAX_SPEED, MAX_SPEED)
        mujoco.mj_step(self.model, self.data)
        return np.concatenate([self.data.qpos, self.data.qvel]), float(self.reward(self.data.qpos)), False, False, {}

    def render(self) -> Any:
        return self.renderer.render(self.render_mode)

    def close(self) -> None:
        self.renderer.close()
