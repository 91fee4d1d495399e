"""The parts that one config key replaces: the core, the head, exploration and the optimiser."""

import dataclasses

import numpy as np
import pytest
import torch
from known_envs import PLAYED
from support.frozen import (
    SHIPPED,
    Frozen,
    algorithms,
    check_episodes_are_apart,
    check_q_values,
    reconfigured,
)
from support.onnx_files import RECURRENT, SPELL, check_onnx_episodes
from support.policies import save
from support.rig import LISTING, Rig, plan_for, weights_of
from torch import nn

from qtroupe.agents import R2D2, Acted, ApeX, Loss, load_policy
from qtroupe.agents.graphs.recorded import graph_obstacles
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.learner.learner import Checkpoints
from qtroupe.learner.trainer import Trainer
from qtroupe.storage.archive import ArchiveSeries
from qtroupe.storage.upgrade import CHECKPOINT


class Leaky(nn.Module):
    """A core whose state has any shape, and whose outputs have another width than its state."""

    def __init__(self, features, shape=(6,)):
        super().__init__()
        self.state_shape = tuple(shape)
        self.read = nn.Linear(features, int(np.prod(shape)))
        self.show = nn.Linear(int(np.prod(shape)), 5)

    def forward(self, inputs, state):
        outputs = []
        for row in inputs:
            state = 0.8 * state + self.read(row).tanh().unflatten(1, self.state_shape)
            outputs.append(self.show(state.flatten(1)))
        return torch.stack(outputs), state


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


@pytest.mark.parametrize("core", [name for name in CORES if name != "none"])  # see test_novelty
def test_onnx_runtime_plays_whole_episodes_with_any_core(tmp_path, core):
    settings = RECURRENT | {"agent__network": {"hidden": [16], "lstm": 8}} | CORES[core][0]
    check_onnx_episodes(tmp_path, "Spell", SPELL, allow="test_parts", **settings)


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


class Ramp(nn.Module):
    """A head whose first Q-values are 0, `slope`, 2·`slope` and so on, whatever it sees."""

    def __init__(self, features, actions, slope=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(features, actions))
        self.bias = nn.Parameter(slope * torch.arange(float(actions)))

    def forward(self, features):
        return features @ self.weight + self.bias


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
    policy = load_policy(tmp_path / "policy", allow="test_parts")
    assert policy.step([0, 0, 0], action_mask=[1, 1, 1]).q_values.tolist() == [0, 2, 4]
    frozen.trainer.update(frozen.batch)
    assert weights_of(frozen.trainer)["head.weight"].any()


@pytest.mark.parametrize(("key", "part"), [("core", Leaky), ("head", Ramp)])
def test_a_users_core_or_head_loads_only_when_allowed(tmp_path, monkeypatch, key, part):
    save(tmp_path / "policy", plan_for("Spell", algorithm="r2d2", agent__network={key: part}))
    with monkeypatch.context() as patch:
        patch.setattr(part, "__init__", lambda *_: pytest.fail("it ran"))
        for allow in ((), "test_part", ["torch.nn"]):
            with pytest.raises(ConfigError, match=f"would run test_parts:{part.__name__}"):
                load_policy(tmp_path / "policy", allow=allow)
    policy = load_policy(tmp_path / "policy", allow="test_parts")
    assert isinstance(getattr(policy.runner.network, key), part)


class Counting:
    """Plays 0, `by`, 2·`by` and so on in each episode, among three actions."""

    def __init__(self, by=1):
        self.by = by

    def __call__(self, outputs, context):
        count = context.carry("count", dtype=np.int64)
        action = count % outputs["q"].shape[-1]
        count += self.by
        return Acted(action)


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
optimizers = pytest.mark.parametrize("optimizer", OPTIMIZERS)
CLIP = 0.05
DECAYING = {"lr": 0.02, "lr_final": 0.004, "lr_decay_updates": 4, "max_grad_norm": CLIP}


def optimizing(transport, optimizer):
    learner = DECAYING | {"adam_eps": 1e-2, "optimizer": OPTIMIZERS[optimizer][0]}
    return Frozen(transport, agent__loss="squared", learner=learner)


def same_weights(ours, theirs):
    return all((one == theirs[name]).all() for name, one in ours.items())


@optimizers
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
    trainer.update(batch)
    before = trainer.export_state().arrays
    records = batch.records | {"return": batch.records["return"] * 1e30}
    with pytest.raises(RunError, match="not finite at update 2"):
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


@optimizers
def test_only_the_default_optimiser_may_be_captured(optimizer):
    plan = plan_for("Spell", learner={"optimizer": OPTIMIZERS[optimizer][0], "device": "cpu"})
    assert Trainer(plan.agent).optimizers.stay_on_device == (optimizer == "adam")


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
