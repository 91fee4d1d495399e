"""The ways in which a run goes wrong. Each message is complete enough to show as it is."""

import difflib
import importlib.util
import traceback
from collections.abc import Iterable


class ConfigError(ValueError):
    """Bad usage or configuration, found before training starts. Exit status 2."""


class RunError(RuntimeError):
    """The run failed. Exit status 1."""


class CrashError(RunError):
    """This process cannot go on, but the run can, with a new process in its place."""


class BadValueError(ValueError):
    """An observation, action, reward or mask that cannot be used. The message names the field."""


def describe_error(error: BaseException) -> str:
    """An error as text: ours explain themselves, and any other gets its traceback."""
    if isinstance(error, ConfigError | RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def lost_checkpoint(fault: str) -> ConfigError:
    """The refusal to train without the run's checkpoint, which would throw its training away."""
    return ConfigError(
        f"{fault}. Put a whole checkpoint back, or add checkpoint.if_lost=use_policy to go on "
        "from the newest policy file, with a new optimiser."
    )


def require_extra(command: str, extra: str, *modules: str) -> None:
    """Raises a ConfigError that names the extra to install, if one of the modules is missing."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise ConfigError(f"{command} needs {missing[0]}. Install the extra qtroupe[{extra}].")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A "Did you mean …?" to end a message about an unknown name, or "" if no choice is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
