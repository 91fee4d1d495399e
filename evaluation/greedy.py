"""A trained agent as a policy for `EpisodeCollector`."""

from typing import TYPE_CHECKING

import numpy as np

from ..agents.policy.acting import ActorState
from ..agents.policy.inputs import read_batch
from ..core.experience import REWARD
from ..core.spec import MASK, check_finite
from ..core.trees import at_rows
from ..envs.masks import mask_choice
from .episodes import Choice, Turn
from .random_actions import RandomActions

if TYPE_CHECKING:
    from ..agents.policy.policy import Policy


class EpsilonGreedy:
    """Plays what `load_policy` returned. An episode's setting `epsilon` overrides the default.

    Its outputs are those of a `Decision`, such as `q_values` in units of return. An episode's
    random moves follow from its seed.
    """

    def __init__(self, policy: "Policy", epsilon: float = 0.0) -> None:
        agent = policy.runner.agent
        agent.env.require_one_player("EpsilonGreedy")
        self.mask = mask_choice(agent.env)  # where a collector must look for the legal actions
        self._runner = type(policy.runner)(agent)  # its own, or `load` would change the caller's
        self.load(policy)
        self._epsilon, shape = epsilon, self._runner.state_shape
        self.initial_state = np.zeros(shape, np.float32) if shape else None
        self._state = ActorState(agent, shape)
        self._random = RandomActions(agent.env.action_space)

    def load(self, policy: "Policy") -> None:
        """Takes the weights of another policy with the same network."""
        if not policy.runner.agent.has_network_of(self._runner.agent):
            raise ValueError("that policy has another network than the one being played")
        self._runner.load(policy.runner.export(), policy.runner.updates)

    def __call__(self, turn: Turn) -> Choice:
        spec, episodes, first = self._runner.agent.env, turn.episodes, turn.time == 0
        if turn.action_mask.shape[1] != spec.actions:
            raise ValueError(f"the policy has {spec.actions} actions, and the environment has not")
        epsilons = turn.settings.get("epsilon", np.full(len(episodes), self._epsilon))
        if not ((epsilons >= 0) & (epsilons <= 1)).all():
            raise ValueError("epsilon: should be between 0 and 1")
        rows, whole_stacks = read_batch(spec, turn.observation, episodes.shape)
        legal = turn.action_mask
        if spec.mask_source == "observation":  # the collector may not know its key
            legal = legal & spec.mask_for(turn.observation, None, episodes.shape)
        rows[MASK] = mask = legal[:, None]
        check_finite(REWARD, turn.reward)

        # The collector keeps the recurrent state and the previous action.
        self._state.reserve(int(episodes.max()) + 1)
        space = spec.action_space
        previous = at_rows(space.from_env(turn.previous_action, episodes.shape), np.s_[:, None])
        self._state.remember(
            episodes, previous, None if turn.state is None else turn.state[:, None]
        )
        inputs = self._state.observe(episodes, first, rows, turn.reward[:, None])
        inputs.rows.update(whole_stacks)
        step = self._runner.step(inputs)
        actions = self._random.apply(step.action, mask, epsilons, episodes, first, turn.seeds)
        return Choice(
            space.to_env(at_rows(actions, np.s_[:, 0])),
            None if step.state is None else step.state[:, 0],
            {name: values[:, 0] for name, values in step.shown.items()},
        )
