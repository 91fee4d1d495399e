"""`qtroupe eval`: plays a run's policy, or each of a sweep's. The other commands that play a
stored run open it as this one does, through a `PlayRequest`."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..agents.policy.file import read_policy
from ..configs.env import EnvConfig
from ..configs.import_paths import find_user_modules
from ..configs.loading import Source, config_for_playing, load_config
from ..configs.schema import Config
from ..configs.self_play import function_paths
from ..configs.sets import set_configs
from ..core.errors import ConfigError
from ..core.figures import NASH_CONV, as_columns
from ..core.fitting import misfit
from ..core.readable import aligned, caveats, readable, with_error
from ..core.seeds import seed_global_generators
from ..core.spec import EnvSpec
from ..envs.atari import plays_atari
from ..envs.batched import BatchedEnvs
from ..envs.copies import command_copies
from ..envs.multiagent.tables import Tables
from ..envs.opening import open_envs, probe_env
from ..envs.probing import refuse_in_env
from ..evaluation.contestants import enter_agent
from ..evaluation.lineups import LOST, WON, line_up
from ..evaluation.players import AgentPlayer
from ..evaluation.referee import Referee
from ..evaluation.rounds import Player, Round, finish
from ..evaluation.scoring import Dealer, Evaluation
from ..launch.trust import Allow, check_playing, named_by_env
from ..processes.own_process import gc_paused
from ..tracking.run_folder import OPPONENTS, POLICIES, RunFolder
from ..tracking.stored_run import StoredRun
from .baseline import Baseline
from .report.groups import group_runs
from .report.runs import read_runs

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

Report = dict[str, Any]  # a command's result, as `--json` prints it


@dataclasses.dataclass(frozen=True)
class PlayRequest:
    """What a command is asked to play. `path` is a run folder or a policy file.

    `source` is a config to use in place of the run's, which a copied file needs.
    """

    path: Path
    episodes: int = 0  # none for a command that needs only the policy
    seed: int = 0
    epsilon: float = 0.0
    workers: int = 0
    overrides: Sequence[str] = ()
    source: Source | None = None
    allow: Allow = ()  # modules whose code a run from someone else may call

    @functools.cached_property
    def run(self) -> StoredRun | None:
        """None for a policy file that is played with a config of its own."""
        if not self._names_file:
            return StoredRun(RunFolder(self.path))
        if self.source:
            return None
        if self.is_copy:
            raise ConfigError(
                f"{self.path.parent} is no run folder, so nothing says on what to play "
                f"{self.path.name}. Give a preset or a YAML file as --config."
            )
        return StoredRun(self._folder_of_file)

    @property
    def is_copy(self) -> bool:
        """Whether `path` is a policy file outside any run."""
        return self.path.is_file() and not self._folder_of_file.holds_run()

    @property
    def _folder_of_file(self) -> RunFolder:
        folder, above = RunFolder(self.path.parent), RunFolder(self.path.parent.parent)
        return above if folder.path.name == POLICIES and above.holds_run() else folder

    @property
    def home(self) -> Path:
        """The run's folder, or else the policy file's."""
        return self.run.folder.path if self.run else self.path.absolute().parent

    @property
    def file(self) -> Path:
        return self.run.best_file if self.run and not self._names_file else self.path

    @property
    def options(self) -> Report:
        return {"episodes": self.episodes, "seed": self.seed, "epsilon": self.epsilon}

    @property
    def _names_file(self) -> bool:
        return self.path.is_file() if self.path.exists() else self.path.suffix == ".safetensors"

    @functools.cached_property
    def config(self) -> Config:
        """The config whose `env` is what to play: `evaluation.env`, with the overrides on top.

        It raises ConfigError for code that is not trusted: the environment's too, if any is played.
        """
        if math.isnan(self.epsilon):
            raise ConfigError("--epsilon: should be between 0 and 1")
        if self.source or not self.run:
            config = self._with_sets(load_config(self.source or ""))
            return config_for_playing(config, self.overrides)
        config = config_for_playing(self.run.config.current, self.overrides)
        met = [*named_by_env(config.env), *function_paths(config.evaluation.opponents)]
        used = config.played_parts + (met if self.episodes else [])
        check_playing(self.run, used, self.allow)
        return config

    def _with_sets(self, config: Config) -> Config:
        """The config with the policy's `env.sets`, unless it has its own."""
        with contextlib.suppress(ConfigError):  # told later, by whoever needs the policy
            if not config.env.sets and (sets := set_configs(read_policy(self.file).agent.env)):
                return config.replacing({"env.sets": sets})
        return config

    @functools.cached_property
    def policy(self) -> "PolicyRunner":
        """The loaded policy. It trusts the classes that the config names, as training did."""
        allowed = [self.allow] if isinstance(self.allow, str) else self.allow
        allowed = allowed if self.source else ()  # a run's config has all that its policy needs
        if self.config.import_paths or allowed:  # else no stranger's working directory is searched
            find_user_modules()
        trusted = self.config.played_parts  # only these have been checked
        if self.source:  # which may leave their arguments to defaults
            names = {part.id for part in trusted}
            trusted = [one for one in read_policy(self.file).agent.policy_parts if one.id in names]
        with gc_paused():  # late, so that a wrong folder is named at once
            from ..agents.policy.policy import load_runner

        return load_runner(self.file, allowed, trusted)

    def probe(self, env: EnvConfig | None = None) -> EnvSpec:
        """The spec of the config's environment, or of `env`. It must fit the policy."""
        env, trained = env or self.config.env, self.policy.agent.env
        given = " ".join(self.overrides)
        refuse_in_env(env, {key: one for key, one in env.kwargs.items() if key in given})
        spec = probe_env(env, self.seed, self.config.team, trained)
        run = None if self.source or self.overrides else self.run
        if run and not run.config.current.evaluation.env:
            run.check_spec(spec)
        elif problem := misfit(spec, trained):
            raise ConfigError(f"the spaces of {env.id} do not fit {self.file}: {problem}")
        return spec

    def open(
        self, spec: EnvSpec, width: int, singly: bool = False, env: EnvConfig | None = None
    ) -> contextlib.closing[BatchedEnvs]:
        """Opens up to `width` copies of the config's environment, or of `env`."""
        if self.workers and plays_atari(self.config.env):
            raise ConfigError("--workers: Atari games are played one after the other, in no pool")
        seed_global_generators(self.seed)
        count = command_copies(self.config, min(width, self.episodes))
        pool = self.workers, self.seed, self.config.cluster.timeout
        envs = open_envs(env or self.config.env, spec, count, True, *pool, singly)
        return contextlib.closing(envs)

    def seat(self, round_: Round) -> Player:
        """The policy in every seat."""
        if isinstance(tables := round_.envs, Tables) and (sides := self.policy.agent.env.sides):
            entries = [enter_agent(self.policy, tables)]
            return line_up(round_, tables.spec, sides.of_seat, entries, epsilon=self.epsilon)
        return AgentPlayer(round_, self.policy, self.epsilon)

    def score(
        self, envs: BatchedEnvs, seat: Callable[[Round], Player], repeatable: bool = True
    ) -> Evaluation:
        """Plays the episodes. The arguments are those of a `Dealer`."""
        dealer = Dealer(envs, seat, self.config.evaluation.max_steps, repeatable=repeatable)
        return finish(dealer.score(self.episodes, self.seed, self.config.figure_names))

    def judge(self, envs: BatchedEnvs) -> Evaluation:
        """The policy's score. In a game with sides, that is against `evaluation.opponents`.

        Under the run's config, an opponent's policy file is the run's own copy, if it has one.
        """
        if not isinstance(envs, Tables):
            return self.score(envs, self.seat, not self.epsilon)
        limits = self.config.evaluation.max_steps, None
        kept = self.run.origin(OPPONENTS) if self.run and not self.source else None
        files = kept.arrays if kept else None
        referee = Referee(self.config, envs, self.policy, self.epsilon, limits, files=files)
        return finish(referee.score(self.episodes, self.seed, self.config.figure_names))


