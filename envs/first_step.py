"""Tries one copy of a Gymnasium environment, for what its spaces do not show.

That is whether it keeps Gymnasium's contract, where its mask is, whether a wrapper has running
statistics, whether the dtype that it declares can hold its observations, and whether those tell
the time.
"""

import contextlib
import itertools
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from ..configs.env import EnvConfig
from ..core.errors import BadValueError, ConfigError, RunError
from ..core.leaves import MASK, Leaf
from ..core.sets import legal_picks
from ..core.spec import WAY_OUT, EnvSpec
from ..core.trees import at_rows, map_tree, part_at
from .batched import Step, random_steps
from .contract import RESET, STEP, check_observation, check_outcome, check_returned, note_undeclared
from .making import Maker, refuse_wrapping
from .masks import (
    AUTO,
    FORMER,
    MASK_NAMES,
    NAMES,
    MaskReader,
    is_row,
    row_of,
    settled,
    takes,
    vector_method,
)
from .precision import is_destroyed, is_narrowed, widened
from .serial import SerialEnvs
from .sets import checked_picks, rests_on_defaults, with_masked_set
from .spaces import describe_spaces, observation_mask
from .timestamps import confirmed, only_candidate, with_timestamps
from .wrappers import find_adapting, layers

_STARTS, _STEPS, _SECONDS = 8, 8, 0.5  # of random play, in which slow features vary by their start
_MASKED_STEPS = 256
_log = logging.getLogger(__name__)


def probe_gymnasium(maker: Maker, seed: int, stored: EnvSpec | None, new_run: bool) -> EnvSpec:
    """The spec of an environment, or a ConfigError. The arguments are as in `probe_env`."""
    config, single = maker.config, maker.has_single_form
    if not single:
        refuse_wrapping(config, f"{config.id} has only a vector form")
    env: Any = maker.single() if single else maker.vector(1)
    with contextlib.closing(env):
        adapting = find_adapting(env)
        for _, name, output in adapting:
            if not (single and output == "reward"):  # which is metered
                _refuse_statistics(f"{name} changes the {output}s of {config.id}", new_run)
        spec, observation = _try_first_step(config, env, seed)
        if single:
            spec = _with_leaves_as_played(config, env, spec, observation, seed, stored)
        if single and rests_on_defaults(spec, config.sets):
            spec = _with_mask_as_played(config, env, spec, seed)
    if stored and _may_depend_on_seed(stored, spec):
        spec = replace(spec, mask_source=stored.mask_source, mask_key=stored.mask_key)
    normalised = single and any(one.output == "reward" for one in adapting)
    return replace(spec, reward_input="unshaped") if normalised else spec


def _refuse_statistics(change: str, new_run: bool) -> None:
    problem = (
        f"{change} by running statistics. Each copy has its own, and no policy file holds them, so "
        "evaluation would differ from training"
    )
    if new_run:
        raise ConfigError(
            f"env.wrappers: {problem}. Leave the wrapper out, there or in the function that "
            "env.id names: the agent scales its inputs and values itself, and saves the scales."
        )
    _log.warning("%s. Train again without it.", problem)


def _try_first_step(config: EnvConfig, env: Any, seed: int) -> tuple[EnvSpec, Any]:
    """The spec with the mask that a reset and a step turn out to give, and that observation."""
    name, vector = config.id, isinstance(env, VectorEnv)
    spaces = (getattr(env, f"{'single_' * vector}{one}_space") for one in ("observation", "action"))
    spec = describe_spaces(name, *spaces, mask=config.mask, sets=config.sets)
    check_returned(name, returned := env.reset(seed=seed, options=None), RESET)
    searched = replace(spec, mask_source=spec.mask_source or "info") if spec.detects_masks else spec
    reader, keys, rivals = MaskReader(_first_of(env, spec) if vector else env, searched), set(), []

    def look(observation: Any, info: Any, last: bool) -> np.ndarray | None:
        if config.on_error == "stop":  # or else a bad value is no reason to end the run
            check_observation(name, spec, observation, (1,) * vector)
        keys.update(info)
        info = _first_info(info, spec) if vector else info
        try:
            mask = reader.read(observation, info, last)
        except BadValueError as error:
            raise ConfigError(f"env.mask: in {name}, {error}. {WAY_OUT}") from None
        if mask is not None and not last and spec.detects_masks:
            rivals.extend(_rival_masks(reader, info, mask))
        return mask

    mask, space = look(returned[0], returned[1], False), spec.action_space
    if not vector:
        _note_unseen(config, env, returned[0])
    if spec.picked:
        batch = (1,) * vector
        first = {one.name: one.read(returned[0], batch).reshape(one.shape) for one in spec.leaves}
        mask = legal_picks(spec, first | ({} if mask is None else {MASK: mask}))
    _note_unpicked(config, spec)
    action = space.random(None if mask is None else mask[None], (1,), rng=None)
    action = space.to_env(action) if vector else space.each_for_env(action)[0]
    check_returned(name, returned := env.step(action), STEP)
    check_outcome(name, *returned[1:4])
    look(returned[0], returned[4], bool(returned[2] or returned[3]))

    found = spec if reader.searching else reader.spec
    if found.mask_source:
        _note_mask(name, found, rivals)
    elif config.mask in (AUTO, FORMER) and MASK in keys and space.flags:
        found = replace(spec, mask_source="info")  # it is None until some action is illegal
    elif spec.detects_masks:
        _refuse_unread_masks(name, env, spec)
        for place in dict.fromkeys(_likely_masks(env, returned[0], returned[4], spec.actions)):
            fix = {"fix": f"If it marks the legal actions, set env.mask={place}."}
            _log.info("%s of %s is not used as a mask", place, name, extra=fix)
    return found, returned[0]


