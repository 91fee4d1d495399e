"""Networks, the policy file and `load_policy`."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from support.policies import save
from support.rig import LISTING, Rig, plan_for

from qtroupe.agents import load_policy
from qtroupe.agents.networks.encoders import build_encoder
from qtroupe.agents.policy import file as policy_file
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.spec import choose_network
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.core.leaves import Leaf
from qtroupe.core.spec import EnvSpec
from qtroupe.storage.upgrade import Format


def encoder_plan(leaf):
    return choose_network(load_config("cartpole"), EnvSpec((leaf,), 2), False).encoders[0]


def encoder_for(leaf):
    return build_encoder(leaf, encoder_plan(leaf), EnvSpec((leaf,), 2))


@pytest.mark.parametrize(
    ("shape", "dtype", "height_axis", "layers"),
    [
        ((4, 84, 84), "uint8", 1, 3),
        ((210, 160, 3), "uint8", 0, 3),
        ((3, 210, 160), "uint8", 1, 3),
        ((4, 64, 64, 3), "uint8", 1, 3),
        ((84, 84), "uint8", 0, 3),
        ((10, 10, 10), "bool", 0, 1),
        ((8, 8, 111), "float32", 0, 1),
        ((3, 3, 2), "bool", 0, 0),
        ((10, 64), "float32", 0, 0),
    ],
)
def test_images_are_recognised_by_their_shape(shape, dtype, height_axis, layers):
    plan = encoder_plan(Leaf((), shape, dtype))
    assert (plan.height_axis, len(plan.convolutions)) == (height_axis, layers)


def test_channel_first_and_last_images_give_the_same_features():
    first, last = Leaf((), (3, 9, 11), "uint8"), Leaf((), (9, 11, 3), "uint8")
    one, other = (encoder_for(leaf) for leaf in (first, last))
    other.load_state_dict(one.state_dict())
    images = torch.randint(256, (2, 3, 9, 11), dtype=torch.uint8)
    one.observe(images)
    other.observe(images.permute(0, 2, 3, 1))
    assert 0.1 < one(images).std() < 1
    assert torch.allclose(one(images), other(images.permute(0, 2, 3, 1)), atol=1e-5)


def test_categories_are_one_hot_from_their_start():
    leaf = Leaf((), (2,), "int8", starts=(-1, 5), sizes=(3, 2))
    features = encoder_for(leaf)(torch.tensor([[-1, 6], [1, 5]], dtype=torch.int8))
    assert features.tolist() == [[1, 0, 0, 0, 1], [0, 0, 1, 1, 0]]


def test_a_policy_honours_start_and_masks_and_speaks_in_returns(tmp_path):
    plan = plan_for("Corridor", agent__value_rescaling=True, agent__network={"output_scale": 0.5})
    arrays = PolicyRunner(plan.agent).export()
    arrays["head.weight"][:] = 0
    rescaled = np.array([1.003, 2.008, 9.099])
    arrays["head.bias"][:] = [
        2 * rescaled.mean(),
        *2 * rescaled + 7,
    ]  # the dueling head takes the 7 off
    save(tmp_path / "best.safetensors", plan, arrays)
    policy = load_policy(tmp_path)
    assert policy.step(10, action_mask=None).q_values == pytest.approx([3, 8, 99], rel=1e-4)
    assert policy.step(10, action_mask=None).action == 7
    assert policy.step(10, action_mask=[1, 1, 0]).action == 6
    for bad, message in [
        ({"obs": 9, "action_mask": None}, "outside its space"),
        ({"obs": 10, "action_mask": [0] * 3}, "no action"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.step(**bad)


def test_a_loaded_policy_remembers_as_the_actor_does(tmp_path, transport):
    plan = plan_for(
        "Spell", {"masked": True}, algorithm="r2d2", actors={"envs": 1, "epsilon": 0}, **LISTING
    )
    moves = []

    class Spy(PolicyRunner):
        def forward(self, rows, state, decides):
            forward = super().forward(rows, state, decides)
            q = forward.outputs["q"]
            moves.append(({name: column[0, 0] for name, column in rows.items()}, q[0, 0]))
            return forward

    rig = Rig(plan, transport, arrays=save(tmp_path / "policy.safetensors", plan))
    rig.act(rig.actor(Spy), 30)
    policy = load_policy(str(tmp_path / "policy.safetensors"))
    assert len(moves) > 30
    for row, q in moves:
        if row["observation"][2] == 0:
            policy.reset()
        decision = policy.step(row["observation"], row["reward"], row["action_mask"])
        assert decision.q_values == pytest.approx(q, abs=1e-6)


def test_files_that_are_no_policy_are_named(tmp_path, monkeypatch):
    path = tmp_path / "policy.safetensors"
    with pytest.raises(ConfigError, match="no policy at"):
        load_policy(path)
    safetensors.numpy.save_file({"w": np.ones(1)}, path)
    with pytest.raises(ConfigError, match="no qtroupe policy"):
        load_policy(path)
    save(path, plan_for("Cue"))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ConfigError, match="damaged"):
        load_policy(path)
    with monkeypatch.context() as later:
        later.setattr(policy_file, "POLICY", Format("policy", 99))
        save(path, plan_for("Cue"))
    with pytest.raises(ConfigError, match="format version 99"):
        load_policy(path)
