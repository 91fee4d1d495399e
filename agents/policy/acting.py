"""The one way to step a policy, in NumPy: `ActorState.observe`, a policy's step, and `advance`.

Actors, evaluation and every public way to play a policy go through it. The step in the middle is a
`PolicyRunner`'s, in the same process or in an inference server. What users give to `Policy`,
`EpsilonGreedy` and `InferenceClient` first passes an `InputReader`.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import BadValueError, ConfigError, RunError
from ...core.experience import (
    PREVIOUS_ACTION,
    REWARD,
    STATE,
    Arrays,
    Exploring,
    PolicyStep,
    action_columns,
    no_action,
)
from ...core.leaves import MASK, Leaf, check_finite
from ...core.seats import SeatActions, own_actions, own_leaves
from ...core.sets import gather_items, resized, with_rows
from ...core.spec import EnvSpec
from ...core.teams import AWAY, GREEDY_MOVE, ON_TURN, SEAT
from ...core.trees import Path, Tree, flatten, part_at, place_name
from ..actions import at_action
from ..spec import clip_rewards
from .sizes import in_env_order, mask_length, rows_in, split_room

_REMEMBERED = {
    REWARD: "the reward of the step before",
    PREVIOUS_ACTION: "the action of the step before",
    STATE: "the state that its last answer gave",
}
_KEPT_SIZES = 1024


class PolicyInput(NamedTuple):
    """What a policy needs for one step. Arrays are `[batch, player, ...]`."""

    rows: Arrays  # the network's inputs, with whole stacks of frames
    state: np.ndarray | None  # recurrent, from before these rows
    exploring: Exploring | None = None  # None asks for the evaluation action
    stored_rows: Arrays | None = None  # as replay keeps them: single frames, and labels
    picks: np.ndarray | None = None  # the environment's action for each of the agent's

    def for_env(self, action: Tree) -> Tree:
        """The agent's action as the environment counts it, which differs where it picks an item."""
        return action if self.picks is None else at_action(self.picks, action)

    def outputs_for_env(self, spec: EnvSpec, outputs: Arrays, actions: int) -> Arrays:
        """The same for what is shown with it, in an environment with so many `actions`."""
        if self.picks is None:
            return outputs
        return in_env_order(spec, self.rows, self.picks, outputs, actions)


