"""A network behind NumPy: in batches for actors, and one step at a time for users."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.errors import ConfigError
from ..core.experience import NO_ACTION, PREVIOUS_ACTION, REWARD, Arrays
from ..core.files import user_path
from ..core.import_paths import ImportPath
from ..core.spec import MASK, BadValueError, check_finite
from . import td
from .inputs import FrameStacks, PlayerView, clip_rewards
from .networks.network import QNetwork, to_tensor, to_tensors
from .networks.spec import Blueprint
from .policy_file import read_policy

_CPU = torch.device("cpu")


class NetworkPolicy:
    def __init__(
        self, blueprint: Blueprint, mixed: bool = False, device: torch.device = _CPU
    ) -> None:
        self.blueprint, self._device = blueprint, device
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers are left alone
            self.module = QNetwork(blueprint, mixed).eval().to(device)

    def load(self, arrays: Arrays) -> None:
        self.module.import_weights(arrays)

    def export(self) -> Arrays:
        return self.module.export_weights()

    @torch.inference_mode()
    def __call__(self, rows: Arrays, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Q-values for `[batch, player, ...]` rows, in the network's units, and the next state."""
        if not self.blueprint.lstm:
            return self.module(to_tensors(rows, self._device)).cpu().numpy(), state
        timed = to_tensors({name: column[None] for name, column in rows.items()}, self._device)
        q, after = self.module.unroll(timed, to_tensor(state, self._device))
        return q.cpu().numpy()[0], after.cpu().numpy()


@dataclass(frozen=True)
class Decision:
    action: int
    """The best legal action, ready for `env.step`."""
    q_values: np.ndarray
    """One for each action, in units of return. Those of illegal actions mean nothing."""


class Policy:
    """A trained agent that plays one episode at a time. Made by `load_policy`.

    In a team, each player needs a `Policy` of its own.
    """

    def __init__(self, network: NetworkPolicy) -> None:
        self.network = network
        self._stacks = FrameStacks(network.blueprint)
        self._seat = PlayerView(network.blueprint.spec, 0)
        self.reset()

    def reset(self, seat: int | None = None) -> None:
        """Forgets the episode so far. Call it at each episode's start.

        `seat` is the player's index in a team's game. It stays as it was, which is 0 at first.
        """
        if seat is not None:
            self._seat = PlayerView(self.network.blueprint.spec, seat)
        self._state = np.zeros((1, 1, *self.network.blueprint.state_shape[1:]), np.float32)
        self._previous_action = NO_ACTION

    def step(
        self, obs: Any, reward: float = 0.0, action_mask: Any = None, last_move: int | None = None
    ) -> Decision:
        """Chooses greedily. `reward` is what was earned since the call before.

        A mask within the observation is used by itself; pass one from `info` as `action_mask`.
        Where the agent stacks frames, give the newest one, or a whole stack of your own.
        An agent that was trained with SAD needs the `last_move` that any player has made.
        """
        blueprint, own = self.network.blueprint, self._seat.own
        if action_mask is None and own.mask_source == "observation":
            action_mask = obs[MASK]
        mask = own.read_mask(action_mask)
        if not mask.any():
            raise BadValueError(f"{MASK} allows no action")
        q = self._observe(obs, reward, last_move)[: own.actions]
        self._previous_action = int(td.greedy(q, mask))
        values = td.unrescale(q) if blueprint.value_rescaling else q
        return Decision(own.action_start + self._previous_action, values)

    def watch(self, obs: Any, reward: float = 0.0, last_move: int | None = None) -> None:
        """In place of `step`, on another player's turn."""
        spec = self.network.blueprint.spec
        if not (spec.team and spec.team.takes_turns):
            raise ConfigError("watch is for games with turns, and this agent was trained on none")
        self._observe(obs, reward, last_move)
        self._previous_action = spec.actions - 1

    def _observe(self, obs: Any, reward: float, last_move: int | None) -> np.ndarray:
        """Q-values in the network's units."""
        first = self._previous_action == NO_ACTION
        rows, whole_stacks = self._seat.read(obs, last_move, first)
        rows[PREVIOUS_ACTION] = np.full((1, 1), self._previous_action)
        earned = np.full((1, 1), 0.0 if first else reward, np.float64)
        check_finite(REWARD, earned)
        rows[REWARD] = clip_rewards(earned, self.network.blueprint)
        rows = self._stacks.push(np.zeros(1, np.int64), np.array([first]), rows) | whole_stacks
        q, self._state = self.network(rows, self._state)
        return q[0, 0]


def load_network(
    path: Path, allow: Collection[str] = (), trusted: Collection[ImportPath] = ()
) -> NetworkPolicy:
    blueprint, arrays, *_ = read_policy(path)
    named = [part for part in (blueprint.own_encoder, blueprint.own_agent) if part]
    if not all(part in trusted or part.comes_from(allow) for part in named):
        raise ConfigError(
            f"{path} would run {' and '.join(part.id for part in named)}. If you trust the file, "
            "allow the modules that define them: "
            f"load_policy(path, allow={sorted({part.module for part in named})})."
        )
    network = NetworkPolicy(blueprint)
    try:
        network.load(arrays)
    except RuntimeError as error:
        raise ConfigError(f"{path} is damaged: {error}") from None
    return network


def load_policy(path: str | os.PathLike[str], allow: str | Collection[str] = ()) -> Policy:
    """Opens a policy file, or a run folder's best policy. Needs no environment.

    It runs nothing that the file names, except what the modules in `allow` define.
    """
    return Policy(load_network(user_path(path), [allow] if isinstance(allow, str) else allow))
