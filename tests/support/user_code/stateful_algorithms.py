"""Users' algorithms whose loss keeps something between updates."""

import numpy as np
import torch
from torch import nn

from qtroupe.agents import PPO, ApeX, Loss


class Centring(ApeX):
    """Centres the returns by a running mean of its own part of each batch."""

    def setup_learner(self):
        super().setup_learner()
        self.register_buffer("usual", torch.zeros(()))

    def centre(self, batch):
        return self.usual.lerp_(batch.mean(batch.returns, weighted=False), 0.1)

    def loss(self, batch):
        return super().loss(batch.replace(returns=batch.returns - self.centre(batch)))


class InPython(Centring):
    centre_so_far = 0.0

    def centre(self, batch):
        self.centre_so_far += 0.1 * batch.returns.mean().item()
        return self.centre_so_far


class Late(Centring):
    def centre(self, batch):
        return super().centre(batch) if self.updates > 5 else 0


class PerItem(Centring):
    def centre(self, batch):
        return batch.learners.gather(batch.returns).mean()


class Normalised(ApeX):
    def make_head(self, features):
        class Head(nn.BatchNorm1d):
            def forward(self, values):
                return super().forward(values.flatten(0, -2)).view_as(values)

        return nn.Sequential(Head(features), super().make_head(features))


class Shared(Centring):
    def centre(self, batch):
        return self.usual.lerp_(batch.whole_mean(batch.returns), 0.1)


class Harmless(Centring):
    """Has a schedule, noise from two generators, and a note of its last batch."""

    def setup_learner(self):
        super().setup_learner()
        self.rng = np.random.default_rng()
        for name in ("noise", "other_noise"):
            self.register_buffer(name, torch.zeros(()))

    def centre(self, batch):
        self.last_returns = batch.returns
        self.other_noise.fill_(self.rng.random())
        return self.usual.add_(0.1) + self.noise.normal_() + self.other_noise


class RunningPPO(PPO):
    """Scales its loss by a running mean, of its own part of a minibatch or of the `whole`."""

    class Options(PPO.Options):
        whole: bool = False

    usual = 1.0

    def loss(self, batch):
        mean = batch.whole_mean if self.options.whole else batch.mean
        self.usual += float(mean(batch.returns))
        return Loss(super().loss(batch).total * self.usual)
