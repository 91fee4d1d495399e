"""Where an environment gives its legal actions. `EnvSpec.read_mask` knows the forms they take."""

import dataclasses
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ..configs.schema import EnvConfig
from ..core.action_space import ActionSpace
from ..core.errors import BadValueError, ConfigError
from ..core.spec import MASK, WAY_OUT, EnvSpec
from . import trees

AUTO, LATER = "auto", "later"  # values of `env.mask` under which all of `NAMES` are looked for
FORMER = MASK  # what `auto` is for a run that is older than that search: this key alone
SURE = "sure"  # what it is once a first step has shown none of the ambiguous names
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


def as_in_run(config: EnvConfig, spec: EnvSpec | None) -> EnvConfig:
    """The config under which a run with this spec finds masks as it did when it was created."""
    if spec and config.mask == AUTO and not spec.detects_masks:
        return config.model_copy(update={"mask": FORMER})
    return config


def settled(choice: str | None, spec: EnvSpec) -> str | None:
    """The `choice` under which every copy takes the ambiguous names as the probe of `spec` did."""
    if choice != AUTO or spec.mask_source == "observation":
        return choice
    if (name := spec.mask_key[0]) in MASK_NAMES:
        return SURE
    return f"{'env' if spec.mask_source == 'method' else 'info'}.{name}"


def mask_choice(spec: EnvSpec) -> str:
    """The value of `env.mask` that finds an agent's mask: `auto`, unless its name is unusual."""
    if spec.mask_source in (None, "observation") or (name := spec.mask_key[0]) in NAMES:
        return AUTO
    return f"{'env' if spec.mask_source == 'method' else 'info'}.{name}"


def may_depend_on_seed(stored: EnvSpec, found: EnvSpec) -> bool:
    """Whether one environment's first steps could show the masks of both these specs."""
    if "observation" in (stored.mask_source, found.mask_source):
        return False
    ambiguous = not MASK_NAMES.issuperset(stored.mask_key + found.mask_key)
    return ambiguous or (stored.mask_source == "info" and found.mask_source != "method")


def with_mask(spec: EnvSpec, observations: gym.Space, choice: str | None) -> EnvSpec:
    """The spec with what the observation space and the `choice` of `env.mask` say of its mask."""
    if not spec.action_space.flags:
        if choice not in (None, AUTO, FORMER):
            raise ConfigError("env.mask: continuous actions have no mask, so leave this key out")
        return spec
    spec = dataclasses.replace(spec, detects_masks=choice in (AUTO, LATER))
    if path := observation_mask(observations, spec.action_space, choice):
        return dataclasses.replace(spec, mask_source="observation", mask_key=path)
    if choice in (None, AUTO, FORMER):
        return spec
    source, _, key = choice.partition(".")
    if source == "observation":
        raise ConfigError(f"env.mask: there is no {choice} in {observations}")
    source = "method" if source == "env" else "info"
    return dataclasses.replace(spec, mask_source=source, mask_key=(key or MASK,))


def observation_mask(
    observations: Any, actions: ActionSpace | None, choice: str | None
) -> trees.Path | None:
    """The path of the mask for these `actions` in an observation space, if there is one."""
    if actions is None:
        return None
    arrays: dict[trees.Path, gym.Space | None] = {}
    trees.build(observations, arrays.setdefault)
    if not actions.is_discrete:  # whose mask may be a Tuple or a Dict
        arrays |= {path[:depth]: None for path in arrays for depth in range(1, len(path))}
    if choice not in (AUTO, LATER):
        wanted = f"observation.{MASK}" if choice == FORMER else choice
        names = {".".join(map(str, ("observation", *path))): path for path in arrays}
        return names.get(wanted or "")
    # Beside `obs`, `mask` is Tianshou's form. Elsewhere the word can mean anything.
    beside_obs = ("mask",) * any(path[:1] == ("obs",) for path in arrays)
    found = (
        path
        for name in (*NAMES, *beside_obs)
        for path in sorted(arrays, key=len)
        if path[-1:] == (name,)
        and (name in MASK_NAMES or _holds_flags(arrays[path], actions.flags))
    )
    return next(found, None)


def late_mask(env_id: str) -> ConfigError:
    return ConfigError(
        f"env.mask: {env_id} gave a mask of legal actions after giving none at its first reset and "
        "step, so the run has no place for one. Give it from the start, or set env.mask=later."
    )


