"""Plays trained networks for their score, alone or as a team. Nothing of it goes to replay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...agents import td
from ...agents.networks.spec import Blueprint
from ...core import seeds
from ...core.spec import MASK
from ...envs.batched import BatchedEnvs, Step
from ..players import ActorState, BatchPolicy
from .episodes import Scores
from .greedy import EpsilonGreedy
from .rounds import EpisodeStarts, PolicyRound, Round, Stepwise, rounds_of
from .value_estimates import ValueEstimates


@dataclass(frozen=True)
class TeamScores(Scores):
    lost: np.ndarray  # Hanabi's games that ran out of lives


class TeamRound(Round):
    """`seating` says which of the policies plays each `[episode, player]`."""

    def __init__(
        self,
        envs: BatchedEnvs,
        policies: Sequence[BatchPolicy],
        seating: np.ndarray,
        starts: EpisodeStarts,
        max_steps: int,
        epsilon: float,
    ) -> None:
        super().__init__(envs, starts, max_steps)
        self._spec, self._seating = policies[0].blueprint.spec, seating
        rng = seeds.generator(starts.seeds[0] or 0, "moves")
        epsilons = np.full(len(seating), epsilon)
        self._sides = [(one, ActorState(one.blueprint, epsilons, rng)) for one in policies]
        self._lost = np.zeros(len(seating), bool)

    def _see(self, step: Step, times: np.ndarray) -> None:
        if self._spec.team and (hanabi := self._spec.team.hanabi):
            self._lost[step.envs] = hanabi.is_lost(
                step.observation[self._spec.leaves[0].name][:, 0]
            )

    def _choose(self, step: Step) -> np.ndarray:
        # Seats share nothing, so a policy may answer for all, and be heard only in its own.
        actions = []
        averaged = replace(step, reward=np.broadcast_to(step.score[:, None], step.reward.shape))
        for policy, players in self._sides:
            team = policy.blueprint.spec.team
            question = players.ask(averaged if team and team.averages_rewards else step)
            q, state = policy(question.stacked, question.state)
            actions.append(players.move(step, question, q, state).actions)
            if self.estimates and step.first.any():
                self.estimates.expect(
                    _team_value(policy.blueprint, step, q, actions[-1])[step.first]
                )
        return np.choose(self._seating[step.envs], actions)

    def _result(self) -> TeamScores:
        return TeamScores(**vars(self._scores), lost=self._lost)


def _team_value(blueprint: Blueprint, step: Step, q: np.ndarray, actions: np.ndarray) -> np.ndarray:
    playing = step.observation[MASK].any(-1)
    values = td.q_of(q, actions) * playing
    values = values.sum(1, keepdims=True) if blueprint.spec.vdn else values
    values = (td.unrescale(values) if blueprint.value_rescaling else values).sum(1)
    return values if blueprint.spec.vdn else values / playing.sum(1)


def play_episodes(
    envs: BatchedEnvs,
    policy: BatchPolicy,
    count: int,
    seed: int,
    epsilon: float,
    max_steps: int,
    time_limit: int | None = None,
    partner: BatchPolicy | None = None,
    estimates: ValueEstimates | None = None,
) -> Stepwise[Scores]:
    """Episode i is seeded with `seed + i`. `max_steps` applies where the environment has no time
    limit, and `time_limit` always.

    A `partner` takes all seats but one. That is the first of two, and goes round among more.
    """
    spec, rounds = policy.blueprint.spec, []
    limit = int(min(envs.time_limit or max_steps, time_limit or math.inf))
    own_seats = np.arange(count) % spec.players * (spec.players > 2)
    seating = (np.arange(spec.players) != own_seats[:, None]) * int(partner is not None)
    policies = [policy, partner] if partner else [policy]
    for number, starts in enumerate(rounds_of(count, envs.count, seed)):
        if spec.team:
            seats = seating[number * envs.count :][: envs.count]
            one = TeamRound(envs, policies, seats, starts, limit, epsilon)
        else:
            one = PolicyRound(envs, spec, EpsilonGreedy(policy, epsilon), starts, limit, False)
        one.estimates = estimates
        rounds.append((yield from one.play()))
    columns = {
        name: np.concatenate([vars(one)[name] for one in rounds]) for name in vars(rounds[0])
    }
    return type(rounds[0])(**columns)
