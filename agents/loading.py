"""Finds the algorithm that a config names, checks its class and its keys, and builds it."""

import difflib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ..configs.fields import PREFIX, Options, option_defaults, validate_options
from ..configs.import_paths import ImportPath, find
from ..configs.loading import config_from_tree, with_defaults
from ..configs.schema import FIELDS, Config
from ..configs.settings import dotted_values, flatten_keys, suggest_key
from ..core.algorithm_facts import AlgorithmDefaults, Items
from ..core.errors import ConfigError, suggest
from ..core.spec import EnvSpec
from .algorithm import Algorithm
from .algorithms import impala, mmd, policy_gradient, ppo
from .algorithms.dpg import DPG, RDPG
from .algorithms.impala import IMPALA
from .algorithms.mmd import MMD
from .algorithms.novelty import Novelty
from .algorithms.ppo import PPO, RecurrentPPO
from .algorithms.q_defaults import BY_OBSERVATION, FINE_ACTIONS, FLAGS, MANY_JOINTS, MEMORY, PICKS
from .algorithms.q_learning import R2D2, ApeX
from .algorithms.team_defaults import (
    LARGE_GAME_VALUES,
    LARGE_GAMES,
    LARGE_GAMES_WITH_MEMORY,
    SMALL_GAMES,
    TEAMS,
    TURNS,
)
from .defaults import (
    BOARDS,
    COMPOUND,
    FRAMES,
    FRAMES_ON_GPU,
    OPPOSED,
    idle_learner_defaults,
    shared_batch,
    side_defaults,
    smaller_batch,
)
from .networks.sets import scores_items
from .shapes import blaming, describe, state_shape_of
from .spec import AgentSpec

BUILT_IN: dict[str, type[Algorithm]] = {
    "apex": ApeX,
    "r2d2": R2D2,
    "novelty": Novelty,
    "dpg": DPG,
    "rdpg": RDPG,
    "ppo": PPO,
    "recurrent_ppo": RecurrentPPO,
    "impala": IMPALA,
    "mmd": MMD,
}
# The keys that belong to some algorithms, and mean nothing to the others.
ALGORITHM_KEYS = {key for cls in BUILT_IN.values() for key in cls.config_keys}
# The built-in defaults that follow from a task, by where they hold, for users to read.
TASK_DEFAULTS = {
    **{f"`apex` on {kind}": table for kind, table in BY_OBSERVATION.items()},
    "`apex` on grids of booleans": FLAGS,
    "any algorithm on frames": FRAMES,
    "any algorithm on frames, with a GPU": FRAMES_ON_GPU,
    "actions that are not one `Discrete`": COMPOUND,
    "`apex` on vectors, with continuous actions in the exact form": FINE_ACTIONS,
    "`apex` on vectors, with only continuous actions, in branches": MANY_JOINTS,
    "`r2d2` on one player's vectors, with no core chosen or `hybrid` with `changes`": MEMORY,
    "Q-learning where the action picks an item": PICKS,
    "`apex` on a team's vectors, in place of those for vectors": TEAMS,
    "and in an OpenSpiel game with turns": TURNS,
    f"and if that game shows under {LARGE_GAME_VALUES} values": SMALL_GAMES,
    "or else, for a large game": LARGE_GAMES,
    "`r2d2` on a large game: the same, no overlap, and": LARGE_GAMES_WITH_MEMORY,
    **{
        f"the on-policy algorithms on {kind}": table
        for kind, table in policy_gradient.BY_OBSERVATION.items()
    },
    **{f"and PPO on {kind}": table for kind, table in ppo.BY_OBSERVATION.items() if table},
    "or PPO on vectors with sets": ppo.SETS,
    **{f"and IMPALA on {kind}": table for kind, table in impala.BY_OBSERVATION.items() if table},
    "`mmd`, with twice the epochs and a γ of at most 0.99 outside OpenSpiel": mmd.ALL_GAMES,
    "and with simultaneous moves": mmd.SIMULTANEOUS,
    "or with turns and perfect information": mmd.PERFECT_INFORMATION,
    "and there on a board": mmd.OPEN_BOARDS,
    "any algorithm in a game with opposed sides": OPPOSED,
    "any algorithm on a board, in a game with sides": BOARDS,
}
_REQUIRED = ("make_network", "explore", "decide", "loss")
_NEAR = 0.75  # difflib's ratio, from which a name counts as a misspelt hook
_CORE_SIZE_KEYS = ("agent.network.lstm", "agent.network.lstm_layers")
_SEQUENCE_KEYS = (
    *("agent.sequence_length", "agent.burn_in", "agent.stride", "agent.trace"),
    *("agent.network.core", *_CORE_SIZE_KEYS),
)
# The keys of one way for items to reach the learner: through a queue, or through a table.
ROLLOUT_KEYS = ("agent.rollout_length", "agent.rollout_mode")
TABLE_KEYS = (
    *("replay.capacity", "replay.max_bytes", "replay.warmup", "replay.ratio", "replay.max_ratio"),
    *("replay.alpha", "replay.beta", "replay.block_length", "learner.prefetch"),
    *("agent.n_step", "agent.burn_in", "agent.stride", "agent.priority_eta"),
)
_EPSILON_KEYS = ("actors.epsilon", "actors.hold", "actors.patience", "actors.redraw_epsilon")
_ENCODER_SETTINGS = ("conv", "egocentric", "focus_radius", "subtract_background")


