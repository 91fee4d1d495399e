"""The attention, linear and hybrid cores: against plain loops, and on a run's whole path."""

import numpy as np
import pytest
import torch
from support.frozen import SHIPPED, Frozen, check_episodes_are_apart, check_q_values
from support.inference import check_remote_against_local
from support.onnx_files import RECURRENT, SPELL, check_onnx_episodes
from support.played import Played
from support.rig import plan_for, weights_of

from qtroupe.agents.networks.cores import (
    LinearRecurrence,
    WindowAttention,
    WithChanges,
    linear_scan,
)
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.errors import ConfigError

WINDOW = 5


def core_of(name, layers=1, window=WINDOW):
    options = {"window": window, "heads": 2, "changes": name == "changes"}
    core = {"id": name.replace("changes", "hybrid"), "kwargs": {} if name == "linear" else options}
    return {"agent__network": {"hidden": [16], "lstm": 8, "lstm_layers": layers, "core": core}}


cores = pytest.mark.parametrize("name", ["attention", "linear", "hybrid", "changes"])


@pytest.fixture(autouse=True)
def seeded():
    """Before a module is built, or its weights would depend on the tests that ran earlier."""
    torch.manual_seed(0)


def randomized(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


@pytest.mark.parametrize("time", [1, 2, 3, 7, 8, 21])
def test_the_scan_and_its_gradients_equal_a_loops(time):
    torch.manual_seed(time)
    decays, inputs, before, weights = (
        torch.rand(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(time, 3), (time, 3), (3,), (time, 3)]
    )
    state = before
    plain = torch.stack([state := a * state + b for a, b in zip(decays, inputs, strict=True)])
    ours = linear_scan(decays, inputs, before)
    assert torch.allclose(ours, plain)
    gradients = [
        torch.autograd.grad((one * weights).sum(), (decays, inputs, before))
        for one in (ours, plain)
    ]
    assert all(map(torch.allclose, *gradients))


def test_attention_equals_a_loop_over_each_steps_window():
    attention, inputs = randomized(WindowAttention(6, 3, WINDOW, heads=2)), torch.randn(12, 1, 6)
    outputs, _ = attention(inputs, torch.zeros(1, attention.state_size))
    memories, queries = attention.write(inputs[:, 0]), attention.query(inputs[:, 0]).view(12, 2, 3)
    for time in range(12):
        seen = memories[max(0, time - WINDOW + 1) : time + 1]
        scores = queries[time] @ seen.T / 3**0.5 + 10 * attention.lag_scores[:, -len(seen) :]
        weights = torch.cat([scores.softmax(1), attention.lag_weights[:, -len(seen) :]])
        assert torch.allclose(outputs[time, 0], (weights @ seen).flatten(), atol=1e-5)


def test_the_recurrence_keeps_one_event_at_its_full_strength():
    """A maximum keeps only a rise, so there is an event of each sign."""
    memory, inputs = randomized(LinearRecurrence(2, 8)), torch.zeros(2000, 3, 2)
    inputs[0, 1], inputs[0, 2] = 3, -3
    outputs, _ = memory(inputs, torch.zeros(3, memory.state_size))
    differences = (outputs[:, 1:] - outputs[:, :1])[..., 8:]
    assert differences[0].max() > 0.1 and (differences[1:] == differences[0].clamp(min=0)).all()


@cores
@pytest.mark.parametrize("layers", [1, 2])
def test_a_sequence_gives_the_same_in_any_pieces_and_beside_any_other(name, layers):
    plan = plan_for("Spell", algorithm="r2d2", **core_of(name, layers))
    core = randomized(PolicyRunner(plan.agent).network.core)
    inputs, empty = torch.randn(23, 2, 20), torch.zeros(2, *core.state_shape)
    whole, last = core(inputs, empty)
    for ends in [range(1, 24), [2, 3, 11, 23]]:
        state, start = empty, 0
        for end in ends:
            outputs, after = core(inputs[start:end], state)
            assert torch.allclose(core.advance(inputs[start:end], state), after)
            assert torch.allclose(outputs, whole[start:end], atol=1e-4)
            state, start = after, end
        assert state.shape == empty.shape and torch.allclose(state, last, atol=1e-4)
    # An episode that has just begun, in a batch with one that has a full window.
    mixed = torch.stack([empty[0], core(inputs[:10], empty)[1][1]])
    outputs, _ = core(torch.stack([inputs[:13, 0], inputs[10:, 1]], 1), mixed)
    assert torch.allclose(outputs, torch.stack([whole[:13, 0], whole[10:, 1]], 1), atol=1e-4)


def test_a_core_gets_each_inputs_change_since_the_step_before():
    class Shows(torch.nn.Module):
        state_shape = (0,)

        def forward(self, inputs, state):
            return inputs, state

    inputs = torch.tensor([5.0, 5.1, 5.1, 4.6]).view(4, 1, 1)
    shown, state = WithChanges(1, Shows())(inputs, torch.tensor([[5.0]]))
    assert shown[:, 0, 1].tolist() == pytest.approx([0, np.log(2), 0, -np.log(4)], abs=1e-5)
    assert shown[..., :1].equal(inputs) and state.equal(inputs[-1])


# At size 8, the recurrence has 10 values, and a window of 5 has a count and 4 memories of 2.
@pytest.mark.parametrize(
    ("name", "layers", "burn_in", "stored"),
    [
        ("attention", 1, 3, 9),
        ("attention", 1, 4, None),
        ("attention", 2, 7, 18),
        ("attention", 2, 8, None),
        ("linear", 1, 0, 10),
        ("linear", 2, 11, 20),
        ("hybrid", 1, 0, 19),
        ("hybrid", 1, 4, 10),
        ("hybrid", 2, 11, 38),
        ("changes", 1, 4, 30),  # with the last step's 20 inputs
    ],
)
def test_the_learners_values_equal_the_actors_and_a_covered_window_is_not_stored(
    transport, name, layers, burn_in, stored
):
    sequences = {"agent__burn_in": burn_in, "agent__sequence_length": 6, "agent__stride": 4}
    settings = SHIPPED | sequences | core_of(name, layers)
    frozen = Frozen(transport, algorithm="r2d2", **settings)
    state = frozen.batch.records.get("state")
    assert (None if state is None else state.shape[-1]) == stored
    check_q_values(frozen)
    before = weights_of(frozen.trainer)
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)
    after = weights_of(frozen.trainer)
    assert all((before[key] != after[key]).any() for key in before if key.startswith("core."))


