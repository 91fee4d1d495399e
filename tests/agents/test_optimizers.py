"""Optimisers against plain torch: by their config key, and one for each named loss."""

import dataclasses

import pytest
import torch
from support.frozen import (
    Frozen,
    reconfigured,
)
from support.rig import plan_for, weights_of
from torch import nn

from qtroupe.agents import ApeX, Loss
from qtroupe.core.errors import RunError
from qtroupe.learner.learner import Checkpoints
from qtroupe.learner.trainer import Trainer
from qtroupe.storage.archive import ArchiveSeries
from qtroupe.storage.upgrade import CHECKPOINT

# What the config says, and the same in plain torch. `learner.adam_eps` is 0.01.
OPTIMIZERS = {
    "adam": ("adam", torch.optim.Adam, {"eps": 1e-2}),
    "adam_with_kwargs": (
        {"id": "adam", "kwargs": {"amsgrad": True, "eps": 0.1}},
        torch.optim.Adam,
        {"amsgrad": True, "eps": 0.1},
    ),
    "adamw": (
        {"id": "adamw", "kwargs": {"weight_decay": 0.3, "betas": [0.5, 0.9]}},
        torch.optim.AdamW,
        {"weight_decay": 0.3, "betas": (0.5, 0.9), "eps": 1e-2},
    ),
    "rmsprop": ("rmsprop", torch.optim.RMSprop, {"eps": 1e-2}),
    "sgd": ("sgd", torch.optim.SGD, {}),
    "momentum": ({"id": "sgd", "kwargs": {"momentum": 0.9}}, torch.optim.SGD, {"momentum": 0.9}),
    "nadam": ("torch.optim:NAdam", torch.optim.NAdam, {"eps": 1e-2}),
}
optimizers = pytest.mark.parametrize("optimizer", OPTIMIZERS)
CLIP = 0.05
DECAYING = {"lr": 0.02, "lr_final": 0.004, "lr_decay_updates": 4, "max_grad_norm": CLIP}


def optimizing(transport, optimizer):
    learner = DECAYING | {"adam_eps": 1e-2, "optimizer": OPTIMIZERS[optimizer][0]}
    return Frozen(transport, agent__loss="squared", learner=learner)


def same_weights(ours, theirs):
    return all((one == theirs[name]).all() for name, one in ours.items())


@optimizers
def test_an_optimisers_updates_equal_a_plain_loop(transport, optimizer):
    frozen, (_, make, kwargs) = optimizing(transport, optimizer), OPTIMIZERS[optimizer]
    ours, network = Trainer(frozen.plan.agent), frozen.trainer.algorithm.network
    start, plain = weights_of(ours), make(network.parameters(), lr=0.02, **kwargs)
    schedule = torch.optim.lr_scheduler.LinearLR(plain, 1, 0.2, 4)
    for _ in range(6):
        q, goal, _ = frozen.targets()
        plain.zero_grad()
        ((goal - q).square() / 2).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), CLIP) > CLIP
        plain.step()
        schedule.step()
        ours.update(frozen.batch)
    ours, wanted = weights_of(ours), weights_of(frozen.trainer)
    assert max(abs(wanted[name] - start[name]).max() for name in start) > 5e-4
    for name in wanted:
        assert ours[name] == pytest.approx(wanted[name], abs=2e-6), name


@optimizers
@pytest.mark.parametrize("before_break", [0, 2])
def test_a_checkpoint_changes_no_later_update(transport, tmp_path, optimizer, before_break):
    frozen, files = optimizing(transport, optimizer), ArchiveSeries(tmp_path, CHECKPOINT, "run", 2)
    unbroken, restored = frozen.trainer, Trainer(reconfigured(frozen.plan.agent, seed=1))
    for _ in range(before_break):
        unbroken.update(frozen.batch)
    Checkpoints(files, 60, unbroken).save()
    Checkpoints(files, 60, restored).restore()
    for _ in range(3):
        assert (unbroken.update(frozen.batch) == restored.update(frozen.batch)).all()
    assert same_weights(weights_of(unbroken), weights_of(restored))


@optimizers
def test_an_overflow_leaves_the_weights_and_the_optimiser_clean(transport, optimizer):
    frozen = optimizing(transport, optimizer)
    trainer, batch = frozen.trainer, frozen.batch
    trainer.update(batch)
    before = trainer.export_state().arrays
    records = batch.records | {"return": batch.records["return"] * 1e30}
    with pytest.raises(RunError, match="not finite at update 2"):
        trainer.update(dataclasses.replace(batch, records=records))
    assert same_weights(trainer.export_state().arrays, before)


class TwoLosses(ApeX):
    """Each loss depends on both numbers. That of `y` is given at every second update."""

    def setup_learner(self):
        self.x, self.y = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(3.0))

    def make_optimizers(self):
        parts = {"q": self.network.parameters(), "x": [self.x], "y": [self.y]}
        return {name: self.optimizer_for(part) for name, part in parts.items()}

    def loss(self, batch):
        product = self.x * self.y
        return Loss({"x": product} | ({"y": -2 * product} if self.updates % 2 else {}))

    def after_update(self):
        pass


@pytest.mark.parametrize(
    ("learner", "wanted"),
    [
        # The gradients are y for x, and −2x for y, both from before either steps.
        ({"optimizer": "sgd"}, [(1.7, 3), (1.4, 3.34), (1.066, 3.34)]),
        # Each is clipped by its own norm, and Adam's first steps are as long as its rate.
        ({"optimizer": "sgd", "max_grad_norm": 0.5}, [(1.95, 3), (1.9, 3.05), (1.85, 3.05)]),
        ({"optimizer": "adam", "max_grad_norm": 0.5}, [(1.9, 3), (1.8, 3.1), (1.7, 3.1)]),
        # Weight decay would show any step of an optimiser that was not named.
        (
            {"optimizer": {"id": "sgd", "kwargs": {"weight_decay": 1}}},
            [(1.5, 3), (1.05, 3), (0.645, 3)],
        ),
    ],
)
def test_named_losses_step_only_their_own_optimisers(transport, learner, wanted):
    frozen = Frozen(transport, algorithm=TwoLosses, learner={"lr": 0.1} | learner)
    trainer, before = frozen.trainer, weights_of(frozen.trainer)
    for pair in wanted:
        assert trainer.update(frozen.batch) is None
        assert (trainer.algorithm.x.item(), trainer.algorithm.y.item()) == pytest.approx(pair)
    assert same_weights(weights_of(trainer), before)


@optimizers
def test_only_the_default_optimiser_may_be_captured(optimizer):
    plan = plan_for("Spell", learner={"optimizer": OPTIMIZERS[optimizer][0], "device": "cpu"})
    assert Trainer(plan.agent).optimizers.stay_on_device == (optimizer == "adam")
