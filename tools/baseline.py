"""Scores a user's function, such as a rule of thumb, on the episodes that a policy gets."""

import contextlib

from ..actors.evaluation.episodes import Scores, join_scores
from ..actors.evaluation.function_policy import FunctionPolicy
from ..actors.evaluation.recording import PolicyLoop
from ..actors.evaluation.rounds import episode_limit, finish, rounds_of
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError
from ..core.import_paths import ImportPath, is_import_path
from ..core.spec import EnvSpec
from ..envs.batched import BatchedEnvs
from ..envs.opening import open_envs, probe_env
from ..launch.user_modules import find_user_modules

_KEY = "--baseline"


def find_baseline(name: str) -> ImportPath:
    """Imports it now, so that a wrong name is refused before anything is played."""
    if not is_import_path(name):
        raise ConfigError(f"{_KEY}: {name!r} should name a function, as in my_module:my_rule")
    find_user_modules()
    (path := ImportPath(name)).bind(_KEY)
    return path


def score_function(
    path: ImportPath,
    config: Config,
    envs: BatchedEnvs,
    spec: EnvSpec,
    episodes: int,
    seed: int,
    time_limit: int | None = None,
) -> Scores:
    policy, wanted = FunctionPolicy(_KEY, path, envs, spec), config.figure_names
    limit = episode_limit(envs, config.evaluation.max_steps, time_limit)
    rounds = [
        finish(PolicyLoop(envs, spec, policy, starts, limit, wanted).play())
        for starts in rounds_of(episodes, envs.count, seed)
    ]
    return join_scores(rounds, wanted)


def score_as_in_run(path: ImportPath, config: Config) -> Scores:
    """On the very episodes of the run's own evaluations."""
    env, options, seed = (
        config.evaluation_env,
        config.evaluation,
        seeds.evaluation_seed(config.seed),
    )
    spec = probe_env(env, seed, config.team)
    seeds.seed_global_generators(seed)
    count = min(options.envs, options.episodes)
    with contextlib.closing(open_envs(env, spec, count, scoring=True)) as envs:
        return score_function(path, config, envs, spec, options.episodes, seed, options.time_limit)
