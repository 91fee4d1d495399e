"""A policy's exact NashConv: the sum of what each player would gain by a best response to it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..agents.policy.acting import ActorState
from ..core.experience import PROBABILITIES
from ..core.leaves import MASK
from ..core.teams import SEAT
from ..envs.multiagent.game_tree import InformationStates, Level, Positions, Situations, unfold
from ..envs.multiagent.teams import Game
from .rounds import Stepwise

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

_BATCH = 1024


class NashConv:
    """Scores the runner's current weights as they are deployed, if its agent `has_nash_conv`.

    Raises UnsolvableError for a game that cannot be unfolded.
    """

    def __init__(self, game: Game, runner: "PolicyRunner") -> None:
        self._tree, self._runner = unfold(game), runner

    def __call__(self) -> Stepwise[float]:
        tree, parts = self._tree, []
        for start in range(0, len(tree.situations.seats), _BATCH):
            yield 0
            batch = Situations(*(column[start : start + _BATCH] for column in tree.situations))
            parts.append(_deployed_policy(self._runner, batch))
        yield 0
        return nash_conv(tree, np.concatenate(parts))


def _deployed_policy(runner: "PolicyRunner", situations: Situations) -> np.ndarray:
    """The `[situation, action]` probabilities with which the agent plays."""
    agent, (seats, observations, masks) = runner.agent, situations
    spec, count = agent.env, len(seats)
    rows = {spec.game_leaves[0].name: observations[:, None], MASK: masks[:, None]}
    if spec.has(SEAT):
        rows[SEAT.name] = seats[:, None].astype(SEAT.dtype)
    state = ActorState(spec, None, agent.input_reward_clip, count)
    inputs = state.observe(np.arange(count), np.ones(count, bool), rows, np.zeros((count, 1)))
    step = runner.step(inputs)
    if runner.algorithm.stochastic:
        return step.decision[PROBABILITIES][:, 0]
    return step.action == np.arange(spec.actions)


def nash_conv(tree: Positions | InformationStates, policy: np.ndarray) -> float:
    """The NashConv of a table of `[situation, action]` probabilities."""
    masks = tree.situations.masks
    policy = policy.astype(np.float64) * masks
    policy /= policy.sum(1, keepdims=True)
    if isinstance(tree, Positions):
        gain = _by_backward_induction(tree.levels, policy)
    else:
        import pyspiel

        spiel: Any = pyspiel
        pairs: list[list[tuple[int, float]]] = [[] for _ in masks]
        places = np.argwhere(masks).tolist()
        for (situation, action), probability in zip(places, policy[masks].tolist(), strict=True):
            pairs[situation].append((action, probability))
        table = {name: pairs[situation] for name, situation in tree.situation_of.items()}
        gain = spiel.nash_conv(tree.game, table)
    return max(0.0, gain)  # which rounding may leave below 0


def _by_backward_induction(levels: list[Level], policy: np.ndarray) -> float:
    """The NashConv with perfect information.

    OpenSpiel's best response visits each history, and tic-tac-toe has 100 for each position.
    """
    probabilities = np.append(policy, 1.0)  # the last is that of a player who is not moving
    followed = best = levels[-1].returns  # [position, player], by the policy and by best responses
    for returns, parents, children, chances, moves in reversed(levels[:-1]):
        odds, best_after, best = probabilities[moves], best[children], returns.copy()
        weighted = (chances * odds.prod(1))[:, None] * followed[children]
        np.add.at(followed := returns.copy(), parents, weighted)
        for player, own in enumerate(moves.T):
            # A player's choice spans several branches where others or chance move too.
            keys = parents * len(probabilities) + own
            _, first, choices = np.unique(keys, return_index=True, return_inverse=True)
            others = chances * np.delete(odds, player, 1).prod(1)
            values = np.bincount(choices, others * best_after[:, player])
            positions, starts = np.unique(parents[first], return_index=True)
            best[positions, player] = np.maximum.reduceat(values, starts)
    return float((best - followed).sum())
