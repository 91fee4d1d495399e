"""An environment's copies: that each is an object of its own, how many may be open, and indices."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym

from ..configs.schema import Config, EnvConfig
from ..core.errors import ConfigError, RunError

CLOSE_ADVICE = "Its close() must release the simulator, and no other program may hold that."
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
        self._id, self._cores = env_id, []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.release)
            for make in makers:
                self._add(on_failure.enter_context(contextlib.closing(make())))
            on_failure.pop_all()

    def _add(self, env: gym.Env) -> None:
        core = innermost(env)
        if id(core) in _holders:
            raise ConfigError(
                f"env.id: two copies in {self._id} are one and the same {type(core).__name__} "
                "object, so each would step and reset the other. Build a new environment at each "
                "call of the function. If only one can exist, set env.single_copy=true."
            )
        _holders[id(core)] = self
        self._cores.append(core)
        self.append(env)

    def release(self) -> None:
        """Lets others use the environments, which have been closed."""
        while self._cores:
            del _holders[id(self._cores.pop())]


def innermost(env: Any) -> Any:
    """The environment inside all wrappers, those of games and the user's own adapters too."""
    seen = [env]
    while True:
        own = getattr(seen[-1], "__dict__", {})
        inner = [own.get(name) for name in ("env", "_env", "aec_env")]
        # Not a simulator that is a pure function, which copies may well share.
        inner = [
            one for one in inner if isinstance(one, gym.Env) or hasattr(one, "possible_agents")
        ]
        inner = [one for one in inner if id(one) not in map(id, seen)]
        if not inner:
            return seen[-1]
        seen.append(inner[0])


def copies_advice(config: EnvConfig) -> str:
    """The settings to try if a copy does not start, although the first one did."""
    if config.single_copy:
        return CLOSE_ADVICE
    advice = "If only one copy can exist, set env.single_copy=true."
    if config.index_kwarg:
        return advice
    return (
        f"{advice} If each needs its own port or folder, set env.index_kwarg to the argument that "
        "should get its index."
    )


@contextlib.contextmanager
def advising_on_copies(config: EnvConfig) -> Iterator[None]:
    """Adds `copies_advice` to an environment's error, in a block that starts a role's copies."""
    try:
        yield
    except RunError as error:
        error.args = (f"{error}\nAn earlier copy did start. {copies_advice(config)}",)
        raise
