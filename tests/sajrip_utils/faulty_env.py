"""Pendulums that go wrong, as users' own envs do."""

import os

import gymnasium as gym
import numpy as np


class Faulty(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (3,)), gym.spaces.Box(-2, 2, (1,))

    def __init__(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps += 1
        fault = self.fault if self.steps == 3 else None
        if fault == "Raises":
            raise ZeroDivisionError("the tank is empty")
        if fault == "Crashes":
            os._exit(1)
        observation = np.full(3, np.nan if fault == "NanState" else 0, np.float32)
        return observation, np.nan if fault == "NanReward" else 1.0, self.steps == (70 if self.fault == "Long" else 5), False, {}


for name in ("Raises", "Crashes", "NanState", "NanReward", "Long"):
    gym.register(f"{name}-v0", Faulty, kwargs={"fault": name})
