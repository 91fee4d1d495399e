"""The coordinator's decisions, driven by messages alone."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import until
from support.coordinated import Run, weights

from qtroupe.agents.policy.file import read_policy
from qtroupe.configs.loading import load_config
from qtroupe.coordinator import coordinator as module
from qtroupe.coordinator.budget import Budget
from qtroupe.coordinator.roster import LEASE_SECONDS, Roster
from qtroupe.coordinator.status import status_report
from qtroupe.core.errors import RunError
from qtroupe.core.experience import Version, Weights
from qtroupe.processes import machine
from qtroupe.processes.machine import learner_threads
from qtroupe.protocol.membership import Membership
from qtroupe.protocol.messages import Orders, Register
from qtroupe.protocol.sockets import Server
from qtroupe.tools.status import format_status


def test_the_best_weights_are_kept_and_ties_go_to_the_later(tmp_path, transport):
    run = Run(tmp_path, transport)
    for updates, value in enumerate([-5, -2, -3, -2, -4]):
        run.score(updates, value)
    run.coordinator.interrupt()
    run.roles["learner"].leave("finished", weights=weights(9))
    assert run.coordinator.phase == "stopping"
    run.score(9, -7, final=True)
    assert run.coordinator.assignment().weights.version.updates == 3
    run.score(3, -6, held_out=True)
    summary = run.coordinator.conclude()
    assert (run.coordinator.phase, summary.eval_return, summary.final_eval_return) == (
        "ended",
        -6,
        -7,
    )
    assert [read_policy(path)[1]["w"][0] for path in (run.folder.best, run.folder.last)] == [3, 9]


def test_an_unconfirmed_score_does_not_replace_confirmed_weights(tmp_path, transport):
    run = Run(tmp_path, transport)
    run.score(1, 500, confirmed=True)
    run.score(2, 500)
    run.score(3, 501)
    assert read_policy(run.folder.best)[1]["w"][0] == 1


def test_weights_that_are_not_finite_never_reach_a_file(tmp_path, transport):
    run = Run(tmp_path, transport)
    run.score(1, 0)
    broken = Weights(Version("l", 2), 0, {"w": np.float32([np.nan])})
    run.roles["learner"].leave("finished", weights=broken)
    assert "learner: weight w is NaN" in run.coordinator.conclude().error
    assert read_policy(run.folder.last)[1]["w"][0] == 1


def test_a_run_by_hand_starts_without_its_stragglers_and_its_clock_starts_then(
    tmp_path, transport, monkeypatch
):
    run = Run(tmp_path, transport, roles=("replay", "learner", "actor"), actors__count=2)
    assert (run.coordinator.phase, run.coordinator.seconds) == ("starting", 0)
    monkeypatch.setattr(module, "STRAGGLER_SECONDS", 0)
    run.coordinator.step(0)
    assert run.coordinator.phase == "running"


def test_a_role_that_never_comes_is_named(tmp_path, transport):
    run = Run(tmp_path, transport, roles=("replay", "actor", "evaluator"), cluster__timeout=3)
    run.now += 4
    run.coordinator.step(0)
    assert run.coordinator.error == "not ready within cluster.timeout: learner"


def test_a_silent_learner_is_named_to_everyone(tmp_path, transport, monkeypatch):
    monkeypatch.setattr(module, "METRICS_SECONDS", 0)
    run = Run(tmp_path, transport)
    run.coordinator.roster.members_of("learner")[0].heard_at -= 601
    run.coordinator.step(0)
    run.roles["actor"].beat()
    assert (
        run.roles["actor"].dismissed and "learner did not return" in run.roles["actor"].orders.error
    )
    assert run.coordinator.conclude().stop_reason == "failed"


def test_a_role_gives_up_on_a_coordinator_that_never_comes(transport, address):
    with pytest.raises(RunError, match=r"no answer from the coordinator.*cluster\.timeout"):
        Membership(transport, address, "actor", 0.1).register("", None, lambda: False)


def budget_of(env_steps, actors, clock=time.monotonic, rollouts=False):
    """With no grid. Also gives the roster, which the actors have joined."""
    settings = {"env.id": "any", "stop.env_steps": env_steps, "actors.count": actors}
    settings |= {"agent.rollout_length": 16}
    roster = Roster(config := load_config(settings | {"actors.envs": 4}), clock)
    for name in range(actors):
        roster.admit(Register(role="actor", incarnation=str(name), pid=1, config=""))
    results = SimpleNamespace(grid=SimpleNamespace(every=None))
    return Budget(config, roster, results, launched=True, rollouts=rollouts), roster


@given(st.integers(1, 5000), st.integers(1, 4), st.randoms(use_true_random=True), st.booleans())
def test_actors_of_any_speed_use_up_the_budget_and_no_more(budget, count, random, one_dies):
    shares, roster = budget_of(budget, count)
    actors = roster.members_of("actor")
    if one_dies and count > 1:
        dead = actors.pop()
        assert shares.grant(dead, 0) == shares.grant(dead, 0) > 0
        dead.heard_at -= LEASE_SECONDS
    steps = [0] * len(actors)
    for _ in range(200):
        random.shuffle(order := list(range(len(actors))))
        for i in order:
            steps[i] += -(-max(0, shares.grant(actors[i], steps[i]) - steps[i]) // 4) * 4
    assert budget <= sum(steps) == roster.total("actor", "env_steps") < budget + 4 * count


@given(st.integers(1, 3000), st.integers(2, 4), st.randoms(use_true_random=True))
def test_actors_that_wait_for_one_another_use_up_the_budget_too(budget, count, random):
    shares, roster = budget_of(budget, count, rollouts=True)
    actors, steps, allowed = roster.members_of("actor"), [0] * count, [0] * count
    while sum(steps) < budget:
        for i in random.sample(range(count), count):  # a rollout of each
            for _ in range(16):
                if steps[i] >= allowed[i]:
                    allowed[i] = shares.grant(actors[i], steps[i])
                if steps[i] < allowed[i]:
                    steps[i] += random.randint(2, 4)  # a reset is no step
                else:
                    assert sum(steps) >= budget, "its round would never end"
    assert sum(steps) < budget + 2 * 4 * count


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "250000 100000\n", "job/step/cpu.max": "max 100000\n"},
            2.5,
        ),
        ("0::/", {"cpu.max": "max 100000\n"}, float("inf")),
        (
            "3:memory:/\n2:cpu,cpuacct:/docker/abc",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
    ],
)
def test_a_container_or_job_quota_is_found(tmp_path, monkeypatch, membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert machine.quota("cpu") == quota


def test_the_learner_leaves_the_other_roles_their_cpus():
    assert [learner_threads(cpus, 4, 1, heavy=True) for cpus in (1, 4, 7, 64)] == [1, 1, 3, 8]
    assert learner_threads(64, 4, 1, heavy=False) == 1
    assert learner_threads(10, 4, 2, heavy=True) == 3


def test_a_run_that_stands_still_ends_though_its_roles_beat(tmp_path, transport, monkeypatch):
    monkeypatch.setattr(module, "METRICS_SECONDS", 0)
    run = Run(tmp_path, transport)
    for _ in range(7):
        run.now += 100
        for member in run.roles.values():
            member.beat()
    assert "no step and no update within cluster.timeout" in run.coordinator.error


def test_a_run_waits_for_a_role_that_is_only_slow(tmp_path, transport, monkeypatch, caplog):
    monkeypatch.setattr(module, "METRICS_SECONDS", 0)
    run = Run(tmp_path, transport)
    run.roles["actor"].long_call = lambda: (run.now, "step (mine.py:7)")
    for _ in range(9):
        run.now += 100
        for member in run.roles.values():
            member.beat()
    assert run.coordinator.phase == "running"
    run.coordinator.conclude()
    assert "actor 0 was last seen 900 s into one call, in step (mine.py:7)" in caplog.text


@pytest.mark.parametrize(("role", "cuts_off"), [("replay", True), ("actor", False)])
def test_the_learner_hears_when_no_actor_can_deliver(tmp_path, transport, role, cuts_off):
    run = Run(tmp_path, transport)
    (learner := run.roles["learner"]).beat()
    assert not learner.orders.cut_off
    run.coordinator.roster.members_of(role)[0].left = True  # as the supervisor notes a death
    learner.beat()
    assert learner.orders.cut_off == cuts_off


def test_a_late_heartbeat_is_left_to_the_supervisor(tmp_path, transport, monkeypatch):
    monkeypatch.setattr(module, "METRICS_SECONDS", 0)
    run = Run(tmp_path, transport, launched=True, cluster__timeout=4)
    for run.now, roles in ((1, ["actor"]), (2.5, ["learner", "replay", "evaluator"]), (4.4, [])):
        for role in roles:
            run.roles[role].beat()
        run.coordinator.step(0)
    assert run.coordinator.phase == "running"


@pytest.mark.parametrize("unsaved", [None, "learner", "replay"])
@pytest.mark.parametrize("how", ["says so", "is never heard again"])
def test_a_stopped_run_has_failed_unless_all_was_saved(tmp_path, transport, unsaved, how):
    run = Run(tmp_path, transport)
    run.coordinator.interrupt()
    for role in ("learner", "replay"):
        if role != unsaved or how == "says so":
            run.roles[role].leave("interrupted", saved=role != unsaved)
    summary = run.coordinator.conclude()
    assert summary.stop_reason == ("failed" if unsaved else "interrupted")
    assert not unsaved or f"the last state of {unsaved} was not saved" in summary.error


def test_status_names_no_bottleneck_and_nobody_missing_during_start_up(tmp_path, transport):
    run = Run(tmp_path, transport, roles=("replay", "actor"))
    report = status_report(run.coordinator.roster, "starting", run.coordinator.progress, {})
    text = format_status(report | {"eval_return": None})
    assert "waiting for: 1 learner, 1 evaluator" in text
    assert "bottleneck" not in text and "missing" not in text


def test_a_slow_coordinator_is_asked_once(transport, address):
    server, asked = Server(transport, address), []

    def slowly(message, request):
        asked.append(request)
        time.sleep(1.2)
        return Orders(phase="ended", addresses={})

    thread = threading.Thread(target=server.serve, args=[slowly, 10])
    thread.start()
    member = Membership(transport, address, "actor", 5)
    member.register("", None, lambda: False)
    thread.join()
    assert member.orders.phase == "ended" and len(asked) == 1


def test_a_coordinator_that_dies_while_stopping_still_gets_the_last_weights(tmp_path, transport):
    run = Run(tmp_path, transport, stop__env_steps=10)
    run.score(3, 1)
    run.roles["actor"].claim(10)
    run.restart()
    assert run.coordinator.phase == "stopping" and run.coordinator.needs("learner", 0)
    run.roles["learner"].leave("finished", weights=weights(9))
    run.restart()
    results = run.coordinator.results
    assert (run.coordinator.phase, results.final_score) == ("ended", None)
    assert results.final_weights.arrays["w"][0] == 9


def test_weights_from_an_older_checkpoint_do_not_replace_newer_ones(tmp_path, transport):
    run = Run(tmp_path, transport)
    run.score(7, 1)
    run.coordinator.interrupt()
    run.roles["learner"].leave("finished", weights=weights(0))
    run.coordinator.conclude()
    assert read_policy(run.folder.last).updates == 7


def test_a_latecomer_that_cannot_start_ends_only_itself(tmp_path, transport, caplog):
    run = Run(tmp_path, transport)
    run.roles["actor"].leave("misconfigured", "env.id: cannot import mine")
    assert run.coordinator.phase == "running" and "cannot import mine" in caplog.text


def test_a_stuck_actor_loses_its_share_of_the_budget():
    now = [0]
    shares, roster = budget_of(8, 2, lambda: now[0])
    stuck, busy = roster.members_of("actor")
    assert (shares.grant(stuck, 0), shares.grant(busy, 0), shares.grant(busy, 4)) == (4, 4, 4)
    now[0] = 301
    roster.mark_alive("0")
    assert shares.grant(busy, 4) == 8


def test_a_role_is_told_once_that_the_run_has_ended_even_if_it_is_stuck(transport, address):
    server, member, told = (
        Server(transport, address),
        Membership(transport, address, "actor", 60),
        [],
    )
    member.beat_in_background(on_end=lambda: told.append(member.orders.phase))
    for _ in range(3):
        server.serve(lambda *_: Orders(phase="ended", addresses={}, beat_seconds=0.01), 10)
    member._leaving.set()
    member._thread.join()
    assert told == ["ended"]


@pytest.mark.parametrize(("actors", "beat", "lease"), [(4, 0.2, 5), (200, 1, 5), (1000, 3, 10)])
def test_a_large_run_beats_more_slowly_and_its_leases_last_longer(actors, beat, lease):
    now = [0.0]
    roster = Roster(load_config("cartpole", {"actors.count": actors}), lambda: now[0])
    for number in range(actors):
        member = roster.admit(Register(role="actor", incarnation=str(number), pid=1, config=""))
    assert roster.beat_seconds == beat
    for now[0], present in [(lease - 0.1, True), (lease + 0.1, False)]:
        assert member.present == present


def test_a_role_hears_of_a_new_phase_before_its_next_heartbeat(transport):
    server, asked = Server(transport, "inproc://news"), []
    member = Membership(transport, "inproc://news", "actor", patience=600)
    member.beat_in_background(on_end=lambda: None)
    orders = Orders(phase="running", addresses={}, beat_seconds=500)
    server.serve(lambda _, request: asked.append(request) or orders, 10)
    server.reply(asked[0], orders.model_copy(update={"phase": "stopping"}))
    until(lambda: member.dismissed)
    member._leaving.set()
    member._thread.join()


def test_a_lease_leaves_a_successor_time_before_the_runs_timeout():
    config = load_config("cartpole", {"actors.count": 1000, "cluster.timeout": 12})
    assert Roster(config).lease_seconds == pytest.approx(6)
