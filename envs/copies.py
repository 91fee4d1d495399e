"""An environment's copies: that each is an object of its own, how many may be open, and indices."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym

from ..configs.env import EnvConfig
from ..configs.schema import Config
from ..core.errors import ConfigError

CLOSE_ADVICE = "Its close() must release the simulator, and no other program may hold that."
_ONLY_ONE = "If only one copy can exist, set env.single_copy=true."
_GENERATIONS = 8  # ranges of indices that a slot's processes take in turn, so that ports stay low


def copy_config(config: EnvConfig, index: int) -> EnvConfig:
    """The config of one copy, with its index among the constructor's arguments if it wants one."""
    if (name := config.index_kwarg) is None:
        return config
    kwargs = config.kwargs | {name: config.kwargs.get(name, 0) + index}
    return config.model_copy(update={"kwargs": kwargs})


def first_index(config: Config, role: str, slot: int, generation: int) -> int:
    """The index of the first copy of an actor or the evaluator.

    The `evaluation.envs` lowest are left to the coordinator and to commands such as `eval`.
    `generation` counts the slot's earlier processes that may still be alive.
    """
    scoring, actors = config.evaluation.envs, config.actors
    start = scoring + generation % _GENERATIONS * (scoring + actors.count * actors.envs)
    return start if role == "evaluator" else start + scoring + slot * actors.envs


def command_copies(config: Config, wanted: int) -> int:
    """How many of the copies that it wants a command such as `eval` may open."""
    return min(wanted, config.evaluation.envs) if config.env.limits_copies else wanted


_holders: "weakref.WeakValueDictionary[int, Copies]" = weakref.WeakValueDictionary()  # by id


class Copies(list[gym.Env]):
    """Open environments. It refuses one that is open in this process already, in any wrappers."""

    def __init__(self, env_id: str, makers: Iterable[Callable[[], gym.Env]]) -> None:
        """Makes each copy. If one fails, those before it are closed, so that no lock is left."""
        with contextlib.ExitStack() as cleanup:
            for make in makers:
                self.append(cleanup.enter_context(contextlib.closing(make())))
                if id(core := innermost(self[-1])) in _holders:
                    raise ConfigError(
                        f"env.id: two copies in {env_id} are one and the same "
                        f"{type(core).__name__} object, so each would step and reset the other. "
                        f"Build a new environment at each call of the function. {_ONLY_ONE}"
                    )
                _holders[id(core)] = self
                cleanup.callback(lambda held: _holders.pop(id(held), None), core)
            self.close = cleanup.pop_all().close


def innermost(env: Any, *outer: int) -> Any:
    """The environment inside all wrappers, those of games and the user's own adapters too."""
    for name in ("env", "_env", "aec_env"):
        inner = getattr(env, "__dict__", {}).get(name)
        # Not a simulator that is a pure function, which copies may well share.
        is_env = isinstance(inner, gym.Env) or hasattr(inner, "possible_agents")
        if is_env and id(inner) not in outer:
            return innermost(inner, id(env), *outer)
    return env


def copies_advice(config: EnvConfig) -> str:
    """The settings to try if a copy does not start, although the first one did."""
    if config.limits_copies:
        return CLOSE_ADVICE if config.single_copy else _ONLY_ONE
    return (
        f"{_ONLY_ONE} If each needs its own port or folder, set env.index_kwarg to the argument "
        "that should get its index."
    )
