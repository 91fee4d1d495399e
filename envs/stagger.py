"""Spreads an actor's copies over a long episode, by truncating some of their first episodes.

Copies that start together walk through a long episode in step, so replay holds only one part of it.
The episode's length is unknown until one ends. Until then, the copies' starts are kept evenly
spread over all steps so far, as in reservoir sampling: while that time doubles, every other copy
is cut. So an environment that never ends gets ever rarer cuts.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from ..core.figures import Figures
from ..core.trees import Tree
from .batched import BatchedEnvs, Options, Seeds, Step

SHORT_EPISODE = 1000  # steps. If an episode ends within them, nothing is ever cut.
_NEVER = -1


@runtime_checkable
class Truncatable(BatchedEnvs, Protocol):
    """Environments of which each can be ended by itself."""

    def truncate(self, envs: np.ndarray) -> None:
        """Ends these environments' episodes at their rows in the last `Step`."""
        ...


def staggered(envs: BatchedEnvs, rng: np.random.Generator) -> BatchedEnvs:
    """The environments as `StaggeredEnvs`, if there are several and each can be truncated."""
    return StaggeredEnvs(envs, rng) if isinstance(envs, Truncatable) and envs.count > 1 else envs


class StaggeredEnvs(BatchedEnvs):
    """Cuts each copy but the first at its `_cut_times`, until an episode ends by itself.

    No cut comes within the first `SHORT_EPISODE` steps. A copy that has missed one, and has had
    none since, makes up for it at the same step of its second episode.

    Each copy counts its own rows, so a pool's buffers are cut just where a loop's copies are.
    """

    def __init__(self, envs: Truncatable, rng: np.random.Generator) -> None:
        self.count, self.time_limit = envs.count, envs.time_limit
        self._envs, self._rng = envs, rng

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        count, rng = self.count, self._rng
        self._clock, self._due = np.full(count, -1), np.full(count, _NEVER)
        self._missed = np.zeros(count, int)
        self._has_ended = self._settled = False
        # Drawn, so that actors differ, and a copy's place does not follow from its epsilon.
        span, slots = SHORT_EPISODE / 2 ** rng.random(), rng.permutation(range(1, count)).tolist()
        self._times = {env: _cut_times(slot, count, span) for env, slot in enumerate(slots, 1)}
        for env, times in self._times.items():
            while (time := next(times)) <= SHORT_EPISODE:
                self._missed[env] = time
            self._due[env] = time
        return self._cut(self._envs.reset(seed, options))

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        step = self._envs.step(envs, actions)
        return step if self._settled else self._cut(step)

    def figures(self, envs: list[int]) -> list[Figures]:
        return self._envs.figures(envs)

    def set_progress(self, env_steps: int) -> None:
        self._envs.set_progress(env_steps)

    def close(self) -> None:
        self._envs.close()

    def _cut(self, step: Step) -> Step:
        """The step, with the episodes that are due truncated."""
        self._clock[step.envs] += 1
        if step.last.any():
            self._note_ends(step.envs[step.last])
        cut = self._clock[step.envs] == self._due[step.envs]
        if not cut.any():
            return step
        self._envs.truncate(envs := step.envs[cut])
        self._missed[envs] = 0
        self._due[envs] = _NEVER if self._has_ended else [next(self._times[env]) for env in envs]
        return dataclasses.replace(step, last=step.last | cut, cut=cut)

    def _note_ends(self, envs: np.ndarray) -> None:
        """Takes note of episodes that have ended by themselves."""
        now = self._clock[envs[0]]
        if not self._has_ended:
            self._has_ended, self._due[self._due > now] = True, _NEVER
            if now <= SHORT_EPISODE:
                self._missed[:] = 0
        missed, self._missed[envs] = self._missed[envs], 0
        self._due[envs] = np.where(missed, now + 1 + missed, _NEVER)  # a reset takes a row
        self._settled = not self._missed.any() and (self._due == _NEVER).all()


def _cut_times(slot: int, count: int, span: float) -> Iterator[int]:
    """The steps at which a copy starts anew, if it has this one of `count` even slots in `span`.

    When the span doubles, the even slots stay where they are, and the odd ones fill the new half.
    Slot 0 would never move.
    """
    moved = True
    while True:
        if moved:
            yield math.ceil(span * slot / count)
        span, (slot, moved) = 2 * span, divmod(slot, 2)
        if moved:
            slot += (count + 1) // 2
