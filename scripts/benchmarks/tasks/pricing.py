"""Pricing fruit that arrives each Monday and is thrown away on Sunday night, for half a year.

Demand follows the price, the weekday and the weather. The size and cost of a delivery are beyond
the agent's control. The episode terminates after 26 weeks, and the observation has no week.
"""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

WEEKS, LEAST_DELIVERY, MAX_STOCK = 26, 40, 160
PRICES = np.arange(1.5, 5.1, 0.5)  # EUR
DISPOSAL_COST = 0.4
SHOPPERS = np.array([22, 20, 22, 26, 36, 48, 16])  # on each weekday
WEATHER = np.array([0.6, 1.0, 1.4])  # the factor on shoppers in rain, cloud and sun
# The mean demand for each weekday, weather and price. Fruit is worth less as it ages.
_WORTH = 3.4 - 0.15 * np.arange(7)[:, None, None]
DEMAND = SHOPPERS[:, None, None] * WEATHER[:, None] / (1 + np.exp((PRICES - _WORTH) / 0.55))

Observation = dict[str, Any]


class Pricing(gym.Env):
    """The action picks one of `PRICES`, and the reward is the day's cash flow in EUR."""

    def __init__(self) -> None:
        self.action_space = gym.spaces.Discrete(len(PRICES))
        self.observation_space = gym.spaces.Dict(
            stock=Box(0, MAX_STOCK, (1,)),
            weekday=gym.spaces.Discrete(7),
            weather=gym.spaces.Discrete(len(WEATHER)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self.deliveries = rng.integers(LEAST_DELIVERY, MAX_STOCK + 1, WEEKS + 1).tolist()
        self.unit_costs = rng.uniform(0.8, 1.8, WEEKS).tolist()
        self.weather = rng.integers(len(WEATHER), size=7 * WEEKS + 1).tolist()
        self.day, self.stock, self.wasted = 0, self.deliveries[0], 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        week, weekday = divmod(self.day, 7)
        demand = self.np_random.poisson(DEMAND[weekday, self.weather[self.day], action])
        sold = min(int(demand), self.stock)
        reward = sold * float(PRICES[action]) - (weekday == 0) * self.stock * self.unit_costs[week]
        self.day, self.stock = self.day + 1, self.stock - sold
        if weekday == 6:
            reward -= DISPOSAL_COST * self.stock
            self.wasted, self.stock = self.wasted + self.stock, self.deliveries[week + 1]
        return self.observe(), reward, self.day >= 7 * WEEKS, False, {"wasted": self.wasted}

    def observe(self) -> Observation:
        stock, weather = np.float32([self.stock]), self.weather[self.day]
        return {"stock": stock, "weekday": self.day % 7, "weather": weather}


@functools.cache
def best_actions() -> np.ndarray:
    """For each weekday, weather and stock, by backward induction over a week."""
    stock, demand = np.arange(MAX_STOCK + 1), np.arange(2 * MAX_STOCK)
    log_factorial = np.cumsum(np.log(np.maximum(demand, 1)))
    sold = np.minimum(demand[:, None], stock)
    values, actions = -DISPOSAL_COST * stock, []
    for mean in DEMAND[::-1, :, :, None]:
        chance = np.exp(demand * np.log(mean) - mean - log_factorial)  # Poisson
        q = PRICES[:, None] * (chance @ sold) + chance @ values[stock - sold]
        values = q.max(1).mean(0)
        actions.append(q.argmax(1))
    return np.array(actions[::-1])


def optimal(observation: Observation) -> int:
    """The policy with the highest expected profit."""
    stock = int(observation["stock"][0])
    return int(best_actions()[observation["weekday"], observation["weather"], stock])