def find_algorithm(path: ImportPath) -> type[Algorithm]:
    """The class, once it has all that the interface asks for."""
    if path.built_in and path.id not in BUILT_IN:
        raise ConfigError(
            f"algorithm: should be {', '.join(BUILT_IN)} or my_module:name (got {path.id!r})."
            f"{suggest(path.id, BUILT_IN)}"
        )
    if path.built_in:
        return BUILT_IN[path.id]
    with blaming("algorithm", path, "could not be imported"):
        found = find(path.id, "algorithm")
    if problem := _problem_of(found):
        raise ConfigError(f"algorithm: {path.id} {problem}")
    return found  # pyright: ignore[reportReturnType]


def _problem_of(found: Any) -> str | None:
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        return "should be a subclass of qtroupe.agents.Algorithm"
    for name, hook in stray_names(found):
        if hook:
            return f"defines {name}, which is no hook. Did you mean {hook}?"
    if missing := [name for name in _REQUIRED if getattr(found, name) is getattr(Algorithm, name)]:
        return f"lacks the method {' and '.join(missing)}"
    if found.items not in get_args(Items):
        kinds = '"transitions", "sequences" or "rollouts"'
        return f"should have {kinds} as its items, not {found.items!r}"
    if found.minibatches is not Algorithm.minibatches and found.items != "rollouts":
        return 'defines minibatches, which needs items = "rollouts"'
    if not (isinstance(found.Options, type) and issubclass(found.Options, Options)):
        return "should declare its options as `class Options(Algorithm.Options)`"
    for key in [key for key in found.config_keys if key not in FIELDS]:
        return f"has {key} in its config_keys, which is no key.{suggest_key(key)}"
    return None


