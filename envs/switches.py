"""Finds a switch that the config sets to a text such as `no`, which Python takes for true."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.envs.registration import load_env_creator

from ..configs.import_paths import find, is_import_path
from ..configs.schema import Config, EnvConfig
from ..core.errors import ConfigError
from .making import find_registration

_FALSE_WORDS = ("no", "n", "off", "false", "none")


def refuse_false_words(config: Config) -> None:
    """Raises ConfigError for such an argument of the environment or of any other part."""
    for env in (config.env, config.evaluation_env):
        refuse_in_env(env, env.kwargs)
        for part in env.wrappers:
            _refuse("env.wrappers", part.kwargs, lambda part=part: find(part.id, "env.wrappers"))
    for key, part in config.import_paths:
        if key != "algorithm":  # whose options are validated
            _refuse(key, part.kwargs, lambda key=key, part=part: find(part.id, key))


def refuse_in_env(env: EnvConfig, kwargs: Mapping[str, Any]) -> None:
    """The same for some arguments of an environment."""

    def maker() -> Any:
        if env.library != "gymnasium":
            return find(env.id, "env.id") if is_import_path(env.id) else None
        registration = find_registration(env.id)
        entry = registration.entry_point or registration.vector_entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry

    _refuse("env", kwargs, maker)


def _refuse(key: str, kwargs: Mapping[str, Any], find_maker: Callable[[], Any]) -> None:
    for name, value in kwargs.items():
        if (
            isinstance(value, str)
            and value.lower() in _FALSE_WORDS
            and _is_switch(find_maker, name)
        ):
            raise ConfigError(
                f"{key}: its argument {name} is a switch, and the text {value!r} would turn it "
                "on. Write false, without quotes."
            )


def _is_switch(find_maker: Callable[[], Any], name: str) -> bool:
    """Whether the argument is a `bool`, in the maker or in a parent class that it is passed to."""
    with contextlib.suppress(ConfigError, ImportError, TypeError, ValueError):  # shown elsewhere
        maker = find_maker()
        for one in getattr(maker, "__mro__", [maker]):
            if (found := inspect.signature(one).parameters.get(name)) is not None:
                if found.annotation is found.empty:
                    return isinstance(found.default, bool)
                return found.annotation in (bool, "bool", bool | None, "bool | None")
    return False
