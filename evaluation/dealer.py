"""Deals an evaluation's episodes to the copies of an environment, so that they are a fair sample.

Most environments follow their seeds, and all copies play at once. Two kinds do not:

- One that moves on by itself, through its data or with a generator of its own, shows every copy the
  same episodes. One copy then plays them all, as a plain loop would.
- One that is deterministic repeats its episode. That is played once, and counted as often as asked.

Equal episodes alone prove neither, since a likely outcome is just as equal. So every episode keeps
its weight in the mean, and is left unplayed only if the environment's state says that it repeats.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..envs.batched import BatchedEnvs, Step
from .episodes import Evaluation, Scores, gather
from .fingerprints import State, Trajectories, row_hashes, shared_generators, state_of
from .rounds import EpisodeLoop, EpisodeStarts, Stepwise, begin

OpenLoop = Callable[[BatchedEnvs, EpisodeStarts], EpisodeLoop]

# In case some state is out of sight, episodes are left out only after this many have repeated as
# foreseen, or two that have so many steps.
_EVIDENCE_EPISODES, _EVIDENCE_STEPS = 31, 10_000
_COMPARED = 8  # copies whose states must be equal
_VARIED = 8  # distinct episodes, with which a round does not recur by chance
_PATIENCE = 10_000  # steps of equal episodes on one copy, whose state changes to no effect


class Dealt(NamedTuple):
    """One episode, as a row of its round's result."""

    scores: Scores
    row: int
    start: int  # the hash of its first observation
    whole: int  # and of all that it showed and paid


class _Opening(NamedTuple):
    envs: BatchedEnvs
    shared: bytes | None  # the process's generators, before the reset
    step: Step


