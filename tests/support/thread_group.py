"""Two learners in one process."""

import torch

from qtroupe.agents.batch import Learners


class ThreadGroup(Learners):
    """A `Group`'s exchanges, between two threads."""

    several, count = True, 2

    def __init__(self, rank, given, barrier):
        self.rank, self._given, self._barrier = rank, given, barrier

    def gather(self, tensor):
        self._given[self.rank] = tensor.detach()
        self._barrier.wait()
        stacked = torch.stack(self._given)
        self._barrier.wait()
        return stacked

    def sum(self, tensor):
        return self.gather(tensor).sum(0)
