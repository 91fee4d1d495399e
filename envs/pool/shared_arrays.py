"""The shared memory of a pool: every array that the caller and the workers exchange."""

import math
import mmap
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...core.action_space import ActionSpace
from ...core.errors import ConfigError
from ...core.spec import MASK, Leaf
from .. import trees
from ..action_spaces import maskable_actions

SHARED_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None
_ALIGNMENT = 64  # a cache line
_ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


@dataclass(frozen=True)
class Field(Leaf):
    """A leaf of an observation, an action or an `info`."""

    root: str = ""

    @cached_property
    def name(self) -> str:
        return self.root + "".join(f"[{key!r}]" for key in self.path)


def _leaves(space: spaces.Space, root: str) -> list[Leaf]:
    """The arrays that a space consists of. `root` names the space in error messages."""
    leaves: list[Leaf] = []

    def add(path: trees.Path, one: Any) -> None:
        if not isinstance(one, _ARRAY_SPACES):
            raise ConfigError(
                f"the {root} has a {type(one).__name__} space. A pool takes Box, Discrete, "
                "MultiDiscrete and MultiBinary, alone or in a Tuple or Dict."
            )
        leaves.append(Field(path, tuple(one.shape or ()), np.dtype(one.dtype).name, root=root))

    trees.build(space, add)
    return leaves


@dataclass(frozen=True)
class SharedLayout:
    """What a pool and its workers need to know to lay the shared arrays out alike."""

    observation_space: spaces.Space
    action_space: spaces.Space
    info: dict[str, np.dtype]
    envs: int
    workers: int
    same_step: bool
    mask: str | None  # as `env.mask`

    @property
    def masked_actions(self) -> ActionSpace | None:
        """The actions, if the pool reads their mask into `info` as one row of flags."""
        actions = maskable_actions(self.action_space)
        own_form = actions and not actions.is_discrete and MASK in self.info
        return None if own_form else actions


@dataclass(frozen=True)
class ObservationArrays:
    """An observation and its `info` fields for each environment, as `[env, ...]` arrays."""

    observation: list[tuple[Leaf, np.ndarray]]
    info: list[tuple[Leaf, np.ndarray, np.ndarray]]  # with whether it was given


class SharedArrays:
    """NumPy views of a pool's shared memory: actions going in, and results coming out.

    Arrays are `[env, ...]`, except `current_env` and `cpu_seconds`, which are `[worker]`. `latest`
    has what each environment showed last, and in same-step mode `final` has the last observation of
    an episode that has just ended. Environments marked as `skipped` sit a step out, and those in
    `unread_masks` have a mask that could not be read. `progress` is one more than the run's steps,
    or 0 if the environments are not told them.

    The file has no name, so the memory goes with the last process that holds it.
    """

    def __init__(self, layout: SharedLayout, descriptor: int, allocate: bool) -> None:
        self._layout, self._memory, self._size = layout, None, 0
        self._lay_out()  # only to measure
        if allocate:
            _reserve(descriptor, self._size)
        self._memory, self._size = mmap.mmap(descriptor, self._size), 0
        self._lay_out()

    def _lay_out(self) -> None:
        layout = self._layout
        self.actions = [
            (leaf, self._per_env(leaf)) for leaf in _leaves(layout.action_space, "action")
        ]
        self.skipped = self._array((layout.envs,), bool)
        self.unread_masks = self._array((layout.envs,), bool)
        self.progress = self._array((1,), np.int64)
        self.rewards = self._array((layout.envs,), np.float64)
        self.terminated = self._array((layout.envs,), bool)
        self.truncated = self._array((layout.envs,), bool)
        self.latest = self._observation_arrays()
        self.final = self._observation_arrays() if layout.same_step else None
        # The environment that each worker is in, so that a fault can be named.
        self.current_env = self._array((layout.workers, _ALIGNMENT // 8), np.int64)[:, 0]
        self.cpu_seconds = self._array((layout.workers, _ALIGNMENT // 8), np.float64)[:, 0]

    def _observation_arrays(self) -> ObservationArrays:
        layout, info = self._layout, dict(self._layout.info)
        if actions := layout.masked_actions:
            info.setdefault(MASK, np.dtype((np.int8, (actions.flags,))))
        fields = [Field((name,), t.shape, t.base.name, root="info") for name, t in info.items()]
        return ObservationArrays(
            [
                (leaf, self._per_env(leaf))
                for leaf in _leaves(layout.observation_space, "observation")
            ],
            [(leaf, self._per_env(leaf), self._array((layout.envs,), bool)) for leaf in fields],
        )

    def _per_env(self, leaf: Leaf) -> np.ndarray:
        return self._array((self._layout.envs, *leaf.shape), leaf.dtype)

    def _array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Places the next array, on a cache line. While measuring, it returns a stand-in."""
        start, size = self._size, math.prod(shape) * np.dtype(dtype).itemsize
        self._size += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._memory is None:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.ndarray(shape, dtype, self._memory, start)


def _reserve(descriptor: int, size: int) -> None:
    """Allocates the file's pages, or says how to get more shared memory.

    It does so now, because a page that turns out to be missing later kills the process with SIGBUS.
    """
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        room = os.fstatvfs(descriptor)
        raise ConfigError(
            f"the pool needs {size / 2**20:.1f} MiB of shared memory, and /dev/shm has "
            f"{room.f_bavail * room.f_frsize / 2**20:.1f} MiB free ({error.strerror}). Give a "
            "container more with `docker run --shm-size` or Compose's `shm_size`, or use fewer "
            "environments."
        ) from None
