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
from qtroupe.agents.batch import ALONE
from qtroupe.agents.optimizers import Optimizers, _eigenvectors, configured_optimizer
from qtroupe.configs.roles import LearnerConfig
from qtroupe.core.errors import ConfigError, RunError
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
optimizers = pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "soap"])
CLIP = 0.05
DECAYING = {"lr": 0.02, "lr_final": 0.004, "lr_decay_updates": 4, "max_grad_norm": CLIP}


def named(optimizer):
    return OPTIMIZERS[optimizer][0] if optimizer in OPTIMIZERS else optimizer


def optimizing(transport, optimizer):
    learner = DECAYING | {"adam_eps": 1e-2, "optimizer": named(optimizer)}
    return Frozen(transport, agent__loss="squared", learner=learner)


def same_weights(ours, theirs):
    return all((one == theirs[name]).all() for name, one in ours.items())


def fitted(steps, inputs, targets, **settings):
    """The weights of a linear map, from 0, after these steps on its squared error."""
    config, weights = LearnerConfig(**settings), torch.zeros(targets.shape[1], inputs.shape[1])
    optimizer = configured_optimizer([weights.requires_grad_()], config)
    optimizers = Optimizers({"main": optimizer}, config, "test")
    for updates in range(steps):
        optimizers.follow_schedule(updates)
        optimizers.step((inputs @ weights.T - targets).square().mean(), 1, ALONE)
    return weights.detach()


def test_soap_is_adam_in_the_singular_vectors_of_the_gradients():
    """In float64, with new bases after 1, 2 and 4 updates."""
    inputs, targets = torch.randn(2, 8, 3, generator=torch.Generator().manual_seed(0))
    x, y, past = inputs.double(), targets.double(), torch.zeros(0, 3, 3).double()
    weights, mean, square = torch.zeros(3, 3, 3).double()
    left = right = torch.eye(3).double()
    for step in range(1, 8):
        gradient = 2 * (x @ weights.T - y).T @ x / y.numel()
        past = torch.cat([past * 0.997**0.5, gradient[None]])
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * (left.T @ gradient @ right) ** 2
        turned = left.T @ mean @ right / (1 - 0.9**step)
        weights -= 0.1 * left @ (turned / (square / (1 - 0.999**step)).sqrt()) @ right.T
        if step in (1, 2, 4):
            new = [torch.linalg.svd(one.flatten(0, 1)).Vh.T for one in (past.mT, past)]
            square = (new[0].T @ left) ** 2 @ square @ (right.T @ new[1]) ** 2
            left, right = new
    soap, adam = (fitted(7, inputs, targets, lr=0.1, optimizer=one) for one in ("soap", "adam"))
    assert (soap - weights).abs().max() < 1e-3 < 0.02 < (adam - weights).abs().max()


def test_without_float64_the_bases_approach_the_eigenvectors(monkeypatch):
    monkeypatch.setattr("qtroupe.agents.devices.has_float64", lambda device: False)
    covariance, basis = torch.tensor([[2.0, 1], [1, 2]]), torch.eye(2)
    for _ in range(12):
        basis = _eigenvectors(covariance, basis)
    assert (basis.T @ covariance @ basis).flatten().tolist() == pytest.approx(
        [3, 0, 0, 1], abs=1e-4
    )


def test_soap_refuses_kwargs():
    with pytest.raises(ConfigError, match="soap takes none"):
        fitted(1, *torch.ones(2, 2, 2), optimizer={"id": "soap", "kwargs": {"eps": 1}})


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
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
    for _ in range(3):  # after which no new bases are due
        trainer.update(batch)
    before = trainer.export_state().arrays
    records = batch.records | {"return": batch.records["return"] * 1e30}
    with pytest.raises(RunError, match="not finite at update 4"):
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
def test_only_our_own_optimisers_may_be_captured(optimizer):
    plan = plan_for("Spell", learner={"optimizer": named(optimizer), "device": "cpu"})
    assert Trainer(plan.agent).optimizers.stay_on_device == (optimizer in ("adam", "soap"))
