"""A house's heat pump, hour by hour from October to April. Each episode has its own weather.

The house stores heat, so it pays to warm it in cheap hours and before people come home. The bill
includes the household's other electricity, which the agent cannot control.
"""

from datetime import UTC, datetime
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

DAYS, AHEAD = 212, 8  # the hours for which prices and setpoints are known
POWER_KW, LOSS_KW_PER_K, MASS_KWH_PER_K = 2.5, 0.22, 8.0
TOO_WARM_C, COLD_COST, WARM_COST = 23.0, 0.3, 0.1  # the costs are in EUR per kelvin and hour

Observation = dict[str, np.ndarray]


def efficiency(outdoor_c: float) -> float:
    """The heat pump's coefficient of performance."""
    return min(max(3.2 + 0.08 * outdoor_c, 1.5), 5.0)


class Heating(gym.Env):
    """The action is the electric power in kW. The reward is minus bill and discomfort, in EUR."""

    def __init__(self) -> None:
        self.action_space = Box(0, POWER_KW, (1,))
        self.observation_space = gym.spaces.Dict(
            indoor_c=Box(-30, 70, (1,)),
            outdoor_c=Box(-40, 50, (1,)),
            sun_kw=Box(0, 5, (1,)),
            price_next_8h=Box(0, 2, (AHEAD,)),
            setpoint_next_8h=Box(10, 25, (AHEAD,)),
            timestamp=Box(0, 4e9, (1,), np.float64),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng, t = self.np_random, np.arange(24 * (DAYS + 1))
        start = datetime(int(rng.integers(2015, 2025)), 10, 1, tzinfo=UTC)
        hour, day, winter = t % 24, t // 24, np.sin(np.pi * t / len(t))
        fronts = np.interp(t, t[::72], rng.normal(0, 4, len(t[::72])))
        self.outdoor = 12 - 12 * winter + fronts + 3 * np.cos(2 * np.pi * (hour - 15) / 24)
        daylight = np.maximum(0, np.cos(2 * np.pi * (hour - 12) / 24) - 0.4 * winter)
        self.sun = 2.5 * daylight * rng.uniform(0.1, 1, DAYS + 1)[day]
        peaks = 0.6 * np.exp(-((hour - 8) ** 2) / 5) + np.exp(-((hour - 19) ** 2) / 7)
        level, spread = rng.uniform(0.14, 0.24, DAYS + 1), rng.uniform(0.1, 0.4, DAYS + 1)
        self.price = np.float32(level[day] + spread[day] * peaks)
        self.other_kw = (0.3 + 0.9 * peaks) * rng.lognormal(0, 0.5, len(t))
        at_work = ((start.weekday() + day) % 7 < 5) & (hour >= 9) & (hour < 17)
        self.setpoint = np.float32(np.where((hour < 6) | (hour > 22) | at_work, 17, 20.5))
        self.start, self.t, self.indoor, self.bill = start.timestamp(), 0, 20.0, 0.0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        t, power = self.t, min(max(float(action[0]), 0), POWER_KW)
        outdoor, other = float(self.outdoor[t]), float(self.other_kw[t])
        heat = power * efficiency(outdoor) + float(self.sun[t]) + 0.5 * other
        self.indoor += (heat - LOSS_KW_PER_K * (self.indoor - outdoor)) / MASS_KWH_PER_K
        bill = (power + other) * float(self.price[t])
        cold, warm = float(self.setpoint[t]) - self.indoor, self.indoor - TOO_WARM_C
        cost = bill + COLD_COST * max(cold, 0) + WARM_COST * max(warm, 0)
        self.t, self.bill = t + 1, self.bill + bill
        return self.observe(), -cost, False, self.t >= 24 * DAYS, {"bill_eur": self.bill}

    def observe(self) -> Observation:
        t = self.t
        return {
            "indoor_c": np.float32([self.indoor]),
            "outdoor_c": np.float32([self.outdoor[t]]),
            "sun_kw": np.float32([self.sun[t]]),
            "price_next_8h": self.price[t : t + AHEAD].copy(),
            "setpoint_next_8h": self.setpoint[t : t + AHEAD].copy(),
            "timestamp": np.array([self.start + 3600.0 * t]),
        }


def preheating(observation: Observation, ramp: float = 0.15, thrift: float = 32.0) -> np.ndarray:
    """A thermostat that ramps up to coming setpoints, and aims higher before dearer hours."""
    indoor, outdoor = float(observation["indoor_c"][0]), float(observation["outdoor_c"][0])
    prices, setpoints = observation["price_next_8h"], observation["setpoint_next_8h"]
    target = (setpoints - ramp * np.arange(AHEAD)).max()
    target = min(target + thrift * max(prices.mean() - prices[0], 0), TOO_WARM_C)
    heat = MASS_KWH_PER_K * (target - indoor) + LOSS_KW_PER_K * (indoor - outdoor)
    power = (heat - observation["sun_kw"][0]) / efficiency(outdoor)
    return np.float32([min(max(power, 0), POWER_KW)])
