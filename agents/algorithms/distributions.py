"""A stochastic policy over any action space: a softmax for each categorical dimension, with its
mask, and a Gaussian for each continuous one. The dimensions are independent."""

import math

import numpy as np
import torch
from torch import Tensor

from ...core.action_space import ActionSpace
from ...core.experience import PROBABILITIES, Arrays
from ...core.trees import Tree
from ..actions import Array, at_action, concatenate, greedy, mask_logits, split_action
from ..batch import Steps
from ..exploration import Acted
from ..tensors import Tensors
from .choices import BranchingChoices, Choices

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Distribution:
    """It reads the outputs `logits`, with one for each flag of a mask, and `mean` and `log_std`.

    The environment gets a Gaussian's draw within its bounds. The extra `draw` keeps it as it was,
    and `log_prob` is the whole action's.
    """

    def __init__(self, space: ActionSpace) -> None:
        self._space = space
        self.logits, self.means = space.flags, space.continuous.dimensions
        """How many of each output it reads."""
        self._choices = Choices(space)
        if self.logits and not space.is_discrete:
            self._choices = BranchingChoices(space.categorical, bins=2)

    def sample(self, outputs: Arrays, mask: np.ndarray | None, rng: np.random.Generator) -> Acted:
        indices = draw = None
        log_prob, extras = 0, {}
        if self.logits:
            logits, legal = self._choices.split(outputs["logits"], mask)
            logits = mask_logits(logits, legal)
            indices = greedy(logits + rng.gumbel(size=logits.shape), legal)
            logits = logits - logits.max(-1, keepdims=True)
            log_prob = self._total(at_action(logits, indices) - np.log(np.exp(logits).sum(-1)))
        if self.means:
            noise = rng.standard_normal(outputs["mean"].shape, np.float32)
            extras["draw"] = draw = outputs["mean"] + np.exp(outputs["log_std"]) * noise
            log_prob = log_prob + self._log_density(noise, outputs["log_std"])
        return Acted(self._action(indices, draw), extras | {"log_prob": log_prob})

    def mode(self, outputs: Tensors, mask: Tensor | None, pure: bool = False) -> dict[str, Tree]:
        """The most likely `action`, and the `probabilities` of any categorical choices.

        With `pure`, those are of a policy that always takes that action.
        """
        indices, shown = None, {}
        if self.logits:
            logits, legal = self._choices.split(outputs["logits"], mask)
            indices = greedy(logits, legal)
            if pure:
                every = torch.arange(logits.shape[-1], device=logits.device)
                legal = every == indices[..., None]
            shown[PROBABILITIES] = self._choices.join(mask_logits(logits, legal).softmax(-1))
        return {"action": self._action(indices, outputs.get("mean"))} | shown

    def log_prob_and_entropy(self, outputs: Tensors, steps: Steps) -> tuple[Tensor, Tensor]:
        """`[time, batch, player]` log-probabilities of the steps' actions, and the entropies."""
        found = []
        if self.logits:
            log_probs = mask_logits(*self._choices.split(outputs["logits"], steps.mask))
            log_probs = log_probs.log_softmax(-1)
            # After a final observation, the next row has no action.
            taken = at_action(log_probs, self._choices.indices(steps.action).clamp(min=0))
            found.append((self._total(taken), self._total((log_probs.exp() * -log_probs).sum(-1))))
        if self.means:
            log_std = outputs["log_std"]
            noise = (steps.extras["draw"] - outputs["mean"]) / log_std.exp()
            # Beyond a deviation of 1, the bounds cut off more than is gained. A bonus for that
            # would drive a dimension that does not matter to infinity.
            entropy = log_std.clamp(max=0).sum(-1) + self.means * (_LOG_ROOT_TAU + 0.5)
            found.append((self._log_density(noise, log_std), entropy))
        log_prob, entropy = map(torch.add, *found) if found[1:] else found[0]
        return log_prob, entropy

    def log_probs(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Of each `[..., flag]` choice. Those of illegal ones are very low, but finite."""
        return self._choices.join(mask_logits(*self._choices.split(logits, mask)).log_softmax(-1))

    def divergence(self, outputs: Tensors, other: Tensors, mask: Tensor | None) -> Tensor:
        """The `[...]` KL divergence of the policy with these outputs from the `other`.

        That has `log_probs` in place of its logits.
        """
        terms = []
        if self.logits:
            own = self.log_probs(outputs["logits"], mask)
            terms.append(own.exp() * (own - other["log_probs"]))
        if self.means:
            wider = outputs["log_std"] - other["log_std"]
            shift = (outputs["mean"] - other["mean"]) / other["log_std"].exp()
            terms.append(((2 * wider).expm1() + shift.square()) / 2 - wider)
        return concatenate(terms).sum(-1)

    def _log_density(self, noise: Array, log_std: Array) -> Array:
        return -self.means * _LOG_ROOT_TAU - (noise * noise / 2 + log_std).sum(-1)

    def _total(self, values: Array) -> Array:
        return values if self._space.is_discrete else values.sum(-1)

    def _action(self, indices: Array, values: Array) -> Tree:
        chosen = self._choices.action(indices) if self.logits else None
        drawn = split_action(self._space.continuous, values.clip(-1, 1)) if self.means else None
        return self._space.build(lambda leaf: leaf.of(chosen if leaf.sizes else drawn))
