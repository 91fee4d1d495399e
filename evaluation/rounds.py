"""The one episode loop. It plays rounds of one whole episode in each environment, so that short
episodes are not favoured. Who chooses the actions is up to a `Player`."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from ..core.demonstrations import INPUT_REWARD, SCORE
from ..core.experience import REWARD, TERMINATED, Arrays
from ..core.figures import Figures, as_columns
from ..core.trees import Tree, at_rows, map_tree
from ..envs.batched import BatchedEnvs, Step

Result = TypeVar("Result")
# Work that yields its number of environment steps after each move, so that its owner can pause it.
Stepwise = Generator[int, None, Result]


@dataclass
class Episode:
    """One episode. The loop fills in its first four fields, and those who watch it the others."""

    score: float = 0.0
    length: int = 0
    cut: bool = False  # stopped at the limit, because it did not end
    info: Figures = field(default_factory=dict)
    outcomes: Figures = field(default_factory=dict)  # booleans, where the game's rules know any
    estimates: Figures = field(default_factory=dict)  # what an agent expected, and what it earned
    rows: Arrays = field(default_factory=dict)  # a `Recorder`'s: one more than it has steps
    actions: Tree = None  # a `Recorder`'s, in a run's form
    start: int = 0  # a `Dealer`'s hash of its first observation
    whole: int = 0  # and of all that it showed and paid

    def step_results(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One player's recorded rewards, terminations and truncations. A cut is a truncation."""
        terminated, last = self.rows[TERMINATED][1:], np.arange(self.length) == self.length - 1
        return self.rows[REWARD][1:, 0], terminated, last & ~terminated


@dataclass(frozen=True)
class Scores:
    """The returns and lengths of whole episodes. All arrays are `[episode]`."""

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray
    """Stopped at `max_steps`, because it did not end."""
    info: Arrays
    """Each figure from `info`, by name. It is NaN where an episode did not give it."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], wanted: Iterable[str], **fields: Any) -> Self:
        """Joins episodes. Figures that are `wanted` are kept, however many others there are."""
        columns = zip(*((one.score, one.length, one.cut) for one in episodes), strict=True)
        returns, lengths, cut = map(np.array, columns)
        return cls(returns, lengths, cut, as_columns([e.info for e in episodes], wanted), **fields)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def mean_info(self) -> dict[str, float]:
        """Each figure's mean over the episodes that gave it."""
        return {name: float(np.nanmean(values)) for name, values in self.info.items()}


class Player:
    """Chooses the actions of one round."""

    def see(self, step: Step) -> None:
        """Gets every row before `act` does, and the final ones too."""

    def act(self, step: Step) -> Tree:
        """A run's `[batch, player, ...]` actions, for episodes that are still going."""
        raise NotImplementedError


class Round:
    """Resets the environments for an episode with each seed. Spare ones start as the first does.

    `opening` is the first step, if they have just been reset with these seeds among others.
    While it plays, `times` has each episode's steps so far, and `going` those that have not ended.
    """

    def __init__(
        self,
        envs: BatchedEnvs,
        seeds: Sequence[int | None],
        options: list[Any] | None = None,
        opening: Step | None = None,
    ) -> None:
        count, spare = len(seeds), envs.count - len(seeds)
        self.envs, self.seeds, self.episodes = envs, list(seeds), [Episode() for _ in seeds]
        self.returns, self.times = np.zeros(count), np.zeros(count, np.int64)
        self.going = np.arange(envs.count) < count
        options = options and options + options[:1] * spare
        self.opening = opening or envs.reset(self.seeds + self.seeds[:1] * spare, options)

    def play(
        self, player: Player, limit: int, watch: Callable[[Step], None] | None = None
    ) -> Stepwise[list[Episode]]:
        """Plays the episodes, and cuts them after `limit` steps. `watch` gets every row."""
        step, going, actions = self.opening, self.going, None
        while True:
            if not going[step.envs].all():
                step = step.select(going[step.envs])
            self.returns[step.envs] += step.score
            self.times[step.envs] += ~step.first
            if ending := (over := step.last | (self.times[step.envs] >= limit)).any():
                self._end(step.envs[over].tolist(), step.last[over])
            if watch:
                watch(step)
            player.see(step)
            if ending:
                if not going.any():
                    return self.episodes
                step = step.select(~over)
            # The first step always has an episode, and so gives the form of no actions.
            actions = player.act(step) if len(step.envs) else at_rows(actions, slice(0))
            yield len(step.envs)
            step = self.envs.step(step.envs, actions)

    def _end(self, envs: list[int], ended: np.ndarray) -> None:
        self.going[envs] = False
        for env, last, info in zip(envs, ended, self.envs.figures(envs), strict=True):
            one = self.episodes[env]
            one.score, one.length = float(self.returns[env]), int(self.times[env])
            one.cut, one.info = not last, info


class Tape:
    """Trees of arrays with a row for each of some episodes, as they come."""

    def __init__(self) -> None:
        self._pieces: list[tuple[np.ndarray, Tree]] = []

    def add(self, episodes: np.ndarray, tree: Tree) -> None:
        """Keeps a copy, since a user's policy may change or reuse the arrays."""
        self._pieces.append((episodes.copy(), map_tree(np.array, tree)))

    def by_episode(self) -> list[Tree]:
        """Each episode's `[time, ...]` arrays. The tape is empty afterwards."""
        episodes = np.concatenate([piece[0] for piece in self._pieces])
        joined = map_tree(lambda *parts: np.concatenate(parts), *(one for _, one in self._pieces))
        self._pieces.clear()
        order, ends = np.argsort(episodes, kind="stable"), np.bincount(episodes).cumsum()
        return [at_rows(joined, rows) for rows in np.split(order, ends[:-1])]


class Recorder(Player):
    """Lets another player act, and gives each episode its `rows` and `actions`."""

    def __init__(self, round_: Round, player: Player) -> None:
        self._round, self._player = round_, player
        self._rows, self._actions = Tape(), Tape()

    def see(self, step: Step) -> None:
        self._player.see(step)
        paid = {REWARD: step.reward, INPUT_REWARD: step.input_reward, SCORE: step.score[:, None]}
        self._rows.add(step.envs, step.observation | paid | {TERMINATED: step.terminated})
        if not self._round.going.any():
            tapes = self._rows.by_episode(), self._actions.by_episode()
            for episode, rows, actions in zip(self._round.episodes, *tapes, strict=True):
                episode.rows, episode.actions = rows, actions

    def act(self, step: Step) -> Tree:
        self._actions.add(step.envs, actions := self._player.act(step))
        return actions


def episode_limit(envs: BatchedEnvs, max_steps: int, time_limit: int | None = None) -> int:
    """`max_steps` applies where the environment has no time limit, and `time_limit` always."""
    limit = envs.time_limit or max_steps
    return min(limit, time_limit or limit)


def finish(work: Stepwise[Result]) -> Result:
    """Runs the work to its end."""
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
