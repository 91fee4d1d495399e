"""The least that an algorithm needs, and variants of any algorithm."""

import numpy as np
import torch
from pydantic import Field
from torch import nn

from qtroupe.agents import (
    Acted,
    Algorithm,
    Loss,
    Network,
    at_action,
    greedy,
    mask_logits,
)

CORRIDOR = {"env.id": "known_envs:Corridor-v0", "stop.env_steps": 2000}


class Cloning(Algorithm):
    """The least that an algorithm needs. It imitates its own actions by their returns."""

    class Options(Algorithm.Options):
        width: int = Field(3, ge=1)
        """Only an option."""
        pair: tuple[float, float] = (0.0, 1.0)

    config_keys = ()
    defaults = {"learner": {"batch_size": 16}, "agent.network.hidden": [8]}

    def make_network(self):
        return Network(self.network_spec, lambda features: nn.Linear(features, self.spec.actions))

    def explore(self, outputs, context):
        noise = context.rng.gumbel(size=outputs["output"].shape)
        return Acted(greedy(outputs["output"] + noise, context.mask))

    def decide(self, outputs, mask):
        return {"action": greedy(outputs["output"], mask)}

    def loss(self, batch):
        logits = mask_logits(batch.current(self.network)["output"], batch.mask)
        losses = -at_action(logits.log_softmax(-1), batch.action) * batch.returns
        metrics = {"width": self.options.width, "bad": torch.tensor(np.nan)}
        metrics |= {"every_other": 7.0} if self.updates % 2 else {}
        return Loss(batch.mean(losses), metrics=metrics)


def variant(base, **members):
    """A subclass that can be imported by name."""
    name = f"Variant{sum(name.startswith('Variant') for name in globals())}"
    globals()[name] = type(name, (base,), {"__module__": __name__} | members)
    return globals()[name]
