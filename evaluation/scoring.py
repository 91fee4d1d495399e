"""Deals an evaluation's episodes to the copies of an environment, so that they are a fair sample.

Most environments follow their seeds, and all copies play at once. Two kinds do not:

- One that moves on by itself, through its data or with a generator of its own, shows every copy the
  same episodes. One copy then plays them all, as a plain loop would.
- One that is deterministic repeats its episode. That is played once, and counted as often as asked.

Equal episodes alone prove neither, since a likely outcome is just as equal. So every episode keeps
its weight in the mean, and is left unplayed only if the environment's state says that it repeats.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.experience import Arrays
from ..core.figures import as_columns
from ..envs.batched import BatchedEnvs
from .fingerprints import State, Trajectories, row_hashes, shared_generators, state_of
from .rounds import Episode, Player, Round, Scores, Stepwise, episode_limit

# In case some state is out of sight, episodes are left out only after this many have repeated as
# foreseen, or two that have so many steps.
_EVIDENCE_EPISODES, _EVIDENCE_STEPS = 31, 10_000
_COMPARED = 8  # copies whose states must be equal
_VARIED = 8  # distinct episodes, with which a round does not recur by chance
_PATIENCE = 10_000  # steps of equal episodes on one copy, whose state changes to no effect


@dataclass(frozen=True)
class Evaluation(Scores):
    """All the episodes of one score."""

    outcomes: Arrays
    estimates: Arrays
    distinct: int  # episodes that differ in some observation or reward
    independent: int  # that count as a sample: fewer than all where they go round in a cycle
    in_order: bool  # the next ones of an environment that moves on by itself, whatever the seeds

    def standard_error(self, values: np.ndarray | None = None) -> float | None:
        """Of the mean return, or of other `[episode]` values. One episode gives none."""
        values = self.returns if values is None else values
        if len(values) < 2:
            return None
        return float((values - values[0]).std() / math.sqrt(max(1, self.independent - 1)))

    def mean_over_all(self, name: str | None) -> float | None:
        """A figure's mean, unless an episode lacks it: a success may be told, and a failure not."""
        mean = float(np.mean(self.info.get(name or "", np.nan)))
        return None if np.isnan(mean) else mean


