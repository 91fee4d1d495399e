"""The judges of `scripts/bench sets`, on players whose scores are known."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

with pytest.MonkeyPatch.context() as patch:
    for folder in ("benchmarks", "benchmarks/tasks"):
        patch.syspath_prepend(Path(__file__).parents[2] / "scripts" / folder)
    judges, dispatch, tours = map(importlib.import_module, ("sets_judges", "dispatch", "tours"))


def batched(rule, field):
    def step_batch(observation, *_):
        actions = [rule({field: items}) for items in observation[field]]
        return SimpleNamespace(action=np.array(actions), state=None)

    return SimpleNamespace(step_batch=step_batch)


@pytest.mark.parametrize("make", [dispatch.Dispatch, dispatch.DispatchSequence])
def test_a_rule_as_a_policy_meets_the_same_instances_in_both_forms(make):
    rule = dispatch.apparent_tardiness_cost
    costs = judges.policy_costs(make, batched(rule, "jobs"), 4)
    assert costs == pytest.approx(judges.rule_costs(dispatch.Dispatch, rule, 4))
    assert len(set(costs)) == 4


def test_a_tour_costs_its_length():
    for seed, cost in enumerate(judges.rule_costs(tours.Tours, tours.nearest_neighbour, 5)):
        home, *left = map(tuple, np.random.default_rng(seed).random((20, 2)))
        path = [home]
        while left:
            path.append(min(left, key=lambda city: np.hypot(*np.subtract(city, path[-1]))))
            left.remove(path[-1])
        assert cost == pytest.approx(np.hypot(*np.diff([*path, home], axis=0).T).sum())
