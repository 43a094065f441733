"""A sewage works' aeration basin in engineering units, and a log of 120 two-day spells under an oxygen controller.

From the checkout:

    python -m examples.basin basin.csv    a plant historian's table
    python -m examples.basin basin.npz    the same log as arrays
    python sajrip_continuous.py --env-id examples.basin:Basin-v0 --dataset-path basin.npz
"""

import math

import gymnasium as gym
import numpy as np

from examples import recording

DT, HOURS, VOLUME = 600.0, 1 / 6, 6000.0  # a step in s and in h, and m³. Concentrations are in mg/l.
TRANSFER, SATURATED = 1.5e-3, 9.0  # oxygen's rate of transfer, per hour for each m³/h of air, and its ceiling
COLUMNS = "spell time ammonium nitrate oxygen carbon inflow load temperature price hour air methanol reward breach"


def nitrification(ammonium: float, oxygen: float, temperature: float) -> float:
    return 9 * 1.07 ** (temperature - 15) * ammonium / (ammonium + 1) * oxygen / (oxygen + 0.6)


class Basin(gym.Env):
    """Sees ammonium, nitrate, oxygen and spare carbon in the basin, the inflow (m³/h) and its ammonium, the temperature (°C),
    the price of power ($/kWh) and the hour. Sets the blowers (m³/h) and the methanol pump (l/h).
    The reward is minus the cost of power, methanol and the nitrogen let out, in dollars. Much ammonium breaches the permit."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (9,))
    action_space: gym.spaces.Box = gym.spaces.Box(np.zeros(2, np.float32), np.array([8000, 120], np.float32))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform([1, 6, 1, 2, 600, 30, 12, 0.1, 0], [4, 14, 3, 8, 900, 40, 20, 0.1, 0]).tolist()
        return np.array(self.state, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        air, methanol = np.clip(action, self.action_space.low, self.action_space.high).tolist()
        ammonium, nitrate, oxygen, carbon, inflow, load, temperature, price, hour = self.state
        dilution, dt = inflow / VOLUME, HOURS / 10
        for _ in range(10):
            nitrified, fed = nitrification(ammonium, oxygen, temperature), carbon / (carbon + 8)
            denitrified = 14 * fed * nitrate / (nitrate + 1) * 0.8 / (oxygen + 0.8)
            burnt = 10 * fed * oxygen / (oxygen + 0.6)
            ammonium += dt * (dilution * (load - ammonium) - nitrified)
            nitrate += dt * (nitrified - denitrified - dilution * nitrate)
            carbon += dt * (dilution * (60 - carbon) + 1200 * methanol / VOLUME - 3 * denitrified - burnt)
            oxygen = max(oxygen + dt * (TRANSFER * air * (SATURATED - oxygen) - 4.3 * nitrified - burnt), 0)
        fines = inflow / 1000 * (4 * ammonium + 3 * max(ammonium - 4, 0) ** 2 + 3 * nitrate + 0.3 * carbon)
        breach = ammonium > 15
        reward = -HOURS * (price * 0.04 * air + 0.35 * methanol + fines) - 5000 * breach

        noise, hour = self.np_random.normal(size=2).tolist(), (hour + HOURS) % 24
        inflow = max(inflow + 0.1 * (850 - 300 * math.cos(2 * math.pi * (hour - 3) / 24) - inflow) + 30 * noise[0], 100)
        load += 0.03 * (35 - load) + 0.8 * noise[1]
        price = 0.25 if 16 <= hour < 21 else 0.1
        self.state = [ammonium, nitrate, oxygen, carbon, inflow, load, temperature, price, hour]
        return np.array(self.state, np.float32), reward, breach, False, {}


gym.register("Basin-v0", f"{__name__}:Basin", max_episode_steps=288)


def oxygen_controller(rng: np.random.Generator) -> recording.Policy:
    """Holds the oxygen near a set point, whatever the load, and doses at a steady rate. Each spell has its own of both."""
    set_point, dose = rng.uniform([1.5, 10], [3.5, 70])
    drift = np.zeros(2)

    def act(s: np.ndarray) -> np.ndarray:
        drift[:] = 0.7 * drift + rng.normal(size=2) * [350, 8]  # the operator's trims
        return np.array([2600 + 700 * (set_point - s[2]), dose]) + drift

    return act


def model_based(rng: np.random.Generator) -> recording.Policy:
    """Aerates no more than the ammonium demands, and keeps a little carbon to spare."""

    def act(s: np.ndarray) -> np.ndarray:
        ammonium, _, oxygen, carbon, _, _, temperature, _, _ = s.tolist()
        wanted = min(max(0.35 * ammonium, 0.2), 4)
        uptake = 4.3 * nitrification(ammonium, wanted, temperature) + 10 * carbon / (carbon + 8) * wanted / (wanted + 0.6)
        return np.array([(uptake + 2 * (wanted - oxygen)) / (TRANSFER * (SATURATED - wanted)), 60 + 10 * (10 - carbon)])

    return act


if __name__ == "__main__":
    recording.main("Basin-v0", oxygen_controller, model_based, 120, COLUMNS, DT)
