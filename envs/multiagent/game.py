"""A game for several players as one Gymnasium environment, which a loop or a pool can step."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from ...core.action_space import ActionLeaf, ActionSpace
from ...core.spec import MASK, EnvSpec, Leaf
from ...core.trees import Tree
from ..spaces import gymnasium_space

OUTCOMES = "outcomes"  # each player's reward and status, in one array since each costs a copy
# A player's status. One that has left was terminated, or is `LEFT` if the game gave no reason. One
# that is `TRUNCATED` has its final observation and mask in that step, and then is `GONE`.
PLAYING, NOT_YET, LEFT, TERMINATED, TRUNCATED, GONE = range(6)


def joint_spec(spec: EnvSpec) -> EnvSpec:
    """The spec of a `Game` as one Gymnasium environment, given the spec of one player.

    Its observation holds all players' leaves, masks, rewards and status, with a player axis first.
    So code that knows nothing of teams can carry them to `TeamEnvs`, which takes them apart again.
    """
    leaves = [(leaf.name, leaf.shape, leaf.dtype) for leaf in spec.game_leaves]
    leaves += [(MASK, (spec.actions,), "bool"), (OUTCOMES, (2,), "float64")]
    return EnvSpec.of(
        tuple(Leaf((key,), (spec.players, *shape), dtype) for key, shape, dtype in leaves),
        ActionSpace(tuple(_for_all(leaf, spec.players) for leaf in spec.action_space.leaves)),
    )


def _for_all(leaf: ActionLeaf, players: int) -> ActionLeaf:
    """All players' actions as a run has them, so that nothing on the way converts them."""
    shape, count = (players, *leaf.shape), players * leaf.dimensions
    if leaf.sizes:
        values = {"kind": "MultiDiscrete", "starts": (0,) * count, "sizes": leaf.sizes * players}
    else:
        values = {"low": (-1.0,) * count, "high": (1.0,) * count}
    return dataclasses.replace(leaf, shape=shape, dtype=leaf.run_dtype, **values)


class Game(gym.Env):
    """Base class of a game for several players, presented as one Gymnasium environment.

    `step` takes a run's `[player, ...]` actions. Subclasses fill `leaves` (each `[player, ...]`),
    `masks` (`[player, action]`) `rewards` and `status` (`[player]`) in place. These make up the
    observation, and Gymnasium's own reward is always 0.
    """

    observation_space = gym.spaces.Dict()  # unused: whoever steps a game goes by `joint_spec`

    def __init__(self, player_spec: EnvSpec) -> None:
        self.player_spec = player_spec
        """What one player sees and may do."""
        self.names = [f"player {seat}" for seat in range(player_spec.players)]
        self.infos: dict[Any, Any] = {}
        """Each player's `info` after the last move, if the game has any."""
        joint = joint_spec(player_spec)
        self._observation = {one.path[0]: np.zeros(one.shape, one.dtype) for one in joint.leaves}
        *self.leaves, self.masks, outcomes = self._observation.values()
        self.rewards, self.status = outcomes.T
        self.action_space = gymnasium_space(joint.action_space)

    def after_play(self, spec: EnvSpec) -> EnvSpec:
        """The spec with the place of the masks that play has shown. It logs undeclared keys."""
        return spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.rewards[:] = 0
        self._start_episode(seed, options)
        return self._observation, {}

    def step(self, action: Tree) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        terminated, truncated = self._play(action)
        return self._observation, 0.0, terminated, truncated, self.infos

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        """Starts a new game, and fills `leaves` and `masks`."""
        raise NotImplementedError

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        """Applies the actions and fills the arrays. Returns `(terminated, truncated)`."""
        raise NotImplementedError
