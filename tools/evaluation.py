"""`qtroupe eval`: plays a finished run's policy."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..agents.policy.file import read_policy
from ..configs.import_paths import ImportPath, find_user_modules
from ..configs.loading import config_for_playing, load_config
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.fitting import misfit
from ..core.seeds import seed_global_generators
from ..core.spec import EnvSpec
from ..envs.atari import plays_atari
from ..envs.batched import BatchedEnvs
from ..envs.copies import command_copies
from ..envs.opening import open_envs, probe_env
from ..envs.switches import refuse_in_env
from ..evaluation.episodes import Evaluation
from ..evaluation.rounds import finish
from ..evaluation.scoring import play_episodes
from ..launch.trust import Allow, check_playing, named_by_env
from ..processes.own_process import gc_paused
from ..tracking.run_folder import POLICIES, RunFolder
from ..tracking.stored_run import StoredRun
from .baseline import find_baseline, plays_alone, score_function

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

_TRAINING_PARTS = ("actors.exploration", "learner.optimizer")  # which playing never runs


@dataclass(frozen=True)
class PlayRequest:
    """What a command is asked to play. `path` is a run folder or a policy file.

    `source` is a config to use in place of the run's, which a copied file needs.
    """

    path: Path
    episodes: int
    seed: int
    epsilon: float
    workers: int = 0
    overrides: Sequence[str] = ()
    source: str | None = None
    allow: Allow = ()  # modules whose code a run from someone else may call

    @property
    def folder(self) -> RunFolder:
        if not self._names_file:
            return RunFolder(self.path)
        home = self.path.absolute().parent
        in_series = home.name == POLICIES and RunFolder(home.parent).holds_run()
        return RunFolder(home.parent if in_series else self.path.parent)

    @functools.cached_property
    def run(self) -> StoredRun | None:
        """None for a policy file that is played with a config of its own."""
        if self._names_file and self.source:
            return None
        if self.path.is_file() and not self.folder.holds_run():
            raise ConfigError(
                f"{self.folder.path} is no run folder, so nothing says on what to play "
                f"{self.path.name}. Give a preset or a YAML file as --config."
            )
        return StoredRun(self.folder)

    @property
    def file(self) -> Path:
        return self.run.best_file if self.run and not self._names_file else self.path

    @property
    def spec(self) -> EnvSpec:
        return (self.run and self.run.spec) or read_policy(self.file).agent.env

    @property
    def _names_file(self) -> bool:
        return self.path.is_file() or (
            self.path.suffix == ".safetensors" and not self.path.is_dir()
        )

    def read_config(self, plays: bool = True) -> Config:
        """The config whose `env` is what to play: `evaluation.env`, with the overrides on top.

        It raises ConfigError for code that is not trusted: the environment's too, if it `plays`.
        """
        if math.isnan(self.epsilon):
            raise ConfigError("--epsilon: should be between 0 and 1")
        run = self.run
        config = run.config.current if run and not self.source else load_config(self.source or "")
        config = config_for_playing(config, self.overrides)
        if run and not self.source:
            used = _played_parts(config) + (named_by_env(config.env) if plays else [])
            check_playing(run, used, self.allow)
        return config

    def load(self, config: Config) -> "PolicyRunner":
        """Builds the policy. It trusts the classes that the config names, as training did."""
        if (
            config.import_paths
        ):  # else the working directory, maybe a stranger's, stays off the path
            find_user_modules()
        trusted = _played_parts(config)  # only these have been checked
        if self.source:  # which may leave their arguments to defaults
            names = {part.id for part in trusted}
            trusted = [one for one in read_policy(self.file).agent.policy_parts if one.id in names]
        with gc_paused():  # late, so that a wrong folder is named at once
            from ..agents.policy.policy import load_runner

        return load_runner(self.file, trusted=trusted)

    @contextlib.contextmanager
    def opened(
        self, config: Config, width: int, singly: bool = False
    ) -> Iterator[tuple[BatchedEnvs, "PolicyRunner", EnvSpec]]:
        """The environments, the policy, and the environments' own spec."""
        policy = self.load(config)
        given = " ".join(self.overrides)
        refuse_in_env(config.env, {k: one for k, one in config.env.kwargs.items() if k in given})
        spec = probe_env(config.env, self.seed, config.team, policy.agent.env)
        self._check_fit(config, spec, policy.agent.env)
        if self.workers and plays_atari(config.env):
            raise ConfigError("--workers: Atari games are played one after the other, in no pool")
        seed_global_generators(self.seed)
        count = command_copies(config, min(width, self.episodes))
        envs = open_envs(
            config.env, spec, count, True, self.workers, self.seed, config.cluster.timeout, singly
        )
        with contextlib.closing(envs):
            yield envs, policy, spec

    def _check_fit(self, config: Config, spec: EnvSpec, trained: EnvSpec) -> None:
        run = None if self.source or self.overrides else self.run
        if run and not run.config.current.evaluation.env:
            run.check_spec(spec)
        elif problem := misfit(spec, trained):
            raise ConfigError(f"the spaces of {config.env.id} do not fit {self.file}: {problem}")


def evaluate_run(request: PlayRequest, baseline: str | None = None) -> dict[str, Any]:
    """With a `baseline`, that function plays the same episodes too."""
    config, function = request.read_config(), baseline and find_baseline(baseline)
    options, episodes, seed = config.evaluation, request.episodes, request.seed
    rival, alone = None, bool(function and plays_alone(function))
    if function:  # on environments of its own, in case that they remember earlier episodes
        with request.opened(config, 1 if alone else options.envs, alone) as (envs, _, spec):
            rival = score_function(function, config, envs, spec, episodes, seed)
    with request.opened(config, options.envs, alone) as (envs, policy, _):
        wanted = config.figure_names
        played = finish(
            play_episodes(
                envs, policy, episodes, seed, request.epsilon, options.max_steps, wanted=wanted
            )
        )
    report = _describe(played) | {
        "episodes": episodes,
        "seed": seed,
        "epsilon": request.epsilon,
        "policy": str(request.file),
    }
    if rival:
        lead = played.returns - rival.returns
        compared = {"lead": float(lead.mean()), "lead_standard_error": played.standard_error(lead)}
        report["baseline"] = {"function": baseline} | _describe(rival) | compared
    return report


def _describe(played: Evaluation) -> dict[str, Any]:
    return summarise(played) | {
        "returns": played.returns.tolist(),
        "lengths": played.lengths.tolist(),
        "in_order": played.in_order,
        "cut_episodes": int(played.cut.sum()),
        "info": played.mean_info,
        "info_episodes": {name: int(np.isfinite(one).sum()) for name, one in played.info.items()},
    }


def summarise(played: Evaluation) -> dict[str, Any]:
    """The statistics of the returns, and the share of games with each known outcome."""
    return {
        "mean_return": played.mean_return,
        "std_return": float((played.returns - played.returns[0]).std()),  # exactly 0 if all equal
        "standard_error": played.standard_error(),
        "distinct_episodes": played.distinct,
    } | {f"{name}_share": float(one.mean()) for name, one in played.outcomes.items()}


def _played_parts(config: Config) -> list[ImportPath]:
    """The user's classes in an agent that plays."""
    return [one for key, one in config.agent_import_paths if key not in _TRAINING_PARTS]
