"""What an agent expects at the start of each episode, beside what it then earns."""

import numpy as np

from ..agents.spec import clip_rewards
from ..configs.schema import AgentConfig
from ..envs.batched import Step


class ValueEstimates:
    """Both for each episode of a round, in the units that are learned: discounted, and clipped."""

    def __init__(self, config: AgentConfig, count: int) -> None:
        self._config = config
        # An algorithm may give no estimate.
        self.columns = {"first_q": np.full(count, np.nan), "discounted_return": np.zeros(count)}

    def add_estimates(self, step: Step, values: np.ndarray) -> None:
        self.columns["first_q"][step.envs[step.first]] = values[step.first]

    def add_rewards(self, step: Step, times: np.ndarray) -> None:
        discounts = self._config.gamma ** np.maximum(times - 1, 0)
        rewards = clip_rewards(step.learned_reward, self._config.reward_clip)
        self.columns["discounted_return"][step.envs] += rewards * discounts
