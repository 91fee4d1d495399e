"""Hindsight experience replay (Andrychowicz et al. 2017), on the paper's bit-flipping task.

From this folder: `qtroupe train hindsight.yaml`. With `algorithm.kwargs.share=0` it does not learn.

Replay stores whole episodes as sequences, and the learner gives most steps a goal that the episode
reached then or later. So the reward is worked out anew, and so is whether the step ends the task.
"""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from qtroupe.agents import R2D2, Loss, TrainingBatch

STATE, GOAL = "observation['state']", "observation['goal']"


class BitFlip(gym.Env):
    """Flip one bit at a time. Each step that does not end at the goal costs 1."""

    def __init__(self, bits: int) -> None:
        self.bits, row = bits, gym.spaces.MultiBinary(bits)
        self.action_space = gym.spaces.Discrete(bits)
        self.observation_space = gym.spaces.Dict(state=row, goal=row)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return {"state": self.state.copy(), "goal": self.goal}, {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.state[action] ^= 1
        self.steps += 1
        won = np.array_equal(self.state, self.goal)
        observation = {"state": self.state.copy(), "goal": self.goal}
        return observation, won - 1.0, won, self.steps == self.bits, {"is_success": won}


def future_goals(batch: TrainingBatch, share: float) -> Tensor:
    """For that share of the steps, the state after the same step or a later one of its sequence."""
    valid, reached = batch.valid, batch.next_rows[STATE]
    time = torch.arange(len(valid), device=valid.device)[:, None, None]
    where, whether = torch.rand(2, *valid.shape, device=valid.device)
    later = time + (where * (valid.sum(0) - time).clamp(min=0)).long()  # never in the padding
    goals = reached.take_along_dim(later[..., None], 0)
    return goals.where(whether[..., None] < share, batch.rows[GOAL])


class Hindsight(R2D2):
    """R2D2 without memory, for its sequences. They should be as long as an episode."""

    defaults: ClassVar = {
        "agent": {"n_step": 1, "burn_in": 0, "stride": 16, "gamma": 0.9},
        "agent.network": {"core": None, "hidden": [256], "output_scale": 1},
        "actors": {"hold": 1},
        "replay": {"alpha": 0},  # since a sequence's errors change with its goals
        "learner": {"batch_size": 16, "lr": 2e-3},
    }

    class Options(R2D2.Options):
        share: float = Field(0.8, ge=0, le=1)
        """The share of steps that get another goal. The paper's k = 4 is 0.8."""

    def setup_learner(self) -> None:
        super().setup_learner()
        if self.config.agent.n_step != 1 or self.config.agent.trace:
            raise ValueError("each step has its own goal: set agent.n_step=1 and agent.trace=0")

    def relabel(self, batch: TrainingBatch, goals: Tensor) -> TrainingBatch:
        """The batch with the rewards and terminations that these goals would have given."""
        missed = (batch.next_rows[STATE] != goals).any(-1).float()
        return batch.replace(returns=-missed, discounts=self.config.agent.gamma * missed)

    def loss(self, batch: TrainingBatch) -> Loss:
        goals = future_goals(batch, self.options.share)
        outputs, _ = self.network(batch.rows | {GOAL: goals})
        with torch.no_grad():
            next_rows = batch.next_rows | {GOAL: goals}
            next_q, next_target_q = (one(next_rows)[0]["q"] for one in (self.network, self.target))
        return self.loss_from(self.relabel(batch, goals), outputs, next_q, next_target_q)