class MaskReader:
    """Reads one environment's mask, or one `agent`'s in a game, after each reset and step.

    It reads where the spec says. If that `detects_masks`, it keeps to the first place in `info` or
    among the environment's methods and attributes that gives one, and `spec` then names that.
    """

    def __init__(
        self, env: Any, spec: EnvSpec, agent: Any = None, choice: str | None = AUTO
    ) -> None:
        self.spec = spec
        self.idle = not (spec.mask_source or spec.detects_masks)
        """Whether `read` can only give None for an empty `info`, so that a caller may skip it."""
        self._env, self._agent, self._may_list = env, agent, True
        self._detects = spec.detects_masks and choice in (AUTO, LATER, SURE)
        self._searching = self._detects and spec.mask_source != "observation"
        self._keys = set(MASK_NAMES if choice == SURE else NAMES)  # that `info` may have it under
        self._names = [name for name in NAMES if name in self._keys]

    def read(self, observation: Any, info: Mapping[str, Any], last: bool) -> np.ndarray | None:
        """`[action]` booleans, or None where none is given. `last` is the end of an episode."""
        if self._searching:
            self.idle = not self._methods
            if self.idle and self._keys.isdisjoint(info):
                return None
            found = next(self.candidates(info, last), None)
            if found is None:
                return None
            self.spec, self._searching, self.idle = found[0], False, False
            return self._as_flags(found[1])
        spec = self.spec
        if spec.mask_source == "observation":
            given = functools.reduce(operator.getitem, spec.mask_key, observation)
        elif spec.mask_source == "method":
            given = _answer(self._methods[str(spec.mask_key[0])], last)
        else:
            given = info.get(str(spec.mask_key[0])) if spec.mask_source else None
        return None if given is None else self._as_flags(given)

    def _as_flags(self, given: Any) -> np.ndarray:
        mask = self.spec.read_mask(given, own=self._may_list)
        # Of two actions, [0, 1] may be flags or a list. Other values settle that.
        if self._may_list and len(mask) == 2 and not self.spec.action_tree:
            self._may_list = np.ravel(given).tolist() not in ([1, 1], [1, 0])
        return mask

    def candidates(self, info: Mapping[str, Any], last: bool) -> Iterator[tuple[EnvSpec, Any]]:
        """Each mask that is on offer outside the observation, with a spec that names its place."""
        places = [("info", name) for name in self._names if name in self._keys and name in info]
        places += [("method", name) for name in self._methods]
        for source, name in sorted(places, key=lambda place: place[1] not in MASK_NAMES):
            ask = self._methods[name] if source == "method" else functools.partial(info.get, name)
            spec = self._at(source, name)
            try:
                given = _answer(ask, last)
                given = given if name in MASK_NAMES else _fitting(spec, given)
            except Exception as error:
                if name in MASK_NAMES and not isinstance(error, NotImplementedError):
                    raise
                (self._methods.pop if source == "method" else self._keys.remove)(name)
            else:
                if given is not None:
                    yield spec, given

    def _at(self, source: Any, name: str) -> EnvSpec:
        return dataclasses.replace(self.spec, mask_source=source, mask_key=(name,))

    @functools.cached_property
    def _methods(self) -> dict[str, Ask]:
        """Looked up after the first reset, in which an environment may set its attributes."""
        env, agent = self._env, self._agent
        if self._detects:
            return {name: ask for name in self._names if (ask := _find_method(env, name, agent))}
        name = str(self.spec.mask_key[0])
        if not (ask := _find_method(env, name, agent, chosen=True)):
            raise ConfigError(f"env.mask: the environment has no {name} that takes no arguments")
        return {name: ask}


def rival_mask(reader: MaskReader, info: Any, mask: np.ndarray) -> str | None:
    """Says how another mask that is on offer contradicts the one that was read, if one does."""
    try:
        for spec, given in reader.candidates(info, False):
            if spec.mask_key[0] in MASK_NAMES and (spec.read_mask(given) != mask).any():
                return f"{reader.spec.mask_name} and {spec.mask_name} differ"
    except Exception as error:  # of the reading, or of the user's method
        return f"a mask beside {reader.spec.mask_name} fails: {error}"
    return None


