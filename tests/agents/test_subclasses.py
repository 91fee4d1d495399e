"""A subclass changes what it overrides and nothing else, and what overrides nothing is reported."""

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch
from support.frozen import SHIPPED, Frozen
from torch import nn

from qtroupe.agents import R2D2, ApeX
from qtroupe.agents.loading import stray_names
from qtroupe.agents.networks.heads import rescale_head
from qtroupe.launch import train


class Defers(ApeX):
    def make_head(self, features):
        return super().make_head(features)

    def bootstrap_value(self, next_q, next_target_q, mask):
        return super().bootstrap_value(next_q, next_target_q, mask)


class DefersR2D2(Defers, R2D2):
    pass


class SameLinear(nn.Linear):
    pass


class Absolute(ApeX):
    def td_loss(self, q, target):
        return (q - target).abs()


class Misspelt(ApeX):
    def value(self, next_q, next_target_q, mask):
        return next_target_q.mean(-1)


def thousandfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 1000 * reward)


def weights_after_a_run(folder, settings):
    config = {
        "env": {"id": "CartPole-v1", "wrappers": [thousandfold]},
        "agent": {"action_gap": 0, "double_q": True},  # as for any variant with its own rule
        "agent.network.hidden": [8],
        "actors.envs": 4,
        "replay": {"warmup": 100, "ratio": 2},
        "learner.batch_size": 8,
        "evaluation": {"episodes": 1, "every": 10**9},
        "stop.env_steps": 200,
    }
    train(config, settings, run_dir=folder, inline=True, quiet=True)
    return safetensors.numpy.load_file(folder / "last.safetensors")


@pytest.mark.parametrize(("algorithm", "subclass"), [("apex", Defers), ("r2d2", DefersR2D2)])
def test_a_trivial_subclass_gives_the_same_run(tmp_path, algorithm, subclass):
    plain = weights_after_a_run(tmp_path / "plain", {"algorithm": algorithm})
    assert plain["unit.size"] > 1000
    np.testing.assert_equal(weights_after_a_run(tmp_path / "own", {"algorithm": subclass}), plain)


def test_a_trivial_subclass_of_a_linear_head_keeps_its_values_when_the_scale_moves():
    head, features = SameLinear(3, 2).requires_grad_(False), torch.ones(3)
    before = head(features)
    rescale_head(head, torch.tensor(0.25))
    assert head(features) == pytest.approx(before / 4)


def test_a_variants_loss_is_in_the_outputs_unit(transport):
    frozen = Frozen(transport, algorithm=Absolute, **SHIPPED)
    algorithm, (q, target, _) = frozen.trainer.algorithm, frozen.targets()
    assert (unit := algorithm.network.unit.size.item()) > 5
    frozen.trainer.update(frozen.batch)
    assert frozen.trainer.loss_sum == pytest.approx((q - target).abs().mean().item() / unit)


def method(*arguments):
    return None


@pytest.mark.parametrize(
    ("base", "name", "member", "hook"),
    [
        (ApeX, "los", method, "loss"),
        (ApeX, "Make_head", staticmethod(method), "make_head"),
        (ApeX, "aim", classmethod(method), None),
        (ApeX, "bootstrap_values", method, "bootstrap_value"),
        (ApeX, "forward", method, None),
        (R2D2, "value", method, None),
        (R2D2, "item", "transitions", "items"),
    ],
)
def test_a_name_that_overrides_nothing_is_found(base, name, member, hook):
    mixin = type("Mixin", (), {name: member, "__module__": "elsewhere"})
    own = type("Own", (mixin, base), {"__module__": "elsewhere"})
    assert list(stray_names(own)) == [(name, hook)]


def test_a_run_reports_a_method_that_is_no_hook(tmp_path):
    weights_after_a_run(tmp_path, {"algorithm": Misspelt})
    warning = "defines value, which is no hook, and nothing calls it."
    assert warning in (tmp_path / "logs/coordinator-0.log").read_text()
