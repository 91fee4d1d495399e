"""Gymnasium environments that are stepped one after another: here, or in a pool's worker.

Either way a `Stepper` steps them and writes their results to a `Board`, from which each `Step` is
copied. Only the board's memory differs.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.figures import Figures
from ..core.leaves import MASK, Leaf
from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows, place_name
from ..processes.user_code import OwnDirectory
from .batched import BatchedEnvs, Options, Seeds, Step, blame_environment, check_step, per_env_seeds
from .copies import Copies
from .masks import MaskReader, late_mask, observed_mask
from .tallies import Rules, Tally
from .wrappers import METERED, METERED_FIELD, RewardMeter, progress_listeners

FIRST, TERMINATED, TRUNCATED = 1, 2, 4  # flags in `Board.status`
# A `Step`'s `first`, `last` and `terminated`, for each status.
_ENDS = (np.arange(8) & np.array([[FIRST], [TERMINATED | TRUNCATED], [TERMINATED]])) > 0


@dataclasses.dataclass(frozen=True)
class Field(Leaf):
    """A leaf of an action or an `info`, which errors name by that `root`."""

    root: str = "info"

    @cached_property
    def name(self) -> str:
        return place_name(self.root, self.path)


class Board:
    """The latest results of `count` environments, as `[env, ...]` arrays that `allocate` gives.

    It has the leaves of `spec`, and the `fields` of `info` with whether each was given. A mask
    from outside the observation is among those, as one row of flags.
    """

    def __init__(
        self,
        spec: EnvSpec,
        fields: Mapping[str, Any],
        count: int,
        allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.zeros,
    ) -> None:
        self.spec = spec
        may_have_mask = spec.mask_source or spec.detects_masks
        self.reads_masks = may_have_mask and spec.mask_source != "observation"
        self.observation = {
            one.path: allocate((count, *one.shape), one.dtype) for one in spec.leaves
        }
        fields = ({MASK: (np.int8, (spec.actions,))} if self.reads_masks else {}) | dict(fields)
        self.info = {
            name: (allocate((count, *dtype.shape), dtype.base), allocate((count,), bool))
            for name, dtype in zip(fields, map(np.dtype, fields.values()), strict=True)
        }
        self.rewards, self.status = allocate((count,), np.float64), allocate((count,), np.uint8)

    def step_of(self, env_id: str, spec: EnvSpec, envs: np.ndarray) -> Step:
        """A checked copy of these environments' results, for an agent with this spec."""
        arrays = self.observation
        observation = {one.name: arrays[one.path].take(envs, 0)[:, None] for one in spec.leaves}
        if spec.mask_source == "observation":
            observation[MASK] = observed_mask(spec, observation)
        elif spec.mask_source:
            masks, given = self._given(MASK, envs)
            observation[MASK] = (spec.read_mask(masks, (len(envs),)) | ~given)[:, None]
        elif spec.detects_masks and self._given(MASK, envs)[0] is not None:
            raise late_mask(env_id)
        ends, metered = _ENDS.take(self.status[envs], 1), self._given(METERED, envs)[0]
        rewards = self.rewards[envs][:, None]
        step = Step(envs, observation, rewards, ends[0], ends[1], ends[2], metered=metered)
        return check_step(step, spec)

    def _given(self, name: str, envs: np.ndarray) -> tuple[np.ndarray | None, Any]:
        """A field's values, or None if no environment gave it, and who did, as `[batch, 1]`."""
        values, given = self.info.get(name, (None, ()))
        if values is None or not np.count_nonzero(given):
            return None, np.False_
        return values.take(envs, 0), given[envs][:, None]  # pyright: ignore


