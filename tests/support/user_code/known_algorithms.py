"""An algorithm of a user's. A run in `stored` names it, so its modules must stay as they are."""

import torch
from torch import nn

from qtroupe.agents import R2D2, Acted, Loss


class Tagged(R2D2):
    """R2D2 with an option, a stored column, a second module and optimiser, and a metric."""

    class Options(R2D2.Options):
        tag: float = 1.0

    defaults = {"agent.network.core": "gru"}

    def explore(self, outputs, context):
        action = super().explore(outputs, context).action
        return Acted(action, {"tag": action * self.options.tag})

    def setup_learner(self):
        super().setup_learner()
        self.mean_tag = nn.Parameter(torch.zeros(()))

    def make_optimizers(self):
        tag = torch.optim.AdamW([self.mean_tag], 0.01)
        return {"q": self.optimizer_for(self.network.parameters()), "tag": tag}

    def loss(self, batch):
        q = super().loss(batch)
        tag = batch.mean((batch.extras["tag"] - self.mean_tag).square())
        return Loss({"q": q.total, "tag": tag}, q.errors, {"mean_tag": self.mean_tag})