class ActorState:
    """What a policy remembers in each of `count` environments, as `[env, player, ...]` arrays.

    `memory` has all that its next step depends on: the recurrent state, the previous action and
    the frame stacks. `players` is 1 for a single seat of a team.
    """

    def __init__(
        self,
        spec: EnvSpec,
        state_shape: tuple[int, ...] | None,
        reward_clip: float | None,
        count: int,
        players: int | None = None,
    ) -> None:
        self._reward_clip, self._labels, self._shows_away = reward_clip, spec.labels, spec.has(AWAY)
        self._spec = spec
        self._count, leading = count, (count, players or spec.players)
        previous = action_columns(spec, PREVIOUS_ACTION)
        stacks = {one.name: (one.seen_shape, one.dtype) for one in spec.leaves if one.stack > 1}
        forms = {STATE: (state_shape, "float32")} if state_shape else {}
        forms |= {name: (shape[1:], dtype) for name, (shape, dtype) in previous.items()} | stacks
        self.memory = {name: np.zeros(leading + own, dtype) for name, (own, dtype) in forms.items()}
        self._previous, self._stacks = list(previous), list(stacks)
        self._carried: Arrays = {}  # by exploration
        self._absent = np.zeros(leading, bool) if state_shape and leading[1] > 1 else None

    def observe(
        self, envs: np.ndarray, first: np.ndarray, observation: Arrays, reward: np.ndarray
    ) -> PolicyInput:
        """The policy's input for one new row of each of these environments.

        Where frames are stacked, the observation has the newest frame or a whole stack.
        """
        memory = self.memory
        if first.any():
            self._forget(envs[first])
        if self._absent is not None:
            self._refuse_newcomers(self._absent, envs, first, observation)
        observation, picks = (
            gather_items(self._spec, observation) if self._spec.sets else (observation, None)
        )
        stored = observation | {name: memory[name][envs] for name in self._previous}
        if not self._shows_away:  # every PettingZoo game gives it
            stored.pop(AWAY.name, None)
        stored[REWARD] = clip_rewards(reward, self._reward_clip)
        rows = stored.copy()
        for name in self._stacks:
            if rows[name].ndim < memory[name].ndim:
                rows[name] = np.concatenate([memory[name][envs, :, 1:], rows[name][:, :, None]], 2)
            memory[name][envs] = rows[name]
        for name in self._labels:
            rows.pop(name, None)
        state = memory[STATE][envs] if STATE in memory else None
        return PolicyInput(rows, state, None, stored, picks)

    def carried(self, envs: np.ndarray) -> Arrays:
        """What exploration has kept for these environments."""
        return {name: column[envs] for name, column in self._carried.items()}

    def advance(self, envs: np.ndarray | slice, step: PolicyStep) -> None:
        """Keeps what the next `observe` needs."""
        for name, values in flatten(PREVIOUS_ACTION, step.action).items():
            self.memory[name][envs] = values
        if STATE in self.memory:
            self.memory[STATE][envs] = step.state
        for name, values in step.carried.items():
            if name not in self._carried:
                self._carried[name] = np.zeros((self._count, *values.shape[1:]), values.dtype)
            self._carried[name][envs] = values

    def _forget(self, envs: np.ndarray) -> None:
        """Starts episodes. Their first stacks are filled with zeros, as in ale-py."""
        for name, column in self.memory.items():
            column[envs] = no_action(column.dtype) if name in self._previous else 0
        for column in self._carried.values():
            column[envs] = 0

    def _refuse_newcomers(
        self, was_absent: np.ndarray, envs: np.ndarray, first: np.ndarray, observation: Arrays
    ) -> None:
        """Refuses a late player, whose memory has run on empty rows as a policy's never does."""
        absent = ~observation[MASK].any(-1) | (observation.get(AWAY.name, 0) > 0)
        if (was_absent[envs] & ~absent)[~first].any():
            raise RunError(
                "a player joined the game in the middle of an episode. An agent with memory, such "
                "as R2D2, needs all from the start, so use algorithm=apex."
            )
        was_absent[envs] = absent