class Stepper:
    """Resets and steps environments by index, and writes what they return to a `Board`.

    An environment whose episode has ended is reset in place of its next step. With a `final` board
    it is reset at once, and its final observation goes there. The index of the environment that
    is being called is in `current[0]`, and `shown` has each one's observation as it gave it.
    """

    def __init__(
        self,
        envs: Mapping[int, gym.Env],
        board: Board,
        final: Board | None = None,
        current: Any = None,
    ) -> None:
        self.shown: dict[int, Any] = {}
        self._envs, self._board, self._current = envs, board, current or [0]
        self._status = board.status.data  # which is quicker than NumPy for one element
        self._readers = {index: MaskReader(env, board.spec) for index, env in envs.items()}
        self._listeners = {index: progress_listeners([env]) for index, env in envs.items()}
        self._write, self._write_final = self._writer(board), final and self._writer(final)
        self._rules: Rules = {}
        self._tallies: dict[int, Tally] = {}

    def reset(self, starts: Mapping[int, tuple[int | None, Any]]) -> None:
        """Resets these environments, each with its seed and options."""
        for index, (seed, options) in starts.items():
            self._restart(index, seed=seed, options=options)

    def _restart(self, index: int, **arguments: Any) -> None:
        self._current[0] = index
        self._write(index, *self._envs[index].reset(**arguments), False)
        self._board.rewards[index], self._status[index] = 0, FIRST
        if self._tallies:
            self._tallies[index] = Tally(self._rules)

    def step(self, indices: list[int], actions: Iterable[Any]) -> dict[int, Figures]:
        """Returns the figures of the episodes that end now, if it keeps any."""
        envs, write, status, current = self._envs, self._write, self._status, self._current
        rewards, tallies, figures = self._board.rewards, self._tallies, {}
        for index, action in zip(indices, actions, strict=True):
            if status[index] > FIRST and not self._write_final:
                self._restart(index)
                continue
            current[0] = index
            observation, reward, terminated, truncated, info = envs[index].step(action)
            try:
                rewards[index] = reward
            except ValueError:  # an array of one
                rewards[index : index + 1] = reward
            end = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
            status[index] = end
            if tallies:
                tally = tallies[index]
                tally.info = info
                if tally.totals:
                    tally.add()
                if end and (own := tally.end()):
                    figures[index] = own
            if end and self._write_final:
                self._write_final(index, observation, info, True)
                (observation, info), end = envs[index].reset(), False
            write(index, observation, info, end)
        return figures

    def keep_figures(self, rules: Rules) -> None:
        """From now on, gathers each episode's figures as `env.metrics` says."""
        self._rules, self._tallies = rules, {index: Tally(rules) for index in self._envs}

    def figures(self, indices: Iterable[int] | None = None) -> dict[int, Figures]:
        """The figures so far of these environments' episodes, or of all."""
        return {i: self._tallies[i].figures() for i in (self._envs if indices is None else indices)}

    def set_progress(self, env_steps: int) -> None:
        for index, listeners in self._listeners.items():
            self._current[0] = index
            for listener in listeners:
                listener(env_steps)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> dict[int, Any]:
        """Each environment's attribute, or what its method returns."""
        results = {}
        for index, env in self._envs.items():
            self._current[0] = index
            found = env.get_wrapper_attr(name)
            results[index] = found(*args, **kwargs) if callable(found) else found
        return results

    def _writer(self, board: Board) -> Callable[[int, Any, dict[str, Any], Any], None]:
        """A function that copies one environment's observation, mask and `info` to a board.

        It copies at once: an environment may reuse its array, or share it with the others.
        """
        columns = [(leaf.read, board.observation[leaf.path]) for leaf in board.spec.leaves]
        fields = {
            name: (Field((name,), values.shape[1:], values.dtype.name).read, values, given.data)
            for name, (values, given) in board.info.items()
        }
        readers = self._readers if board.reads_masks else None
        _, masks, has_mask = fields.pop(MASK) if readers else (None, [], [])
        shown, informed = self.shown, set()  # those whose last `info` was not empty

        def write(index: int, observation: Any, info: dict[str, Any], last: Any) -> None:
            shown[index] = observation
            for read, column in columns:
                column[index] = read(observation)
            if readers and (info or not readers[index].idle):
                mask = readers[index].read(observation, info, last)
                has_mask[index] = mask is not None
                if mask is not None:
                    masks[index] = mask
            if fields and (info or index in informed):
                (informed.add if info else informed.discard)(index)
                for name, (read, values, given) in fields.items():
                    given[index] = present = info.get(name) is not None
                    if present:
                        values[index] = read(info)

        return write


def time_limit_of(envs: Iterable[gym.Env]) -> int | None:
    """The longest time limit among environments, or None if one has none."""
    limits = [env.spec and env.spec.max_episode_steps for env in envs]
    return max(limits) if all(limits) else None  # pyright: ignore


class SerialEnvs(BatchedEnvs):
    """A list of Gymnasium environments as `BatchedEnvs`, stepped in this process.

    `shown` has each one's latest observation, as the environment gave it.
    """

    def __init__(
        self, env_id: str, envs: Sequence[gym.Env], spec: EnvSpec, rules: Rules | None = None
    ) -> None:
        self.count, self.time_limit, self.rendered = len(envs), time_limit_of(envs), envs[0]
        self._id, self._envs, self._spec, self._rules = env_id, envs, spec, rules
        fields = METERED_FIELD if isinstance(envs[0], RewardMeter) else {}
        self._board = Board(spec, fields, len(envs))
        self._stepper = Stepper(dict(enumerate(envs)), self._board)
        self._stepper.keep_figures(rules or {})
        self.shown = self._stepper.shown

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        starts = zip(*per_env_seeds(seed, options, self.count), strict=True)
        with blame_environment(self._id):
            self._stepper.reset(dict(enumerate(starts)))
            return self._board.step_of(self._id, self._spec, np.arange(self.count))

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        moves = self._spec.action_space.each_for_env(at_rows(actions, np.s_[:, 0]))
        with blame_environment(self._id):
            self._stepper.step(envs.tolist(), moves)
            return self._board.step_of(self._id, self._spec, envs)

    def truncate(self, envs: np.ndarray) -> None:
        self._board.status[envs] = TRUNCATED

    def figures(self, envs: list[int]) -> list[Figures]:
        return list(self._stepper.figures(envs).values())

    def set_progress(self, env_steps: int) -> None:
        with blame_environment(self._id):
            self._stepper.set_progress(env_steps)

    def copies(self) -> Sequence[gym.Env]:
        return self._envs

    def first_alone(self) -> BatchedEnvs:
        return SerialEnvs(self._id, self._envs[:1], self._spec, self._rules)

    def close(self) -> None:
        with OwnDirectory(self._id):
            for owned in [self._envs] if isinstance(self._envs, Copies) else self._envs:
                owned.close()