@cores
def test_nothing_leaks_from_one_episode_to_the_next(transport, name):
    check_episodes_are_apart(transport, **core_of(name))


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(part, marks=pytest.mark.long) for part in ("attention", "linear", "hybrid")),
        "changes",
    ],
)
@pytest.mark.slow
def test_onnx_runtime_and_a_policy_play_alike(tmp_path, name):
    check_onnx_episodes(tmp_path, "Spell", SPELL, **RECURRENT | core_of(name, window=3))


@cores
def test_remote_inference_equals_local(name):
    check_remote_against_local(algorithm="r2d2", **core_of(name, window=3))


@cores
def test_each_player_of_a_team_has_its_own_memory(name):
    network = {"agent.network": core_of(name, window=3)["agent__network"]}
    played = Played("SpellInTurn", "r2d2", "independent", **network)
    q, _, valid = played.targets()
    for time, item, step in played.trained_steps():
        for seat in played.present(*step):
            acted_on = played.q[step][seat, played.action(*step, seat)]
            assert q[time, item, seat] == pytest.approx(acted_on, abs=1e-5)
    assert np.count_nonzero(valid) > 200


@pytest.mark.parametrize(
    ("core", "problem"),
    [
        ({"id": "attention", "kwargs": {"windw": 3}}, "kwargs.windw: unknown.*window"),
        ({"id": "hybrid", "kwargs": {"window": 1}}, "kwargs.window: should be greater"),
        ({"id": "linear", "kwargs": {"window": 3}}, "linear has none"),
    ],
)
def test_a_wrong_option_is_named(core, problem):
    with pytest.raises(ConfigError, match=problem):
        plan_for("Spell", algorithm="r2d2", agent__network__core=core)


def test_the_expected_memory_of_attention_follows_the_sequence_and_not_the_window():
    def activations(length, window):
        sequences = {"agent__sequence_length": length, "replay__capacity": 10**6}
        plan = plan_for("Spell", algorithm="r2d2", **sequences | core_of("attention", 1, window))
        return plan.facts.algorithm.activations

    # Each row keeps a weight for each of 2 heads and each other row.
    assert activations(400, 8) - activations(100, 8) == pytest.approx(2 * 300, rel=0.1)
    assert activations(400, 1000) < 1.1 * activations(400, 8)