class InputReader:
    """Checks and packs what a user gives one player. An agent that plays alone has seat 0.

    `own` has the game's spaces for this player, with no padding and no pass. Sets are read at any
    size, but where the action picks an item, masks and actions need the reader of `sized_for`.
    `actions` is then the number of the environment's, if its user has stated that.
    """

    def __init__(
        self,
        spec: EnvSpec,
        state_shape: tuple[int, ...] | None,
        reward_clip: float | None,
        seat: int = 0,
        actions: int | None = None,
    ) -> None:
        if operator.index(seat) not in range(spec.seats):
            raise BadValueError(f"seat should be from 0 to {spec.seats - 1}, not {seat}")
        self._spec, self._seat, self._needs_reward = spec, seat, state_shape and reward_clip != 0
        self.new_state = functools.partial(ActorState, spec, state_shape, reward_clip, players=1)
        self._leaves, self.actions = own_leaves(spec, seat), SeatActions(spec, seat)
        self.own = dataclasses.replace(own_actions(spec, seat), leaves=(*self._leaves.values(),))
        others = [one for one in spec.game_leaves if one not in self._leaves]  # of other roles
        self._blanks = {
            one.name: np.full((1, 1, *one.shape), one.blank, one.dtype) for one in others
        }
        self._sets = {items: spec.leaves_of(items)[0] for items in spec.sets}  # each first table
        self._set_of = {path: one for one in spec.sets for path in (*one.paths, one.flags)}
        if spec.picked and spec.mask_source == "observation" and spec.mask_key not in self._set_of:
            self._leaves = {k: one for k, one in self._leaves.items() if k.path != spec.mask_key}
        self._form, self._stated = (state_shape, reward_clip, seat), _stated(spec, actions)
        self._sized: dict[int, InputReader] = {}

    def sized_for(
        self, observation: Any, mask: Any, batch: tuple[int, ...] = (), acts: bool = True
    ) -> "InputReader":
        """The reader for the instance that gave this observation and this mask, if any.

        Unless the player `acts`, the indices of its actions do not matter.
        """
        if not (picked := self._spec.picked):
            return self
        leaf, further = self._sets[picked], self.own.further_actions
        rows = rows_in(leaf, observation, batch)
        count = self._stated
        if acts and count is None:
            count = mask_length(self.own, observation, mask, batch)
        if count is not None:
            if (room := count - further) < rows:
                given = f"actions is {count:,}" if self._stated else f"{MASK} has {count:,} flags"
                raise BadValueError(
                    f"{given}, and needs one for each of the {rows:,} rows of {picked.name}"
                    + f" and for {further:,} further actions" * bool(further)
                )
        elif acts and further and leaf.sequence:
            raise BadValueError(
                f"the number of actions is missing: the Sequence {picked.name} does not show the "
                "index of an action that is no item. Give actions=env.action_space.n to "
                f"load_policy or InferenceClient, or pass an {MASK} with a flag for each action."
            )
        else:
            room = rows if further else max(1, rows)  # an environment has some action
        if room == leaf.shape[0]:
            return self
        if room not in self._sized:
            if len(self._sized) == _KEPT_SIZES:
                self._sized.clear()
            self._sized[room] = InputReader(resized(self._spec, {picked.name: room}), *self._form)
        return self._sized[room]

    def batch_size(self, observation: Any) -> int:
        """The length of a batch of observations, going by its first array."""
        leaf = self._spec.leaves[0]
        if leaf.sequence:
            return _count_sequences(leaf.sequence.path, observation)
        try:
            shape: Any = np.shape(part_at(observation, leaf.path))
        except (LookupError, TypeError, ValueError):
            shape = ()
        if len(shape) <= len(leaf.shape) or not shape[0]:
            raise BadValueError(
                f"{leaf.name} should be an array with a row for each observation, each of shape "
                f"{leaf.shape}, as a vector environment gives it"
            )
        return shape[0]

    def columns_of(self, previous_action: Any, recurrent: Any, count: int) -> Arrays:
        """The memory that a user keeps: the actions that were taken, and any recurrent state."""
        if (spec := self._spec).picked:
            if recurrent is None:  # as at an episode's start
                return {PREVIOUS_ACTION: np.full(count, -1)}
            if np.ndim(recurrent) < 2 or len(recurrent) != count or not np.size(recurrent):
                raise _foreign_state(count)
            own = split_room(spec, np.asarray(recurrent), previous_action - spec.action_start)
            return dict(zip((STATE, PREVIOUS_ACTION), own, strict=True))
        action = spec.action_space.from_env(previous_action, (count,))
        return flatten(PREVIOUS_ACTION, action) | ({} if recurrent is None else {STATE: recurrent})

    def restore(self, columns: Mapping[str, Any], count: int) -> ActorState:
        """A state from a user's `[batch, ...]` columns of its memory. The others are zeros."""
        state = self.new_state(count)
        for name, column in state.memory.items():
            if name in columns:
                if np.shape(columns[name]) != column[:, 0].shape:
                    raise _foreign_state(count)
                column[:, 0] = columns[name]
        return state

    def pack(
        self,
        state: ActorState,
        first: np.ndarray,
        observation: Any,
        mask: np.ndarray,
        reward: Any,
        last_move: int | None = None,
    ) -> PolicyInput:
        """The input for all of the state's rows. Like `mask`, one observation has no batch axis."""
        batch, rows = mask.shape[:-1], self._blanks.copy()
        axes = np.s_[:, None] if batch else np.s_[None, None]
        counts = {items: rows_in(leaf, observation, batch) for items, leaf in self._sets.items()}
        for padded, leaf in self._leaves.items():
            if items := self._set_of.get(padded.path):
                rows[padded.name] = _read_rows(leaf, counts[items], observation, batch)[axes]
                continue
            values = leaf.read_stack(observation, batch)
            if values is None and self._spec.sides and not leaf.path and len(leaf.shape) > 1:
                observation = _unflattened(observation, leaf.shape)
            if values is None:
                leaf.check(values := leaf.read(observation, batch))
            if leaf.shape != padded.shape:
                widths = [(0, 0)] * (values.ndim - 1) + [(0, padded.shape[0] - values.shape[-1])]
                values = np.pad(values, widths)
            rows[padded.name] = np.ascontiguousarray(values[axes])
        rows[MASK] = mask[axes]
        if self._spec.team:
            rows |= self._team_rows(mask, first[0], last_move)
        if reward is None and self._needs_reward and not first.all():
            raise missing(REWARD)
        earned = one_for_each(REWARD, 0.0 if reward is None else reward, len(first))
        check_finite(REWARD, earned := np.where(first, 0.0, earned))
        return state.observe(np.arange(len(first)), first, rows, earned[:, None])

    def _team_rows(self, mask: np.ndarray, first: bool, last_move: int | None) -> Arrays:
        """What a team's players see beside their game's observation."""
        spec = self._spec
        move = passing = spec.actions - 1
        if spec.has(GREEDY_MOVE) and not first:
            move = passing if last_move is None else last_move - spec.action_start
            if move not in range(passing):
                raise BadValueError(
                    f"this agent was trained with SAD, so last_move should be the action that was "
                    f"taken last, not {last_move!r}"
                )
        shown = (SEAT, self._seat), (GREEDY_MOVE, move), (ON_TURN, not mask[-1]), (AWAY, 0)
        return {
            one.name: np.full((1, 1), value, one.dtype) for one, value in shown if spec.has(one)
        }


