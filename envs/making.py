"""Finds an environment by its id or its factory, and says what to do when there is none."""

import contextlib
import functools
import importlib
import re
from collections.abc import Iterable, Iterator

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from ..configs import import_paths as parts
from ..core.errors import ConfigError
from ..processes.user_code import OwnDirectory

# Families that one of our extras installs: the id's prefix, the module and the extra.
_FAMILIES = (
    ("MinAtar/", "minatar.gym", "minatar"),
    ("popgym-", "popgym", "popgym"),
    ("MiniGrid-", "minigrid", "minigrid"),
    ("ALE/", "ale_py", "atari"),
)

import_for = functools.partial(parts.import_for, "env.id")


def find_registration(env_id: str) -> Registration:
    """Gymnasium's registration for `env.id`, after importing whatever registers it.

    The id may also be `module:Id-v0`, or `module:factory` for a function or class that makes one.
    """
    module, _, name = env_id.rpartition(":")
    # The module's own `Taxi` comes before one that is registered.
    if module and callable(getattr(import_for(env_id, module), name, None)):
        return _of_factory(env_id)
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
            return _of_factory(env_id)
        raise ConfigError(
            f"env.id: unknown environment {env_id}. {error}\n"
            "If a module registers it, name both: my_module:MyEnv-v0. One that is registered in "
            "a script or notebook exists only there, so it needs an inline run. A game for "
            "several players needs env.library."
        ) from None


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


def _of_factory(env_id: str) -> Registration:
    return Registration("Custom", parts.find(env_id, "env.id"))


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
