"""Which of a user's parts rule a graph out."""

import pytest
from known_parts import Counting, Leaky, Ramp
from support.rig import plan_for

from qtroupe.agents import R2D2
from qtroupe.agents.graphs.recorded import graph_obstacles
from qtroupe.learner.trainer import Trainer


class Silent(R2D2):
    """It does not say whether it may be captured."""


class Capturable(R2D2):
    cuda_graphs = True


class ChildOfCapturable(Capturable):
    pass


class CapturableRamp(Ramp):
    cuda_graphs = True


class CapturableLeaky(Leaky):
    cuda_graphs = True


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"algorithm": "apex"}, True),
        ({}, True),
        ({"agent__network__core": "gru"}, True),
        ({"actors__exploration": Counting}, True),
        ({"algorithm": Silent}, False),
        ({"algorithm": Capturable}, True),
        ({"algorithm": ChildOfCapturable}, False),
        ({"algorithm": Capturable, "agent__network__head": Ramp}, False),
        ({"agent__network__head": CapturableRamp}, True),
        ({"agent__network__core": Leaky}, False),
        ({"agent__network__core": CapturableLeaky}, True),
        ({"agent__network__core": CapturableLeaky, "agent__network__head": Ramp}, False),
    ],
)
def test_cuda_graphs_need_the_word_of_each_class_of_the_users(settings, allowed):
    plan = plan_for("Spell", **{"algorithm": "r2d2", "learner__device": "cpu"} | settings)
    trainer = Trainer(plan.agent)
    assert (not graph_obstacles(trainer.algorithm)) == allowed


@pytest.mark.parametrize(
    "add_code",
    [
        lambda layer: layer.register_forward_hook(print),
        lambda layer: layer.register_forward_pre_hook(print),
        lambda layer: layer.weight.register_hook(print),
        lambda layer: setattr(layer, "forward", print),
    ],
)
def test_code_that_is_added_to_a_layer_of_torchs_needs_that_word_too(add_code):
    trainer = Trainer(plan_for("Spell", learner__device="cpu").agent)
    add_code(layer := trainer.algorithm.network.torso[0])
    assert graph_obstacles(trainer.algorithm) == ["a hook or function added to Linear"]
    layer.cuda_graphs = True
    assert graph_obstacles(trainer.algorithm) == []
