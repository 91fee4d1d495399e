"""The shared memory of a pool: every array that the caller and the workers exchange."""

import math
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ...core.errors import ConfigError
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..serial import Board, Field
from ..spaces import build

SHARED_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None
_ALIGNMENT = 64  # a cache line


class SharedLayout(NamedTuple):
    """What a pool and its workers need to know to lay the shared arrays out alike."""

    observation_space: spaces.Space
    action_space: spaces.Space
    mask: str | None  # as `env.mask`
    spec: EnvSpec  # of what the workers read from each environment
    actions: list[Field]
    info: dict[str, np.dtype]
    envs: int
    workers: int
    same_step: bool


class SharedArrays:
    """NumPy views of a pool's shared memory: actions going in, and results coming out.

    Arrays are `[env, ...]`, except `current_env` and `cpu_seconds`, which are `[worker]`. `latest`
    has what each environment showed last, and in same-step mode `final` has the last observation of
    an episode that has just ended. Only the environments that are `moving` take the next step.
    `progress` is one more than the run's steps, or 0 if the environments are not told them.

    The file has no name, so the memory goes with the last process that holds it.
    """

    def __init__(self, layout: SharedLayout, descriptor: int, allocate: bool) -> None:
        self._memory, self._size = None, 0
        self._lay_out(layout)  # only to measure
        if allocate:
            _reserve(descriptor, self._size)
        self._memory, self._size = mmap.mmap(descriptor, self._size), 0
        self._lay_out(layout)

    def _lay_out(self, layout: SharedLayout) -> None:
        array, envs = self._array, layout.envs
        self.actions = {one.path: array((envs, *one.shape), one.dtype) for one in layout.actions}
        self.moving, self.progress = array((envs,), bool), array((1,), np.int64)
        self.latest = Board(layout.spec, layout.info, envs, array)
        self.final = Board(layout.spec, layout.info, envs, array) if layout.same_step else None
        # The environment that each worker is in, so that a fault can be named.
        self.current_env = array((layout.workers, _ALIGNMENT // 8), np.int64)[:, 0]
        self.cpu_seconds = array((layout.workers, _ALIGNMENT // 8), np.float64)[:, 0]

    def _array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Places the next array, on a cache line. While measuring, it returns a stand-in."""
        start, size = self._size, math.prod(shape) * np.dtype(dtype).itemsize
        self._size += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._memory is None:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.ndarray(shape, dtype, self._memory, start)


def copy_rows(space: spaces.Space, arrays: dict[Any, np.ndarray], rows: Any) -> Tree:
    """One row or a slice of the arrays, copied into the form and types of the space's samples."""

    def leaf(path: Any, one: spaces.Space) -> Any:
        values = arrays[path][rows, ...].copy() if path in arrays else None
        return values[()] if values is not None and isinstance(one, spaces.Discrete) else values

    return build(space, leaf)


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
