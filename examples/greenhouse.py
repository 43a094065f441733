"""A hectare of glasshouse in engineering units, and a log of 150 days under thermostats and a timer.

From the checkout:

    python -m examples.greenhouse greenhouse.csv    a plant historian's table
    python -m examples.greenhouse greenhouse.npz    the same log as arrays
    python sajrip_continuous.py --env-id examples.greenhouse:Greenhouse-v0 --dataset-path greenhouse.npz
"""

import math

import gymnasium as gym
import numpy as np

from examples import recording

DT, DAY, HEIGHT = 300.0, 86400.0, 5.0  # s, s and m. Flows and capacities are for one m² of floor.
AIR, PIPES, SOIL = 4e4, 8e3, 3e5  # heat capacities, J/K
GLASS, PIPE_TO_AIR, SOIL_TO_AIR = 6.0, 5.0, 4.0  # conductances, W/K
DOSE, CO2_PRICE = 0.0152, 0.02  # ppm m/s and dollars a step, for each kg/h of CO2
COLUMNS = "day time air pipes soil humidity co2 outside sun wind clock boiler vents dosing reward crop_lost"


def saturation(celsius: float) -> float:
    """The most water that air can hold, in kg/m³."""
    return 0.0051 * math.exp(0.06 * celsius)


def transpiration(air: float, humidity: float, sun: float) -> float:
    return (0.001 + 1e-5 * sun) * (saturation(air) - humidity)  # kg/s


def airflow(vents: float, wind: float) -> float:
    return 4e-4 + vents * (0.005 + 0.002 * wind)  # m/s


def crop_value(air: float, sun: float) -> float:
    """What would grow in a step with unlimited CO2, in dollars."""
    return 70 * sun / (sun + 300) * math.exp(-(((air - 23) / 10) ** 2))


class Greenhouse(gym.Env):
    """Sees the temperatures of the air, heating pipes and soil (°C), humidity (kg/m³), CO2 (ppm), the temperature outside (°C),
    sunshine (W/m²), wind (m/s) and the time of day (s). Sets the boiler (kW), the vents (0 to 1) and CO2 dosing (kg/h).
    The reward is growth less fuel, CO2 and damage by cold and damp, in dollars. Frost or great heat kills the crop."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (9,))
    action_space: gym.spaces.Box = gym.spaces.Box(np.zeros(3, np.float32), np.array([2000, 1, 250], np.float32))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        air, pipes, soil, damp, co2, wind, self.season, self.clear_sky = self.np_random.uniform(
            [15, 25, 17, 0.7, 450, 1, 7, 0.4], [19, 40, 20, 0.85, 650, 5, 14, 1]
        ).tolist()
        self.state = [air, pipes, soil, damp * saturation(air), co2, self.season - 3, 0, wind, 0]
        return np.array(self.state, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        boiler, vents, dosing = np.clip(action, self.action_space.low, self.action_space.high).tolist()
        air, pipes, soil, humidity, co2, outside, sun, wind, clock = self.state
        flow, growth = airflow(vents, wind), crop_value(air, sun) * co2 / (co2 + 400)
        from_pipes, from_soil = PIPE_TO_AIR * (pipes - air), SOIL_TO_AIR * (soil - air)
        refreshed = DT / (HEIGHT + DT * flow)  # an implicit step, which stays stable with the vents wide open
        humidity += refreshed * (transpiration(air, humidity, sun) - flow * (humidity - 0.8 * saturation(outside)))
        co2 += refreshed * (DOSE * dosing - 0.015 * growth - flow * (co2 - 420))
        air += DT * (0.35 * sun + from_pipes + from_soil - (GLASS + 1200 * flow) * (air - outside)) / AIR
        pipes += DT * (boiler / 10 - from_pipes) / PIPES
        soil += DT * (0.05 * sun - from_soil) / SOIL
        humidity = min(humidity, saturation(air))  # the rest condenses

        noise, clock = self.np_random.normal(size=3).tolist(), clock + DT
        self.clear_sky = min(max(self.clear_sky + 0.02 * (0.7 - self.clear_sky) + 0.04 * noise[0], 0.15), 1)
        sun = 750 * self.clear_sky * max(-math.cos(2 * math.pi * clock / DAY), 0)
        outside += 0.05 * (self.season - 4 * math.cos(2 * math.pi * (clock - 7200) / DAY) - outside) + 0.2 * noise[1]
        wind = abs(wind + 0.03 * (3 - wind) + 0.35 * noise[2])
        self.state = [air, pipes, soil, humidity, co2, outside, sun, wind, clock % DAY]

        damage = 0.5 * max(17 - air, 0) ** 2 + 800 * max(humidity / saturation(air) - 0.85, 0) ** 2
        lost = not 4 < air < 45
        reward = growth - 0.004 * boiler - CO2_PRICE * dosing - damage - 5000 * lost
        return np.array(self.state, np.float32), reward, lost, False, {}


gym.register("Greenhouse-v0", f"{__name__}:Greenhouse", max_episode_steps=288)


def thermostats(rng: np.random.Generator) -> recording.Policy:
    """Heats and vents by temperature alone, and doses by the clock. Each day's grower has set points of their own."""
    heat_below, vent_above, dose = rng.uniform([17, 19, 20], [22, 25, 140])
    drift = np.zeros(3)

    def act(s: np.ndarray) -> np.ndarray:
        drift[:] = 0.8 * drift + rng.normal(size=3) * [90, 0.04, 12]  # the grower's trims
        air, working_hours = s[0], 5 * 3600 < s[8] < 19 * 3600
        return np.array([600 + 200 * (heat_below - air), 0.1 + 0.1 * max(air - vent_above, 0), dose * working_hours]) + drift

    return act


def model_based(rng: np.random.Generator) -> recording.Policy:
    """Vents no more than damp and heat demand, heats to just short of cold damage, and doses while CO2 pays for itself."""

    def act(s: np.ndarray) -> np.ndarray:
        air, pipes, soil, humidity, co2, outside, sun, wind, _ = s.tolist()
        gains, warmer = 0.35 * sun + SOIL_TO_AIR * (soil - air), max(air - outside, 1)
        surplus = transpiration(air, humidity, sun) + HEIGHT * (humidity - 0.86 * saturation(air)) / DT
        to_dry = surplus / max(humidity - 0.8 * saturation(outside), 1e-4)
        to_cool = (gains - GLASS * warmer + AIR * (air - 25) / 1800) / (1200 * warmer)
        shut, wide = airflow(0, wind), airflow(1, wind)
        flow = min(max(to_dry, to_cool, shut), wide)
        heat = (GLASS + 1200 * flow) * (air - outside) - gains + AIR * (16.7 + min(sun / 40, 4) - air) / 1800
        boiler = 10 * (heat + 2 * (heat - PIPE_TO_AIR * (pipes - air)))
        value = crop_value(air, sun)
        best_co2 = math.sqrt(400 * value * (DOSE / CO2_PRICE - 0.015) / flow) - 400  # where a further kg earns its price
        dosing = (0.015 * value * co2 / (co2 + 400) + flow * (co2 - 420) + HEIGHT * (best_co2 - co2) / 600) / DOSE
        return np.array([boiler, (flow - shut) / (wide - shut), dosing])

    return act


if __name__ == "__main__":
    recording.main("Greenhouse-v0", thermostats, model_based, 150, COLUMNS, DT)
