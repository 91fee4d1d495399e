"""Recognises wrappers with running statistics, whose output depends on earlier episodes.

Each copy of an environment has its own statistics, and no policy file holds them.
"""

import copy
import re
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from ..core.trees import flatten, map_tree
from .masks import layers

_NAMES = re.compile(r"norm|standard|whiten|running|mean|rms|std|var|scal|max(?!_?(step|ep))", re.I)
_STEPS = 12


class Adapting(NamedTuple):
    """A wrapper with running statistics, and which of its outputs they change."""

    depth: int  # the number of wrappers outside it
    name: str
    output: Literal["observation", "reward"]


def find_adapting(env: Any, skipped: tuple[type, ...] = ()) -> list[Adapting]:
    """The wrappers with running statistics around an environment or a vector, outermost first."""
    return [
        Adapting(depth, type(layer).__name__, output)
        for depth, layer in enumerate(layers(env))
        if not isinstance(layer, skipped)
        for output in _adapted_outputs(layer)
    ]


def _adapted_outputs(layer: Any) -> list[Literal["observation", "reward"]]:
    if isinstance(layer, wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation):
        return ["observation"] if layer.update_running_mean else []
    if isinstance(layer, wrappers.NormalizeReward | wrappers.vector.NormalizeReward):
        return ["reward"]
    if not _may_adapt(layer):
        return []
    try:
        # Two pasts of equal length, so that neither a counter nor noise passes for statistics.
        first, other = _after_an_episode(layer, 1), _after_an_episode(layer, 3)
        again = first if first == other else _after_an_episode(layer, 1)
    except (Exception, SystemExit):  # it needs the real environment, as no normaliser does
        return []
    outputs = zip(("observation", "reward"), first, again, other, strict=True)
    return [name for name, one, same, changed in outputs if one == same != changed]  # pyright: ignore


def _may_adapt(layer: Any) -> bool:
    """Whether to try the wrapper. Others are left alone, since they may write logs or videos."""
    if isinstance(layer, wrappers.TransformObservation | wrappers.TransformReward):
        return not hasattr(layer.func, "__name__") or hasattr(layer.func, "__self__")
    if not isinstance(layer, gym.Wrapper) or type(layer).__module__.startswith("gymnasium."):
        return False
    kinds = [type(one) for one in (layer, *vars(layer).values()) if one is not layer.env]
    if any(hasattr(kind, "__del__") for kind in kinds):  # a copy would close what both hold
        return False
    named = any(map(_NAMES.search, (*(kind.__name__ for kind in kinds), *vars(layer))))
    return named or isinstance(layer, gym.ObservationWrapper | gym.RewardWrapper)


class _MadeUp(gym.Env):
    """Stands in for what a wrapper wraps. Its floats are repeatable draws, times `size`."""

    def __init__(self, real: gym.Env) -> None:
        self.observation_space = copy.deepcopy(real.observation_space)
        self.action_space = real.action_space
        self.size, self._steps = 1, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=0)
        self.observation_space.seed(self.size)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (steps := self._steps + 1) > 1000 * _STEPS:
            raise RuntimeError("the wrapper waits for an episode's end")
        self._steps = steps
        return self._observe(), self.size * self.np_random.normal(), False, False, {}

    def _observe(self) -> Any:
        def sized(one: Any) -> Any:
            return one * self.size if np.asarray(one).dtype.kind == "f" else one

        return map_tree(sized, self.observation_space.sample())


def _after_an_episode(layer: gym.Wrapper, size: int) -> tuple[list[bytes], list[float]]:
    """The observations and rewards that a copy of the wrapper makes of one fixed episode, after
    it has seen another with values of this `size`."""
    inner, actions = _MadeUp(layer.env), copy.deepcopy(layer.action_space)
    parts = [one for one in vars(layer.unwrapped).values() if hasattr(one, "__dict__")]
    real = [*layers(layer.env), *(one for one in parts if not isinstance(one, gym.Space))]
    twin = copy.deepcopy(layer, {id(one): inner for one in real})  # so it cannot reach them
    steps = []
    for inner.size in (size, 2):
        actions.seed(0)
        twin.reset(seed=0)
        steps = [copy.deepcopy(twin.step(actions.sample())[:2]) for _ in range(_STEPS)]
    # The second half alone: a filter or a difference may begin with the episode before.
    observations, rewards = zip(*steps[_STEPS // 2 :], strict=True)
    arrays = [one for seen in observations for one in flatten("", seen).values()]
    return [np.asarray(one).tobytes() for one in arrays], list(map(float, rewards))