def defaults_of(
    cls: type[Algorithm], config: Config, spec: EnvSpec | None = None
) -> AlgorithmDefaults:
    """Those of each class over its parents'. Without a `spec`, only those that are constant."""
    settings: dict[str, Any] = {}
    users: set[str] = set()  # the keys that the user's own classes give
    for base in reversed(cls.__mro__):
        layer = dict(flatten_keys(vars(base).get("defaults", {})))
        if spec and "defaults_for" in vars(base):
            with blaming("algorithm", config.algorithm, "failed in defaults_for"):
                own = vars(base)["defaults_for"].__get__(None, cls)
                layer.update(flatten_keys(own(spec, config)))
        # An option that a class declares anew has its own default, whatever its parents say.
        for name in inspect.get_annotations(vars(base).get("Options", Options)):
            settings.pop(PREFIX + name, None)
        settings |= layer
        if not base.__module__.startswith("qtroupe."):
            users |= layer.keys()
    if spec and spec.sides:
        added = side_defaults(spec, config, settings, cls.items != "transitions")
        settings |= {key: one for key, one in added.items() if key not in users}
    if spec and type(batch := settings.get("learner.batch_size")) is int:
        settings |= smaller_batch(spec, batch)
        if "learner.batch_size" not in users:
            settings |= shared_batch(config, settings["learner.batch_size"])
    if "gamma" in config.agent.model_fields_set or "agent.gamma" in users:  # it means what it says
        settings |= {"agent.gamma_warmup": 0.0} if "agent.gamma_warmup" not in users else {}
    if spec and issubclass(cls, ApeX | DPG) and not users & {"replay.ratio", "replay.max_ratio"}:
        settings |= idle_learner_defaults(config, settings.get("replay.ratio", config.replay.ratio))
    options = option_defaults(cls.Options)
    options |= {name: settings.pop(PREFIX + name) for name in options if PREFIX + name in settings}
    return AlgorithmDefaults(settings, options, cls.items)


def complete_config(config: Config, spec: EnvSpec | None = None) -> Config:
    """The config with its algorithm's defaults filled in, and its options checked."""
    cls = find_algorithm(config.algorithm)
    validate_options(cls.Options, config.algorithm.kwargs)
    return with_defaults(config, defaults_of(cls, config, spec))


def build_algorithm(agent: AgentSpec, learning: bool = False, seed: int | None = None) -> Algorithm:
    """Builds it on the CPU, and leaves the caller's random numbers alone.

    With `learning` it has the learner's modules too.
    """
    path = agent.config.algorithm
    cls = find_algorithm(path)
    with blaming("algorithm", path), torch.random.fork_rng(devices=[]):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        algorithm = cls(agent)
        if not isinstance(algorithm.network, nn.Module):
            found = describe(algorithm.network)
            raise ConfigError(f"{cls.__name__}.make_network should give a module, not {found}")
        if learning:
            algorithm.setup_learner()
    if state_shape_of(algorithm.network) and cls.items == "transitions":
        raise ConfigError(f'algorithm: {path.id} has memory, so it needs items = "sequences"')
    if agent.env.picked and not scores_items(algorithm.network):
        raise ConfigError(
            f"env.sets: an action that picks an item needs a head with ItemScores, and that of "
            f"{path.id} has a fixed number of outputs. Use apex, r2d2, ppo or impala."
        )
    return algorithm.train(learning)


def unread_keys(cls: type[Algorithm]) -> set[str]:
    """The keys that have no effect on this algorithm, whatever else is set."""
    keys = {*(TABLE_KEYS if cls.items == "rollouts" else ROLLOUT_KEYS)}
    return (keys | ALGORITHM_KEYS if _states_its_keys(cls) else keys) - {*cls.config_keys}


def _states_its_keys(cls: type[Algorithm]) -> bool:
    return "config_keys" in vars(cls) or cls in BUILT_IN.values()


