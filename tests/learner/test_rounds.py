"""Which rollouts make up a batch, with made-up actors and a clock that the test moves."""

import itertools
import types

import numpy as np
import pytest
from support.flow import SETTINGS, Clock

from qtroupe.configs.loading import load_config
from qtroupe.coordinator.budget import Budget
from qtroupe.core.experience import Version
from qtroupe.core.rollouts import ACTED, RolloutChunk
from qtroupe.launch import train
from qtroupe.learner import rounds
from qtroupe.learner.rounds import FreeRunning, Rounds


class Queue:
    """A chunk's steps tell whose it is."""

    def __init__(self):
        self.waiting = []

    def put(self, slot, version, steps=None, seconds=1.0):
        steps = 10 + slot if steps is None else steps
        chunk = RolloutChunk(version, seconds * bool(steps), {ACTED: np.ones(steps)}, None, {})
        self.waiting.append(types.SimpleNamespace(slot=slot, chunk=chunk))

    def receive(self, most, timeout):
        given, self.waiting = self.waiting[:most], self.waiting[most:]
        return given


class Run:
    """Three actors that have all said that they are there."""

    def __init__(self, monkeypatch, mode="strict", timed=True):
        settings = {"env.id": "-", "actors.count": 3, "agent.rollout_mode": mode}
        self.clock, self.queue, self.versions = Clock(monkeypatch, rounds), Queue(), []
        self.rounds = Rounds(load_config(settings), self.queue, self._publish, timed)
        assert not self.next() and not self.deliver(0, 1, 2, steps=0)

    def _publish(self, round):
        self.versions.append(Version("learner", 0, round))
        return self.versions[-1]

    def next(self, after=0):
        self.clock.now += after
        return [chunk.steps for chunk in self.rounds.next(0)]

    def deliver(self, *slots, after=0, version=None, **facts):
        assert not self.next()  # which opens a strict round
        for slot in slots:
            self.queue.put(slot, version or self.versions[-1], **facts)
        return self.next(after)


@pytest.mark.parametrize(("mode", "opened"), [("strict", 2), ("overlapped", 3)])
def test_only_an_overlapped_round_opens_before_the_last_is_trained_on(monkeypatch, mode, opened):
    run = Run(monkeypatch, mode)
    assert not run.deliver(2, 0) and len(run.versions) == 2
    assert run.deliver(1) == [10, 11, 12] and len(run.versions) == opened
    assert not run.next() and [one.round.number for one in run.versions] == [0, 1, 2]


def test_a_rounds_time_follows_the_usual_actor(monkeypatch):
    run = Run(monkeypatch, "overlapped")
    for slot, seconds in enumerate([1, 100, 3]):
        run.deliver(slot, seconds=seconds)
    assert [one.round.seconds for one in run.versions] == pytest.approx([0, 0, 6.05])


def test_the_first_round_waits_by_the_pace_of_those_who_are_done(monkeypatch):
    run = Run(monkeypatch)
    assert not run.deliver(0, 1, after=30, seconds=30) and not run.next(after=20)
    assert run.deliver(2, seconds=50) == [10, 11, 12]


def test_a_dead_actor_is_waited_for_once_and_its_successor_joins(monkeypatch):
    run = Run(monkeypatch)
    run.deliver(0, 1, 2)
    assert not run.deliver(0, 2, after=1) and not run.next(after=3)
    assert run.next(after=0.1) == [10, 12]
    assert run.deliver(0, 2) == [10, 12]
    assert not run.deliver(1, steps=0) and run.deliver(0, 2) == [10, 12]
    assert not run.deliver(0, 2) and run.deliver(1) == [10, 11, 12]
    assert not run.rounds.late_steps


def test_a_late_rollout_is_left_out_and_rounds_then_wait_longer(monkeypatch, caplog):
    run = Run(monkeypatch)
    run.deliver(0, 1, 2)
    assert not run.deliver(0, 2) and run.next(after=5) == [10, 12]
    assert not run.deliver(1, version=run.versions[-1]) and run.rounds.late_steps == 11
    assert "actor 1 missed its round, so 11 steps" in caplog.text
    assert not run.deliver(0, 2) and not run.next(after=5)
    assert run.deliver(1) == [10, 11, 12]


def test_rollouts_for_the_learners_predecessor_are_left_out_without_blame(monkeypatch, caplog):
    run = Run(monkeypatch)
    former = run.versions[-1]._replace(incarnation="former")
    assert not run.deliver(0, 1, 2, version=former) and run.rounds.late_steps == 33
    assert run.deliver(0, 1, 2) == [10, 11, 12] and not caplog.text


def test_a_long_update_makes_no_actor_late(monkeypatch):
    run = Run(monkeypatch, "overlapped")
    run.deliver(0, 1, 2)
    assert not run.deliver(0, after=1000) and run.deliver(1, 2, after=1) == [10, 11, 12]


def test_no_actor_is_late_for_the_time_in_which_it_was_made_to_wait(monkeypatch):
    run = Run(monkeypatch)
    run.deliver(0, 1, 2)
    run.rounds.paused = lambda: True
    assert not run.deliver(0) and not run.next(after=1000)
    run.rounds.paused = lambda: False
    assert not run.next(after=1) and run.deliver(1, 2) == [10, 11, 12]


def test_an_inline_run_waits_for_all_whatever_the_clock_says(monkeypatch):
    run = Run(monkeypatch, timed=False)
    for _ in range(2):
        assert not run.deliver(0, 1) and not run.next(after=1000)
        assert run.deliver(2) == [10, 11, 12]
    assert not any(one.round.seconds for one in run.versions)


def test_a_free_batch_has_the_steps_of_an_update_from_whoever_comes():
    settings = {"actors.envs": 2, "agent.rollout_length": 5, "learner.batch_size": 21}
    source = FreeRunning(load_config({"env.id": "-"} | settings), queue := Queue())
    for slot, steps in [(1, 7), (0, 0), (1, 8), (1, 9)]:
        assert not source.next(0)
        queue.put(slot, Version("learner", steps), steps)
    assert [chunk.steps for chunk in source.next(0)] == [7, 8, 9] and not source.next(0)


def test_an_inline_run_ends_though_an_actor_that_waits_holds_the_budgets_last_steps(
    tmp_path, monkeypatch
):
    """Each rollout ends with a final observation, which leaves a part of its grant unused."""
    grant, claims = Budget.grant, itertools.count()

    def counted(*arguments):
        assert next(claims) < 200, "the actors wait for each other"
        return grant(*arguments)

    monkeypatch.setattr(Budget, "grant", counted)
    settings = {"env.id": "known_envs:Spell-v0", "env.kwargs.episodes": [(3, False)]}
    settings |= {"actors.count": 2, "agent.rollout_length": 4, "stop.env_steps": 98}
    settings |= {"actors.envs": 4, "agent.rollout_mode": "overlapped"}
    settings |= {"evaluation": {"episodes": 1, "envs": 1}, "algorithm.kwargs.epochs": 1}
    summary = train(SETTINGS | settings, run_dir=tmp_path, inline=True, quiet=True)
    assert 98 <= summary.env_steps < 98 + 2 * 4
