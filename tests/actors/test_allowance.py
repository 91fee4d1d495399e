"""The bound on the CPU time of evaluations."""

import pytest

from qtroupe.actors.evaluation.allowance import Allowance
from qtroupe.configs.goals import shortfalls
from qtroupe.configs.loading import load_config


def share_taken(config, scores, cost=0.5):
    """Over 1,000 s, by an evaluator that always wants to play. The last score repeats."""
    now, spent, scores = [0.0], 0, list(scores)
    allowance = Allowance(0.1, shortfalls(config, 0, 0), lambda: now[0])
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
def test_evaluations_take_their_share_and_more_near_a_goal(settings, scores, share, cost):
    taken = share_taken(load_config("cartpole", settings), scores, cost)
    assert taken == pytest.approx(share, rel=0.15)


def test_a_long_rest_saves_up_no_more_than_ten_seconds_worth():
    now = [0.0]
    allowance = Allowance(0.1, {}, lambda: now[0])
    now[0] = 1e4
    assert allowance.allows
    allowance.spend(0.9)
    assert allowance.allows
    allowance.spend(0.2)
    assert not allowance.allows
