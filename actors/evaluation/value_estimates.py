"""What a network expects at the start of each episode, beside what it then earns."""

import numpy as np

from ...agents.inputs import clip_rewards
from ...agents.networks.spec import Blueprint
from ...envs.batched import Step


class ValueEstimates:
    """Both are in the units that are learned: discounted, and clipped if rewards are."""

    def __init__(self, blueprint: Blueprint, gamma: float) -> None:
        self._blueprint, self._gamma = blueprint, gamma
        self._expected = self._earned = 0.0
        self._episodes = 0

    def expect(self, values: np.ndarray) -> None:
        self._expected += float(values.sum())
        self._episodes += len(values)

    def earn(self, step: Step, times: np.ndarray) -> None:
        discounts = self._gamma ** np.maximum(times - 1, 0)
        self._earned += float(clip_rewards(step.score, self._blueprint) @ discounts)

    def means(self) -> dict[str, float]:
        return {
            "first_q": self._expected / self._episodes,
            "discounted_return": self._earned / self._episodes,
        }
