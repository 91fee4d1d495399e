"""With several learners, what a loss changes is the same as with one, or the run is refused."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.rig import LISTING, Rig, plan_for, plan_of, weights_of
from support.thread_group import ThreadGroup

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import at
from qtroupe.learner.drift import DriftCheck
from qtroupe.learner.trainer import Trainer

SMALL = {"agent__network": {"hidden": [16], "lstm": 8}, "actors__envs": 3, "learner__device": "cpu"}
SMALL |= {"learner__count": 2, "learner__adam_eps": 1e-2}
EPISODES = {"episodes": [(3, True), (23, False), (1, False), (14, True)]}


def part_of(batch, part):
    fields = {name: getattr(batch, name)[part] for name in ("keys", "weights", "before", "after")}
    rows = {name: column[:, part] for name, column in batch.rows.items()}
    return dataclasses.replace(batch, rows=rows, records=at(batch.records, part), **fields)


def two_and_one(transport, algorithm, updates):
    """Three trainers: two have had a part of each batch, and the last has had the whole."""
    plan = plan_for("Spell", EPISODES, algorithm=algorithm, **LISTING | SMALL)
    trainers = [Trainer(plan.agent) for _ in range(3)]
    rig = Rig(plan, transport, arrays=weights_of(trainers[0]))
    rig.act(rig.actor(PolicyRunner), 200)
    whole, given, barrier = rig.everything(), [None, None], threading.Barrier(2, timeout=60)
    steps = trainers[0].steps_per_item

    def learn(rank):
        own = part_of(whole, slice(5, None) if rank else slice(5))
        share = own.count_trained(steps) / whole.count_trained(steps)
        drift = DriftCheck(trainers[rank], group := ThreadGroup(rank, given, barrier))
        for _ in range(updates):
            drift.before_update()
            trainers[rank].update(own, share, group)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(learn, range(2)))
    for _ in range(updates):
        trainers[2].update(whole)
    return trainers


@pytest.mark.parametrize("algorithm", ["novelty", "rnd:RND", "stateful_algorithms:Shared"])
def test_two_learners_keep_the_state_of_one(transport, monkeypatch, algorithm):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/algorithms")
    first, second, alone = (
        one.algorithm.state_dict() for one in two_and_one(transport, algorithm, 3)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # The predictor's Adam has an ε that magnifies rounding.
    kept = [name for name in alone if not name.startswith("predictor")]
    torch.testing.assert_close(
        *({name: one[name] for name in kept} for one in (first, alone)), rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("Centring", "usual follows each learner's own part.*batch.whole_mean"),
        ("InPython", "keeps between updates"),
        ("Normalised", "running_mean follows.*LayerNorm"),
        ("PerItem", "shapes that do not depend on its part"),
    ],
)
def test_state_that_each_learner_would_keep_apart_is_refused_at_the_start(algorithm, message):
    plan_for("Cue", algorithm=f"stateful_algorithms:{algorithm}", **SMALL | {"learner__count": 1})
    with pytest.raises(ConfigError, match=f"learner.count: .*{message}"):
        plan_for("Cue", algorithm=f"stateful_algorithms:{algorithm}", **SMALL)


def test_state_that_parts_only_later_ends_the_run(transport):
    with pytest.raises(ConfigError, match=r"learner\.count: usual follows"):
        two_and_one(transport, "stateful_algorithms:Late", 9)


def test_schedules_and_noise_are_not_refused(transport):
    first, second, _ = two_and_one(transport, "stateful_algorithms:Harmless", 3)
    assert first.updates == 3 and first.algorithm.noise != second.algorithm.noise


def test_the_gradients_norm_is_that_of_the_whole_batch(transport):
    first, second, alone = (one.grad_norm_sum for one in two_and_one(transport, "apex", 1))
    assert first == second == pytest.approx(alone, rel=1e-5) and alone > 0


def test_with_rollouts_only_what_follows_a_part_of_a_minibatch_is_refused():
    settings = {"env.id": "CartPole-v1", "algorithm": "stateful_algorithms:RunningPPO"}
    plan_of(load_config(settings, ["learner.count=2", "algorithm.kwargs.whole=true"]))
    with pytest.raises(ConfigError, match=r"learner\.count: something that the loss keeps"):
        plan_of(load_config(settings, "learner.count=2"))
