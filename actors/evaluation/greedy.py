"""A trained agent as a policy for whole episodes."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from ...agents import td
from ...agents.inputs import FrameStacks, read_batch
from ...core import seeds
from ...core.errors import RunError
from ..players import BatchPolicy
from .episodes import Choice, Turn

if TYPE_CHECKING:
    from ...agents.policy import Policy


class EpsilonGreedy:
    """Plays what `load_policy` returned. An episode's setting `epsilon` overrides the default.

    Its output `q_values` is in units of return. An episode's random moves follow from its seed.
    """

    def __init__(self, policy: "Policy | BatchPolicy", epsilon: float = 0.0) -> None:
        users: Any = getattr(policy, "network", None)  # copied, or `load` would change it
        self._network: BatchPolicy = copy.deepcopy(users) if users else policy  # pyright: ignore
        self._epsilon = epsilon
        blueprint = self._network.blueprint
        blueprint.spec.require_one_player("EpsilonGreedy")
        self.initial_state = (
            np.zeros(blueprint.state_shape[1:], np.float32) if blueprint.lstm else None
        )
        self._stacks = FrameStacks(blueprint)
        self._generators: dict[int, np.random.Generator] = {}

    def load(self, policy: "Policy") -> None:
        """From another policy with the same network."""
        if policy.network.blueprint != self._network.blueprint:
            raise ValueError("that policy has another network than the one being played")
        self._network.load(policy.network.export())

    def __call__(self, turn: Turn) -> Choice:
        blueprint, first = self._network.blueprint, turn.time == 0
        spec = blueprint.spec
        if turn.action_mask.shape[1] != spec.actions:
            raise ValueError(f"the policy has {spec.actions} actions, and the environment has not")
        rows, whole_stacks = read_batch(
            blueprint, turn.observation, turn.previous_action, turn.reward
        )
        rows = self._stacks.push(turn.episodes, first, rows) | whole_stacks
        empty = np.zeros((len(first), *blueprint.state_shape), np.float32)
        q, state = self._network(rows, turn.state[:, None] if blueprint.lstm else empty)
        if not np.isfinite(q := q[:, 0]).all():
            raise RunError("the network's Q-values are not finite: are the observations huge?")
        actions = td.greedy(q, turn.action_mask)
        self._explore(turn, first, actions)
        values = td.unrescale(q) if blueprint.value_rescaling else q
        return Choice(
            actions + spec.action_start,
            state[:, 0] if blueprint.lstm else None,
            {"q_values": values},
        )

    def _explore(self, turn: Turn, first: np.ndarray, actions: np.ndarray) -> None:
        epsilons = turn.settings.get("epsilon", np.full(len(actions), self._epsilon))
        if not ((epsilons >= 0) & (epsilons <= 1)).all():
            raise ValueError("epsilon: should be between 0 and 1")
        for row in np.flatnonzero(epsilons).tolist():
            episode, seed = int(turn.episodes[row]), turn.seeds[row]
            if first[row]:
                own = np.random.default_rng() if seed is None else seeds.generator(seed, "moves")
                self._generators[episode] = own
            if (rng := self._generators[episode]).random() < epsilons[row]:
                actions[row] = rng.choice(np.flatnonzero(turn.action_mask[row]))
