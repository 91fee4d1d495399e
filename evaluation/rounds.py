"""Plays rounds of one whole episode in each environment, so that short ones are not favoured."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..core.experience import Arrays
from ..core.figures import Figures, as_columns
from ..core.trees import Tree, at_rows
from ..envs.batched import BatchedEnvs, Step
from .episodes import Scores

Result = TypeVar("Result")
# Work that yields its number of environment steps after each move, so that its owner can pause it.
Stepwise = Generator[int, None, Result]


@dataclass(frozen=True)
class EpisodeStarts:
    """Each episode's seed, reset options and settings. There may be fewer than environments."""

    seeds: list[int | None]
    options: list[dict[str, Any] | None]
    settings: Arrays = field(default_factory=dict)


class EpisodeLoop:
    """One round, whose episodes are cut at `max_steps`. Subclasses choose the actions.

    Figures that are `wanted` are kept, however many others `info` has.
    """

    def __init__(
        self, envs: BatchedEnvs, starts: EpisodeStarts, max_steps: int, wanted: Sequence[str]
    ) -> None:
        self._wanted = wanted
        self._envs, self._starts, self._max_steps = envs, starts, max_steps
        count = len(starts.seeds)
        self._scores = Scores(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))

    def play(
        self, step: Step | None = None, watch: Callable[[Step], None] | None = None
    ) -> Stepwise[Any]:
        """`step` is from `begin`, if the caller has reset them. `watch` gets every row."""
        envs, starts, scores = self._envs, self._starts, self._scores
        going = np.arange(envs.count) < len(starts.seeds)
        step = step or begin(envs, starts)
        actions: Tree = None
        figures: dict[int, Figures] = {}
        while True:
            if not going[step.envs].all():
                step = step.select(going[step.envs])
            scores.returns[step.envs] += step.score
            scores.lengths[step.envs] += ~step.first
            times = scores.lengths[step.envs]
            self._see(step, times)
            if watch:
                watch(step)
            scores.cut[step.envs] = cut = (times >= self._max_steps) & ~step.last
            if (over := step.last | cut).any():
                ended = step.envs[over].tolist()
                going[ended] = False
                figures |= zip(ended, envs.figures(ended), strict=True)
                step = step.select(~over)
                if not going.any():
                    scores.info.update(
                        as_columns([figures[i] for i in sorted(figures)], self._wanted)
                    )
                    return self._result()
            # The first step always has an episode, and so gives the form of no actions.
            actions = self._choose(step) if len(step.envs) else at_rows(actions, slice(0))
            yield len(step.envs)
            step = envs.step(step.envs, actions)

    def _see(self, step: Step, times: np.ndarray) -> None:
        """Gets every row, the final ones too."""
        raise NotImplementedError

    def _choose(self, step: Step) -> Tree:
        """A run's `[batch, player, ...]` actions."""
        raise NotImplementedError

    def _result(self) -> Scores:
        raise NotImplementedError


def begin(envs: BatchedEnvs, starts: EpisodeStarts) -> Step:
    """Resets the environments for a round. Those that are spare start as the first does."""
    seeds, options, spare = starts.seeds, starts.options, envs.count - len(starts.seeds)
    return envs.reset(seeds + seeds[:1] * spare, options + options[:1] * spare)


def episode_limit(envs: BatchedEnvs, max_steps: int, time_limit: int | None = None) -> int:
    """`max_steps` applies where the environment has no time limit, and `time_limit` always."""
    limit = envs.time_limit or max_steps
    return min(limit, time_limit or limit)


def rounds_of(count: int, width: int, seed: int) -> Iterator[EpisodeStarts]:
    """Splits `count` episodes into rounds of `width`. Episode i is seeded with `seed + i`."""
    for first in range(0, count, width):
        size = min(width, count - first)
        yield EpisodeStarts(list(range(seed + first, seed + first + size)), [None] * size)


def finish(work: Stepwise[Result]) -> Result:
    """Runs the work to its end."""
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