def evaluate_run(request: PlayRequest, baseline: str | None = None) -> Report:
    """Scores the policy. With a `baseline`, that function plays the same episodes too."""
    width, function = request.config.evaluation.envs, baseline and Baseline(baseline)
    spec, rival, alone = request.probe(), None, bool(function and function.plays_alone)
    if function and spec.sides:
        raise ConfigError(
            f"--baseline: in a game with sides, score against it with evaluation.opponents="
            f"[{baseline}], or play both with `qtroupe match`"
        )
    if function:  # on environments of its own, in case that they remember earlier episodes
        with request.open(spec, 1 if alone else width, alone) as envs:
            rival = request.score(envs, functools.partial(function.seat, spec))
    with request.open(spec, width, alone) as envs:
        played = request.judge(envs)
    report = _describe(played) | request.options | {"policy": str(request.file)}
    if spec.sides and spec.sides.count > 1:
        report |= {
            "sides": spec.sides.count,
            "opponents": list(request.config.evaluation.opponents),
        }
        report |= {NASH_CONV: played.mean_info[NASH_CONV]} if NASH_CONV in played.info else {}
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


def format_evaluation(report: Report) -> str:
    mean, episodes = with_error(report["mean_return"], report["standard_error"]), report["episodes"]
    text = f"mean return {mean} over {episodes} episodes (std {readable(report['std_return'], 3)})"
    if opponents := report.get("opponents"):
        text += f", against {', '.join(opponents)}"
    if shares := [key for key in report if key.endswith("_share")]:
        *first, last = (f"{report[key]:.1%} {key.partition('_')[0]}" for key in shares)
        text += ", " + " and ".join(filter(None, [", ".join(first), last]))
    lines, sides = [text, *_caveats(report)], {"policy": report}
    if NASH_CONV in report:
        lines.insert(0, f"NashConv {readable(report[NASH_CONV])} (exact, and 0 at an equilibrium)")
    if rival := report.get("baseline"):
        sides["baseline"], lead = rival, rival["lead"]
        gap = with_error(abs(lead), rival["lead_standard_error"])
        verdict = f"leads by {gap}" if lead > 0 else f"trails by {gap}" if lead else "ties with it"
        lines.append(
            f"{rival['function']} has {readable(rival['mean_return'])} on the same episodes, so "
            f"the policy {verdict}"
        )

    def cell(side: dict[str, Any], name: str) -> str:
        count = side["info_episodes"].get(name)
        some = f" (in {count} episodes)" * (count != report["episodes"])
        return f"{readable(side['info'][name])}{some}" if count else "-"

    told = (WON, LOST, NASH_CONV) if opponents else ()
    given = dict.fromkeys(name for side in sides.values() for name in side["info"])
    if names := [name for name in given if name not in told]:
        rows = [[name, *(cell(side, name) for side in sides.values())] for name in names]
        lines += aligned([["info", *sides], *rows])
    return "\n".join(lines)


