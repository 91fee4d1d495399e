"""`qtroupe profile`: runs briefly, says where each role's time goes, and what would speed it up."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source, load_config
from ..configs.run import StopConfig
from ..configs.schema import Config
from ..configs.self_play import kind_of
from ..coordinator.coordinator import Coordinator
from ..coordinator.status import bottleneck_from_waits, share_ahead, takes_turns
from ..core.errors import ConfigError, RunError
from ..launch.plan import make_plan
from ..launch.preflight.memory import check_fits, run_bytes
from ..launch.preflight.preflight import preflight
from ..launch.supervisor import Supervisor
from ..processes.machine import usable_cpus
from ..processes.stopwatch import PREFIX, WAITING
from ..roles.place import Plan
from ..tracking.run_folder import RunFolder
from ..tracking.warm_start import load_new_config

_SETTLE_SECONDS = 2.0  # from the first update, in which kernels are built and queues fill
_LEAST_UPDATES = 3
_NOTABLE = 0.2  # of a role's time
_SATURATED = 0.8
_SLOW_STEP_SECONDS = 50e-6  # well above what a pool adds to a step
_SHORT_UPDATE_SECONDS = 0.003  # mostly the cost of calls, whatever the batch
_RATIO_REASONS = {
    "learner": "the actors would wait less, and each step be trained on less",
    "actors": "the learner would wait less, and train on each step more",
}

Reading = dict[str, tuple[str, dict[str, float]]]  # by incarnation: its role and its counters
Advice = Iterator[tuple[str, str]]  # a `key=value` for the command line, and its reason


class RoleProfile(NamedTuple):
    processes: int
    threads: int
    cpus: float  # that all of its processes keep busy
    time: dict[str, float]  # shares of a process's time

    @property
    def busy(self) -> float:
        return max(1 - self.time[WAITING], 0.01)


class Profile(NamedTuple):
    cpus: int
    env_steps_per_second: float
    updates_per_second: float
    roles: dict[str, RoleProfile]
    learner_ahead: float = 0  # the share of the updates that go beyond `replay.ratio`

    @property
    def learner_needed(self) -> float:
        """The share of the learner's time that `replay.ratio` asks for."""
        return max(self.roles["learner"].busy * (1 - self.learner_ahead), 0.01)

    @property
    def idle_cpus(self) -> int:
        """A CPU that is a quarter used still counts."""
        return int(self.cpus - sum(role.cpus for role in self.roles.values()) + 0.25)


class _Watcher:
    """Reads the roles' counters twice: once training has settled, and `seconds` later."""

    def __init__(self, seconds: float) -> None:
        self.measured: Profile | None = None
        self._first: Reading = {}
        self._seconds, self._due_at, self._enough = seconds, 0.0, 0.0

    def __call__(self, coordinator: Coordinator) -> bool:
        now, updates = time.monotonic(), coordinator.roster.total("learner", "updates")
        if updates and not self._due_at:
            self._due_at = now + _SETTLE_SECONDS
        if updates and now >= self._due_at and updates >= self._enough and not self.measured:
            members = coordinator.roster.members.items()
            reading = {key: (member.role, dict(member.counters)) for key, member in members}
            if self._first:
                self.measured = summarize(self._first, reading, usable_cpus())
            else:
                self._first, self._enough = reading, updates + _LEAST_UPDATES
                self._due_at = now + self._seconds
        return self.measured is not None


def profile(source: Source, overrides: Overrides, seconds: float) -> dict[str, Any]:
    if not 0 < seconds < math.inf:
        raise ConfigError("--seconds: should be above 0")
    given = load_new_config(source, overrides)
    find_user_modules()
    plan = preflight(given)
    config, watcher = plan.config, _Watcher(seconds)
    # Training starts after one batch, nothing stops it, and replay is not stored.
    warmup = min(config.replay.warmup, config.learner.batch_size * plan.layout.trained_steps)
    brief = {"replay.warmup": warmup, "checkpoint.replay": False, "stop": StopConfig()}
    with tempfile.TemporaryDirectory(prefix="qtroupe-profile-") as folder:
        session = Supervisor(config.replacing(brief), True, seen_enough=watcher, facts=plan.facts)
        session.run(RunFolder(Path(folder)))
    if not (measured := watcher.measured):
        raise RunError("the run ended before it was measured")
    bottleneck, suggestions = advise(plan, measured)
    return measured._asdict() | {
        "roles": {role: one._asdict() for role, one in measured.roles.items()},
        "bottleneck": bottleneck,
        "suggestions": [{"setting": one, "reason": reason} for one, reason in suggestions.items()],
    }


