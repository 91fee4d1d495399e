"""The bound on the CPU time of evaluations."""

import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from qtroupe.configs.goals import shortfalls
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.evaluation.evaluator import Allowance, Evaluator


@pytest.fixture
def now(monkeypatch):
    """The time that the evaluator's module reads, as a list of one."""
    now = [0.0]
    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr("qtroupe.evaluation.evaluator.time", clock)
    return now


def share_taken(now, config, scores, cost):
    """Over 1,000 s, by an evaluator that always wants to play. The last score repeats."""
    spent, scores = 0, list(scores)
    allowance = Allowance(0.1, shortfalls(config, 0, 0))
    while now[0] < 1000:
        if allowance.allows:
            now[0], spent = now[0] + cost, spent + cost
            allowance.spend(cost)
            allowance.note(shortfalls(config, *(scores.pop(0) if scores[1:] else scores[0])))
        now[0] += 0.02
    return spent / 1000


COST = [
    "stop.eval_return=null",
    "stop.eval_metric=1",
    "evaluation={metric: cost, lower_is_better: true}",
]


@pytest.mark.parametrize(
    ("settings", "scores", "share"),
    [
        (["stop.eval_return=null"], [(10, None), (499, None)], 0.1),
        ([], [(10, None), (200, None)], 0.1),
        ([], [(10, None), (450, None)], 0.4),
        ([], [(450, None)], 0.4),
        ([], [(10, None), (450, None), (200, None)], 0.1),
        (COST, [(0, 10), (0, 8)], 0.1),
        (COST, [(0, 10), (0, 2)], 0.4),
    ],
)
@pytest.mark.parametrize("cost", [0.05, 5])
def test_evaluations_take_their_share_and_more_near_a_goal(now, settings, scores, share, cost):
    taken = share_taken(now, load_config("cartpole", settings), scores, cost)
    assert taken == pytest.approx(share, rel=0.15)


def test_a_long_rest_saves_up_no_more_than_ten_seconds_worth(now):
    allowance = Allowance(0.1, {})
    now[0] = 1e4
    assert allowance.allows
    allowance.spend(0.9)
    assert allowance.allows
    allowance.spend(0.2)
    assert not allowance.allows


@pytest.mark.parametrize(
    ("own_cpu", "settings", "due"),
    [(1, [], 100), (0.01, [], 7000), (1, ["env.single_copy=true"], 7000)],
)
def test_it_rests_by_steps_where_its_own_cpu_time_is_not_the_cost(
    monkeypatch, own_cpu, settings, due
):
    def carry_out(assignment, incarnation):
        time.sleep(0.01)
        yield 7000
        return Mock(mean_return=1, metric=None, held_out=False, weights=assignment.weights)

    monkeypatch.setattr(time, "process_time", lambda: own_cpu * time.monotonic())
    monkeypatch.setattr("qtroupe.evaluation.evaluator.Client", Mock())
    config = load_config("cartpole", ["evaluation={every: 100, schedule: budget}", *settings])
    place = Mock(config=config, timed=True)
    member, learner = place.member, place.read_weights()
    member.orders.assigning = False
    learner.collect.return_value = Weights(Version("learner", 0), 0, {})
    evaluator = Evaluator(place, SimpleNamespace(carry_out=carry_out))
    while not member.report.called:
        evaluator.step(0)
    learner.ask.reset_mock()
    while not learner.ask.called:
        learner.collect.return_value = None
        evaluator.step(0.01)
    learner.ask.assert_called_with(due)
