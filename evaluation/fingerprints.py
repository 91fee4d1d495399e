"""Hashes that tell whether episodes, or environments' states, are the same."""

import functools
import hashlib
import pickle
import random
import sys
import types
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..envs.batched import Step
from ..envs.multiagent.tables import MOVING
from ..envs.wrappers import layers

_MAX_STATE_BYTES = 2**24  # more takes too long to hash for each episode
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ODD, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)


def row_hashes(step: Step) -> np.ndarray:
    """A 64-bit hash of each row's observation and reward."""
    hashes = np.zeros(len(step.envs), np.uint64)
    columns = [*step.observation.values(), step.score]
    if (moving := step.observation.get(MOVING)) is not None:
        # Other seats' observations are stale, and opposed sides' rewards cancel in the score.
        columns = [np.where(moving.T, one.T, one.dtype.type()).T for one in columns[:-1]]
        columns.append(step.reward)
    for column in columns:
        rows = np.ascontiguousarray(column).reshape(len(hashes), -1).view(np.uint8)
        if rows.shape[1] % 4 == 0:
            rows = rows.view(np.uint32)
        hashes = hashes * _ODD + rows @ _coefficients(rows.shape[1])
    return hashes


@functools.cache
def _coefficients(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


class Trajectories:
    """A running hash of all that each episode of a round has shown and paid."""

    def __init__(self, count: int) -> None:
        self.starts = np.zeros(count, np.uint64)
        self.wholes = np.zeros(count, np.uint64)

    def add(self, step: Step) -> None:
        if not len(step.envs):
            return
        rows = row_hashes(step)
        if step.first.any():
            self.starts[step.envs[step.first]] = rows[step.first]
        mixed = (self.wholes[step.envs] + rows + _SHIFT) * _ODD
        self.wholes[step.envs] = mixed ^ (mixed >> _SHIFT)


class State(NamedTuple):
    """An environment's state at one moment."""

    attributes: bytes
    """A hash of all that it and its wrappers hold, their generators included."""
    unused: int
    """Generators that are still as the episode's seed made them. The hash leaves these out."""


def state_of(env: gym.Env, seed: int | None) -> State | None:
    """The state of an environment that was reset with `seed`.

    None if some of it is out of sight, as behind a socket or in native code, or is too large.
    """
    hasher = _Hasher(seed)
    try:
        hasher.dump(env)
        for contents in hasher.contents:  # which grows meanwhile
            hasher.dump(contents)
    except Exception:  # whatever a user's objects raise when they cannot be pickled
        return None
    return State(hasher.hash.digest(), hasher.unused)


def shared_generators(env: Any) -> bytes:
    """The state of the global generators, and of those in its classes and their modules."""
    classes = [one for layer in layers(env) for one in type(layer).__mro__]
    owners = [*classes, *(sys.modules.get(one.__module__, one) for one in classes)]
    found = [one for owner in owners for one in vars(owner).values() if type(one) in _GENERATORS]
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()  # noqa: NPY002
    return pickle.dumps([*found, *states])


class _Hasher(pickle.Pickler):
    """Pickles into a hash. Nothing is ever unpickled.

    Environments and functions are opened by hand: many environments pickle only their
    constructor's arguments, and a closure does not pickle at all.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__(self, protocol=5)
        self.hash, self._size = hashlib.sha256(), 0
        self.contents: list[Any] = []
        self.unused = 0
        self._fresh = np.random.default_rng(seed).bit_generator.state
        self._opened: dict[int, tuple[int, Any]] = {}

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._size += len(view)
        if self._size > _MAX_STATE_BYTES:
            raise OverflowError
        self.hash.update(view)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is np.random.Generator and obj.bit_generator.state == self._fresh:
            self.unused += 1
            return "unused"
        if isinstance(obj, types.ModuleType):
            return obj.__name__
        if not isinstance(obj, gym.Env | types.FunctionType):
            return None
        if id(obj) not in self._opened:
            self._opened[id(obj)] = len(self.contents), obj
            self.contents.append(self._open(obj))
        return self._opened[id(obj)][0]

    def _open(self, obj: gym.Env | types.FunctionType) -> Any:
        if isinstance(obj, types.FunctionType):
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            return obj.__qualname__, obj.__defaults__, cells
        return {name: one for name, one in vars(obj).items() if name != "_np_random_seed"}