def format_profile(report: dict[str, Any]) -> str:
    used = sum(role["cpus"] for role in report["roles"].values())
    lines = [
        f"{report['env_steps_per_second']:,.0f} steps/s and {report['updates_per_second']:,.1f} "
        f"updates/s, on {used:.1f} of {report['cpus']} CPUs",
        "",
    ]
    for name, role in report["roles"].items():
        parts = sorted(role["time"].items(), key=lambda part: (part[0] == WAITING, -part[1]))
        shares = ", ".join(f"{part} {share:.0%}" for part, share in parts if share >= 0.005)
        lines.append(f"{role['processes']} × {name:<10}{role['cpus']:5.2f} CPUs  {shares}")
    lines += ["", f"bottleneck: {report['bottleneck'] or 'none, as nobody waits'}"]
    lines += [f"  {one['setting']}: {one['reason']}" for one in report["suggestions"]]
    return "\n".join(lines)


def summarize(first: Reading, last: Reading, cpus: int) -> Profile | None:
    """The rates between two readings, each by its process's own clock.

    None until each role has worked, since one slow step can outlast the whole measurement.
    """
    rates: dict[str, Counter[str]] = {}
    for key, (role, counters) in last.items():
        before = first[key][1] if key in first else {}
        gains = {name: value - before.get(name, 0) for name, value in counters.items()}
        parts = {name: gain for name, gain in gains.items() if name.startswith(PREFIX)}
        if gains.get("clock") and sum(parts.values()):
            own = {name: gain / gains["clock"] for name, gain in gains.items()}
            own |= {name: gain / sum(parts.values()) for name, gain in parts.items()}
            own |= {"processes": 1, "threads": counters.get("threads", 1)}
            rates.setdefault(role, Counter()).update(own)
    if not ({"actor", "learner", "replay"} <= rates.keys() and rates["actor"]["env_steps"]):
        return None
    roles = {
        role: RoleProfile(
            processes=int(rate["processes"]),
            threads=int(rate["threads"] / rate["processes"]),
            cpus=rate["cpu_seconds"],
            time={
                name.removeprefix(PREFIX): share / rate["processes"]
                for name, share in rate.most_common()
                if name.startswith(PREFIX)
            },
        )
        for role, rate in sorted(rates.items())
    }
    speeds = rates["actor"]["env_steps"], rates["learner"]["updates"]
    return Profile(cpus, *speeds, roles, share_ahead(rates["replay"]))


def advise(plan: Plan, profile: Profile) -> tuple[str | None, dict[str, str]]:
    """The bottleneck, and settings that lift it, with why. Those that change learning are last."""
    actor, learner, replay = (profile.roles[role] for role in ("actor", "learner", "replay"))
    waits = 1 - actor.busy, 1 - learner.busy, profile.learner_ahead
    bottleneck = bottleneck_from_waits(*waits, turns=_takes_turns(plan))
    if bottleneck and replay.busy > _SATURATED:
        bottleneck = "replay"
    server = profile.roles.get("inference")
    if bottleneck == "actors" and server and server.busy > _SATURATED:
        bottleneck = "inference"
    found = _settings(plan, profile, bottleneck)
    return bottleneck, {one: reason for one, reason in found if _fits(plan, one, profile.cpus)}


def _takes_turns(plan: Plan) -> bool:
    return takes_turns(plan.config, plan.facts.algorithm.defaults.items)