def _caveats(report: Report) -> list[str]:
    seatings = report.get("sides", 0) * len(report.get("opponents", ()))
    found = caveats(report["episodes"], report["distinct_episodes"], report["in_order"], seatings)
    return [text for _, text in found]


def holds_sweep(path: Path) -> bool:
    """Whether the path is a folder of runs, and no run itself."""
    folder = RunFolder(path)
    return folder.path.is_dir() and not folder.holds_run() and bool(folder.runs_inside())


def evaluate_sweep(request: PlayRequest, baseline: str | None = None) -> Report:
    """Plays each run in the folder as `evaluate_run` does, so all get the same episodes.

    Runs that failed or have no policy yet are `left_out`, with the reason.
    """
    runs, groups, left_out = [], [], {}
    for group in group_runs(read_runs([request.path])):
        played = []
        for run in group.runs:
            if run.failed:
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
        groups += [_describe_group(played)] if played else []
    if not runs:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
        raise ConfigError(f"no run in {request.path} can be played: {reasons}")
    return request.options | {"runs": runs, "groups": groups, "left_out": left_out}


def _describe_group(played: Sequence[Report]) -> Report:
    info = as_columns([one["info"] for one in played])
    report: Report = {"group": played[0]["group"], "runs": [one["run"] for one in played]}
    report["mean_return"], report["standard_error"] = _over_seeds(played, "mean_return")
    report["info"] = {name: float(np.nanmean(means)) for name, means in info.items()}
    if rivals := [one["baseline"] for one in played if "baseline" in one]:
        rival = report["baseline"] = {"function": rivals[0]["function"]}
        rival["mean_return"], _ = _over_seeds(rivals, "mean_return")
        rival["lead"], rival["lead_standard_error"] = _over_seeds(rivals, "lead")
    return report


def _over_seeds(runs: Sequence[Report], key: str) -> tuple[float, float | None]:
    """The mean of one figure and its standard error, which one run cannot give."""
    values = [run[key] for run in runs]
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return statistics.fmean(values), error


def format_sweep(report: Report) -> str:
    runs, groups, episodes = report["runs"], report["groups"], report["episodes"]
    names = list(dict.fromkeys(name for run in runs for name in run["info"]))
    rival = runs[0].get("baseline")
    leading = [NASH_CONV] * any(NASH_CONV in run for run in runs)
    names = [name for name in names if name not in leading]
    heads = [*leading, "mean return", *(["baseline", "lead"] if rival else []), *names]

    def figures(one: Report, names: list[str]) -> list[str]:
        return [readable(one["info"][name]) if name in one["info"] else "-" for name in names]

    def scores(one: Report) -> list[str]:
        cells = [*figures(one, leading), with_error(one["mean_return"], one["standard_error"])]
        if other := one.get("baseline"):
            lead = with_error(other["lead"], other["lead_standard_error"])
            cells += [readable(other["mean_return"]), lead]
        return cells + figures(one, names)

    by_run = [[run["run"], *scores(run)] for run in runs]
    by_group = [[one["group"], str(len(one["runs"])), *scores(one)] for one in groups]
    lines = [
        *aligned([["run", *heads], *by_run]),
        "",
        *aligned([["group", "runs", *heads], *by_group]),
        "",
        f"Each run's best policy played {episodes:,} episodes. ± is the standard error: "
        "a run's over its episodes, and a group's over its runs.",
    ]
    met = {run["run"]: ", ".join(run["opponents"]) for run in runs if "opponents" in run}
    if len(met) == len(runs) and len({*met.values()}) == 1:
        lines.append(f"Returns are against {met[runs[0]['run']]}.")
    else:
        lines += [f"{name}: its return is against {others}" for name, others in met.items()]
    lines += [f"The baseline is {rival['function']}."] if rival else []
    for run in runs:
        lines += [f"{run['run']}: {text}" for text in _caveats(run)]
        if cut := run["cut_episodes"]:
            lines.append(f"{run['run']}: cut {cut:,} that did not end (evaluation.max_steps)")
    lines += [f"{name} is left out: {reason}" for name, reason in report["left_out"].items()]
    return "\n".join(lines)
