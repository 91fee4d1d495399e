"""`qtroupe eval`: plays a run's policy, or each of a sweep's. The other commands that play a
stored run open it as this one does, through a `PlayRequest`."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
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
from ..envs.probing import refuse_in_env
from ..evaluation.rounds import finish
from ..evaluation.scoring import Evaluation, play_episodes
from ..launch.trust import Allow, check_playing, named_by_env
from ..processes.own_process import gc_paused
from ..tracking.run_folder import POLICIES, RunFolder
from ..tracking.stored_run import StoredRun
from .baseline import find_baseline, plays_alone, score_function
from .report.curves import Group, group_runs, read_runs

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

Report = dict[str, Any]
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
        if config.import_paths:  # else the working directory, maybe a stranger's, is not searched
            find_user_modules()
        trusted = _played_parts(config)  # only these have been checked
        if self.source:  # which may leave their arguments to defaults
            names = {part.id for part in trusted}
            trusted = [one for one in read_policy(self.file).agent.policy_parts if one.id in names]
        with gc_paused():  # late, so that a wrong folder is named at once
            from ..agents.policy.policy import load_runner

        return load_runner(self.file, trusted=trusted)

    def probe(self, config: Config, trained: EnvSpec) -> EnvSpec:
        """The environment's spec. It raises ConfigError unless that fits the `trained` one."""
        given = " ".join(self.overrides)
        refuse_in_env(config.env, {k: one for k, one in config.env.kwargs.items() if k in given})
        spec = probe_env(config.env, self.seed, config.team, trained)
        run = None if self.source or self.overrides else self.run
        if run and not run.config.current.evaluation.env:
            run.check_spec(spec)
        elif problem := misfit(spec, trained):
            raise ConfigError(f"the spaces of {config.env.id} do not fit {self.file}: {problem}")
        return spec

    def open(
        self, config: Config, spec: EnvSpec, width: int, singly: bool = False
    ) -> contextlib.closing[BatchedEnvs]:
        """Opens up to `width` copies of the environment."""
        if self.workers and plays_atari(config.env):
            raise ConfigError("--workers: Atari games are played one after the other, in no pool")
        seed_global_generators(self.seed)
        count = command_copies(config, min(width, self.episodes))
        pool = self.workers, self.seed, config.cluster.timeout
        return contextlib.closing(open_envs(config.env, spec, count, True, *pool, singly))

    def score(
        self,
        config: Config,
        envs: BatchedEnvs,
        policy: "PolicyRunner",
        partner: "PolicyRunner | None" = None,
    ) -> Evaluation:
        asked = self.episodes, self.seed, self.epsilon, config.evaluation.max_steps
        return finish(play_episodes(envs, policy, *asked, partner, config.figure_names))


def evaluate_run(request: PlayRequest, baseline: str | None = None) -> Report:
    """Scores the policy. With a `baseline`, that function plays the same episodes too."""
    config, function = request.read_config(), baseline and find_baseline(baseline)
    width, episodes, seed = config.evaluation.envs, request.episodes, request.seed
    policy = request.load(config)
    spec = request.probe(config, policy.agent.env)
    rival, alone = None, bool(function and plays_alone(function))
    if function:  # on environments of its own, in case that they remember earlier episodes
        with request.open(config, spec, 1 if alone else width, alone) as envs:
            rival = score_function(function, config, envs, spec, episodes, seed)
    with request.open(config, spec, width, alone) as envs:
        played = request.score(config, envs, policy)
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


def _describe(played: Evaluation) -> Report:
    return summarise(played) | {
        "returns": played.returns.tolist(),
        "lengths": played.lengths.tolist(),
        "in_order": played.in_order,
        "cut_episodes": int(played.cut.sum()),
        "info": played.mean_info,
        "info_episodes": {name: int(np.isfinite(one).sum()) for name, one in played.info.items()},
    }


def summarise(played: Evaluation) -> Report:
    """The statistics of the returns, and the share of games with each known outcome."""
    return {
        "mean_return": played.mean_return,
        "std_return": float((played.returns - played.returns[0]).std()),  # exactly 0 if all equal
        "standard_error": played.standard_error(),
        "distinct_episodes": played.distinct,
    } | {f"{name}_share": float(one.mean()) for name, one in played.outcomes.items()}


def holds_sweep(path: Path) -> bool:
    """Whether the path is a folder of runs, and no run itself."""
    folder = RunFolder(path)
    if not folder.path.is_dir() or folder.holds_run():
        return False
    return any(RunFolder(one).holds_run() for one in folder.path.glob("*/"))


def evaluate_sweep(request: PlayRequest, baseline: str | None = None) -> Report:
    """Plays each run in the folder as `evaluate_run` does, so all get the same episodes.

    Runs that failed or have no policy yet are `left_out`, with the reason.
    """
    runs, groups, left_out = [], [], {}
    for group in group_runs(read_runs([request.path])):
        played = []
        for run in group.runs:
            if run.summary.get("error"):
                left_out[run.name] = "it failed"
            elif not run.stored.policies:
                left_out[run.name] = "it has no policy"
            else:
                own = dataclasses.replace(request, path=run.stored.folder.path)
                place = {"run": run.name, "group": group.label, "training_seed": run.config.seed}
                try:
                    played.append(place | evaluate_run(own, baseline))
                except ConfigError as error:
                    raise ConfigError(f"{run.name}: {error}") from None
        runs += played
        groups += [_describe_group(group, played)] if played else []
    if not runs:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
        raise ConfigError(f"no run in {request.path} can be played: {reasons}")
    options = {"episodes": request.episodes, "seed": request.seed, "epsilon": request.epsilon}
    return options | {"runs": runs, "groups": groups, "left_out": left_out}


def _describe_group(group: Group, played: Sequence[Report]) -> Report:
    mean, error = _over_seeds([one["mean_return"] for one in played])
    names = dict.fromkeys(name for one in played for name in one["info"])
    report = {
        "group": group.label,
        "runs": [one["run"] for one in played],
        "mean_return": mean,
        "standard_error": error,
        "info": {
            name: statistics.fmean(one["info"][name] for one in played if name in one["info"])
            for name in names
        },
    }
    if rivals := [one["baseline"] for one in played if "baseline" in one]:
        lead, lead_error = _over_seeds([one["lead"] for one in rivals])
        report["baseline"] = {
            "function": rivals[0]["function"],
            "mean_return": statistics.fmean(one["mean_return"] for one in rivals),
            "lead": lead,
            "lead_standard_error": lead_error,
        }
    return report


def _over_seeds(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean and its standard error, which one run cannot give."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return statistics.fmean(values), error


def _played_parts(config: Config) -> list[ImportPath]:
    """The user's classes in an agent that plays."""
    return [one for key, one in config.agent_import_paths if key not in _TRAINING_PARTS]