def _for_learner(plan: Plan, profile: Profile) -> Advice:
    learner, options = profile.roles["learner"], plan.config.learner
    transitions = not plan.facts.algorithm.defaults.sequences
    if learner.time["unpacking"] > _NOTABLE and plan.layout.block_length > 8 and transitions:
        yield "replay.block_length=8", "each transition then decodes fewer frames"
    in_rounds = plan.has_rollouts and plan.config.agent.rollout_mode != "free"
    if learner.time["weights"] > _NOTABLE and not in_rounds:
        reason = "the learner spends much of its time on sending weights"
        yield f"learner.publish_every={4 * options.publish_every}", reason
    if learner.busy / profile.updates_per_second < _SHORT_UPDATE_SECONDS:
        reason = "an update is so short that twice the batch costs little more"
        yield f"learner.batch_size={2 * options.batch_size}", reason
        return
    if profile.idle_cpus and options.threads:
        yield f"learner.threads={learner.threads + profile.idle_cpus}", "CPUs are idle"
    if options.precision == "float32" and plan.agent.network.convolves:
        yield "learner.precision=auto", "uses bfloat16 where that pays"


def _for_actors(plan: Plan, profile: Profile) -> Advice:
    actor, actors = profile.roles["actor"], plan.config.actors
    step_seconds = (
        actors.count * actor.time["environment"] / max(profile.env_steps_per_second, 1e-9)
    )
    half = actor.busy / 2 if _takes_turns(plan) else 0.5  # of the time in which it may work
    if (
        actor.time["environment"] > half
        and step_seconds > _SLOW_STEP_SECONDS
        and not actors.workers
        # Such opponents read the games, which a pool would take out of the actor's process.
        and not {kind_of(one.player) for one in plan.config.self_play.opponents}
        & {"mcts", "function"}
    ):
        # A step that takes little of our CPU time may sleep. But it may as well wait for a CPU, or
        # for a simulator in another process, so only the user can know that more would fit.
        waits = actor.cpus < min(actors.count * actor.busy, profile.cpus) / 2
        spare = profile.cpus if waits else min(actors.count + profile.idle_cpus, profile.cpus)
        if (workers := min(actors.envs, spare // actors.count)) > 1:
            reason = f"a step takes {step_seconds * 1000:.2g} ms, and a pool takes several at once"
            if waits and workers < actors.envs:
                reason += ". If a step only sleeps, try more workers than CPUs"
            yield f"actors.workers={workers}", reason
    wanted = round(actors.count / profile.learner_needed + 0.4)
    # One that sleeps in its environment leaves its CPU to others.
    affordable = actors.count + int(profile.idle_cpus * actors.count / max(actor.cpus, 0.01))
    room = profile.cpus // max(actors.workers, 1)
    if (count := min(wanted, affordable, 8 * actors.count, room)) > actors.count:
        yield f"actors.count={count}", "the learner waits for steps, and CPUs are idle"
    if actor.time["policy"] + actor.time["building"] > half:
        yield f"actors.envs={2 * actors.envs}", "one forward pass then serves more environments"


def _for_messages(plan: Plan, profile: Profile) -> Advice:
    """Makes those to and from replay fewer."""
    config = plan.config
    if plan.has_rollouts:
        yield f"agent.rollout_length={2 * config.agent.rollout_length}", "fewer, larger shipments"
        return
    if (prefetch := min(2 * config.learner.prefetch, 64)) > config.learner.prefetch:
        yield f"learner.prefetch={prefetch}", "fewer, larger requests"
    if profile.roles["replay"].time["inserting"] > _NOTABLE:
        yield f"replay.block_length={2 * plan.layout.block_length}", "fewer, larger chunks"


def _settings(plan: Plan, profile: Profile, bottleneck: str | None) -> Advice:
    config, roles = plan.config, profile.roles
    if bottleneck == "learner":
        yield from _for_learner(plan, profile)
    elif bottleneck == "actors":
        yield from _for_actors(plan, profile)
    elif bottleneck == "inference":
        if config.inference.count < config.actors.count:
            yield f"inference.count={config.inference.count + 1}", "the servers are busy"
        if roles["inference"].time["messages"] > _NOTABLE:
            yield f"actors.envs={2 * config.actors.envs}", "fewer, larger requests"
        yield "actors.inference=local", "each actor then computes on its own CPU"
    elif bottleneck == "replay":
        if roles["replay"].busy > _SATURATED and config.replay.shards < config.actors.count:
            yield f"replay.shards={config.replay.shards + 1}", "one more server shares the load"
        yield from _for_messages(plan, profile)
    elif profile.idle_cpus:
        yield f"actors.count={config.actors.count + profile.idle_cpus}", "CPUs are idle"

    # The actor itself evaluates where there is only one copy of the environment.
    playing = roles["evaluator"].time.get("playing", 0) if "evaluator" in roles else 0
    evaluating = roles["actor"].time.get("evaluating", 0)
    if evaluating > _NOTABLE or (playing > _NOTABLE and not profile.idle_cpus):
        reason = "evaluation takes time from training"
        if config.evaluation.schedule == "budget":  # which the user's own interval would change
            reason += ". Give evaluation.schedule=budget with it"
        yield f"evaluation.every={4 * config.evaluation.every}", reason
    yield from (_for_rollouts if plan.has_rollouts else _for_ratio)(plan, profile, bottleneck)


def _balancing_factor(profile: Profile) -> float:
    """On the learner's work for each step, with which it would be as busy as the actors."""
    return min(max(profile.roles["actor"].busy / profile.roles["learner"].busy, 1 / 4), 4)


def _for_rollouts(plan: Plan, profile: Profile, bottleneck: str | None) -> Advice:
    config, turns = plan.config, _takes_turns(plan)
    busiest = max(profile.roles[role].busy for role in ("actor", "learner"))
    if turns and profile.cpus > 1:
        yield "agent.rollout_mode=overlapped", "actors and learner take turns, and could overlap"
    all_wait = busiest < _SATURATED and profile.idle_cpus and bottleneck != "inference"
    if all_wait and config.agent.rollout_mode == "overlapped" and config.actors.count > 1:
        yield "agent.rollout_mode=free", "a round waits for its slowest actor"
    # Further epochs fill a learner's wait, but lengthen its turn.
    helped = bottleneck == "learner" or (bottleneck == "actors" and not turns)
    if type(epochs := config.algorithm.kwargs.get("epochs")) is int and bottleneck and helped:
        wanted = max(1, round(epochs * _balancing_factor(profile)))
        yield f"algorithm.kwargs.epochs={wanted}", _RATIO_REASONS[bottleneck]


def _for_ratio(plan: Plan, profile: Profile, bottleneck: str | None) -> Advice:
    config, roles = plan.config, profile.roles
    if config.replay.ratio and bottleneck in _RATIO_REASONS:
        factor = _balancing_factor(profile)
        if not (bottleneck == "actors" and config.replay.max_ratio):
            yield f"replay.ratio={config.replay.ratio * factor:.2g}", _RATIO_REASONS[bottleneck]
        elif roles["learner"].busy < _SATURATED and factor > 1:  # so it waits even at that bound
            yield (
                f"replay.max_ratio={config.replay.max_ratio * factor:.3g}",
                _RATIO_REASONS["actors"],
            )


def _fits(plan: Plan, setting: str, cpus: int) -> bool:
    """Whether the setting has an effect, the run would start, and no role outgrow the CPUs."""
    tree = plan.config.model_dump(exclude={"cluster"})
    try:
        config = load_config(tree, setting)
        changed = make_plan(config, plan.facts)
        check_fits(changed, run_bytes(changed))
    except ConfigError:
        return False
    widths = zip(_widths(plan.config), _widths(config), strict=True)
    return config != load_config(tree) and all(new <= max(old, cpus) for old, new in widths)


def _widths(config: Config) -> tuple[int, ...]:
    """The CPUs that each role could keep busy."""
    return (
        config.actors.count * max(config.actors.workers, 1),
        config.learner.count * (config.learner.threads or 1),
        config.inference.count * config.inference.threads,
        config.replay.shards,
    )