def refuse_unread_masks(env_id: str, env: Any, actions: ActionSpace) -> None:
    """For an environment that gave no mask: raises ConfigError if it has one out of reach."""
    for layer in layers(env):
        space = getattr(layer, "observation_space", None) if isinstance(layer, gym.Env) else None
        if path := observation_mask(space, actions, AUTO):
            raise ConfigError(
                f"env.mask: a wrapper or env.fields takes {path[-1]} out of the observation of "
                f"{env_id}. Keep that field, or copy it to info[{MASK!r}], or train with no mask: "
                "env.mask=null."
            )
        for name in sorted(MASK_NAMES):
            if callable(found := getattr(layer, name, None)) and not _takes(found):
                raise ConfigError(f"env.mask: {name} of {env_id} needs arguments. {WAY_OUT}")


def likely_masks(env: Any, observation: Any, info: Any, actions: int) -> Iterator[str]:
    """As values of `env.mask`, the places that look as if they hold a mask, where none is used."""
    for source, holder in (("observation", observation), ("info", info)):
        for key, value in holder.items() if isinstance(holder, Mapping) else ():
            flags = _is_row(value) and len(value) == actions and set(value) <= {0, 1}
            named = re.search("mask|legal|valid|avail|allowed", str(key), re.IGNORECASE)
            if (flags and named) or (key in NAMES and hasattr(value, "__len__")):
                yield f"{source}.{key}"
    for layer in layers(env):
        for name in dir(type(layer)):
            named = re.fullmatch(r"(?!_)(.*action.*mask.*|.*mask.*action.*|(get_)?masks?)", name)
            if named or name in NAMES:
                yield f"env.{name}"


def vector_method(env: gym.vector.VectorEnv, name: str) -> Callable[[np.ndarray], Any] | None:
    """If a vector has this method: a function from who is at an episode's end to all the masks."""
    if (holder := _holder(env, name)) is not None and callable(found := getattr(holder, name)):
        return (lambda _: found()) if _takes(found) else None
    inner = env.unwrapped
    if isinstance(inner, gym.vector.SyncVectorEnv):
        asks = [_find_method(one, name) for one in inner.envs]
        return (lambda last: list(map(_answer, asks, last))) if all(asks) else None  # pyright: ignore
    call = getattr(inner, "call", None)
    if call and name in MASK_NAMES and all(call("has_wrapper_attr", name)):
        return lambda _: call(name)
    return None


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
    elif agent is not None and _takes(found, agent):
        ask = functools.partial(found, agent)
    elif _takes(found):
        ask = found
    else:
        return None
    if agent is None:
        return ask
    return lambda: given.get(agent) if isinstance(given := ask(), Mapping) else given


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outside in, and then itself."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)
    elif hasattr(env, "aec_env"):  # the one wrapper of PettingZoo that forwards no attributes
        yield env.aec_env


def _holder(env: Any, name: str) -> Any:
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def _answer(ask: Ask, last: bool) -> Any:
    try:
        return ask()
    except Exception:
        if last:  # other libraries never ask there, so many methods cannot answer
            return None
        raise


def _takes(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a compiled function has no signature
        return not arguments
    return True


def _fitting(spec: EnvSpec, given: Any) -> Any:
    """The value of an ambiguous name, or None if it shows nothing yet. Raises if it is no mask."""
    if given is not None and not (spec.action_tree or _is_row(given)):
        raise BadValueError(f"{spec.mask_name} holds no numbers")
    return None if given is None or not spec.read_mask(given, own=True).any() else given


def _is_row(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "biuf"
    numbers = int | float | np.number | np.bool_
    return isinstance(value, list | tuple | set | range) and all(
        isinstance(one, numbers) for one in value
    )


def _holds_flags(space: Any, flags: int) -> bool:
    if space is None or space.shape != (flags,):
        return False
    if isinstance(space, gym.spaces.Box):
        return bool((space.low == 0).all() and (space.high == 1).all())
    return isinstance(space, gym.spaces.MultiBinary)


def row_of(values: Any, row: int) -> Any:
    """One environment's part of a value in a vector's `info`, or of a tuple or dict of them."""
    if isinstance(values, dict):
        return {key: row_of(one, row) for key, one in values.items()}
    if isinstance(values, tuple) and all(
        isinstance(one, np.ndarray | tuple | None) for one in values
    ):
        return tuple(row_of(one, row) for one in values)
    return None if values is None else values[row]
