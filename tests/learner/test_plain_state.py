"""A checkpoint holds what a user's algorithm keeps outside its weights and buffers."""

import collections
import json

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from support.rig import LISTING, Rig, plan_for, weights_of

from qtroupe.agents import ApeX
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.learner.trainer import Trainer
from qtroupe.storage.archive import Archive

SMALL = {"agent__network": {"hidden": [16]}, "actors__envs": 3, "learner__device": "cpu"}


class Scheduled(ApeX):
    def setup_learner(self):
        super().setup_learner()
        self.calls, self.weight, self.last = 0, torch.ones(()), None
        self.aliases, self.moments = {"weight": self.weight}, RunningMeanStd()
        self.seen, self.recent = collections.defaultdict(int), collections.deque(maxlen=2)

    def make_optimizers(self):
        sgd = torch.optim.SGD(self.network.parameters(), lr=self.config.learner.lr)
        self.schedulers = [torch.optim.lr_scheduler.StepLR(sgd, 2, 0.5)]
        return {"main": sgd}

    def after_update(self):
        super().after_update()
        self.schedulers[0].step()
        self.calls += 1
        self.weight *= 0.5
        self.last = np.float32(self.calls)
        self.seen[self.calls % 2, b"key"] += 1
        self.recent.append(self.calls)
        self.moments.update(np.array([self.calls]))


class Lazy(ApeX):
    ready = False

    def after_update(self):
        if not self.ready:
            self.ready, self.counter = True, iter(range(100))
        self.count = next(self.counter)


@pytest.fixture
def resumed(transport):
    """Gives a trainer after 3 updates and 3 more from its checkpoint, and one with no break."""

    def train(before, **changes):
        plans = [plan_for("Cue", **LISTING | SMALL | before | one) for one in ({}, changes)]
        first, second = (Trainer(plan.agent) for plan in plans)
        rig = Rig(plans[0], transport, arrays=weights_of(first))
        rig.act(rig.actor(PolicyRunner), 100)
        batch = rig.everything()
        for _ in range(3):
            first.update(batch)
        facts, arrays = first.export_state()
        second.import_state(Archive(json.loads(json.dumps(facts)), arrays))
        for one in (first, second) * 3:
            one.update(batch)
        return second, first

    return train


def rate(trainer):
    return trainer.optimizers.named["main"].param_groups[0]["lr"]


def test_a_scheduler_and_plain_attributes_go_on(resumed):
    trainer, unbroken = resumed({"algorithm": Scheduled, "learner__lr": 0.08})
    algorithm = trainer.algorithm
    assert rate(trainer) == 0.01
    assert (algorithm.calls, algorithm.last, list(algorithm.recent)) == (6, 6, [5, 6])
    assert algorithm.aliases["weight"] is algorithm.weight and algorithm.weight == 1 / 64
    assert algorithm.seen == {(0, b"key"): 3, (1, b"key"): 3}
    assert algorithm.moments.mean == pytest.approx(3.5, rel=1e-3)
    for name, weights in weights_of(unbroken).items():
        np.testing.assert_allclose(weights_of(trainer)[name], weights, atol=1e-6)


def test_a_new_learning_rate_beats_the_stored_one(resumed):
    trainer, _ = resumed({"algorithm": Scheduled, "learner__lr": 0.08}, learner__lr=0.4)
    assert rate(trainer) == 0.1  # halved at updates 4 and 6


def test_the_configs_schedule_can_be_taken_back(resumed):
    settings = {"learner__optimizer": "sgd", "learner__lr": 0.08, "learner__lr_decay_updates": 4}
    trainer, _ = resumed(settings, learner__lr_decay_updates=None)
    assert rate(trainer) == 0.08


def test_a_flag_is_not_kept_without_the_object_that_it_stands_for(resumed, caplog):
    trainer, _ = resumed({"algorithm": Lazy})
    assert trainer.algorithm.count == 2
    assert "since it cannot keep counter" in caplog.text


class Weighted(ApeX):
    class Options(ApeX.Options):
        weight: float = 1

    def setup_learner(self):
        super().setup_learner()
        self.weight = self.options.weight


def test_new_options_and_a_new_target_period_beat_the_checkpoint(resumed):
    own = {"id": "test_plain_state:Weighted", "kwargs": {"weight": 2}}
    changes = {"algorithm": own | {"kwargs": {"weight": 3}}, "learner__target_every": 2}
    trainer, unbroken = resumed({"algorithm": own}, **changes)

    def has_followed(algorithm):
        pairs = algorithm.network.parameters(), algorithm.target.parameters()
        return all(map(torch.equal, *pairs))

    assert (trainer.algorithm.weight, unbroken.algorithm.weight) == (3, 2)
    assert has_followed(trainer.algorithm) and not has_followed(unbroken.algorithm)