def algorithm_warnings(
    config: Config, spec: EnvSpec, unwritten: Collection[str] = ()
) -> Iterator[str]:
    """Names the keys that differ from their defaults without effect, unless they are `unwritten` by
    the user, and the algorithm's methods that nothing will ever call."""
    cls, name, given = find_algorithm(config.algorithm), config.algorithm.id, dotted_values(config)
    defaults = defaults_of(cls, config, spec)
    plain, bare = (
        dotted_values(config_from_tree(one | {"env.id": "?"})) for one in (defaults.settings, {})
    )
    # A team's transition has errors to mix too. Among the algorithm's own defaults, these keys
    # mean that it lacks `items = "sequences"`.
    of_sequences = [*_SEQUENCE_KEYS, *["agent.priority_eta"] * (spec.players == 1)]
    lacking = [key for key in of_sequences if not defaults.sequences and given[key] != bare[key]]
    idle = [*unread_keys(cls)]
    if cls.items == "rollouts" and config.agent.rollout_mode != "free":
        idle.append("learner.publish_every")
    if cls in (PPO, RecurrentPPO, MMD) and not config.agent.network.core:  # it has single steps
        idle.append("agent.sequence_length")
    if _states_its_keys(cls):
        off = _switched_off(config, spec)
        idle += [key for key in given if key.startswith(off)]
    idle = [key for key in idle if given[key] != plain[key]]
    if keys := [key for key in given if key in (*lacking, *idle) and key not in unwritten]:
        advice = (
            " Sequences and memory need algorithm=r2d2, rdpg or recurrent_ppo, or items = "
            '"sequences".'
        )
        yield f"{name} ignores {', '.join(keys)}.{advice * any(key in lacking for key in keys)}"
    for method, _ in stray_names(cls):
        yield f"{name} defines {method}, which is no hook, and nothing calls it."


def _switched_off(config: Config, spec: EnvSpec) -> tuple[str, ...]:
    """The starts of the keys that other keys, or the actions, leave without effect."""
    network = config.agent.network
    switches = [
        (not config.agent.munchausen, ["agent.munchausen_temperature"]),
        (not config.agent.action_gap, ["agent.action_gap_limit"]),
        (not spec.action_tree, ["agent.bins", "agent.joint_limit"]),
        (network.encoder, [f"agent.network.{name}" for name in _ENCODER_SETTINGS]),
        (not (network.core and network.core.built_in), _CORE_SIZE_KEYS),
        (network.output_scale, ["agent.network.scale_factor"]),
        (config.actors.exploration, _EPSILON_KEYS),
        (not config.learner.lr_decay_updates, ["learner.lr_final"]),
    ]
    return tuple(key for is_off, keys in switches if is_off for key in keys)


def stray_names(cls: type) -> Iterator[tuple[str, str | None]]:
    """The public names of `cls` that are no hooks and seem unused, each with any hook like it.

    Python would accept a misspelt override, and silently never run it.
    """
    classes = cls.__mro__[:-1]
    users = [one for one in classes if not one.__module__.startswith(("qtroupe.", "torch."))]
    ours = [one for one in classes if one.__module__.startswith("qtroupe.")]
    hooks = {name for one in ours for name in vars(one) if not name.startswith("_")}
    defined = dict.fromkeys(name for one in users for name in vars(one))
    modules = {one.__module__ for one in users} & sys.modules.keys()
    beside = [one for module in modules for one in vars(sys.modules[module]).values()]
    beside = [one for one in beside if callable(one) and getattr(one, "__module__", "") in modules]
    # Torch calls its own methods, but nothing calls an algorithm as a module.
    used = {*_names_in([*users, *beside])} | ({*dir(nn.Module)} - {"forward"})
    for name in [one for one in defined if not (one.startswith("_") or one in hooks)]:
        is_method = inspect.isroutine(getattr(cls, name))
        if name in used and (is_method or not hasattr(Tensor, name)):  # `item` is `items` misspelt
            continue
        near = difflib.get_close_matches(name, sorted(hooks - defined.keys()), 1, _NEAR)
        if near or is_method:
            yield name, near[0] if near else None


def _names_in(things: Iterable[Any]) -> Iterator[str]:
    """The names that these functions and classes mention, but for a function's own."""
    for thing in things:
        if isinstance(thing, CodeType):
            yield from (name for name in thing.co_names if name != thing.co_name)
            yield from _names_in(one for one in thing.co_consts if isinstance(one, CodeType))
        elif inspect.isclass(thing):
            yield from _names_in(one for one in vars(thing).values() if not inspect.isclass(one))
        else:  # perhaps a property, a cached one, or a decorated function
            function = getattr(thing, "fget", None) or getattr(thing, "func", thing)
            if inspect.isfunction(function := inspect.unwrap(function)):
                yield from _names_in([function.__code__])
