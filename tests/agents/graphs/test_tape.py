"""Replayed tapes, against the functions that they were recorded from."""

import numpy as np
import pytest
import torch
from support.rig import plan_of

from qtroupe.agents.graphs import recorded
from qtroupe.agents.graphs.recorded import Tapes
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Batch, allocate, input_columns
from qtroupe.learner.trainer import Trainer

SMALL = "learner.batch_size=16 agent.network.hidden=[8] agent.network.lstm=8 learner.device=cpu"
SETTINGS = {
    "apex": "env.id=CartPole-v1 learner.lr_decay_updates=8",
    "masks": "env.id=Taxi-v4 agent.munchausen=0.9",
    "r2d2": "env.id=CartPole-v1 algorithm=r2d2 agent.value_rescaling=true agent.trace=0.5",
    "categories": "env.id=popgym-RepeatPreviousEasy-v0 algorithm=r2d2 agent.network.core=lstm",
    "gru": "env.id=CartPole-v1 algorithm=r2d2 agent.network.core=gru",
    "hybrid": "env.id=CartPole-v1 algorithm=r2d2 agent.network.core=hybrid",
    "linear": "env.id=CartPole-v1 algorithm=r2d2 agent.network.core=linear",
    "images": "env.id=MinAtar/Breakout-v0",
    "bfloat16": "env.id=MinAtar/Breakout-v0 learner.precision=bfloat16",
    "egocentric": "env.id=MinAtar/Breakout-v0 agent.network.egocentric=true",
    "novelty": "env.id=CartPole-v1 algorithm=novelty",
    "dpg": "env.id=Pendulum-v1 algorithm=dpg algorithm.kwargs.target_noise=0.2",
    "rdpg": "env.id=Pendulum-v1 algorithm=rdpg",
}
every_kind = pytest.mark.parametrize("kind", SETTINGS)


def plan_with(kind, *more):
    return plan_of(load_config({"env.id": "-"}, [*SMALL.split(), *SETTINGS[kind].split(), *more]))


def filled(columns, rng):
    for column in columns.values():
        floats = column.dtype.kind == "f"
        column[:] = rng.random(column.shape) if floats else rng.integers(2, size=column.shape)
    return columns


def random_batch(plan, seed):
    """Its spans vary, and so does the burn-in that all of its items lack."""
    layout, rng = plan.layout, np.random.default_rng(seed)
    rows = filled(allocate(layout.rows, len(layout.offsets), 16), rng)
    before = rng.choice([0, layout.max_before * (seed % 2)], 16)
    after = np.append(rng.integers(1, layout.max_after + 1, 15), layout.max_after)
    records = filled(allocate(layout.records, 16), rng)
    return Batch(np.arange(16), rng.random(16, np.float32) + 0.1, before, after, rows, records)


@every_kind
def test_replayed_updates_equal_eager_ones_bit_for_bit(kind):
    results = []
    for graphs in ("false", "true"):
        plan = plan_with(kind, f"learner.cuda_graphs={graphs}")
        trainer = Trainer(plan.agent)
        torch.manual_seed(0)
        priorities = [trainer.update(random_batch(plan, seed)) for seed in range(12)]
        results.append([priorities, trainer.export_state().arrays, trainer.metrics.counters])
    # Attention looks at how full a long window is, so it gets no tape.
    assert (trainer.graph.replays >= 6) == (kind != "hybrid")
    np.testing.assert_equal(*results)


@every_kind
def test_replayed_steps_equal_eager_ones_and_follow_new_weights(kind):
    plan, rng = plan_with(kind), np.random.default_rng(0)
    plain, taped = PolicyRunner(plan.agent), PolicyRunner(plan.agent, taped=True)
    state = plain.state_shape and np.zeros((5, 1, *plain.state_shape), np.float32)
    wanted, got = [], []
    for step in range(40):
        if step in (0, 36):
            weights = {
                name: one * 0.9 if one.dtype.kind == "f" else one
                for name, one in plain.export().items()
            }
            for runner in (plain, taped):
                runner.load({name: np.asarray(one) for name, one in weights.items()})
        rows = filled(allocate(input_columns(plan.spec), 5), rng)
        wanted.append(plain.forward(rows, state, True))
        got.append(taped.forward(rows, state, True))
        state = got[-1].state
    assert taped.tapes.replays == 8
    np.testing.assert_equal(got, wanted)


def changes_a_constant(x):
    return torch.tensor([1.0, 2.0]).add_(x.sum())


def changes_a_view(x):
    y = x * 2
    y[0].mul_(3)
    return y.t_().unsqueeze_(0) + torch.zeros(1).add_(1)


@pytest.mark.parametrize(
    ("function", "replays"),
    [
        (changes_a_constant, True),
        (changes_a_view, True),
        (lambda x: torch.nn.functional.rrelu(x), True),
        (lambda x: torch.nn.functional.binary_cross_entropy(x.sigmoid(), (x > 0).float()), True),
        (lambda x: torch.nn.functional.mse_loss(x, x.flip(0)), True),
        (lambda x: torch.layer_norm(x.repeat(900, 1), x.shape[1:])[5:].T * 2, True),
        (lambda x: x.reshape(-1).cumsum(0)[torch.arange(2)], True),
        (lambda x: x * x.sum().item(), False),
        (lambda x: x if x.sum() > 0 else -x, False),
        (lambda x: x[x > 0].sum(), False),
        (lambda x: x.clamp(min=0).nonzero().sum(), False),
    ],
)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x.unfold(0, 2, 1)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_function_replays_rightly_or_not_at_all(function, replays, view, mode):
    tapes, generator = Tapes(lambda tensors: function(tensors["x"].flatten(1))), torch.Generator()
    for _ in range(10):
        x = view(torch.randn(3, 4, generator=generator))
        with mode():
            assert torch.equal(tapes({"x": x}), function(x.flatten(1)))
    assert tapes.replays == 7 * replays


def test_tapes_stay_within_their_memory(monkeypatch):
    monkeypatch.setattr(recorded, "_MOST_BYTES", 1000)
    tapes = Tapes(lambda tensors: tensors["x"] + 1, sightings=1)
    for size in (200, 100, 200, 100):
        assert (tapes({"x": torch.ones(size)}) == 2).all()
    assert tapes.replays == 1


@pytest.mark.parametrize("core", ["lstm", "gru"])
def test_few_categories_give_the_same_values_and_gradients(monkeypatch, core):
    plan = plan_with("categories", f"agent.network.core={core}", "agent.network.lstm_layers=2")
    network = Trainer(plan.agent).algorithm.network
    rows = {name: torch.tensor(one) for name, one in random_batch(plan, 0).rows.items()}
    rows["observation"] = torch.randint(4, rows["observation"].shape, generator=torch.Generator())
    state, seen = torch.ones(16, 1, *network.state_shape), []
    network.torso.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))

    def results():
        outputs, after = network(rows, state)
        loss = outputs["q"].square().sum()
        return outputs["q"], after, *torch.autograd.grad(loss, list(network.parameters()))

    quick = results()
    monkeypatch.setattr(network, "_categories", None)
    torch.testing.assert_close(quick, results(), rtol=1e-4, atol=1e-5)
    assert seen == [4, rows["reward"].numel()]
