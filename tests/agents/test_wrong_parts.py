"""Errors that name a wrong core, head, exploration or optimiser."""

import numpy as np
import pytest
import torch
from known_parts import Counting, Leaky, Ramp
from support.rig import plan_for
from torch import nn

from qtroupe.agents import Acted
from qtroupe.core.errors import ConfigError


class BadCore(Leaky):
    def __init__(self, features, fault):
        super().__init__(features)
        self.fault = fault
        if fault == "no_shape":
            del self.state_shape

    def forward(self, inputs, state):
        outputs, state = super().forward(inputs, state)
        return {
            "no_state": outputs,
            "batch_first": (outputs.transpose(0, 1), state),
            "last_only": (outputs[-1], state),
            "state_by_layer": (outputs, state[None]),
        }[self.fault]


def one_too_many(features, actions):
    return nn.Linear(features, actions + 1)


def too_narrow(features, actions):
    return nn.Linear(features + 1, actions)


def no_module(features, actions):
    return torch.relu


class BadExploration:
    def __init__(self, fault):
        self.fault = fault

    def __call__(self, outputs, context):
        action = np.ones(outputs["q"].shape[:2], np.int64)
        return {
            "bare": action,
            "no_players": Acted(action[:, 0]),
            "floats": Acted(action * 1.0),
            "outside": Acted(action * 3),
            "illegal": Acted(action * 0),
        }[self.fault]


def no_optimizer(parameters, lr):
    return list(parameters)


def given(part, **kwargs):
    return {"id": part, "kwargs": kwargs}


CORE, HEAD = "agent.network.core", "agent.network.head"
EXPLORATION, OPTIMIZER = "actors.exploration", "learner.optimizer"


@pytest.mark.parametrize(
    ("key", "part", "reason"),
    [
        (CORE, "gur", "gru"),
        (CORE, "nowhere:Core", "cannot import nowhere"),
        (CORE, given("gru", size=3), "gru has none"),
        (CORE, given(Leaky, size=3), "Leaky could not be built.*'size'"),
        (CORE, given(BadCore, fault="no_shape"), "BadCore should be .* state_shape"),
        (CORE, given(BadCore, fault="no_state"), r"BadCore.* should give \(outputs, state\)"),
        (CORE, given(BadCore, fault="batch_first"), r"BadCore.* \[3, 2, 5\].* not \[2, 3, 5\]"),
        (CORE, given(BadCore, fault="last_only"), r"BadCore.* \[3, 2, 5\].* not \[2, 5\]"),
        (CORE, given(BadCore, fault="state_by_layer"), r"BadCore.* \[2, 6\].* not \[1, 2, 6\]"),
        (HEAD, "nowhere:Head", "cannot import nowhere"),
        (HEAD, given(Ramp, slop=3), "Ramp could not be built.*'slop'"),
        (HEAD, one_too_many, r"3\].* not .*4\]"),
        (HEAD, too_narrow, "shapes cannot be multiplied"),
        (HEAD, no_module, "should be a module"),
        (EXPLORATION, "nowhere:Exploration", "cannot import nowhere"),
        (EXPLORATION, given(Counting, step=3), "Counting could not be built.*'step'"),
        (EXPLORATION, given(BadExploration, fault="bare"), "should give an Acted"),
        (EXPLORATION, given(BadExploration, fault="no_players"), r"\[7, 1\].* not \[7\]"),
        (EXPLORATION, given(BadExploration, fault="floats"), "NumPy array of int"),
        (EXPLORATION, given(BadExploration, fault="outside"), "outside the action space"),
        (EXPLORATION, given(BadExploration, fault="illegal"), "an illegal action"),
        (OPTIMIZER, "adamm", "adamw"),
        (OPTIMIZER, "torch.optim:Nadam", "Did you mean NAdam"),
        (OPTIMIZER, given("adamw", decay=0.1), "adamw could not be built.*'decay'"),
        (OPTIMIZER, given("sgd", momentum=-1), "sgd could not be built.*momentum"),
        (OPTIMIZER, given("sgd", lr=0.1), "set learner.lr instead"),
        (OPTIMIZER, no_optimizer, "should give a torch.optim.Optimizer"),
    ],
)
def test_a_wrong_part_is_named(key, part, reason):
    with pytest.raises(ConfigError, match=reason) as raised:
        plan_for("Spell", {"masked": True}, algorithm="r2d2", **{key: part})
    assert key in str(raised.value)
