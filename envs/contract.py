"""Gymnasium's contract: from an environment that breaks it to the cause and the fix."""

import logging
import re
import reprlib
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.errors import BadValueError, ConfigError
from ..core.spec import EnvSpec

RESET = ("observation", "info")
STEP = ("observation", "reward", "terminated", "truncated", "info")
OLD_GYM = (
    "For code written for the old gym, use `import gymnasium as gym` and "
    "`from gymnasium import spaces`, or wrap it with shimmy's GymV21CompatibilityV0."
)
_RETURNS = f"reset should return ({', '.join(RESET)}), and step ({', '.join(STEP)})."
_LIBRARIES = {"gymnasium", "pettingzoo"}
_METHODS = {"reset", "step", "render", "observe", "observation", "action", "reward"}
# What Python and Gymnasium say about a breach, and the fix.
_BREACHES = {
    r"\breset\(\) (got an unexpected keyword argument '(seed|options)'|missing \d+ required)": (
        "Define it as `def reset(self, *, seed=None, options=None)`."
    ),
    r"\bstep\(\) (missing \d+ required|takes \d+ positional)": (
        "Define it as `def step(self, action)`."
    ),
    r"Gym is incompatible with Gymnasium": OLD_GYM,
    r"must inherit from the gymnasium.Env class|Expected env to be a `gymnasium.Env`": (
        f"Give one instance of a subclass of gymnasium.Env. {OLD_GYM} A PettingZoo game needs "
        "env.library=pettingzoo."
    ),
    r"Unknown space:|not an instance of Space|does not inherit from `gymnasium.Space`": (
        f"Use only gymnasium.spaces. {OLD_GYM}"
    ),
    r"has no attribute '(observation|action)_spaces?'": "Set both spaces in `__init__`.",
}
_log = logging.getLogger(__name__)


def explain_breach(env_id: str, error: BaseException) -> ConfigError | None:
    """The message for an error that comes from a broken contract. None for any other error."""
    text = str(error).partition(" was raised from the environment creator")[0]
    text = text.partition(" See https:")[0].rstrip(".")
    frames = traceback.extract_tb(error.__traceback__)
    place = frames[-1]
    in_library = not _LIBRARIES.isdisjoint(Path(place.filename).parts[-4:-1])
    if isinstance(error, gym.error.DependencyNotInstalled):
        return ConfigError(f"env.id: {env_id} needs a package to be installed: {error}")
    if isinstance(error, gym.error.InvalidMetadata):
        return breach(env_id, text, "Make it a dict, with a list as its render_modes.")
    if isinstance(error, NotImplementedError) and in_library and place.name in _METHODS:
        return ConfigError(f"env.id: {env_id} has no method {place.name}. Define one.")
    if isinstance(error, AttributeError) and in_library and place.name == "load_env_creator":
        return ConfigError(f"env.id: the entry_point of {env_id} is wrong: {text}. Correct it.")
    if not isinstance(error, TypeError | ValueError | AttributeError | NotImplementedError):
        return None
    ours = Path(place.filename).is_relative_to(Path(__file__).parent)
    calls = re.search(r"(env|envs\[\w+\]|super\(\))\.(reset|step)\(", place.line or "")
    passes_on = in_library and place.name in ("reset", "step")
    if re.search(r"values to unpack|cannot unpack", text) and (calls or passes_on):
        where = "" if ours or in_library else f" at {place.filename}:{place.lineno}"
        method = calls[2] if calls else place.name
        return breach(env_id, f"what {method} returned does not fit{where}: {text}", _RETURNS)
    # A method of the same name on the user's simulator is no part of the contract.
    if ours or in_library or calls or "__init__" in (place.line or ""):
        for pattern, fix in _BREACHES.items():
            if re.search(pattern, text):
                return breach(env_id, text, fix)
    return None


def breach(env_id: str, cause: str, fix: str) -> ConfigError:
    return ConfigError(f"env.id: {env_id} breaks the interface of its library: {cause}. {fix}")


def check_returned(env_id: str, returned: Any, names: tuple[str, ...]) -> None:
    """Raises ConfigError unless `reset` or `step` returned these values, with a dict last."""
    if not (
        isinstance(returned, tuple | list)
        and len(returned) == len(names)
        and isinstance(returned[-1], Mapping)
    ):
        raise breach(
            env_id,
            f"{'reset' if len(names) == 2 else 'step'} returned {reprlib.repr(returned)}",
            f"It should return ({', '.join(names)}), with a dict for {names[-1]}.",
        )


def check_outcome(env_id: str, *outcome: Any) -> None:
    """Raises ConfigError unless a step's reward, terminated and truncated are one value each."""
    for name, value in zip(STEP[1:4], outcome, strict=True):
        try:
            if name == "reward":
                float(np.asarray(value).item())
            else:
                bool(value)
        except (TypeError, ValueError):
            cause = f"step returned {reprlib.repr(value)} as {name}"
            kind = "number. A wrapper can combine several" if name == "reward" else "bool"
            raise breach(env_id, cause, f"It should be one {kind}.") from None


def check_observation(env_id: str, spec: EnvSpec, observation: Any, batch: tuple[int, ...]) -> None:
    """Raises ConfigError unless the observation has the form that its space declares."""
    try:
        for leaf in spec.leaves:
            values = leaf.read(observation, batch)
            if leaf.sizes:
                leaf.check(values)
    except BadValueError as error:
        raise breach(env_id, str(error), "Correct the observation or its space.") from None


def note_undeclared(env_id: str, space: Any, observation: Any, name: str = "observation") -> None:
    """Logs each key that an observation has and its space has not."""
    if isinstance(space, gym.spaces.Dict) and isinstance(observation, Mapping):
        for key, value in observation.items():
            if key in space.spaces:
                note_undeclared(env_id, space[key], value, f"{name}[{key!r}]")
            else:
                _log.info(
                    "%s[%r] of %s is not in the observation space, so the agent does not see it",
                    *(name, key, env_id),
                    extra={"fix": "If the task depends on it, add it to the space."},
                )