class Dealer:
    """Plays evaluations on `envs`, and remembers what they have shown about the environment.

    `repeatable` says that the policy acts alike whenever it sees the same.
    """

    def __init__(self, envs: BatchedEnvs, repeatable: bool = True) -> None:
        self.envs, self._repeatable = envs, repeatable
        self._tested = envs.count == 1
        self._alone = envs if self._tested else None  # while one copy plays all
        self._moves_on = False
        self._foreseen = self._foreseen_steps = 0
        self._lucky = 0  # episodes that luck had a part in. One may just have had its own seed.

    def play(
        self, count: int, seed: int, open_loop: OpenLoop, wanted: Sequence[str] = ()
    ) -> Stepwise[Evaluation]:
        """Deals `count` episodes, and joins their scores."""
        played = yield from self.deal(range(seed, seed + count), open_loop)
        wholes = [one.whole for one in played]
        distinct = len(set(wholes))
        independent = distinct if wholes[distinct:] == wholes[:-distinct] else count
        in_order = self._moves_on and self.envs.count > 1  # one copy cannot show what seeds do
        return gather(
            [(one.scores, one.row) for one in played],
            wanted,
            distinct=distinct,
            independent=independent,
            in_order=in_order,
        )

    def deal(self, seeds: range, open_loop: OpenLoop) -> Stepwise[list[Dealt]]:
        """Plays an episode for each seed."""
        played, opening = [], None
        if not self._tested and len(seeds) > 1:
            first = seeds[: self.envs.count]
            opening = self._open(self.envs, first)
            if self._start_alike(opening, first):
                self._alone = self.envs.first_alone()
            else:
                played = yield from _round(self.envs, first, opening.step, open_loop)
                if second := (yield from self._probe(played, seeds[1], open_loop)):
                    self._alone, self._moves_on = self.envs.first_alone(), True
                    played = [played[0], second]
                opening = None
            self._tested = True
        played += yield from self._play_alone(seeds[len(played) :], open_loop, opening)
        return played + (yield from self._play_together(seeds[len(played) :], open_loop, played))

    def _open(self, envs: BatchedEnvs, seeds: Sequence[int]) -> _Opening:
        return _Opening(envs, self._shared(), begin(envs, _starts(seeds)))

    def _start_alike(self, opening: _Opening, seeds: range) -> bool:
        """Whether the seeds have left the copies in one and the same state."""
        if not _all_equal(row_hashes(opening.step)) or opening.shared != self._shared():
            return False
        states = [self._state(copy, seeds[copy]) for copy in range(len(seeds))[-_COMPARED:]]
        return states[0] is not None and len(set(states)) == 1

    def _probe(self, played: list[Dealt], seed: int, open_loop: OpenLoop) -> Stepwise[Dealt | None]:
        """Gives all copies the second one's seed again. Returns their episode if it is one and the
        same, but not what that seed gave before."""
        step = begin(self.envs, _starts([seed]))
        starts = row_hashes(step)
        if not _all_equal(starts):
            return None
        if len(starts) > 1 and starts[0] != played[1].start:
            return (yield from _round(self.envs, [seed], step, open_loop))[0]
        if not _all_equal([one.start for one in played]):
            return None
        one, other = yield from _round(self.envs, [seed, seed], step, open_loop)
        return one if one.whole == other.whole != played[1].whole else None

    def _play_alone(
        self, seeds: range, open_loop: OpenLoop, opening: _Opening | None
    ) -> Stepwise[list[Dealt]]:
        """Plays on the first copy, for as long as that is of use."""
        played: list[Dealt] = []
        known: State | None = None  # the start of the last episode, if luck had no part in that
        idle_steps = 0
        for seed in seeds:
            if self._alone is None:
                break
            (envs, shared, step), opening = opening or self._open(self._alone, [seed]), None
            before = self._state(0, seed)
            repeats = known is not None and before == known
            if repeats and self._has_evidence:
                played.append(played[-1])
                yield 0
                continue
            luckless_start = before and before.unused and shared == self._shared()
            (episode,) = yield from _round(envs, [seed], step, open_loop)
            previous, steps = played[-1] if played else episode, int(episode.scores.lengths[0])
            same = episode.whole == previous.whole
            if repeats:
                self._foreseen += 1
                self._foreseen_steps += steps
                self._repeatable = same  # else its luck comes from where we cannot see
            elif played:
                idle_steps += steps
            after = before and self._state(0, seed)
            without_luck = before and after and after.unused == before.unused
            known = before if without_luck and shared == self._shared() else None
            self._lucky += known is None
            self._moves_on |= bool(known and not same)
            self._moves_on |= bool(luckless_start and episode.start != previous.start)
            played.append(episode)
            can_tell = self.envs.count != 2  # which leaves no two unused copies to compare
            if can_tell and not self._moves_on and (self._lucky > 1 or idle_steps > _PATIENCE):
                self._alone = None
                if (yield from self._has_moved_on(seed, open_loop)):
                    self._alone, self._moves_on = envs, True
        return played

    def _has_moved_on(self, seed: int, open_loop: OpenLoop) -> Stepwise[bool]:
        """Whether one seed gives two unused copies the same episode, and the first one another."""
        if self.envs.count == 1:
            return False
        seeds = [seed] * 3
        step = begin(self.envs, _starts(seeds))
        used, one, other = yield from _round(self.envs, seeds, step, open_loop)
        return used.whole != one.whole == other.whole

    @property
    def _has_evidence(self) -> bool:
        long = self._foreseen > 1 and self._foreseen_steps >= _EVIDENCE_STEPS
        return long or self._foreseen >= _EVIDENCE_EPISODES

    def _play_together(
        self, seeds: range, open_loop: OpenLoop, previous: list[Dealt]
    ) -> Stepwise[list[Dealt]]:
        envs, played, recurs = self.envs, [], False
        for first in range(0, len(seeds), envs.count):
            own = seeds[first : first + envs.count]
            if not recurs:
                new = yield from _round(envs, own, begin(envs, _starts(own)), open_loop)
                # As where each reset gives a generator that the copies share one fixed seed.
                wholes = [one.whole for one in new]
                varied = len(set(wholes)) >= _VARIED
                recurs = varied and wholes == [one.whole for one in previous[: len(own)]]
                previous = previous if recurs else new
            played += previous[: len(own)]
        return played

    def _shared(self) -> bytes | None:
        copies = self.envs.copies()
        return shared_generators(copies[0]) if copies else None

    def _state(self, copy: int, seed: int) -> State | None:
        copies = self.envs.copies() if self._repeatable else ()
        return state_of(copies[copy], seed) if copies else None


def _starts(seeds: Sequence[int]) -> EpisodeStarts:
    return EpisodeStarts(list(seeds), [None] * len(seeds))


def _round(
    envs: BatchedEnvs, seeds: Sequence[int], step: Step, open_loop: OpenLoop
) -> Stepwise[list[Dealt]]:
    seen = Trajectories(len(seeds))
    scores = yield from open_loop(envs, _starts(seeds)).play(step, seen.add)
    hashes = zip(seen.starts.tolist(), seen.wholes.tolist(), strict=True)
    return [Dealt(scores, row, *pair) for row, pair in enumerate(hashes)]


def _all_equal(hashes: Sequence[int] | np.ndarray) -> bool:
    return len(set(hashes)) == 1
