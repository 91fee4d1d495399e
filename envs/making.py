"""Finds an environment by its id or its factory, and builds its copies with their wrappers."""

import contextlib
import copy
import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import (
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from ..configs import import_paths as parts
from ..configs.env import EnvConfig
from ..core.errors import ConfigError, suggest
from ..core.spec import EnvSpec
from ..processes.user_code import OwnDirectory, build_afresh
from .copies import copy_config
from .spaces import maskable_actions, observation_mask
from .wrappers import Adapting, find_adapting, metered

# Families that one of our extras installs: the id's prefix, the module and the extra.
_FAMILIES = (
    ("MinAtar/", "minatar.gym", "minatar"),
    ("popgym-", "popgym", "popgym"),
    ("MiniGrid-", "minigrid", "minigrid"),
    ("ALE/", "ale_py", "atari"),
)

# The arguments that `gymnasium.make_vec` keeps for itself, however they are passed.
_TAKEN_BY_MAKE_VEC = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")

import_for = functools.partial(parts.import_for, "env.id")


class Maker:
    """Builds copies of a Gymnasium environment. Given the run's `spec`, it meters their rewards.

    It finds the registration and the wrappers at once, so that a pool's workers get even those of
    a notebook.
    """

    def __init__(self, config: EnvConfig, spec: EnvSpec | None = None) -> None:
        self.config, self._spec, self.registration = config, spec, find_registration(config.id)
        self.has_single_form = self.registration.entry_point is not None
        self._wrappers = [parts.find(one.id, "env.wrappers") for one in config.wrappers]
        self._adapting: list[Adapting] | None = None  # only the first copy's wrappers are tried

    def single(self, index: int = 0) -> gym.Env:
        """One copy, within `env.wrappers` and `env.fields`."""
        config = self.config
        with blame_config(config.id, ()):
            with contextlib.suppress(ConfigError):  # for a worker, which has imported nothing yet
                find_registration(config.id)
            modules = [one.module for one in config.wrappers]
            modules += modules_of(config.id, self.registration)
        return build_afresh(functools.partial(self._build, index), modules)

    def vector(self, count: int) -> gym.vector.VectorEnv:
        """The environment's own vector form."""
        arguments = self.arguments()
        for name in [name for name in _TAKEN_BY_MAKE_VEC if name in arguments]:
            raise ConfigError(
                f"env.kwargs.{name}: cannot reach the vector form of {self.config.id}, since "
                "Gymnasium takes an argument of that name itself"
            )
        registration, others = self._with_id(arguments)
        with blame_config(self.config.id, arguments):
            return build_afresh(
                lambda: gym.make_vec(registration, count, "vector_entry_point", **others),
                modules_of(self.config.id, self.registration),
            )

    def arguments(self, index: int = 0) -> dict[str, Any]:
        """New arguments for a copy, which may change them."""
        limit = self.config.max_episode_steps
        kwargs = copy.deepcopy(copy_config(self.config, index).kwargs)
        return kwargs | ({"max_episode_steps": limit} if limit else {})

    def _with_id(self, arguments: dict[str, Any]) -> tuple[Registration, dict[str, Any]]:
        """Moves any `id` into the registration, since Gymnasium's own argument has that name."""
        registration, others = copy.copy(self.registration), dict(arguments)
        if "id" in others:
            registration.kwargs = registration.kwargs | {"id": others.pop("id")}
        return registration, others

    def _build(self, index: int) -> gym.Env:
        with blame_config(self.config.id, arguments := self.arguments(index)):
            registration, others = self._with_id(arguments)
            env = gym.make(registration, **{"disable_env_checker": True} | others)
        try:
            return self._wrap(env)
        except BaseException:
            env.close()
            raise

    def _wrap(self, env: Any) -> gym.Env:
        stages = [env]
        for part, wrapper in zip(self.config.wrappers, self._wrappers, strict=True):
            with blame_config(part.id, part.kwargs, "the kwargs in env.wrappers"):
                stages.append(env := wrapper(env, **copy.deepcopy(part.kwargs)))
            if not hasattr(env, "step"):
                raise ConfigError(f"env.wrappers: {part.id} should return an environment")
        env = _select_fields(self.config, env)
        if self._spec and self._adapting is None:
            self._adapting = find_adapting(env, skipped=(gym.ObservationWrapper,))
        return metered(env, stages, self._adapting or [], self._spec) if self._spec else env


def _select_fields(config: EnvConfig, env: Any) -> Any:
    if config.fields is None:
        return env
    space = env.observation_space
    if not isinstance(space, gym.spaces.Dict):
        raise ConfigError(f"env.fields: the observation of {config.id} is no Dict, but {space}")
    for name in config.fields:
        if name not in space.spaces:
            raise ConfigError(
                f"env.fields: {name} is not among {list(space)}.{suggest(name, space)}"
            )
    mask = observation_mask(space, maskable_actions(env.action_space), config.mask)
    kept = [key for key in space if key in config.fields or (key,) == mask]
    return gym.wrappers.FilterObservation(env, kept)


def refuse_wrapping(config: EnvConfig, reason: str) -> None:
    """Raises ConfigError with this reason if `env.wrappers` or `env.fields` is set."""
    for key in ("wrappers", "fields"):
        if getattr(config, key):
            raise ConfigError(f"env.{key}: {reason}")


def find_registration(env_id: str) -> Registration:
    """Gymnasium's registration for `env.id`, after importing whatever registers it.

    The id may also be `module:Id-v0`, or `module:factory` for a function or class that makes one.
    """
    module, _, name = env_id.rpartition(":")
    # The module's own `Taxi` comes before one that is registered.
    if module and callable(getattr(import_for(env_id, module), name, None)):
        return Registration("Custom", parts.find(env_id, "env.id"))
    for prefix, family, extra in _FAMILIES:
        if name.startswith(prefix) and not any(known.startswith(prefix) for known in gym.registry):
            package = family.partition(".")[0].replace("_", "-")
            advice = f"Install the extra qtroupe[{extra}], or `pip install {package}`."
            imported = import_for(env_id, family, advice)
            if extra == "minatar":  # it registers nothing on import
                imported.register_envs()  # pyright: ignore[reportAttributeAccessIssue]
    if "NoFrameskip-v" in name:  # Atari's older ids have no prefix
        import_for(env_id, "ale_py", "Install the extra qtroupe[atari], or `pip install ale-py`.")
    try:
        namespace, base, version = parse_env_id(name)
        if version is None:
            name = get_env_id(namespace, base, find_highest_version(namespace, base))
        return gym.spec(name)
    except gym.error.Error as error:
        if parts.is_import_path(env_id):
            return Registration("Custom", parts.find(env_id, "env.id"))
        raise ConfigError(
            f"env.id: unknown environment {env_id}. {error}\n"
            "If a module registers it, name both: my_module:MyEnv-v0. One that is registered in "
            "a script or notebook exists only there, so it needs an inline run. A game for "
            "several players needs env.library."
        ) from None


def creator_of(registration: Registration) -> Any:
    """The class or function that makes the environment, or else its vector form."""
    entry = registration.entry_point or registration.vector_entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def modules_of(env_id: str, registration: Registration | None = None) -> list[str]:
    """Imports the modules that define an environment, and returns their names."""
    modules = [env_id.rpartition(":")[0]]
    entry_point = registration and (registration.entry_point or registration.vector_entry_point)
    if isinstance(entry_point, str):
        modules.append(entry_point.partition(":")[0])
    for module in filter(None, modules):
        # A failure shows again where it is used, with more to go by.
        with contextlib.suppress(ImportError), OwnDirectory(module):
            importlib.import_module(module)
    return modules


@contextlib.contextmanager
def blame_config(env_id: str, arguments: Iterable[str], key: str = "env.kwargs") -> Iterator[None]:
    """Turns a missing package or a wrong argument of a constructor into a ConfigError.

    Other errors are faults of the environment, and pass through.
    """
    try:
        yield
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(f"env.id: {env_id} needs a package to be installed: {error}") from None
    except SystemExit as error:
        raise ConfigError(parts.exited("env.id", f"making {env_id}", error)) from None
    except TypeError as error:
        message = str(error).partition(" was raised from the environment creator")[0]
        given = any(f"keyword argument '{name}'" in message for name in [*arguments, "num_envs"])
        maker = re.escape(env_id.rpartition(":")[2])
        if not (given or re.search(rf"(__init__|^{maker})\(\) missing \d+ required", message)):
            raise
        raise ConfigError(f"{key} do not suit {env_id}: {message}") from None
