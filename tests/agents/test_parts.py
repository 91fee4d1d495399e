"""The parts that one config key replaces: the core, the head and exploration."""

import pytest
import torch
from known_envs import PLAYED
from known_parts import Counting, Leaky, Ramp
from support.frozen import (
    SHIPPED,
    Frozen,
    algorithms,
    check_episodes_are_apart,
    check_q_values,
)
from support.onnx_files import RECURRENT, SPELL, check_onnx_episodes
from support.policies import save
from support.rig import LISTING, Rig, plan_for, weights_of
from torch import nn

from qtroupe.agents import load_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.errors import ConfigError


def leaky(*shape):
    return {"id": Leaky, "kwargs": {"shape": shape}}


# With 8 as `agent.network.lstm`: the settings, the shape of the state, and the core's parameters.
CORES = {
    "gru": ({"agent__network__core": "gru"}, (1, 8), 3 * 8 * (20 + 8 + 2)),
    "two_grus": (
        {"agent__network__core": "gru", "agent__network__lstm_layers": 2},
        (2, 8),
        3 * 8 * (20 + 8 + 2) + 3 * 8 * (8 + 8 + 2),
    ),
    "own_vector": ({"agent__network__core": leaky(6)}, (6,), 21 * 6 + 7 * 5),
    "own_cube": ({"agent__network__core": leaky(2, 3, 4)}, (2, 3, 4), 21 * 24 + 25 * 5),
    "none": ({"agent__network__core": None}, None, 0),
}
cores = pytest.mark.parametrize("core", CORES)


@cores
@pytest.mark.parametrize(("burn_in", "base"), [(2, {}), (11, SHIPPED)], ids=["plain", "shipped"])
def test_with_any_core_the_learners_values_equal_the_actors(transport, core, burn_in, base):
    settings, state_shape, parameters = CORES[core]
    sequences = {"agent__burn_in": burn_in, "agent__sequence_length": 6, "agent__stride": 4}
    frozen = Frozen(transport, algorithm="r2d2", **base | sequences | settings)
    before = weights_of(frozen.trainer)
    own = [name for name in before if name.startswith("core.")]
    assert frozen.plan.facts.algorithm.state_shape == state_shape
    assert sum(before[name].size for name in own) == parameters
    check_q_values(frozen)
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)
    after = weights_of(frozen.trainer)
    assert all((before[name] != after[name]).any() for name in own)


@cores
def test_no_core_carries_anything_from_one_episode_to_the_next(transport, core):
    check_episodes_are_apart(transport, **CORES[core][0])


@pytest.mark.parametrize(
    "core",
    [
        "own_cube",
        *(pytest.param(one, marks=pytest.mark.long) for one in ("gru", "two_grus", "own_vector")),
    ],
)  # for none, see test_novelty
@pytest.mark.slow
def test_onnx_runtime_plays_whole_episodes_with_any_core(tmp_path, core):
    settings = RECURRENT | {"agent__network": {"hidden": [16], "lstm": 8}} | CORES[core][0]
    check_onnx_episodes(tmp_path, "Spell", SPELL, allow="known_parts", **settings)


@pytest.mark.parametrize("layers", [1, 2])
def test_the_gru_core_equals_torchs_cells(layers):
    network = {"core": "gru", "lstm": 8, "lstm_layers": layers}
    plan = plan_for("Spell", algorithm="r2d2", agent__network=network)
    core = PolicyRunner(plan.agent).network.core
    torch.manual_seed(0)
    inputs, state = torch.randn(4, 2, core.input_size), torch.randn(2, layers, 8)
    outputs, after = core(inputs, state)
    for layer in range(layers):
        cell, hidden = nn.GRUCell(inputs.shape[2], 8), state[:, layer]
        cell.load_state_dict(
            {name: getattr(core, f"{name}_l{layer}") for name in cell.state_dict()}
        )
        inputs = torch.stack([hidden := cell(row, hidden) for row in inputs])
        assert torch.allclose(after[:, layer], hidden, atol=1e-6)
    assert torch.allclose(outputs, inputs, atol=1e-6)


@algorithms
def test_a_head_gives_the_values_of_actor_learner_and_policy(transport, tmp_path, algorithm):
    head = {"id": Ramp, "kwargs": {"slope": 2}}
    frozen = Frozen(transport, algorithm=algorithm, agent__network__head=head)
    assert all(q.tolist() == [0, 2, 4] for q in frozen.seen.values())
    q, goal, _ = frozen.targets()
    for time, item, episode, t in frozen.trained_steps():
        total, end, discount = episode.n_step(t)
        best = 2 if (episode.number + end) % 3 == 2 else 4
        assert q[time, item, 0].item() == 2 * episode.actions[t]
        assert goal[time, item, 0].item() == pytest.approx(total + discount * best, abs=1e-4)
    save(tmp_path / "policy", frozen.plan, weights_of(frozen.trainer))
    policy = load_policy(tmp_path / "policy", allow="known_parts")
    assert policy.step([0, 0, 0], action_mask=[1, 1, 1]).q_values.tolist() == [0, 2, 4]
    frozen.trainer.update(frozen.batch)
    assert weights_of(frozen.trainer)["head.weight"].any()


@pytest.mark.parametrize(("key", "part"), [("core", Leaky), ("head", Ramp)])
def test_a_users_core_or_head_loads_only_when_allowed(tmp_path, monkeypatch, key, part):
    save(tmp_path / "policy", plan_for("Spell", algorithm="r2d2", agent__network={key: part}))
    with monkeypatch.context() as patch:
        patch.setattr(part, "__init__", lambda *_: pytest.fail("it ran"))
        for allow in ((), "known_part", ["torch.nn"]):
            with pytest.raises(ConfigError, match=f"would run known_parts:{part.__name__}"):
                load_policy(tmp_path / "policy", allow=allow)
    policy = load_policy(tmp_path / "policy", allow="known_parts")
    assert isinstance(getattr(policy.runner.network, key), part)


@algorithms
def test_an_exploration_chooses_the_actions_and_starts_each_episode_afresh(transport, algorithm):
    own, kwargs = {"id": Counting, "kwargs": {"by": 2}}, {"episodes": [(4, True), (5, False)]}
    plan = plan_for(
        "Spell", kwargs, algorithm=algorithm, actors={"envs": 3, "exploration": own}, **LISTING
    )
    rig = Rig(plan, transport, arrays=PolicyRunner(plan.agent).export())
    rig.act(rig.actor(PolicyRunner), 90)
    assert sum(map(len, PLAYED.values())) >= 90
    assert all(actions == [0, 2, 1, 0, 2][: len(actions)] for actions in PLAYED.values())


class OwnSGD(torch.optim.SGD):
    """A user's optimiser."""


def test_a_policy_needs_no_leave_for_the_parts_that_only_training_runs(tmp_path):
    parts = {"actors__exploration": Counting, "learner__optimizer": OwnSGD}
    plan = plan_for("Spell", agent__network__core="gru", algorithm="r2d2", **parts)
    arrays = PolicyRunner(plan.agent).export()
    arrays["head.weight"][:], arrays["head.bias"][:] = 0, [0, 0, 3, 0]
    save(tmp_path / "policy", plan, arrays)
    policy = load_policy(tmp_path / "policy")
    assert [policy.step([0, 0, t], 0).action for t in range(3)] == [1, 1, 1]
