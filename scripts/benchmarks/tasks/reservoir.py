"""A reservoir with a power plant, day by day for five years. Snow melts into it in spring.

Released water earns the day's power price, and more when the lake is high. Farms downstream need
water in summer, and what spills over the dam floods them. Wet and dry years are beyond control.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

DAYS, SECONDS_A_DAY = 5 * 365, 86_400
CAPACITY_M3, TURBINE_M3_S, RIVER_M3_S = 4e8, 90.0, 140.0  # the river floods above its flow
SHORTAGE_COST, FLOOD_COST = 3000.0, 1500.0  # EUR a day, for each m³/s

Observation = dict[str, np.ndarray]


class Reservoir(gym.Env):
    """The action is the release in m³/s, and the reward is the day's profit in EUR."""

    def __init__(self) -> None:
        self.action_space = Box(0, TURBINE_M3_S, (1,))
        self.observation_space = gym.spaces.Dict(
            storage_m3=Box(0, CAPACITY_M3, (1,)),
            inflow_m3_s=Box(0, np.inf, (1,)),
            demand_m3_s=Box(0, 50, (1,)),
            price_eur_mwh=Box(0, np.inf, (1,)),
            day_of_year=Box(0, 365, (1,)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng, t = self.np_random, np.arange(DAYS + 1)
        day = t % 365

        def drift(days: int, size: float) -> np.ndarray:
            return np.exp(np.interp(t, t[::days], rng.normal(0, size, len(t[::days]))))

        melt = 95 * np.exp(-(((day - 135) / 35) ** 2)) * rng.lognormal(0, 0.3, 6)[t // 365]
        self.inflow = (20 + melt) * drift(6, 0.35)
        self.demand = 6 + 26 * np.exp(-(((day - 215) / 40) ** 2))
        usual_price = (75 + 22 * np.cos(2 * np.pi * (day - 15) / 365)) * (1 - 0.25 * (t % 7 > 4))
        self.price = usual_price * drift(10, 0.2) * rng.lognormal(0, 0.15, len(t))
        self.t, self.storage, self.short_days = 0, CAPACITY_M3 * rng.uniform(0.4, 0.7), 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        t, head_m = self.t, 40 + 40 * (self.storage / CAPACITY_M3) ** 0.5
        water = self.storage + SECONDS_A_DAY * float(self.inflow[t])
        release = min(max(float(action[0]), 0), TURBINE_M3_S, water / SECONDS_A_DAY)
        water = max(water - SECONDS_A_DAY * release, 0)
        self.storage = min(water, CAPACITY_M3)
        flow = release + (water - self.storage) / SECONDS_A_DAY
        shortage, flood = max(float(self.demand[t]) - flow, 0), max(flow - RIVER_M3_S, 0)
        mwh = 24 * 0.9 * 9.81e-3 * head_m * release
        reward = mwh * float(self.price[t]) - SHORTAGE_COST * shortage - FLOOD_COST * flood
        self.t, self.short_days = t + 1, self.short_days + (shortage > 1)
        return self.observe(), reward, False, self.t >= DAYS, {"short_days": self.short_days}

    def observe(self) -> Observation:
        t = self.t
        return {
            "storage_m3": np.float32([self.storage]),
            "inflow_m3_s": np.float32([self.inflow[t]]),
            "demand_m3_s": np.float32([self.demand[t]]),
            "price_eur_mwh": np.float32([self.price[t]]),
            "day_of_year": np.float32([t % 365]),
        }


def guide_curve(
    observation: Observation,
    spring: float = 0.3,
    summer: float = 1.0,
    price: float = 75.0,
    steepness: float = 2.2,
) -> np.ndarray:
    """Meets the demand, and runs flat out when power is dearer than the water.

    Water is dear below a curve of levels, which is low before the melt and high after it.
    """
    now = {name: float(value[0]) for name, value in observation.items()}
    guide = np.interp(now["day_of_year"], (105, 180, 320), (spring, summer, summer), period=365)
    level = now["storage_m3"] / CAPACITY_M3
    if now["price_eur_mwh"] > price * np.exp(steepness * (guide - level)):
        return np.float32([TURBINE_M3_S])
    would_spill = now["inflow_m3_s"] - (CAPACITY_M3 - now["storage_m3"]) / SECONDS_A_DAY
    return np.float32([min(max(now["demand_m3_s"], would_spill), TURBINE_M3_S)])
