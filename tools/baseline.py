"""Scores a user's function, such as a rule of thumb, on the episodes that a policy gets."""

import contextlib
import dis
import functools
import inspect
import numbers
import types
from typing import Any

from ..configs.import_paths import ImportPath, find, find_user_modules, is_import_path
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError
from ..core.spec import EnvSpec
from ..envs.opening import open_envs, probe_env
from ..evaluation.players import FunctionPlayer
from ..evaluation.rounds import Round, finish
from ..evaluation.scoring import Dealer, Evaluation

_KEY = "--baseline"
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_CONSTANT = type(None) | numbers.Number | str | bytes | frozenset | range
_CODE = type | types.ModuleType | types.BuiltinFunctionType


class Baseline:
    """The function of this name. It is imported now, so a wrong name is refused before any play."""

    def __init__(self, name: str) -> None:
        if not is_import_path(name):
            raise ConfigError(f"{_KEY}: {name!r} should name a function, as in my_module:my_rule")
        find_user_modules()
        self.path = ImportPath(name)
        self.path.bind(_KEY)
        # Whether it must get one episode after the other, as in a plain loop.
        self.plays_alone = _may_remember(find(name, _KEY))

    def seat(self, spec: EnvSpec, round_: Round) -> FunctionPlayer:
        return FunctionPlayer(round_, _KEY, self.path, spec)

    def score_as_in_run(self, config: Config) -> Evaluation:
        """Plays the seeds of the run's own evaluations."""
        env, options, alone = config.evaluation_env, config.evaluation, self.plays_alone
        spec = probe_env(env, seed := seeds.evaluation_seed(config.seed), config.team)
        seeds.seed_global_generators(seed)
        count, seat = min(options.envs, options.episodes), functools.partial(self.seat, spec)
        envs = open_envs(env, spec, 1 if alone else count, scoring=True, singly=alone)
        with contextlib.closing(envs):
            dealer = Dealer(envs, seat, options.max_steps, options.time_limit)
            return finish(dealer.score(options.episodes, seed, config.figure_names))


def _may_remember(thing: Any, seen: frozenset[Any] = frozenset()) -> bool:
    """Whether it may remember earlier calls, as a PID controller does. A function cannot if it
    assigns only to its own variables, and reaches nothing mutable."""
    if isinstance(thing, tuple):
        return any(_may_remember(one, seen) for one in thing)
    if not isinstance(thing, types.FunctionType):
        return not isinstance(thing, _CONSTANT | _CODE)
    if thing in seen:
        return False
    for one in dis.get_instructions(thing):
        if one.opname in _STORES and one.argval not in thing.__code__.co_cellvars:
            return True
    outer = inspect.getclosurevars(thing)
    reached = outer.globals, outer.nonlocals, thing.__kwdefaults__ or {}, vars(thing)
    values = (*(one for many in reached for one in many.values()), thing.__defaults__)
    return _may_remember(values, seen | {thing})