class Dealer:
    """Plays evaluations on `envs`, and remembers what they have shown about the environment.

    `seat` makes each round's player. `repeatable` says that it acts alike whenever it sees the
    same, and `seeded` that an episode's seed decides any random moves. The limits are those of
    `episode_limit`.
    """

    def __init__(
        self,
        envs: BatchedEnvs,
        seat: Callable[[Round], Player],
        max_steps: int,
        time_limit: int | None = None,
        repeatable: bool = True,
        seeded: bool = True,
    ) -> None:
        self.envs, self._seat, self._limits = envs, seat, (max_steps, time_limit)
        self._repeatable, self._tested, self._moves_on = repeatable, envs.count == 1, False
        self._alone = envs if self._tested else None  # while one copy plays all
        self._seeded, self._foreseen, self._foreseen_steps = seeded, 0, 0
        self._lucky = 0  # episodes that luck had a part in. One may just have had its own seed.

    def score(self, count: int, seed: int, wanted: Sequence[str] = ()) -> Stepwise[Evaluation]:
        """Deals `count` episodes, the i-th with the seed `seed + i`, and joins their scores."""
        episodes = yield from self.deal(range(seed, seed + count))
        wholes = [one.whole for one in episodes]
        distinct = len(set(wholes))
        return Evaluation.of(
            episodes,
            wanted,
            outcomes=as_columns([one.outcomes for one in episodes]),
            estimates=as_columns([one.estimates for one in episodes]),
            distinct=distinct,
            independent=distinct if wholes[distinct:] == wholes[:-distinct] else count,
            in_order=self._moves_on and self.envs.count > 1,  # one copy cannot show what seeds do
        )

    def deal(self, seeds: range) -> Stepwise[list[Episode]]:
        """Plays an episode for each seed."""
        played, opened = [], None
        if not self._tested and len(seeds) > 1:
            shared, first = self._shared(), Round(self.envs, seeds[: self.envs.count])
            if shared == self._shared() and self._start_alike(first):
                self._alone = self.envs.first_alone()
                opened = shared, Round(self.envs, seeds[:1], opening=first.opening)
            else:
                played = yield from self._play(first)
                if second := (yield from self._probe(played, seeds[1])):
                    self._alone, self._moves_on = self.envs.first_alone(), True
                    played = [played[0], second]
            self._tested = True
        played += yield from self._play_alone(seeds[len(played) :], opened)
        return played + (yield from self._play_together(seeds[len(played) :], played))

    def _play(self, round_: Round) -> Stepwise[list[Episode]]:
        seen, limit = Trajectories(len(round_.seeds)), episode_limit(self.envs, *self._limits)
        episodes = yield from round_.play(self._seat(round_), limit, seen.add)
        for one, start, whole in zip(episodes, seen.starts, seen.wholes, strict=True):
            one.start, one.whole = int(start), int(whole)
        return episodes

    def _start_alike(self, round_: Round) -> bool:
        """Whether the seeds have left the copies in one and the same state."""
        if len(set(row_hashes(round_.opening))) > 1:
            return False
        states = {self._state(*pair) for pair in list(enumerate(round_.seeds))[-_COMPARED:]}
        return len(states) == 1 and None not in states

    def _probe(self, played: list[Episode], seed: int) -> Stepwise[Episode | None]:
        """Gives all copies the second one's seed again. Returns their episode if it is one and the
        same, but not what that seed gave before."""
        again = Round(self.envs, [seed, seed])
        starts = row_hashes(again.opening)
        if len(set(starts)) > 1:
            return None
        if len(starts) > 1 and starts[0] != played[1].start:
            return (yield from self._play(Round(self.envs, [seed], opening=again.opening)))[0]
        if len({one.start for one in played}) > 1 or not self._seeded:
            return None
        one, other = yield from self._play(again)
        return one if one.whole == other.whole != played[1].whole else None

    def _play_alone(
        self, seeds: range, opened: tuple[bytes | None, Round] | None
    ) -> Stepwise[list[Episode]]:
        """Plays on the first copy, for as long as that is of use.

        `opened` is the first round, if it has begun, after the generators' state before it.
        """
        played: list[Episode] = []
        known: State | None = None  # the start of the last episode, if luck had no part in that
        idle_steps = 0
        for seed in seeds:
            if self._alone is None:
                break
            (shared, round_), opened = opened or (self._shared(), Round(self._alone, [seed])), None
            before = self._state(0, seed)
            repeats = known is not None and before == known
            long = self._foreseen > 1 and self._foreseen_steps >= _EVIDENCE_STEPS
            if repeats and (long or self._foreseen >= _EVIDENCE_EPISODES):
                played.append(played[-1])
                yield 0
                continue
            luckless_start = before and before.unused and shared == self._shared()
            (new,) = yield from self._play(round_)
            previous = played[-1] if played else new
            same = new.whole == previous.whole
            if repeats:
                self._foreseen += 1
                self._foreseen_steps += new.length
                self._repeatable = same  # else its luck comes from where we cannot see
            elif played:
                idle_steps += new.length
            after = before and self._state(0, seed)
            without_luck = before and after and after.unused == before.unused
            known = before if without_luck and shared == self._shared() else None
            self._lucky += known is None
            self._moves_on |= bool(known and not same)
            self._moves_on |= bool(luckless_start and new.start != previous.start)
            played.append(new)
            can_tell = self.envs.count != 2  # which leaves no two unused copies to compare
            if can_tell and not self._moves_on and (self._lucky > 1 or idle_steps > _PATIENCE):
                self._moves_on = yield from self._has_moved_on(seed)
                self._alone = self._alone if self._moves_on else None
        return played

    def _has_moved_on(self, seed: int) -> Stepwise[bool]:
        """Whether one seed gives two unused copies the same episode, and the first one another."""
        if self.envs.count == 1:
            return False
        used, one, other = yield from self._play(Round(self.envs, [seed] * 3))
        return used.whole != one.whole == other.whole

    def _play_together(self, seeds: range, previous: list[Episode]) -> Stepwise[list[Episode]]:
        played, recurs = [], False
        for first in range(0, len(seeds), self.envs.count):
            own = seeds[first : first + self.envs.count]
            if not recurs:
                new = yield from self._play(Round(self.envs, own))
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

    def _state(self, copy: int, seed: int | None) -> State | None:
        copies = self.envs.copies() if self._repeatable else ()
        return state_of(copies[copy], seed) if copies else None
