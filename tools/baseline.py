"""Scores a user's function, such as a rule of thumb, on the episodes that a policy gets."""

import contextlib

from ..configs.import_paths import ImportPath, find, find_user_modules, is_import_path
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError
from ..core.spec import EnvSpec
from ..envs.batched import BatchedEnvs
from ..envs.opening import open_envs, probe_env
from ..evaluation.dealer import Dealer
from ..evaluation.episodes import Evaluation
from ..evaluation.function_policy import FunctionPolicy
from ..evaluation.recording import PolicyLoop
from ..evaluation.rounds import EpisodeStarts, episode_limit, finish
from .remembering import may_remember

_KEY = "--baseline"


def find_baseline(name: str) -> ImportPath:
    """Imports it now, so that a wrong name is refused before anything is played."""
    if not is_import_path(name):
        raise ConfigError(f"{_KEY}: {name!r} should name a function, as in my_module:my_rule")
    find_user_modules()
    (path := ImportPath(name)).bind(_KEY)
    return path


def plays_alone(path: ImportPath) -> bool:
    """Whether the function must get one episode after the other, as in a plain loop."""
    return may_remember(find(path.id, _KEY))


def score_function(
    path: ImportPath,
    config: Config,
    envs: BatchedEnvs,
    spec: EnvSpec,
    episodes: int,
    seed: int,
    time_limit: int | None = None,
) -> Evaluation:
    limit, wanted = (
        episode_limit(envs, config.evaluation.max_steps, time_limit),
        config.figure_names,
    )

    def open_loop(envs: BatchedEnvs, starts: EpisodeStarts) -> PolicyLoop:
        return PolicyLoop(envs, spec, FunctionPolicy(_KEY, path, envs, spec), starts, limit, wanted)

    return finish(Dealer(envs).play(episodes, seed, open_loop, wanted))


def score_as_in_run(path: ImportPath, config: Config) -> Evaluation:
    """On the seeds of the run's own evaluations."""
    env, options, seed = (
        config.evaluation_env,
        config.evaluation,
        seeds.evaluation_seed(config.seed),
    )
    spec = probe_env(env, seed, config.team)
    seeds.seed_global_generators(seed)
    alone = plays_alone(path)
    count = 1 if alone else min(options.envs, options.episodes)
    with contextlib.closing(open_envs(env, spec, count, scoring=True, singly=alone)) as envs:
        return score_function(path, config, envs, spec, options.episodes, seed, options.time_limit)
