"""A steam-heated tank in engineering units, and a log of 200 two-hour shifts under a badly tuned PI controller.

From the checkout:

    python -m examples.tank tank.csv    a plant historian's table
    python -m examples.tank tank.npz    the same log as arrays
    python sajrip_continuous.py --env-id examples.tank:Tank-v0 --dataset-path tank.npz
"""

import gymnasium as gym
import numpy as np

from examples import recording

AREA, DT, LEVEL, TEMPERATURE = 3.0, 30.0, 2.0, 338.0  # m², s, and the set points in m and K
COLUMNS = "shift time level temperature steam_pressure inlet_temperature draw air_pressure valve pump reward tripped"


class Tank(gym.Env):
    """Sees level (m), temperature (K), steam pressure (Pa), inlet temperature (K), draw (m³/s) and air pressure (Pa).
    Sets the steam valve (%) and the feed pump (rpm). The reward is minus the cost in dollars; a trip ends the shift."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,))
    action_space: gym.spaces.Box = gym.spaces.Box(np.array([0, 600], np.float32), np.array([100, 3000], np.float32))

    def look(self) -> np.ndarray:
        return np.array([self.level, self.temperature, self.steam, self.inlet, self.draw, 101325], np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.level, self.temperature, self.steam, self.inlet, self.draw = self.np_random.uniform(
            [1.5, 332, 3.6e5, 286, 0.008], [2.5, 344, 4.4e5, 294, 0.014]
        )
        return self.look(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        valve, rpm = np.clip(action, self.action_space.low, self.action_space.high).tolist()
        feed, heat = rpm * 6.5e-6, valve / 100 * 1.1 * (self.steam / 4e5) ** 0.5  # m³/s and K m³/s
        self.temperature += DT * (heat + feed * (self.inlet - self.temperature)) / (AREA * max(self.level, 0.3))
        self.level += DT * (feed - self.draw) / AREA
        noise = self.np_random.normal(size=3)
        self.steam += 0.05 * (4e5 - self.steam) + 1.2e4 * noise[0]
        self.inlet += 0.02 * (290 - self.inlet) + 0.4 * noise[1]
        self.draw = float(np.clip(self.draw + 0.03 * (0.011 - self.draw) + 6e-4 * noise[2], 0.005, 0.017))
        cost = 0.15 * (self.temperature - TEMPERATURE) ** 2 + 4 * (self.level - LEVEL) ** 2 + 0.6 * heat + 0.4 * (rpm / 3000) ** 3
        tripped = not (0.4 < self.level < 3.6 and 318 < self.temperature < 358)
        return self.look(), -cost - 5000 * tripped, tripped, False, {}


gym.register("Tank-v0", f"{__name__}:Tank", max_episode_steps=240)


def pi_controller(rng: np.random.Generator) -> recording.Policy:
    integral, drift = np.zeros(2), np.zeros(2)

    def act(s: np.ndarray) -> np.ndarray:
        error = np.array([TEMPERATURE - s[1], LEVEL - s[0]])
        integral[:] += error
        drift[:] = 0.8 * drift + rng.normal(size=2) * [5, 110]  # operators' trims
        return np.array([48, 1700]) + error * [1.5, 450] + integral * [0.08, 12] + drift

    return act


def model_based(rng: np.random.Generator) -> recording.Policy:
    def act(s: np.ndarray) -> np.ndarray:
        level, temperature, steam, inlet, draw, _ = s.tolist()
        feed = np.clip(draw + 0.3 * AREA * (LEVEL - level) / DT, 0.004, 0.018)
        heat = feed * (temperature - inlet) + 0.8 * AREA * level * (TEMPERATURE - temperature) / DT
        return np.array([100 * heat / 1.1 / (steam / 4e5) ** 0.5, feed / 6.5e-6])

    return act


if __name__ == "__main__":
    recording.main("Tank-v0", pi_controller, model_based, 200, COLUMNS, DT)
