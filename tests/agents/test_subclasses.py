"""A subclass changes what it overrides and nothing else, and what overrides nothing is reported."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch
from support.frozen import SHIPPED, Frozen
from torch import nn

from qtroupe.agents import R2D2, Agent, ApeX
from qtroupe.agents.hooks import stray_names
from qtroupe.agents.networks.heads import rescale_head
from qtroupe.agents.policy.file import read_policy
from qtroupe.launch import resume, train


class Same(Agent):
    pass


class Defers(Agent):
    def head(self, features, actions):
        return super().head(features, actions)

    def value(self, online_q, target_q, mask):
        return super().value(online_q, target_q, mask)

    def loss(self, q, target):
        return super().loss(q, target)


class SameApeX(ApeX):
    pass


class SameR2D2(R2D2):
    pass


class SameLinear(nn.Linear):
    pass


class Absolute(Agent):
    def loss(self, q, target):
        self.seen = q, target
        return (q - target).abs()


class Misspelt(Agent):
    def valeu(self, online_q, target_q, mask):
        return target_q.mean(-1)


def thousandfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 1000 * reward)


def weights_after_a_run(folder, settings):
    config = {
        "env": {"id": "CartPole-v1", "wrappers": [thousandfold]},
        "agent.network.hidden": [8],
        "actors.envs": 4,
        "replay": {"warmup": 100, "ratio": 2},
        "learner.batch_size": 8,
        "evaluation": {"episodes": 1, "every": 10**9},
        "stop.env_steps": 200,
    }
    train(config, settings, run_dir=folder, inline=True, quiet=True)
    return safetensors.numpy.load_file(folder / "last.safetensors")


@pytest.mark.parametrize(("algorithm", "subclass"), [("apex", SameApeX), ("r2d2", SameR2D2)])
def test_a_trivial_subclass_gives_the_same_run(tmp_path, algorithm, subclass):
    plain = weights_after_a_run(tmp_path / "plain", {"algorithm": algorithm})
    assert plain["unit.size"] > 1000
    for key, part in [("agent.custom", Same), ("agent.custom", Defers), ("algorithm", subclass)]:
        ours = weights_after_a_run(tmp_path / part.__name__, {"algorithm": algorithm, key: part})
        np.testing.assert_equal(ours, plain, part.__name__)


def test_a_trivial_subclass_of_a_linear_head_keeps_its_values_when_the_scale_moves():
    head, features = SameLinear(3, 2).requires_grad_(False), torch.ones(3)
    before = head(features)
    rescale_head(head, torch.tensor(0.25))
    assert head(features) == pytest.approx(before / 4)


def test_an_agents_loss_gets_q_values_in_units_of_reward(transport):
    frozen = Frozen(transport, agent__custom=Absolute, **SHIPPED)
    algorithm, (q, target, _) = frozen.trainer.algorithm, frozen.targets()
    assert all(map(torch.equal, algorithm._custom._agent.seen, (q, target)))
    assert (unit := algorithm.network.unit.size.item()) > 5
    frozen.trainer.update(frozen.batch)
    assert frozen.trainer.loss_sum == pytest.approx((q - target).abs().mean().item() / unit)


def test_a_stored_run_whose_agent_had_no_automatic_scale_goes_on_without_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/agent-3", tmp_path / "run")
    updates = read_policy(folder / "last.safetensors").updates
    for steps in (260, 320):  # the second reads what the first has recorded
        resume(folder, {"stop.env_steps": steps}, inline=True, quiet=True)
        policy = read_policy(folder / "last.safetensors")
        assert policy.agent.network.output_scale == 1 and policy.updates > updates
        updates = policy.updates


def method(*arguments):
    return None


@pytest.mark.parametrize(
    ("base", "name", "member", "hook"),
    [
        (Agent, "los", method, "loss"),
        (Agent, "Head", staticmethod(method), "head"),
        (Agent, "td_loss", method, None),
        (Agent, "target", classmethod(method), None),
        (Agent, "train", method, None),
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


def test_a_run_reports_a_misspelt_hook_of_an_agent(tmp_path):
    weights_after_a_run(tmp_path, {"agent.custom": Misspelt})
    warning = "defines valeu, which is no hook, and nothing calls it. Did you mean value?"
    assert warning in (tmp_path / "logs/coordinator-0.log").read_text()