def _with_mask_as_played(config: EnvConfig, env: Any, spec: EnvSpec, seed: int) -> EnvSpec:
    """The spec that knows whether its mask follows the items. Refuses one that shows more."""
    unpicked = tuple(replace(one, pick=False) for one in spec.sets)  # so masks stay as they are
    envs = SerialEnvs(config.id, [env], replace(settled(spec, config.mask), sets=unpicked))
    rng, deadline, seen = np.random.default_rng(seed), time.monotonic() + _SECONDS, []
    with contextlib.suppress(ConfigError, RunError):  # which an actor will meet too
        step = envs.reset(seed)
        while len(seen) < _MASKED_STEPS and time.monotonic() < deadline:
            seen += [] if step.last[0] else [at_rows(step.observation, (0, 0))]
            legal = legal_picks(spec, step.observation)
            step = envs.step(step.envs, spec.action_space.random(legal, (1, 1), rng))
    if not seen:
        return spec
    spec = with_masked_set(spec, columns := map_tree(lambda *rows: np.stack(rows), *seen))
    try:
        checked_picks(spec, columns, np.zeros(len(seen), bool))
    except BadValueError as error:
        raise ConfigError(f"env.sets: in {config.id}, {error}") from None
    return spec


def _note_unpicked(config: EnvConfig, spec: EnvSpec) -> None:
    """A `Sequence` needs no settings, but without `pick` its indices could not be learned."""
    for items in () if spec.picked or spec.action_tree else spec.sets:
        if (name := items.name) not in config.sets:
            _log.warning(
                "%s is a set, so the agent cannot tell an item's index. If the action is one, set "
                "env.sets.%s.pick=true. If not, env.sets.%s.pick=false ends this warning",
                *[name] * 3,
            )


def _first_info(info: dict[str, Any], spec: EnvSpec) -> dict[str, Any]:
    """The first environment's part of a vector's `info`, which may also hold anything else."""
    first = {}
    for key, values in info.items():
        with contextlib.suppress(TypeError, LookupError):
            first[key] = row_of(values, 0) if spec.action_tree else values[0]
    return first


def _first_of(env: VectorEnv, spec: EnvSpec) -> Any:
    """The methods for masks that a vector has, as those of its first environment."""
    names = NAMES if spec.detects_masks else [str(spec.mask_key[0])]
    methods = {name: ask for name in names if (ask := vector_method(env, name))}
    going = np.zeros(1, bool)
    return SimpleNamespace(**{name: lambda ask=ask: ask(going)[0] for name, ask in methods.items()})


def _note_unseen(config: EnvConfig, env: Any, observation: Any) -> None:
    space = env.observation_space
    note_undeclared(config.id, space, observation)
    if config.fields and isinstance(env, gym.wrappers.FilterObservation):
        whole: Any = env.env.observation_space
        if dropped := [str(key) for key in whole if key not in env.filter_keys]:
            _log.info("env.fields leaves out %s", ", ".join(dropped))


def _rival_masks(reader: MaskReader, info: Any, mask: np.ndarray) -> Iterator[str]:
    """Says how each other mask that is on offer contradicts the one that was read."""
    try:
        for spec, given in reader.candidates(info, False):
            if spec.mask_key[0] in MASK_NAMES and (spec.read_mask(given) != mask).any():
                yield f"{reader.spec.mask_name} and {spec.mask_name} differ"
    except Exception as error:  # of the reading, or of the user's method
        yield f"a mask beside {reader.spec.mask_name} fails: {error}"


def _note_mask(env_id: str, spec: EnvSpec, rivals: list[str]) -> None:
    """Logs a choice that may be wrong. Only the key `action_mask` may overrule `rivals`."""
    if rivals and (spec.mask_source == "method" or spec.mask_key != (MASK,)):
        raise ConfigError(f"env.mask: in {env_id}, {rivals[0]}. {WAY_OUT}")
    if rivals:
        fix = {"fix": "Name the right one in env.mask."}
        _log.warning("in %s, %s, and the first is used", env_id, rivals[0], extra=fix)
    elif spec.detects_masks and spec.mask_key[-1] not in MASK_NAMES:
        _log.info("%s is taken for the legal actions. If not, set env.mask=null", spec.mask_name)


