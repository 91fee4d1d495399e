"""From a profile to the settings that would speed the run up."""

from collections.abc import Iterator
from typing import NamedTuple

from ..configs.loading import load_config
from ..configs.schema import Config
from ..coordinator.status import bottleneck_from_waits
from ..core.errors import ConfigError
from ..launch.plan import make_plan
from ..launch.preflight.memory import check_fits, run_bytes
from ..processes.stopwatch import WAITING
from ..roles.place import Plan

_NOTABLE = 0.2  # of a role's time
_SATURATED = 0.8
_SLOW_STEP_SECONDS = 50e-6  # well above what a pool adds to a step
_SHORT_UPDATE_SECONDS = 0.003  # mostly the cost of calls, whatever the batch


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
    steps_per_second: float
    updates_per_second: float
    roles: dict[str, RoleProfile]

    @property
    def idle_cpus(self) -> int:
        """A CPU that is a quarter used still counts."""
        return int(self.cpus - sum(role.cpus for role in self.roles.values()) + 0.25)


class Suggestion(NamedTuple):
    setting: str  # `key=value`, ready for the command line
    reason: str


def advise(plan: Plan, profile: Profile) -> tuple[str | None, list[Suggestion]]:
    """The bottleneck, and what would lift it. Settings that leave learning alone come first."""
    actor, learner, replay = (profile.roles[role] for role in ("actor", "learner", "replay"))
    bottleneck = bottleneck_from_waits(1 - actor.busy, 1 - learner.busy)
    if bottleneck and replay.busy > _SATURATED:
        bottleneck = "replay"
    server = profile.roles.get("inference")
    if bottleneck == "actors" and server and server.busy > _SATURATED:
        bottleneck = "inference"
    helpers = {
        "inference": _for_inference,
        "learner": _for_learner,
        "actors": _for_actors,
        "replay": _for_replay,
        None: _for_all,
    }
    suggestions = list(helpers[bottleneck](plan, profile))
    if (
        not profile.idle_cpus
        and profile.roles.get("evaluator", replay).time.get("playing", 0) > _NOTABLE
    ):
        suggestions.append(_evaluate_less(plan.config, "evaluation takes CPU time from training"))
    return bottleneck, [one for one in suggestions if _fits(plan, one.setting, profile.cpus)]


def _evaluate_less(config: Config, reason: str) -> Suggestion:
    if config.evaluation.schedule == "budget":  # which an interval of the user's own would change
        reason += ". Give evaluation.schedule=budget with it"
    return Suggestion(f"evaluation.every={4 * config.evaluation.every}", reason)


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
    return config != load_config(tree) and all(
        after <= max(before, cpus) for before, after in widths
    )


def _widths(config: Config) -> tuple[int, ...]:
    """The CPUs that each role could keep busy."""
    return (
        config.actors.count * max(config.actors.workers, 1),
        config.learner.count * (config.learner.threads or 1),
        config.inference.count * config.inference.threads,
        config.replay.shards,
    )


def _for_learner(plan: Plan, profile: Profile) -> Iterator[Suggestion]:
    config = plan.config
    learner, options = profile.roles["learner"], config.learner
    short = learner.busy / profile.updates_per_second < _SHORT_UPDATE_SECONDS
    if (
        learner.time["unpacking"] > _NOTABLE
        and plan.layout.block_length > 8
        and not plan.facts.algorithm.defaults.sequences
    ):
        yield Suggestion("replay.block_length=8", "each transition then decodes fewer frames")
    if learner.time["weights"] > _NOTABLE:
        setting = f"learner.publish_every={4 * options.publish_every}"
        yield Suggestion(setting, "the learner spends much of its time on sending weights")
    if profile.idle_cpus and options.threads and not short:
        setting = f"learner.threads={learner.threads + profile.idle_cpus}"
        yield Suggestion(setting, "CPUs are idle")
    if options.precision == "float32" and not short:
        yield Suggestion("learner.precision=auto", "uses bfloat16 where that pays")
    if short:
        setting = f"learner.batch_size={2 * options.batch_size}"
        yield Suggestion(setting, "an update is so short that twice the batch costs little more")
    if ratio := config.replay.ratio:
        setting = f"replay.ratio={max(ratio * profile.roles['actor'].busy, ratio / 4):.2g}"
        yield Suggestion(setting, "the actors would wait less, and each step be trained on less")


