"""Ordering three products that arrive after 1, 2 and 3 days: `qtroupe train inventory.yaml`.

Demand that finds no stock is lost. Rewards are costs, and an episode is cut after 60 days.
`base_stock` is a tuned rule of thumb to compare with.
"""

from typing import Any

import gymnasium as gym
import numpy as np

LEAD_DAYS = np.array([1, 2, 3])
MEAN_DEMAND = np.array([4.0, 3.0, 2.0])
LOT_SIZE = np.array([2, 2, 1])
MAX_LOTS, MAX_STOCK = 4, 60

Observation = dict[str, Any]


class Inventory(gym.Env):
    """Each day's action is the number of lots to order of each product.

    variation: the standard deviation of demand, as a share of its mean.
    holding, penalty: the cost of a unit that stays overnight, and of one that was missing.
    delivery: the cost of a day with any order.
    """

    def __init__(
        self,
        variation: float = 0.3,
        holding: float = 0.2,
        penalty: float = 2.0,
        delivery: float = 1.0,
        days: int = 60,
    ) -> None:
        self.action_space = gym.spaces.MultiDiscrete([MAX_LOTS + 1] * 3)
        self.observation_space = gym.spaces.Dict(
            on_hand=gym.spaces.Box(0, MAX_STOCK, (3,)),
            pipeline=gym.spaces.Box(0, 8, (3, 3)),
            weekday=gym.spaces.Discrete(7),
        )
        self.variation, self.days = variation, days
        self.holding, self.penalty, self.delivery = holding, penalty, delivery

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock, self.pipeline, self.day = 2 * MEAN_DEMAND, np.zeros((3, 3)), 0
        self.asked = self.sold = 0.0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        order = np.asarray(action) * LOT_SIZE
        self.stock = np.minimum(self.stock + self.pipeline[:, 0], MAX_STOCK)
        self.pipeline = np.pad(self.pipeline[:, 1:], ((0, 0), (0, 1)))
        self.pipeline[np.arange(3), LEAD_DAYS - 1] += order
        spread = self.variation**2
        demand = np.round(self.np_random.gamma(self.variation**-2, MEAN_DEMAND * spread))
        sales = np.minimum(demand, self.stock)
        self.stock, self.day = self.stock - sales, self.day + 1
        self.asked, self.sold = self.asked + demand.sum(), self.sold + sales.sum()
        holding = self.holding * self.stock.sum()
        cost = holding + self.penalty * (demand - sales).sum() + self.delivery * order.any()
        info = {"fill_rate": self.sold / max(self.asked, 1), "holding_cost_today": holding}
        return self.observe(), -float(cost), False, self.day >= self.days, info

    def observe(self) -> Observation:
        return {
            "on_hand": np.float32(self.stock),
            "pipeline": np.float32(self.pipeline),
            "weekday": self.day % 7,
        }


def base_stock(observation: Observation, levels: tuple[int, ...] = (10, 10, 9)) -> np.ndarray:
    """Orders what brings the stock and the open orders up to these levels."""
    missing = np.array(levels) - observation["on_hand"] - observation["pipeline"].sum(-1)
    return np.clip(np.round(missing / LOT_SIZE), 0, MAX_LOTS).astype(int)
