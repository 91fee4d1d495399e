"""Errors and warnings that name a mistake in a user's algorithm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from own_algorithms import CORRIDOR, Cloning, variant
from support.rig import plan_of
from torch import nn

from qtroupe.agents import (
    Acted,
    Algorithm,
    ApeX,
    Loss,
    greedy,
)
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError
from qtroupe.tools.check import check


def loss_of(make):
    def loss(self, batch):
        return make(batch, batch.current(self.network)["output"].sum(-1))

    return variant(Cloning, loss=loss)


def acting(make):
    return variant(
        Cloning,
        explore=lambda self, outputs, context: make(greedy(outputs["output"], context.mask)),
    )


class Remembers(nn.Module):
    state_shape = (2,)


def with_a_half_buffer(self):
    ApeX.setup_learner(self)
    self.register_buffer("half_sized", torch.zeros(1, dtype=torch.bfloat16))


def with_a_loose_tensor(self):
    return {"alpha": torch.optim.SGD([torch.zeros(1, requires_grad=True)])}


HOOKS = {name: vars(Cloning)[name] for name in ("make_network", "explore", "decide", "loss")}
MISTAKES = [
    (variant(ApeX, make_optimizers=with_a_loose_tensor), "alpha has a tensor that no checkpoint"),
    (
        variant(ApeX, after_update=lambda self: self.target.follow(0.005)),
        "follow takes self.updates",
    ),
    (
        variant(Cloning, loss=lambda self, batch: self.network.in_units(1)),
        r"(?s)no `values`.*test_author_mistakes.py",
    ),
    (
        variant(
            Cloning, decide=lambda self, outputs, mask: {"action": outputs["output"].argmax(-1)}
        ),
        "decide chose an illegal action",
    ),
    (nn.Linear, "should be a subclass of qtroupe.agents.Algorithm"),
    (
        variant(Algorithm, **{k: v for k, v in HOOKS.items() if k != "decide"}),
        "lacks the method decide",
    ),
    (
        variant(ApeX, explor=HOOKS["explore"]),
        "defines explor, which is no hook. Did you mean explore",
    ),
    (variant(ApeX, after_updates=lambda self: None), "Did you mean after_update"),
    (variant(ApeX, make_optimisers=lambda self: {}), "Did you mean make_optimizers"),
    (variant(ApeX, item="sequences"), "defines item, .* Did you mean items"),
    (variant(ApeX, items="episodes"), "as its items, not 'episodes'"),
    (variant(ApeX, config_keys=("agent.los",)), "in its config_keys, .* Did you mean agent.loss"),
    (variant(ApeX, defaults_for=lambda spec: {}), "failed in defaults_for"),
    (variant(ApeX, Options=dict), r"class Options\(Algorithm.Options\)"),
    (variant(ApeX, defaults={"agent.gama": 1}), "in the defaults of .* Did you mean agent.gamma"),
    (variant(ApeX, defaults={"team.sad": True}), r"team.sad: only agent.\*, .* can have defaults"),
    (
        variant(ApeX, setup_learner=with_a_half_buffer),
        "a checkpoint holds tensors of NumPy's dtypes",
    ),
    (variant(Cloning, make_network=lambda self: None), "make_network should give a module"),
    (variant(Cloning, make_network=lambda self: Remembers()), 'needs items = "sequences"'),
    (
        variant(ApeX, make_head=lambda self, n: nn.Linear(n, 9)),
        r"output q, .* \[7, 1, 3\] .* not \[7, 1, 9\]",
    ),
    (variant(ApeX, td_loss=lambda self, q, t: (q - t).mean()), r"td_loss should give .* not \[\]"),
    (variant(ApeX, bootstrap_value=lambda self, q, t, mask: t), "bootstrap_value should give"),
    (
        variant(ApeX, first_errors=lambda self, steps, *_: steps.returns[0]),
        "first_errors should give",
    ),
    (
        variant(ApeX, value_estimate=lambda self, o, action, mask: action),
        "value_estimate should give",
    ),
    (variant(ApeX, make_optimizers=lambda self: [1]), "make_optimizers should give a dict"),
    (
        variant(ApeX, after_update=lambda self: 1 / 0),
        r"(?s)ZeroDivisionError.*test_author_mistakes.py",
    ),
    (
        variant(Cloning, decide=lambda self, outputs, mask: outputs["output"]),
        'decide should give a dict with an "action"',
    ),
    (
        variant(
            Cloning,
            decide=lambda self, outputs, mask: {"action": outputs["output"].argmax(-1).numpy()},
        ),
        "decide should give tensors",
    ),
    (acting(lambda action: action), "explore should give an Acted"),
    (
        acting(lambda action: Acted(action[:, 0])),
        r"explore, as its action, .* \[7, 1\] .* not \[7\]",
    ),
    (acting(lambda action: Acted(action / 1)), "as a NumPy array of int64"),
    (acting(lambda action: Acted(action + 3)), "outside the action space"),
    (acting(lambda action: Acted(action * 0)), "explore chose an illegal action"),
    (
        acting(lambda action: Acted(action, {"p": action[:, 0]})),
        r'shape of extras\["p"\] should begin with \[7, 1\]',
    ),
    (acting(lambda action: Acted(action, {"p": action * np.inf})), r'extras\["p"\] is not finite'),
    (loss_of(lambda batch, x: batch.mean(x)), "loss should give a Loss"),
    (loss_of(lambda batch, x: Loss(x)), "as its total, should give a tensor of shape"),
    (loss_of(lambda batch, x: Loss(x.sum().detach())), "not be detached"),
    (
        loss_of(lambda batch, x: Loss(batch.mean(x[..., 0]))),
        r"batch.mean .* \[1, 11, 1\] .* not \[1, 11\]",
    ),
    (loss_of(lambda batch, x: Loss(x.sum(), errors=x[0])), r"as its errors, .* not \[11, 1\]"),
    (
        loss_of(lambda batch, x: Loss({"mian": x.sum()})),
        "mian, which is no optimiser. Did you mean main",
    ),
    (loss_of(lambda batch, x: Loss(x.sum(), metrics={"x": x})), "metric x should be a scalar"),
    (loss_of(lambda batch, x: Loss(x.sum(), metrics={"<b>": 1})), "a metric's name should be"),
    (loss_of(lambda batch, x: batch.replace(returns=x[0])), "batch.replace: returns should"),
    (loss_of(lambda batch, x: batch.replace(rows=batch.rows)), "batch.replace cannot change rows"),
]


@pytest.mark.parametrize(("algorithm", "reason"), MISTAKES, ids=[one[1][:40] for one in MISTAKES])
def test_check_names_a_mistake(algorithm, reason):
    with pytest.raises(ConfigError, match=reason):
        check(CORRIDOR, {"algorithm": algorithm})


class WithHelpers(ApeX):
    def losses(self, q, target):
        return (q - target).abs()

    def td_loss(self, q, target):
        return self.losses(q, target) + from_outside(self, q)

    def q_loss(self, q):
        return 0 * q


def from_outside(algorithm, q):
    return algorithm.q_loss(q)


def with_a_spare_layer(self):
    ApeX.setup_learner(self)
    self.spare = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"algorithm": WithHelpers}, None),
        ({"algorithm": Cloning, "agent.gamma": 0.5, "learner.lr": 0.1}, None),
        # A class that does not say which keys it reads may read any.
        ({"algorithm": variant(Cloning), "actors.epsilon": 0.1, "agent.loss": "squared"}, None),
        (
            {"algorithm": variant(ApeX, config_keys=()), "agent.loss": "squared"},
            "ignores agent.loss.",
        ),
        (
            {"algorithm": Cloning, "actors.epsilon": 0.1, "learner.target_every": 3},
            "ignores actors.epsilon, learner.target_every.",
        ),
        (
            {"algorithm": Cloning, "agent.network.output_scale": 2},
            "ignores agent.network.output_scale.",
        ),
        ({"algorithm": Cloning, "team.method": "vdn"}, "ignores team.method."),
        ({"algorithm": variant(ApeX, after_update=lambda self: None)}, "target never moved"),
        (
            {
                "algorithm": variant(
                    ApeX,
                    after_update=lambda self: self.updates % 2 or self.target.follow(self.updates),
                )
            },
            None,
        ),
        (
            {
                "algorithm": variant(
                    ApeX,
                    setup_learner=with_a_spare_layer,
                    make_optimizers=lambda self: {
                        "q": self.optimizer_for(self.network.parameters()),
                        "spare": self.optimizer_for(self.spare.parameters()),
                    },
                )
            },
            "No gradient reached the optimiser spare",
        ),
        (
            {"algorithm": variant(ApeX, defaults={"agent.network.core": "gru"})},
            'or items = "sequences"',
        ),
        (
            {
                "algorithm": variant(
                    Cloning,
                    decide=lambda self, outputs, mask: {
                        "action": greedy(torch.rand(mask.shape), mask)
                    },
                )
            },
            "global generator",
        ),
        ({"agent.network.core": "gru"}, "apex ignores agent.network.core. Sequences and memory"),
        ({"agent.munchausen_temperature": 1}, "apex ignores agent.munchausen_temperature."),
        (
            {"algorithm": "r2d2", "agent.network": {"core": None, "lstm": 3}},
            "ignores agent.network.lstm.",
        ),
        (
            {"algorithm": variant(ApeX, select_action=lambda self: 0)},
            "select_action, which is no hook",
        ),
        (
            {
                "algorithm": variant(
                    ApeX,
                    setup_learner=with_a_spare_layer,
                    make_optimizers=lambda self: {
                        "q": self.optimizer_for(self.network.parameters())
                    },
                )
            },
            "No optimiser has spare.weight and 1 more",
        ),
    ],
)
def test_what_has_no_effect_is_reported_and_nothing_else(settings, warning):
    warnings = plan_of(load_config(CORRIDOR, settings)).facts.algorithm.warnings
    assert [warning in one for one in warnings] == [True] * bool(warning)


class Late(ApeX):
    def after_updates(self):
        pass


def test_train_names_a_mistake_before_it_makes_a_folder(commands):
    result = commands.invoke("train", "cartpole", f"algorithm={__name__}:Late")
    assert result.returncode == 2 and "Did you mean after_update?" in result.stderr
    assert not list(commands.folder.iterdir())


class MeanOfPresent(nn.Module):
    """It gives NaN for all zeros, which its environment never shows."""

    def __init__(self, example):
        super().__init__()

    def forward(self, observation):
        return (observation / observation.sum(1, keepdim=True)).float()


def always_present():
    space = gym.spaces.MultiBinary(3)
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda _: np.int8([1, 0, 1]), space
    )


@pytest.mark.parametrize("algorithm", ["apex", "r2d2", Cloning])
def test_an_encoder_need_not_make_sense_of_the_trials_observations(monkeypatch, algorithm):
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 100)
    monkeypatch.setattr("qtroupe.tools.check.check_copies", lambda *_: None)
    tree = {
        "algorithm": algorithm,
        "env.id": always_present,
        "agent.network.encoder": MeanOfPresent,
    }
    assert np.isfinite(check(tree, {})["loss"])
