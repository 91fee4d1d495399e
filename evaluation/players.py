"""Who plays a round: a trained agent, or a user's function."""

import copy
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..agents.policy.acting import ActorState
from ..agents.spec import clip_rewards
from ..configs.import_paths import ImportPath
from ..core import seeds
from ..core.action_space import ActionSpace
from ..core.errors import BadValueError, ConfigError
from ..core.leaves import MASK
from ..core.sequences import unpadded
from ..core.sets import agent_actions
from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows, map_tree
from ..envs.batched import Step
from ..envs.serial import SerialEnvs
from ..games import game_rules
from ..processes.user_code import OwnDirectory
from .rounds import Player, Round

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner


class AgentPlayer(Player):
    """A trained agent in every seat. It notes each episode's `outcomes` and `estimates`.

    The estimates are in the units that the agent learns: discounted, and clipped.
    """

    def __init__(self, round_: Round, runner: "PolicyRunner", epsilon: float = 0.0) -> None:
        agent, count = runner.agent, len(round_.seeds)
        self._round, self._runner, self._spec = round_, runner, agent.env
        self._state = ActorState(agent.env, runner.state_shape, agent.input_reward_clip, count)
        self._chances = [(epsilon, move_generator(seed)) for seed in round_.seeds if epsilon]
        self._earned = np.zeros(count)

    def see(self, step: Step) -> None:
        round_, config = self._round, self._runner.agent.config.agent
        discounts = config.gamma ** np.maximum(round_.times[step.envs] - 1, 0)
        self._earned[step.envs] += clip_rewards(step.learned_reward, config.reward_clip) * discounts
        if not (going := round_.going[step.envs]).all():
            ended, episodes = step.envs[~going], round_.episodes
            for env in ended.tolist():
                episodes[env].estimates["discounted_return"] = self._earned[env]
            if self._spec.team:
                final = at_rows(step.observation, ~going)
                outcomes = game_rules(self._spec).outcomes(final, round_.returns[ended])
                for row, env in enumerate(ended):
                    episodes[env].outcomes = at_rows(outcomes, row)

    def act(self, step: Step) -> Tree:
        envs, team, reward = step.envs, self._spec.team, step.input_reward
        if team and team.averages_rewards:
            reward = np.broadcast_to(step.learned_reward[:, None], reward.shape)
        inputs = self._state.observe(envs, step.first, step.observation, reward)
        answer = self._runner.step(inputs)
        if self._chances:
            chances = {row: self._chances[env] for row, env in enumerate(envs)}
            space, mask = agent_actions(self._spec, inputs.rows), inputs.rows.get(MASK)
            answer = answer._replace(action=with_random_moves(space, answer.action, mask, chances))
        self._state.advance(envs, answer)
        if step.first.any() and (values := self._runner.value_estimate(inputs, answer)) is not None:
            for row in np.flatnonzero(step.first & ~np.isnan(values)):
                self._round.episodes[envs[row]].estimates["first_q"] = float(values[row])
        return inputs.for_env(answer.action)


class FunctionPlayer(Player):
    """A user's function from one observation to one action, such as a rule of thumb.

    Errors name `key`. Without `clip`, an action outside its bounds is an error.
    """

    def __init__(
        self, round_: Round, key: str, path: ImportPath, spec: EnvSpec, clip: bool = True
    ) -> None:
        spec.require_one_player(key)
        self._key, self._path, self._function = key, path, path.bind(key)
        self._envs, self._spec, self._clip = round_.envs, spec, clip

    def act(self, step: Step) -> Tree:
        space, count = self._spec.action_space, len(step.envs)
        actions = [self._choose(step, row) for row in range(count)]
        # As the environment will get them, which may be rounded.
        taken = space.to_env(map_tree(lambda *rows: np.stack(rows), *actions))
        return at_rows(space.from_env(taken, (count,)), np.s_[:, None])

    def _choose(self, step: Step, row: int) -> Any:
        space, seen = self._spec.action_space, at_rows(step.observation, (row, 0))
        if isinstance(self._envs, SerialEnvs):  # with its text and its mask too
            observation = copy.deepcopy(self._envs.shown[step.envs[row]])
        else:
            observation = unpadded(self._spec, seen)
        given = observation, {}, space, seen.get(MASK), self._clip
        return call_function(self._key, self._path, self._function, *given)


def call_function(
    key: str,
    path: ImportPath,
    function: Callable[..., Any],
    observation: Any,
    further: dict[str, Any],
    space: ActionSpace,
    mask: np.ndarray | None,
    clip: bool = True,
) -> Tree:
    """The legal action that a user's function chooses, in a run's form. Errors name `key`."""
    name = f"{key}: {path.id}"
    try:
        with OwnDirectory(path.module):
            given = function(observation, **further)
    except (Exception, SystemExit) as error:
        trace = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # pyright: ignore
        raise ConfigError(f"{name} raised an error:\n{''.join(trace).rstrip()}") from error
    if space.is_discrete and isinstance(given, bool | np.bool_):  # as from a comparison
        given = int(given)
    try:
        action = map_tree(np.asarray, space.from_env(given, (), clip=clip))
    except BadValueError as error:
        raise ConfigError(f"{name} should return one action, but its {error}") from None
    if not space.allows(action, mask):
        raise ConfigError(f"{name} chose {given!r:.200}, which is no legal action there")
    return action


def move_generator(seed: int | None) -> np.random.Generator:
    """The source of an episode's random moves, which follow from its seed alone."""
    return np.random.default_rng() if seed is None else seeds.generator(seed, "moves")


def with_random_moves(
    space: ActionSpace,
    actions: Tree,
    mask: np.ndarray | None,
    chances: dict[int, tuple[float, np.random.Generator]],
) -> Tree:
    """Replaces some `[batch, player, ...]` actions by random legal ones, which is what epsilon
    means in evaluation, for any algorithm. `chances` has an epsilon and a generator by row."""
    actions = map_tree(np.copy, actions)
    players = space.leaves[0].of(actions).shape[1]
    for row, (epsilon, rng) in chances.items():
        for player in range(players):
            if rng.random() < epsilon:
                drawn = space.random(None if mask is None else mask[row, player], (), rng)
                for leaf in space.leaves:
                    leaf.of(actions)[row, player] = leaf.of(drawn)
    return actions
