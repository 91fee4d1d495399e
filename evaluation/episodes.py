"""What a policy is asked and answers while episodes are collected, and what comes of it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..core.experience import Arrays
from ..core.figures import as_columns
from ..core.trees import Tree


@dataclass(frozen=True)
class Turn:
    """The episodes that need an action now. Every array has one row for each of them."""

    episodes: np.ndarray
    """Their indices in the collection."""
    time: np.ndarray
    """Steps that each has taken."""
    observation: Tree
    action_mask: np.ndarray
    """`[episode, flag]`, all True where the environment has no mask."""
    previous_action: Tree
    """At an episode's start, one less than the first category, or 0 for continuous values."""
    reward: np.ndarray
    """That the previous action earned."""
    state: Tree
    """As the policy returned it a step ago, or its initial state."""
    settings: Arrays
    """Each episode's own, such as `epsilon`."""
    seeds: list[int | None]
    """With which they were reset."""


@dataclass(frozen=True)
class Choice:
    """A policy's answer to a `Turn`."""

    action: Tree
    """A row for each episode, ready for `env.step`."""
    state: Tree = None
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whatever else should be recorded, such as log-probabilities."""


class EpisodePolicy(Protocol):
    """A collector's policy. It may have an `initial_state` for one episode, and `load`."""

    def __call__(self, turn: Turn, /) -> Choice: ...


@dataclass(frozen=True)
class Scores:
    """The returns and lengths of whole episodes. All arrays are `[episode]`."""

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray
    """Stopped at `max_steps`, because it did not end."""
    info: Arrays = field(default_factory=dict, kw_only=True)
    """Each figure from `info`, by name. It is NaN where an episode did not give it."""

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def mean_info(self) -> dict[str, float]:
        """Each figure's mean over the episodes that gave it."""
        return {name: float(np.nanmean(values)) for name, values in self.info.items()}

    def mean_over_all(self, name: str | None) -> float | None:
        """A figure's mean, unless an episode lacks it: a success may be told, and a failure not."""
        mean = float(np.mean(self.info.get(name or "", np.nan)))
        return None if np.isnan(mean) else mean


@dataclass(frozen=True)
class GameScores(Scores):
    """The scores of trained agents, with `[episode]` arrays by name."""

    outcomes: Arrays
    """Booleans, where the game's rules know any."""
    estimates: Arrays
    """What the agent expected and what it earned, if that was asked for."""


@dataclass(frozen=True)
class Evaluation(GameScores):
    """All the episodes of one score."""

    distinct: int
    """Episodes that differ in some observation or reward."""
    independent: int
    """How many count as a sample: fewer than all where they only go round in a cycle."""
    in_order: bool
    """They are the next ones of an environment that moves on by itself, whatever the seeds."""

    def standard_error(self, values: np.ndarray | None = None) -> float | None:
        """Of the mean return, or of other `[episode]` values. One episode gives none."""
        values = self.returns if values is None else values
        if len(values) < 2:
            return None
        return float((values - values[0]).std() / math.sqrt(max(1, self.independent - 1)))


def gather(
    episodes: Sequence[tuple[Scores, int]], wanted: Iterable[str], **counts: Any
) -> Evaluation:
    """Joins episodes, each a row of its round. Figures that are `wanted` are never left out."""

    def named(part: str) -> list[dict[str, Any]]:
        columns = [(getattr(scores, part, {}), row) for scores, row in episodes]
        return [
            {name: one[row] for name, one in own.items() if not np.isnan(one[row])}
            for own, row in columns
        ]

    rows = [(one.returns[row], one.lengths[row], one.cut[row]) for one, row in episodes]
    returns, lengths, cut = map(np.array, zip(*rows, strict=True))
    return Evaluation(
        returns,
        lengths,
        cut,
        info=as_columns(named("info"), wanted),
        outcomes=as_columns(named("outcomes")),
        estimates=as_columns(named("estimates")),
        **counts,
    )


@dataclass(frozen=True)
class Episodes(Scores):
    """Recorded episodes, as `[time, episode, ...]` arrays with zeros past each one's end."""

    mask: np.ndarray
    """True for real steps."""
    observation: Tree
    next_observation: Tree
    action_mask: np.ndarray
    next_action_mask: np.ndarray
    action: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    """Also True at the last step of an episode that was cut."""
    outputs: Arrays
    state: Tree
    """From which the action was chosen. None if the policy has no state."""
    next_state: Tree
