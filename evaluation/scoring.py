"""Plays trained agents for their score, alone or as a team. Nothing of it goes to replay."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..agents.actions import select_action
from ..agents.policy.acting import ActorState
from ..configs.schema import AgentConfig
from ..core.experience import allocate, observation_columns
from ..core.spec import MASK
from ..core.trees import Tree
from ..envs.batched import BatchedEnvs, Step
from ..envs.multiagent.rules import game_rules
from .dealer import Dealer
from .episodes import Evaluation, GameScores
from .random_actions import RandomActions
from .rounds import EpisodeLoop, EpisodeStarts, Stepwise, episode_limit
from .value_estimates import ValueEstimates

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner


class ScoringLoop(EpisodeLoop):
    """One round of trained agents. `seating` says which of them plays each `[episode, player]`."""

    def __init__(
        self,
        envs: BatchedEnvs,
        runners: Sequence["PolicyRunner"],
        seating: np.ndarray,
        starts: EpisodeStarts,
        max_steps: int,
        epsilon: float,
        estimates: ValueEstimates | None,
        wanted: Sequence[str],
    ) -> None:
        super().__init__(envs, starts, max_steps, wanted)
        self._spec = spec = runners[0].agent.env
        self._seating, self._epsilon, self._estimates = seating, epsilon, estimates
        self._sides = [(one, ActorState(one.agent, one.state_shape)) for one in runners]
        for _, state in self._sides:
            state.reserve(len(seating))
        self._random = RandomActions(spec.action_space)
        game = {leaf.name: observation_columns(spec)[leaf.name] for leaf in spec.game_leaves}
        self._latest = allocate(game if spec.team else {}, len(seating))

    def _see(self, step: Step, times: np.ndarray) -> None:
        for name, column in self._latest.items():
            column[step.envs] = step.observation[name]
        if self._estimates:
            self._estimates.add_rewards(step, times)

    def _choose(self, step: Step) -> Tree:
        # Seats share nothing, so an agent may answer for all, and be heard only in its own.
        envs, answers = step.envs, []
        for runner, state in self._sides:
            team, reward = runner.agent.env.team, step.input_reward
            if team and team.averages_rewards:
                reward = np.broadcast_to(step.learned_reward[:, None], reward.shape)
            inputs = state.observe(envs, step.first, step.observation, reward)
            answers.append((inputs, runner.step(inputs)))
        actions = answers[0][1].action
        for side, (_, answer) in enumerate(answers[1:], 1):
            actions = select_action(self._seating[envs] == side, answer.action, actions)
        if self._epsilon:
            epsilons, mask = np.full(len(envs), self._epsilon), step.observation.get(MASK)
            seeds = [self._starts.seeds[env] for env in envs.tolist()]
            actions = self._random.apply(actions, mask, epsilons, envs, step.first, seeds)
        for (runner, state), (inputs, answer) in zip(self._sides, answers, strict=True):
            state.advance(envs, taken := answer._replace(action=actions))
            if self._estimates and step.first.any():
                values = runner.value_estimate(inputs, taken)
                if values is not None:
                    self._estimates.add_estimates(step, values)
        return actions

    def _result(self) -> GameScores:
        outcomes = game_rules(self._spec).outcomes(self._latest, self._scores.returns)
        estimates = self._estimates.columns if self._estimates else {}
        return GameScores(**vars(self._scores), outcomes=outcomes, estimates=estimates)


def play_episodes(
    envs: BatchedEnvs | Dealer,
    runner: "PolicyRunner",
    count: int,
    seed: int,
    epsilon: float,
    max_steps: int,
    time_limit: int | None = None,
    partner: "PolicyRunner | None" = None,
    estimating: AgentConfig | None = None,
    wanted: Sequence[str] = (),
) -> Stepwise[Evaluation]:
    """Plays `count` episodes, the i-th with the seed `seed + i`.

    A `partner` takes all seats but one. That is the first of two, and goes round among more.
    With `estimating`, the result has `estimates`. A `Dealer` remembers its earlier evaluations.
    """
    dealer = envs if isinstance(envs, Dealer) else Dealer(envs, repeatable=not (epsilon or partner))
    spec, runners = runner.agent.env, [runner, partner] if partner else [runner]
    limit = episode_limit(dealer.envs, max_steps, time_limit)

    def open_loop(envs: BatchedEnvs, starts: EpisodeStarts) -> ScoringLoop:
        own_seats = (np.array(starts.seeds) - seed) % spec.players * (spec.players > 2)
        seating = (np.arange(spec.players) != own_seats[:, None]) * int(partner is not None)
        estimates = estimating and ValueEstimates(estimating, len(seating))
        return ScoringLoop(envs, runners, seating, starts, limit, epsilon, estimates, wanted)

    return dealer.play(count, seed, open_loop, wanted)
