"""`qtroupe profile`: on a run whose bottleneck is known, and on given figures."""

import functools
import json

import pytest
from support import rig

from qtroupe.configs.loading import load_config
from qtroupe.launch.plan import make_plan
from qtroupe.tools.profile import Profile, RoleProfile, advise, format_profile, summarize

plan_for = functools.cache(rig.plan_for)
EPOCHS = "algorithm.kwargs.epochs"


@functools.cache
def ppo_plan():
    sizes = {"actors.count": 1, "actors.envs": 8, "agent.rollout_length": 4, EPOCHS: 6}
    tree = {"env.id": "CartPole-v1", "algorithm": "ppo", "learner.publish_every": 1}
    return rig.plan_of(load_config(tree | sizes))


def test_a_slow_environment_is_named_and_nothing_is_left_behind(commands):
    env = {"id": "known_envs:Forever-v0", "kwargs": {"seconds": 0.004, "talks": True}}
    tree = {"env": env, "actors.envs": 4, "learner.batch_size": 32, "replay.ratio": 1}
    config = commands.config(tree | {"replay.warmup": 1e5, "stop.env_steps": 10})
    result = commands.invoke("profile", config, "--seconds", 1, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    actor = report["roles"]["actor"]
    assert report["bottleneck"] == "actors" and actor["time"]["environment"] > 0.6
    assert 50 < report["env_steps_per_second"] < 260 and actor["cpus"] < 0.5
    if report["cpus"] > 1:
        assert report["suggestions"][0]["setting"] == f"actors.workers={min(4, report['cpus'])}"
    assert "bottleneck: actors" in format_profile(report)
    assert [path.name for path in commands.folder.iterdir()] == [config]


def test_shares_are_means_and_rates_are_sums_over_processes():
    def actor(clock, steps, environment):
        parts = {"seconds/environment": environment, "seconds/waiting": clock - environment}
        return "actor", parts | {"clock": clock, "env_steps": steps, "cpu_seconds": environment}

    first = {"a": actor(1, 100, 1), "b": actor(3, 0, 0)}
    others = {role: (role, {"clock": 5, "seconds/waiting": 5}) for role in ("learner", "replay")}
    profile = summarize(first, {"a": actor(5, 500, 5), "b": actor(5, 20, 1)} | others, 4)
    assert profile.env_steps_per_second == 110
    assert profile.roles["actor"] == (2, 1, 1.5, {"environment": 0.75, "waiting": 0.25})


def profile_with(cpus, actor, learner, replay=None, updates=50):
    def role(busy, *parts):
        time = dict.fromkeys(parts, 0) | busy | {"waiting": 1 - sum(busy.values())}
        return RoleProfile(1, 1, sum(busy.values()), time)

    roles = {
        "actor": role(actor, "environment", "policy", "building"),
        "learner": role(learner, "updating", "unpacking", "weights"),
        "replay": role(replay or {"sampling": 0.05}, "inserting"),
    }
    return Profile(cpus, 1000, updates, roles)


@pytest.mark.parametrize(
    ("profile", "bottleneck", "first"),
    [
        (profile_with(2, {"policy": 0.5}, {"updating": 1}), "learner", "replay.ratio=4"),
        (profile_with(2, {}, {"updating": 1}, updates=900), "learner", "learner.batch_size=512"),
        (
            profile_with(2, {}, {"updating": 0.5, "unpacking": 0.5}),
            "learner",
            "replay.block_length=8",
        ),
        (
            profile_with(2, {}, {"updating": 0.6, "weights": 0.4}),
            "learner",
            "learner.publish_every=40",
        ),
        (profile_with(8, {"policy": 1}, {"updating": 0.25}), "actors", "actors.count=4"),
        (profile_with(4, {"environment": 1}, {"updating": 0.5}), "actors", "actors.workers=3"),
        (
            profile_with(4, {"environment": 1}, {"updating": 1})._replace(learner_ahead=0.5),
            "actors",
            "actors.workers=3",
        ),
        (profile_with(2, {"policy": 1}, {"updating": 0.5}), "actors", "actors.envs=64"),
        (profile_with(8, {}, {"updating": 0.3}, {"sampling": 0.9}), "replay", "learner.prefetch=8"),
        (profile_with(4, {"policy": 1}, {"updating": 1}), None, "actors.count=3"),
    ],
)
def test_each_bottleneck_gets_settings_that_load(profile, bottleneck, first):
    named, suggestions = advise(plan_for("Spell"), profile)
    assert (named, next(iter(suggestions))) == (bottleneck, first)
    for suggestion in suggestions:
        assert load_config({"env.id": "any"}, suggestion) != load_config({"env.id": "any"})


@pytest.mark.parametrize(
    ("cpus", "settings", "expected"),
    [
        (2, {}, ["actors.workers=2", "actors.count=2"]),
        (2, {"actors__count": 4}, []),
        (4, {"actors__count": 2}, ["actors.workers=2", "actors.count=4"]),
        (4, {"actors__workers": 4}, []),
    ],
)
def test_steps_that_seem_to_sleep_get_no_more_processes_than_cpus(cpus, settings, expected):
    profile = profile_with(cpus, {"environment": 1}, {"updating": 0.1})
    profile.roles["actor"] = profile.roles["actor"]._replace(cpus=0.1)
    _, suggestions = advise(plan_for("Spell", **settings), profile)
    assert [one for one in suggestions if one.startswith("actors.")] == expected


@pytest.mark.parametrize(
    ("mode", "actor", "learner", "bottleneck", "wanted"),
    [
        ("strict", 0.3, 0.45, "learner", ["agent.rollout_mode=overlapped", f"{EPOCHS}=4"]),
        ("strict", 0.45, 0.3, "actors", ["actors.envs=16", "agent.rollout_mode=overlapped"]),
        ("strict", 0.1, 0.1, "replay", ["agent.rollout_length=8", "agent.rollout_mode=overlapped"]),
        ("overlapped", 0.5, 1, "learner", [f"{EPOCHS}=3"]),
        ("overlapped", 1, 0.5, "actors", ["actors.envs=16", f"{EPOCHS}=12"]),
        ("free", 0.5, 1, "learner", ["learner.publish_every=4", f"{EPOCHS}=3"]),
    ],
)
def test_rollouts_get_only_settings_that_they_read(mode, actor, learner, bottleneck, wanted):
    plan = ppo_plan()
    plan = make_plan(plan.config.replacing({"agent.rollout_mode": mode}), plan.facts)
    profile = profile_with(2, {"policy": actor}, {"weights": learner})
    profile.roles["replay"] = profile.roles["replay"]._replace(cpus=2)  # so that none is idle
    named, suggestions = advise(plan, profile)
    assert (named, [*suggestions]) == (bottleneck, wanted)


def test_no_shard_is_suggested_beyond_the_cpus():
    profile = profile_with(2, {}, {"updating": 0.3}, {"sampling": 0.9})
    for shards, wanted in [(1, ["replay.shards=2"]), (2, [])]:
        _, suggestions = advise(plan_for("Spell", actors__count=4, replay__shards=shards), profile)
        assert [one for one in suggestions if "shards" in one] == wanted


def test_a_setting_that_would_be_refused_is_not_suggested():
    profile = profile_with(2, {}, {"updating": 1}, updates=900)
    _, suggestions = advise(plan_for("Spell", algorithm="r2d2", replay__capacity=1000), profile)
    assert [*suggestions] == ["replay.ratio=2"]


def test_a_single_copy_gets_no_more_environments_but_fewer_evaluations():
    profile = profile_with(4, {"policy": 0.6, "evaluating": 0.4}, {"updating": 0.5})
    _, suggestions = advise(plan_for("Spell", env__single_copy=True), profile)
    assert [one.split("=")[0] for one in suggestions] == [
        "evaluation.every",
        "replay.max_ratio",
    ]


def test_a_measurement_goes_on_until_a_slow_actor_has_taken_a_step():
    def reading(clock, steps):
        counters = {"clock": clock, "seconds/waiting": clock}
        actor = {"clock": clock, "seconds/environment": steps, "env_steps": steps}
        return {"r": ("replay", counters), "l": ("learner", counters), "a": ("actor", actor)}

    assert not summarize(reading(1, 5), reading(11, 5), 2)
    assert summarize(reading(1, 5), reading(20, 6), 2)


@pytest.mark.parametrize(("space", "suggested"), [("pixels", True), ("vector", False)])
def test_another_precision_is_suggested_only_for_images(space, suggested):
    plan = rig.plan_for("Noise", {"space": space}, learner__precision="float32")
    _, suggestions = advise(plan, profile_with(2, {}, {"updating": 1}))
    assert ("learner.precision=auto" in suggestions) == suggested