def _stated(spec: EnvSpec, actions: Any) -> int | None:
    if actions is None:
        return None
    if not spec.picked:
        raise ConfigError("actions: is only for a policy that picks an item of a set")
    if not (isinstance(actions, int | np.integer) and actions > 0):
        raise ConfigError(f"actions: should be env.action_space.n, not {actions!r:.60}")
    return int(actions)


def _foreign_state(count: int) -> BadValueError:
    return BadValueError(f"state should be this policy's own, with {count} rows")


def _count_sequences(path: Path, observation: Any) -> int:
    with contextlib.suppress(LookupError, TypeError):
        if isinstance(held := part_at(observation, path), tuple | list) and held:
            return len(held)
    raise BadValueError(
        f"{place_name('observation', path)} should be a tuple with a Sequence for each "
        "observation, as a vector environment gives it"
    )


def _read_rows(leaf: Leaf, count: int, observation: Any, batch: tuple[int, ...]) -> np.ndarray:
    """One of a set's leaves, which has `count` rows here."""
    leaf = leaf if count == leaf.shape[0] else with_rows(leaf, count)
    if not (count or leaf.sequence):  # an empty list has no shape
        return np.zeros(batch + leaf.shape, leaf.dtype)
    leaf.check(values := leaf.read(observation, batch))
    return values


def _unflattened(observation: Any, shape: tuple[int, ...]) -> Any:
    """A board in its shape, since OpenSpiel gives it as a flat list."""
    flat = isinstance(observation, list | np.ndarray) and len(observation) == math.prod(shape)
    return np.reshape(observation, shape) if flat else observation


def one_for_each(name: str, given: Any, count: int) -> np.ndarray:
    values = np.asarray(given)
    if values.shape not in ((), (count,)) or values.dtype.kind not in "biuf":
        raise BadValueError(f"{name} should be one number, or one for each of the {count} rows")
    return values


def missing(name: str) -> BadValueError:
    """The error for an input that an agent with memory was trained with."""
    return BadValueError(
        f"{name} is missing: this agent has memory, and was trained with {_REMEMBERED[name]}. "
        f"Pass {name} at every step after an episode's first."
    )
