"""Finds and reads the mask of legal actions. `EnvSpec.read_mask` knows the forms that it takes.

The spec says all that a reader needs. With `detects_masks` the reader searches `info` and the
environment's methods, and otherwise it reads the one place that the spec names.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.errors import BadValueError, ConfigError
from ..core.experience import Arrays
from ..core.leaves import MASK
from ..core.spec import EnvSpec
from ..core.trees import part_at, subtree
from .wrappers import layers

AUTO, LATER = "auto", "later"  # values of `env.mask` under which all of `NAMES` are looked for
FORMER = MASK  # what `auto` is for a run that is older than that search: this key alone
FLAGS = ":flags"  # after a place in `env.mask`, says that it never lists the legal actions
NAMES = (
    MASK,
    "action_masks",
    "valid_action_mask",
    "valid_actions_mask",
    "legal_action_mask",
    "legal_actions_mask",
    "get_action_mask",
    "get_action_masks",
    # These are ambiguous, so they count only where their first value fits the actions.
    "avail_actions",
    "available_actions",
    "legal_actions",
    "legal_moves",
    "valid_actions",
    "get_legal_actions",
    "get_valid_actions",
)
MASK_NAMES = frozenset(name for name in NAMES if "mask" in name)

Ask = Callable[[], Any]


def mask_choice(spec: EnvSpec) -> str:
    """The value of `env.mask` that finds an agent's mask: `auto`, unless that is unusual."""
    usual = spec.mask_key[0] in NAMES and not spec.mask_is_flags
    if usual or spec.mask_source in (None, "observation"):
        return AUTO
    return _place(spec) + FLAGS * spec.mask_is_flags


def settled(spec: EnvSpec, choice: str | None) -> EnvSpec:
    """The spec under which every copy reads the mask that the probe found, and no other."""
    found = spec.mask_source and choice != LATER
    return dataclasses.replace(spec, detects_masks=False) if found else spec


def late_mask(env_id: str) -> ConfigError:
    return ConfigError(
        f"env.mask: {env_id} gave a mask of legal actions after giving none at its first reset and "
        "step, so the run has no place for one. Give it from the start, or set env.mask=later."
    )


def observed_mask(spec: EnvSpec, columns: Arrays) -> np.ndarray:
    """The `[batch, 1, action]` mask within an observation's `[batch, 1, ...]` columns."""
    arrays = {leaf.path: columns[leaf.name][:, 0] for leaf in spec.leaves}
    batch = columns[spec.leaves[0].name].shape[:1]
    return spec.read_mask(subtree(arrays, spec.mask_key), batch)[:, None]


def read_given(spec: EnvSpec, given: Any) -> np.ndarray:
    """One environment's own mask as flags. It refuses a form that it could later misread."""
    mask = spec.read_mask(given, own=True)
    if spec.actions == 2 and spec.lists_actions and not (spec.action_tree or spec.action_start):
        values = np.ravel(given)
        integers = values.dtype.kind in "iu" and values.itemsize > 1
        if integers and values.tolist() in ([1, 1], [1, 0]):
            raise ConfigError(
                f"env.mask: {spec.mask_name} is {values.tolist()}, so a [0, 1] there could be "
                f"flags or a list of both actions. For flags, set env.mask={_place(spec)}{FLAGS} "
                "or give them as booleans. Give a list in rising order."
            )
    return mask


class MaskReader:
    """Reads one environment's mask, or one `agent`'s in a game, after each reset and step.

    A search keeps to the first place that gives a mask, and `spec` then names that place. Where
    the spec has no mask, the search is for a late one, so only `MASK_NAMES` count.
    """

    def __init__(self, env: Any, spec: EnvSpec, agent: Any = None) -> None:
        self.spec, self._env, self._agent = spec, env, agent
        self.searching = spec.detects_masks and spec.mask_source != "observation"
        self.idle = not (spec.mask_source or spec.detects_masks)
        """Whether `read` can only give None for an empty `info`, so that a caller may skip it."""
        self._names = [name for name in NAMES if spec.mask_source or name in MASK_NAMES]
        self._keys = set(self._names)  # under which `info` may still have it

    def read(self, observation: Any, info: Mapping[str, Any], last: bool) -> np.ndarray | None:
        """`[action]` booleans, or None where none is given. `last` is the end of an episode."""
        spec = self.spec
        if self.searching:
            self.idle = not self._methods
            if self.idle and self._keys.isdisjoint(info):
                return None
            self.spec, given = next(self.candidates(info, last), (spec, None))
            if given is not None:
                self.searching = self.idle = False
        elif spec.mask_source == "observation":
            given = part_at(observation, spec.mask_key)
        elif spec.mask_source == "method":
            given = _answer(self._methods[str(spec.mask_key[0])], last)
        else:
            given = info.get(str(spec.mask_key[0])) if spec.mask_source else None
        return None if given is None else read_given(self.spec, given)

    def candidates(self, info: Mapping[str, Any], last: bool) -> Iterator[tuple[EnvSpec, Any]]:
        """Each mask that is on offer outside the observation, with a spec that names its place."""
        places = [("info", name) for name in self._names if name in self._keys and name in info]
        places += [("method", name) for name in self._methods]
        for source, name in sorted(places, key=lambda place: place[1] not in MASK_NAMES):
            ask = self._methods[name] if source == "method" else functools.partial(info.get, name)
            spec = dataclasses.replace(self.spec, mask_source=source, mask_key=(name,))
            try:
                given = _answer(ask, last)
                shows = given is not None and (name in MASK_NAMES or _allows_some(spec, given))
            except Exception as error:
                if name in MASK_NAMES and not isinstance(error, NotImplementedError):
                    raise
                (self._methods.pop if source == "method" else self._keys.remove)(name)
            else:
                if shows:
                    yield spec, given

    @functools.cached_property
    def _methods(self) -> dict[str, Ask]:
        """Looked up after the first reset, in which an environment may set its attributes."""
        env, agent = self._env, self._agent
        if self.spec.detects_masks:
            return {name: ask for name in self._names if (ask := _find_method(env, name, agent))}
        name = str(self.spec.mask_key[0])
        if not (ask := _find_method(env, name, agent, chosen=True)):
            raise ConfigError(f"env.mask: the environment has no {name} that takes no arguments")
        return {name: ask}


