"""Three machines that wear, and one crew that can overhaul one of them each day.

A machine makes nothing while it is overhauled or broken, which matters more when orders are high.
The power bill is beyond the agent's control. The episode terminates after a year, and nothing in
the observation tells the day.
"""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

DAYS, BROKEN = 365, 7  # wear runs from 0 to BROKEN
WEAR_CHANCE = (0.15, 0.25, 0.35)  # of each machine, in a day
BREAK_CHANCE = (0, 0, 0.005, 0.015, 0.04, 0.1, 0.2, 1)  # at each wear
ORDERS, ORDERS_STAY = (100, 200, 300), 0.7  # units a day; the chance that they are not drawn anew
MACHINE_UNITS, MARGIN, OVERHAUL_COST, REPAIR_COST = 100, 6.0, 250.0, 2500.0  # EUR
MM_S_PER_WEAR = 1.5

Observation = dict[str, np.ndarray]


def profit(wear: tuple[int, ...], orders: int, action: int) -> float:
    """The day's profit before the power bill. A worn machine makes some scrap."""
    working = [one for i, one in enumerate(wear, 1) if i != action and one < BROKEN]
    made = sum(MACHINE_UNITS * (1 - 0.02 * one) for one in working)
    work = action and (REPAIR_COST if wear[action - 1] == BROKEN else OVERHAUL_COST)
    return MARGIN * min(made, orders) - work


class Maintenance(gym.Env):
    """The action is the machine to overhaul, or 0 for none. The reward is the profit in EUR."""

    def __init__(self) -> None:
        self.action_space = gym.spaces.Discrete(len(WEAR_CHANCE) + 1)
        self.observation_space = gym.spaces.Dict(
            vibration_mm_s=Box(0, MM_S_PER_WEAR * BROKEN, (len(WEAR_CHANCE),)),
            orders=Box(0, max(ORDERS), (1,)),
            power_eur_mwh=Box(0, np.inf, (1,)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng, days = self.np_random, np.arange(DAYS + 1)
        level = np.interp(days, days[::14], rng.normal(0, 0.3, len(days[::14])))
        self.power_price = 110 * np.exp(level + rng.normal(0, 0.25, len(days)))
        self.wear = tuple(rng.integers(0, 4, len(WEAR_CHANCE)).tolist())
        self.day, self.orders, self.repairs = 0, ORDERS[1], 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        action, (stay, drawn, *luck) = int(action), self.np_random.random(8).tolist()
        reward = profit(self.wear, self.orders, action) - 4 * float(self.power_price[self.day])
        self.repairs += bool(action) and self.wear[action - 1] == BROKEN
        worn = [
            BROKEN if breaks < BREAK_CHANCE[wear] else wear + (wears < chance)
            for wear, chance, breaks, wears in zip(
                self.wear, WEAR_CHANCE, luck[:3], luck[3:], strict=True
            )
        ]
        self.wear = tuple(0 if i == action else one for i, one in enumerate(worn, 1))
        self.orders = self.orders if stay < ORDERS_STAY else ORDERS[int(drawn * len(ORDERS))]
        self.day += 1
        return self.observe(), reward, self.day >= DAYS, False, {"repairs": self.repairs}

    def observe(self) -> Observation:
        return {
            "vibration_mm_s": MM_S_PER_WEAR * np.float32(self.wear),
            "orders": np.float32([self.orders]),
            "power_eur_mwh": np.float32([self.power_price[self.day]]),
        }


@functools.cache
def best_actions() -> np.ndarray:
    """For the three wears and the orders, by value iteration over a year."""
    levels, breaks = BROKEN + 1, np.array(BREAK_CHANCE)[:, None]
    stays, wears = np.eye(levels), np.eye(levels, k=1)
    running = [
        breaks * stays[BROKEN] + (1 - breaks) * (chance * wears + (1 - chance) * stays)
        for chance in WEAR_CHANCE
    ]
    overhauled = np.tile(stays[0], (levels, 1))
    orders = ORDERS_STAY * np.eye(len(ORDERS)) + (1 - ORDERS_STAY) / len(ORDERS)
    shape, actions = (levels, levels, levels, len(ORDERS)), range(len(running) + 1)
    profits = [[profit(s[:3], ORDERS[s[3]], a) for s in np.ndindex(shape)] for a in actions]
    profits, values = np.reshape(profits, (-1, *shape)), np.zeros(shape)

    def expected(action: int) -> np.ndarray:
        result = values
        for i, moves in enumerate([*running, orders], 1):  # each product moves its axis to the end
            result = np.tensordot(result, overhauled if i == action else moves, (0, 1))
        return result

    for _ in range(DAYS):
        q = profits + [expected(action) for action in actions]
        values = q.max(0)
    return q.argmax(0)


def optimal(observation: Observation) -> int:
    """The policy with the highest profit in the long run."""
    wear = np.rint(observation["vibration_mm_s"] / MM_S_PER_WEAR).astype(int)
    return int(best_actions()[*wear, ORDERS.index(observation["orders"][0])])