def _for_actors(plan: Plan, profile: Profile) -> Iterator[Suggestion]:
    config = plan.config
    actor, learner, actors = profile.roles["actor"], profile.roles["learner"], config.actors
    step_seconds = actors.count * actor.time["environment"] / max(profile.steps_per_second, 1e-9)
    if actor.time["environment"] > 0.5 and step_seconds > _SLOW_STEP_SECONDS and not actors.workers:
        # A step that takes little of our CPU time may sleep. But it may as well wait for a CPU, or
        # for a simulator in another process, so only the user can know that more would fit.
        waits = actor.cpus < min(actors.count * actor.busy, profile.cpus) / 2
        spare = profile.cpus if waits else actors.count + profile.idle_cpus
        workers = min(actors.envs, min(spare, profile.cpus) // actors.count)
        if workers > 1:
            reason = f"a step takes {step_seconds * 1000:.2g} ms, and a pool takes several at once"
            if waits and workers < actors.envs:
                reason += ". If a step only sleeps, try more workers than CPUs"
            yield Suggestion(f"actors.workers={workers}", reason)
    if actor.time.get("evaluating", 0) > _NOTABLE:
        yield _evaluate_less(config, "training waits while the only environment is evaluated")
    wanted = round(actors.count / learner.busy + 0.4)
    # One that sleeps in its environment leaves its CPU to others.
    affordable = actors.count + int(profile.idle_cpus * actors.count / max(actor.cpus, 0.01))
    room = profile.cpus // max(actors.workers, 1)
    if (count := min(wanted, affordable, 8 * actors.count, room)) > actors.count:
        yield Suggestion(f"actors.count={count}", "the learner waits for steps, and CPUs are idle")
    if actor.time["policy"] + actor.time["building"] > 0.5:
        setting = f"actors.envs={2 * actors.envs}"
        yield Suggestion(setting, "one forward pass then serves more environments")
    if ratio := config.replay.ratio:
        setting = f"replay.ratio={min(ratio / learner.busy, 4 * ratio):.2g}"
        yield Suggestion(setting, "the learner would wait less, and train on each step more")


def _for_inference(plan: Plan, profile: Profile) -> Iterator[Suggestion]:
    config = plan.config
    if config.inference.count < config.actors.count:
        yield Suggestion(f"inference.count={config.inference.count + 1}", "the servers are busy")
    if profile.roles["inference"].time["messages"] > _NOTABLE:
        yield Suggestion(f"actors.envs={2 * config.actors.envs}", "fewer, larger requests")
    yield Suggestion("actors.inference=local", "each actor then computes on its own CPU")


def _for_replay(plan: Plan, profile: Profile) -> Iterator[Suggestion]:
    config = plan.config
    replay = config.replay
    if profile.roles["replay"].busy > _SATURATED and replay.shards < config.actors.count:
        yield Suggestion(f"replay.shards={replay.shards + 1}", "one more server shares the load")
    if config.learner.prefetch < 64:
        setting = f"learner.prefetch={min(2 * config.learner.prefetch, 64)}"
        yield Suggestion(setting, "fewer, larger requests")
    if profile.roles["replay"].time["inserting"] > _NOTABLE:
        yield Suggestion(
            f"replay.block_length={2 * plan.layout.block_length}", "fewer, larger chunks"
        )


def _for_all(plan: Plan, profile: Profile) -> Iterator[Suggestion]:
    config = plan.config
    if profile.idle_cpus:
        setting = f"actors.count={config.actors.count + profile.idle_cpus}"
        yield Suggestion(setting, "CPUs are idle")