def vector_method(env: gym.vector.VectorEnv, name: str) -> Callable[[np.ndarray], Any] | None:
    """If a vector has this method: a function from who is at an episode's end to all the masks."""
    if (holder := _holder(env, name)) is not None and callable(found := getattr(holder, name)):
        return (lambda _: found()) if takes(found) else None
    inner = env.unwrapped
    if isinstance(inner, gym.vector.SyncVectorEnv):
        asks = [_find_method(one, name) for one in inner.envs]
        return (lambda last: list(map(_answer, asks, last))) if all(asks) else None  # pyright: ignore
    call = getattr(inner, "call", None)
    if call and name in MASK_NAMES and all(call("has_wrapper_attr", name)):
        return lambda _: call(name)
    return None


def takes(function: Any, *arguments: Any) -> bool:
    """Whether a function can be called with just these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a compiled function has no signature
        return not arguments
    return True


def is_row(value: Any) -> bool:
    """Whether the value is a plain row of numbers."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "biuf"
    numbers = int | float | np.number | np.bool_
    sequence = isinstance(value, list | tuple | set | range)
    return sequence and all(isinstance(one, numbers) for one in value)


def row_of(values: Any, row: int) -> Any:
    """One environment's part of a value in a vector's `info`, or of a tuple or dict of them."""
    if isinstance(values, dict):
        return {key: row_of(one, row) for key, one in values.items()}
    parts = np.ndarray | tuple | None
    if isinstance(values, tuple) and all(isinstance(one, parts) for one in values):
        return tuple(row_of(one, row) for one in values)
    return None if values is None else values[row]


def _place(spec: EnvSpec) -> str:
    return f"{'env' if spec.mask_source == 'method' else 'info'}.{spec.mask_key[0]}"


def _find_method(env: Any, name: str, agent: Any = None, chosen: bool = False) -> Ask | None:
    """A function that gives the value of a method or attribute, if it can be a mask."""
    if (holder := _holder(env, name)) is None:
        return None
    outer = itertools.takewhile(lambda layer: layer is not holder, layers(env))
    renumbered = any(isinstance(layer, gym.ActionWrapper) for layer in outer)
    if renumbered and not (chosen or name in MASK_NAMES):
        return None
    found = getattr(holder, name)
    if not callable(found):
        # Not a switch such as `action_mask=True`, or an emulator's constant `legal_actions`.
        is_mask = name in MASK_NAMES and (found is None or hasattr(found, "__len__"))
        if not (chosen or is_mask) or isinstance(found, str):
            return None
        ask = functools.partial(getattr, holder, name)
    elif agent is not None and takes(found, agent):
        ask = functools.partial(found, agent)
    elif takes(found):
        ask = found
    else:
        return None
    if agent is None:
        return ask
    return lambda: given.get(agent) if isinstance(given := ask(), Mapping) else given


def _holder(env: Any, name: str) -> Any:
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def _answer(ask: Ask, last: bool) -> Any:
    try:
        return ask()
    except Exception:
        if last:  # other libraries never ask there, so many methods cannot answer
            return None
        raise


def _allows_some(spec: EnvSpec, given: Any) -> bool:
    """Whether the value of an ambiguous name allows an action. Raises if it is no mask."""
    if not (spec.action_tree or is_row(given)):
        raise BadValueError(f"{spec.mask_name} holds no numbers")
    return bool(spec.read_mask(given, own=True).any())