def _refuse_unread_masks(env_id: str, env: Any, spec: EnvSpec) -> None:
    """For an environment that gave no mask: raises ConfigError if it has one out of reach."""
    for layer in layers(env):
        space = getattr(layer, "observation_space", None) if isinstance(layer, gym.Env) else None
        if path := observation_mask(space, spec.action_space, AUTO):
            raise ConfigError(
                f"env.mask: a wrapper or env.fields takes {path[-1]} out of the observation of "
                f"{env_id}. Keep that field, or copy it to info[{MASK!r}], or train with no mask: "
                "env.mask=null."
            )
        for name in sorted(MASK_NAMES):
            if callable(found := getattr(layer, name, None)) and not takes(found):
                raise ConfigError(f"env.mask: {name} of {env_id} needs arguments. {WAY_OUT}")


def _likely_masks(env: Any, observation: Any, info: Any, actions: int) -> Iterator[str]:
    """As values of `env.mask`, the places that look as if they hold a mask, where none is used."""
    for source, holder in (("observation", observation), ("info", info)):
        for key, value in holder.items() if isinstance(holder, Mapping) else ():
            flags = is_row(value) and len(value) == actions and set(value) <= {0, 1}
            named = re.search("mask|legal|valid|avail|allowed", str(key), re.IGNORECASE)
            if (flags and named) or (key in NAMES and hasattr(value, "__len__")):
                yield f"{source}.{key}"
    for name in itertools.chain(*(dir(type(layer)) for layer in layers(env))):
        named = re.fullmatch(r"(?!_)(.*action.*mask.*|.*mask.*action.*|(get_)?masks?)", name)
        if named or name in NAMES:
            yield f"env.{name}"


def _may_depend_on_seed(stored: EnvSpec, found: EnvSpec) -> bool:
    """Whether one environment's first steps could show the masks of both these specs."""
    if "observation" in (stored.mask_source, found.mask_source):
        return False
    ambiguous = not MASK_NAMES.issuperset(stored.mask_key + found.mask_key)
    return ambiguous or (stored.mask_source == "info" and found.mask_source != "method")


def _with_leaves_as_played(
    config: EnvConfig, env: Any, spec: EnvSpec, observation: Any, seed: int, stored: EnvSpec | None
) -> EnvSpec:
    """The spec with the dtypes and the timestamp that play shows, or that a `stored` agent has."""
    given = _readable_leaves(spec, observation)
    narrowed = [leaf for leaf, values in given.items() if is_narrowed(leaf, values)]
    if stored:
        kept = {leaf.path for leaf in stored.leaves if leaf.dtype == "float64"}
        spec = widened(spec, [leaf for leaf in narrowed if leaf.path in kept])
        return with_timestamps(spec, {leaf.path: leaf.timestamp for leaf in stored.leaves})
    wide = widened(spec, narrowed)
    candidate = only_candidate(_readable_leaves(wide, observation))
    starts = _STARTS if narrowed else 1 if candidate else 0
    plays = list(_play(config, env, wide, seed, starts, whole_first=bool(candidate)))
    if not (steps := [*itertools.chain(*plays)]):
        return spec
    spec = widened(spec, [leaf for leaf in narrowed if is_destroyed(leaf, steps)])
    return with_timestamps(spec, confirmed(spec, candidate, plays[0]) if candidate else {})


def _readable_leaves(spec: EnvSpec, observation: Any) -> dict[Leaf, np.ndarray]:
    """Each leaf's values as they were given. Bad ones are left to `env.on_error`, in an actor."""
    found = {}
    for leaf in spec.plain_leaves:
        with contextlib.suppress(BadValueError):
            leaf.read(observation)
            found[leaf] = np.asarray(part_at(observation, leaf.path))
    return found


def _play(
    config: EnvConfig, env: Any, spec: EnvSpec, seed: int, starts: int, whole_first: bool
) -> Iterator[list[Step]]:
    """A few random steps from each of several starts, until time is up or the environment fails.

    With `whole_first`, the first start's steps may take any time, so that what follows from them
    does not depend on the machine's load.
    """
    spec, deadline = settled(spec, config.mask), time.monotonic() + _SECONDS
    for start in range(starts):
        left = math.inf if whole_first and not start else deadline - time.monotonic()
        if left <= 0:
            return
        envs = SerialEnvs(config.id, [env], spec)
        try:
            yield list(random_steps(envs, spec, seed + start, _STEPS, left))
        except (ConfigError, RunError):  # the environment's, which an actor will meet too
            return
