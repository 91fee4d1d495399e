"""Looks into an environment's wrappers: for running statistics, and for the rewards beneath them.

An agent learns from the outermost reward. A score is the reward beneath any wrapper that clips or
normalises it. An agent with memory reads the reward that evaluation will give it too.
"""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from ..core.spec import EnvSpec
from ..core.trees import flatten, map_tree

METERED = "qtroupe rewards"  # in `info`: a step's score, and the reward that the agent reads
METERED_FIELD = {METERED: (np.float64, (2,))}
_NAMES = re.compile(r"norm|standard|whiten|running|mean|rms|std|var|scal|max(?!_?(step|ep))", re.I)
_STEPS = 12


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outside in, and then itself."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)
    elif hasattr(env, "aec_env"):  # the one wrapper of PettingZoo that forwards no attributes
        yield env.aec_env


def progress_listeners(envs: Iterable[Any]) -> list[Callable[[int], object]]:
    """The `set_progress` of each environment, and of each wrapper around it, that has one."""
    listeners = []
    for layer in envs:
        own = getattr(layer, "__dict__", {})  # and no `__getattr__`, which would ask the next layer
        if "set_progress" in own or hasattr(type(layer), "set_progress"):
            listeners.append(layer.set_progress)
        # As Gymnasium's and PettingZoo's wrappers and vectors keep what they wrap.
        inner = [own.get("env"), own.get("aec_env")]
        inner += own["envs"] if isinstance(own.get("envs"), list) else []
        listeners += progress_listeners(
            one for one in inner if one is not layer and hasattr(one, "step")
        )
    return listeners


class Adapting(NamedTuple):
    """A wrapper with running statistics. Each copy has its own, and no policy file holds them."""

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


class RewardMeter(gym.Wrapper):
    """Puts `METERED` into each `info`, from the rewards that some layers within give in a step.

    `tapped` has the layer that gives the score, the one whose reward the agent reads, and then
    those inside and outside each wrapper that evaluation lacks, outermost first.
    """

    def __init__(self, env: gym.Env, tapped: list[Any]) -> None:
        super().__init__(env)
        self._totals = [0.0] * len(tapped)
        # A further wrapper would hide a layer's attributes from the one around it.
        for place, layer in enumerate(tapped):
            layer.step = functools.partial(self._tap, place, layer.step)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._take_totals()  # a wrapper may take steps of its own there
        return observation, {**info, METERED: (0.0, 0.0)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        score, read, *shaping = self._take_totals()
        for inside, outside in zip(shaping[::2], shaping[1::2], strict=True):
            read = inside + (read - outside)
        return observation, reward, terminated, truncated, {**info, METERED: (score, read)}

    def _take_totals(self) -> list[float]:
        totals, self._totals = self._totals, [0.0] * len(self._totals)
        return totals

    def _tap(self, place: int, step: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        returned = step(*arguments, **options)
        self._totals[place] += np.asarray(returned[1], np.float64).sum().item()
        return returned


def metered(
    env: gym.Env, stages: Sequence[gym.Env], adapting: Sequence[Adapting], spec: EnvSpec
) -> gym.Env:
    """The environment, in a `RewardMeter` if its scores or its agent's inputs are not its rewards.

    `stages` has the environment before each of `env.wrappers`, and after the last.
    """
    stack = list(layers(env))
    normalising = [one.depth + 1 for one in adapting if one.output == "reward"]
    clipping = [i + 1 for i, one in enumerate(stack) if isinstance(one, wrappers.ClipReward)]
    score = max(normalising + clipping, default=0)
    read = max(normalising, default=0) if spec.reward_input == "unshaped" else 0
    inside = set(map(id, stack[read:]))
    tapped = [stack[score], stack[read]]
    for index in reversed(spec.shaping_wrappers):
        if not read or id(stages[index + 1]) in inside:
            tapped += stages[index : index + 2]
    return RewardMeter(env, tapped) if score or tapped[2:] else env
