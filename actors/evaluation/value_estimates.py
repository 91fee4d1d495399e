"""What an agent expects at the start of each episode, beside what it then earns."""

import numpy as np

from ...agents.spec import clip_rewards
from ...configs.schema import AgentConfig
from ...envs.batched import Step


class ValueEstimates:
    """Sums both over episodes, in the units that are learned: discounted, and clipped if set."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._expected: float | None = None  # until the algorithm gives an estimate
        self._earned = 0.0
        self._episodes = 0

    def add_estimates(self, values: np.ndarray) -> None:
        self._expected = (self._expected or 0) + float(values.sum())

    def add_rewards(self, step: Step, times: np.ndarray) -> None:
        discounts = self._config.gamma ** np.maximum(times - 1, 0)
        self._earned += float(clip_rewards(step.score, self._config.reward_clip) @ discounts)
        self._episodes += int(np.count_nonzero(step.first))

    def means(self) -> dict[str, float]:
        sums = {"first_q": self._expected, "discounted_return": self._earned}
        return {name: total / self._episodes for name, total in sums.items() if total is not None}
