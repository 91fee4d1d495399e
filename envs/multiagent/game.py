"""A game for several players as one Gymnasium environment, which a loop or a pool can step."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ...core.spec import MASK, EnvSpec, Leaf

REWARDS = "rewards"


def joint_spec(spec: EnvSpec) -> EnvSpec:
    """The spec of a `Game` as one Gymnasium environment, given the spec of one player.

    Its observation holds all players' leaves, masks and rewards, each with a player axis in front.
    So code that knows nothing of teams can carry them to `TeamEnvs`, which takes them apart again.
    """
    leaves = [(leaf.name, leaf.shape, leaf.dtype) for leaf in spec.game_leaves]
    leaves += [(MASK, (spec.actions,), "bool"), (REWARDS, (), "float64")]
    return EnvSpec(
        tuple(Leaf((key,), (spec.players, *shape), dtype) for key, shape, dtype in leaves),
        spec.actions,
    )


class Game(gym.Env):
    """Base class of a game for several players, presented as one Gymnasium environment.

    `step` takes an action index for each player. Subclasses fill `leaves` (each `[player, ...]`),
    `masks` (`[player, action]`) and `rewards` (`[player]`) in place. These make up the observation,
    and Gymnasium's own reward is always 0.
    """

    def __init__(self, player_spec: EnvSpec) -> None:
        self.player_spec = player_spec
        """What one player sees and may do."""
        joint_leaves = joint_spec(player_spec).leaves
        self._observation = {
            str(one.path[0]): np.zeros(one.shape, one.dtype) for one in joint_leaves
        }
        *self.leaves, self.masks, self.rewards = self._observation.values()
        # Only for their shapes and dtypes. Nothing reads these bounds.
        boxes = {
            key: gym.spaces.Box(0, 1, one.shape, one.dtype)
            for key, one in self._observation.items()
        }  # pyright: ignore
        self.observation_space = gym.spaces.Dict(dict(boxes))
        self.action_space = gym.spaces.MultiDiscrete([player_spec.actions] * player_spec.players)

    @property
    def found_spec(self) -> EnvSpec:
        """`player_spec`, with the place of the masks that play has shown so far."""
        return self.player_spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.rewards[:] = 0
        self._start_episode(seed, options)
        return self._observation, {}

    def step(self, action: Sequence[int]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        terminated, truncated = self._play(action)
        return self._observation, 0.0, terminated, truncated, {}

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        """Starts a new game, and fills `leaves` and `masks`."""
        raise NotImplementedError

    def _play(self, actions: Sequence[int]) -> tuple[bool, bool]:
        """Applies the actions and fills the arrays. Returns `(terminated, truncated)`."""
        raise NotImplementedError
