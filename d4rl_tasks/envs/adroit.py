"""Corrections to the Adroit hand's tasks in gymnasium-robotics 1.4.2."""

from typing import Any

import gymnasium as gym
import numpy as np


class EndWhenPenDrops(gym.Wrapper):
    def step(self, action: np.ndarray) -> tuple:
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, bool(observation[26] < 0.075), truncated, info


def corrected(env: gym.Env) -> gym.Env:
    """Door, hammer and relocate with their original dense rewards; any other env as it is.

    Those charge 0.1 times the palm's distance from what it must grasp. gymnasium-robotics pays it.
    """
    hand: Any = env.unwrapped
    name = type(hand).__name__
    if name not in ("AdroitHandDoorEnv", "AdroitHandHammerEnv", "AdroitHandRelocateEnv") or hand.sparse_reward:
        return env
    palm = hand.data.site("S_grasp")
    handle = hand.data.site("S_handle") if name == "AdroitHandDoorEnv" else hand.data.body("Object")
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) - 0.2 * float(np.linalg.norm(palm.xpos - handle.xpos)))
