"""Boltzmann exploration: Ape-X whose actors draw from the softmax of their Q-values.

From this folder: `qtroupe train boltzmann.yaml`.

Only acting differs. Like Ape-X's epsilons, the temperatures span a range over the run's
environments, so some always explore widely and others play nearly as well as they can.
"""

import numpy as np
from pydantic import Field

from qtroupe.agents import Acted, ApeX, ExplorationContext, greedy


class Boltzmann(ApeX):
    class Options(ApeX.Options):
        hottest: float = Field(3.0, gt=0)
        """The first environment's temperature, in units of return."""
        coldest: float = Field(0.1, gt=0)
        """The last one's. Those between are spaced evenly on a log scale."""

    def explore(self, outputs: dict[str, np.ndarray], context: ExplorationContext) -> Acted:
        hottest, coldest = self.options.hottest, self.options.coldest
        temperatures = hottest * (coldest / hottest) ** context.position  # [batch]
        logits = outputs["q"] / temperatures[:, None, None]  # [batch, player, action]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        return Acted(greedy(logits + context.rng.gumbel(size=logits.shape), context.mask))
