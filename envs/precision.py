"""Keeps an observation in float64 where the dtype that its space declares would destroy it.

An environment often declares float32 and returns float64. For a time or a large count, the
differences that matter are then lost in rounding.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..core.spec import EnvSpec, Leaf
from .masks import MaskReader
from .trees import Path

_STARTS, _STEPS, _SECONDS = 8, 8, 0.5  # of random play, in which slow features vary by their start
_LEVELS = 64  # of the declared dtype, that a feature's values should span at least
_NOISE = 64 * np.finfo(np.float64).eps  # of a value's size, by which mere rounding may move it


def with_precision(
    env: gym.Env, spec: EnvSpec, observation: Any, seed: int, stored: EnvSpec | None
) -> EnvSpec:
    """The spec with such leaves as float64: those of `stored`, or else as random play shows.

    It plays only if the `observation` is wider than its space.
    """
    wide: list[Leaf] = []
    with contextlib.suppress(Exception):  # an actor will meet it too, under `env.on_error`
        narrowed = [
            leaf
            for leaf in spec.leaves
            if leaf.dtype in ("float16", "float32")
            and not np.can_cast(_given(leaf, observation).dtype, leaf.dtype)
        ]
        if stored:
            kept = {leaf.path for leaf in stored.leaves if leaf.dtype == "float64"}
            wide = [leaf for leaf in narrowed if leaf.path in kept]
        elif narrowed:
            rows = [
                {leaf: _given(leaf, one) for leaf in narrowed} for one in _play(env, spec, seed)
            ]
            wide = [leaf for leaf in narrowed if _is_destroyed(leaf, [row[leaf] for row in rows])]
    leaves = [
        dataclasses.replace(leaf, dtype="float64") if leaf in wide else leaf for leaf in spec.leaves
    ]
    return dataclasses.replace(spec, leaves=tuple(leaves))


def widened_space(space: Any, spec: EnvSpec, path: Path = ()) -> Any:
    """An observation space with float64 wherever the spec has it."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(k, widened_space(one, spec, (*path, k))) for k, one in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(widened_space(one, spec, (*path, i)) for i, one in enumerate(space))
    wide = any(leaf.path == path and leaf.dtype == "float64" for leaf in spec.leaves)
    if wide and space.dtype != np.float64:
        return spaces.Box(space.low.astype(float), space.high.astype(float), dtype=np.float64)
    return space


def widened(env: gym.Env, spec: EnvSpec) -> gym.Env:
    """The environment with that space, for a pool, which goes by the space."""
    if not any(leaf.dtype == "float64" for leaf in spec.leaves):
        return env
    if (space := widened_space(env.observation_space, spec)) != env.observation_space:
        env = gym.Wrapper(env)
        env.observation_space = space
    return env


def _play(env: gym.Env, spec: EnvSpec, seed: int) -> Iterator[Any]:
    rng, reader, space = np.random.default_rng(seed), MaskReader(env, spec), spec.action_space
    deadline = time.monotonic() + _SECONDS
    for start in range(_STARTS):
        observation, info = env.reset(seed=None if start else seed)
        yield observation
        for _ in range(_STEPS):
            mask = reader.read(observation, info, False)
            action = space.random(None if mask is None else mask[None], (1,), rng)
            observation, _, terminated, truncated, info = env.step(space.each_for_env(action)[0])
            yield observation
            if time.monotonic() > deadline:
                return
            if terminated or truncated:
                break


def _given(leaf: Leaf, observation: Any) -> np.ndarray:
    """A copy of the leaf, in the dtype that the environment has given it."""
    for key in leaf.path:
        observation = observation[key]
    return np.array(observation).reshape(leaf.shape)


def _is_destroyed(leaf: Leaf, rows: list[np.ndarray]) -> bool:
    """Whether the middle half of some feature's values lies within a few steps of the dtype."""
    values = np.stack(rows).astype(np.float64)
    low, high = np.quantile(values, [0.25, 0.75], axis=0, method="nearest")
    spread, size = high - low, np.abs(high)
    lost = (spread > _NOISE * size) & (spread < _LEVELS * np.finfo(leaf.dtype).eps * size)
    cosines = (size <= 1) & (size > 0.99)  # of small angles, which say as much in their sines
    return bool((lost & ~cosines).any())
