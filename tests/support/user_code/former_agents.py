"""The class that `stored/agent-4-head` names as its `agent.custom`, ported to a subclass."""

import torch
from torch import nn

from qtroupe.agents import R2D2


class Layered(R2D2):
    class Options(R2D2.Options):
        width: int = 3
        scale: float = 1.0

    def make_head(self, features):
        width = self.options.width
        return nn.Sequential(
            nn.Linear(features, width), nn.Tanh(), nn.Linear(width, self.choices.count)
        )

    def bootstrap_value(self, next_q, next_target_q, mask):
        return next_target_q.masked_fill(~mask, -torch.inf).amax(-1)

    def td_loss(self, q, target):
        return self.options.scale * (q - target).abs()
