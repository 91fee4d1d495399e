"""The learner's arithmetic on real experience, against the actor and against plain loops."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from known_envs import SPACES
from support.frozen import (
    SHIPPED,
    Frozen,
    algorithms,
    calibrate_on,
    check_episodes_are_apart,
    check_q_values,
    reconfigured,
)
from support.reference import h, h_inverse
from support.rig import (
    OBSERVATION,
    PLAIN,
    weights_of,
)

from qtroupe.agents.devices import choose_device
from qtroupe.agents.loading import complete_config
from qtroupe.agents.optimizers import Optimizers, configured_optimizer
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import dotted_values, load_config
from qtroupe.configs.roles import LearnerConfig
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.learner.learner import Learner, Publisher
from qtroupe.learner.sampling import Prefetcher
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.clients import ReplaySampler
from qtroupe.protocol.messages import Sample
from qtroupe.protocol.sockets import Server
from qtroupe.protocol.weights import WeightsReader

plain_and_shipped = pytest.mark.parametrize("base", [{}, SHIPPED], ids=["plain", "shipped"])


@algorithms
def test_the_shipped_settings_are_the_defaults_with_a_calibrated_network(transport, algorithm):
    frozen = Frozen(transport, algorithm=algorithm, **SHIPPED)
    ours = dotted_values(frozen.config)
    plain = load_config({"env.id": "any", "algorithm": algorithm})
    defaults = dotted_values(complete_config(plain, frozen.plan.spec))
    assert all(ours[key] == defaults[key] for key in PLAIN)
    weights = frozen.rig.weights.arrays
    assert weights["unit.size"] > 5
    assert all((one != 1).all() for name, one in weights.items() if name.endswith(".gain"))


@plain_and_shipped
def test_the_learners_q_values_equal_the_actors_on_transitions(transport, base):
    check_q_values(Frozen(transport, **base))


@plain_and_shipped
@pytest.mark.parametrize("form", ["Spell", "SpellSameStep"])
@pytest.mark.parametrize("burn_in", [0, 2, 4, 11])
def test_the_learners_q_values_equal_the_actors(transport, form, burn_in, base):
    sequences = {"agent__burn_in": burn_in, "agent__sequence_length": 6, "agent__stride": 4}
    check_q_values(Frozen(transport, form, algorithm="r2d2", **base | sequences))


@algorithms
@plain_and_shipped
@pytest.mark.parametrize("rescaling", [False, True])
def test_first_priorities_equal_the_learners(transport, algorithm, rescaling, base):
    frozen = Frozen(transport, algorithm=algorithm, agent__value_rescaling=rescaling, **base)
    assert frozen.first_priorities.std() > 0.1
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)


@algorithms
@pytest.mark.parametrize("space", sorted(SPACES))
def test_every_space_goes_from_actor_to_update(transport, algorithm, space):
    frozen = Frozen(transport, "Noise", {"space": space}, algorithm=algorithm, learner__prefetch=3)
    flags = [items.flags for items in frozen.plan.spec.sets]
    for leaf in [one for one in frozen.plan.spec.leaves if one.path not in flags]:
        assert frozen.batch.rows[leaf.name].dtype == leaf.dtype
    before = weights_of(frozen.trainer)
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)
    after = weights_of(frozen.trainer)
    assert all((before[name] != after[name]).any() for name in before)


@algorithms
@plain_and_shipped
@pytest.mark.parametrize("rescaling", [False, True])
def test_targets_with_two_different_networks(transport, algorithm, rescaling, base):
    # The burn-in covers whole episodes, so the target's state does not start from the actor's.
    frozen = Frozen(
        transport, algorithm=algorithm, agent__value_rescaling=rescaling, agent__burn_in=24, **base
    )
    other = Trainer(reconfigured(frozen.plan.agent, seed=1))
    if base:
        calibrate_on(other, frozen.batch)
    frozen.trainer.algorithm.target.network.load_state_dict(other.algorithm.network.state_dict())
    target = PolicyRunner(frozen.plan.agent)
    target.load(weights_of(other))

    def target_q(episode, end):
        state = target.state_shape and np.zeros((1, 1, *target.state_shape), np.float32)
        for t in range(end + 1):
            rows = {
                OBSERVATION: np.float32([[episode.observation(t)]]),
                "previous_action": np.array([[episode.actions[t - 1] if t else -1]]),
                "reward": np.float32([[episode.reward(t - 1) if t else 0]]),
            }
            outputs, state, _ = target.forward(rows, state, False)
        return outputs["q"][0, 0]

    goal = frozen.targets()[1]
    for time, item, episode, t in list(frozen.trained_steps())[::5]:
        total, end, discount = episode.n_step(t)
        agent, now = frozen.config.agent, frozen.seen[tuple(episode.observation(t))]
        online_q = frozen.seen[tuple(episode.observation(end))]
        choosing = online_q if agent.double_q else target_q(episode, end)
        legal = [action for action in range(3) if action != (episode.number + end) % 3]
        value = float(target_q(episode, end)[max(legal, key=lambda action: choosing[action])])
        wanted = h(total + discount * h_inverse(value)) if rescaling else total + discount * value
        best = max(now[action] for action in range(3) if action != (episode.number + t) % 3)
        wanted += agent.action_gap * (now[episode.actions[t]] - best)
        assert goal[time, item, 0].item() == pytest.approx(wanted, abs=1e-4)


def test_one_episode_does_not_change_another(transport):
    check_episodes_are_apart(transport)


def test_padding_changes_nothing(transport):
    frozen = Frozen(transport, algorithm="r2d2", agent__burn_in=6, agent__sequence_length=8)
    batch, twin = frozen.batch, copy.deepcopy(frozen.trainer)
    offsets = np.array(frozen.plan.layout.offsets)[:, None]
    padding = (offsets < -batch.before) | (offsets > batch.after)
    rows = copy.deepcopy(batch.rows)
    rows[OBSERVATION][padding], rows["reward"][padding], rows["previous_action"][padding] = (
        77,
        -50,
        2,
    )
    assert padding[:6].any() and padding[6:].any()
    assert (
        frozen.trainer.update(batch) == twin.update(dataclasses.replace(batch, rows=rows))
    ).all()
    for ours, theirs in zip(
        frozen.trainer.algorithm.network.parameters(),
        twin.algorithm.network.parameters(),
        strict=True,
    ):
        assert torch.allclose(ours, theirs, atol=1e-7)


def test_the_burn_in_gets_no_gradient(transport):
    frozen = Frozen(transport, algorithm="r2d2", agent__burn_in=4)
    calls = []
    frozen.trainer.algorithm.network.core.register_forward_hook(
        lambda _, inputs, outputs: calls.append((len(inputs[0]), outputs[0].requires_grad))
    )
    frozen.targets()
    assert calls == [(4, False), (16 + 3, True)]


@algorithms
@pytest.mark.parametrize(("loss", "clip"), [("huber", None), ("squared", 0.5)])
def test_updates_equal_plain_torch(transport, algorithm, loss, clip):
    options = {"agent__loss": loss, "learner__max_grad_norm": clip, "learner__adam_eps": 1e-2}
    frozen = Frozen(transport, algorithm=algorithm, learner__target_every=2, **options)
    ours, plain = copy.deepcopy(frozen.trainer), frozen.trainer
    weights = np.linspace(0.1, 1, len(frozen.batch.keys), dtype=np.float32)
    batch = dataclasses.replace(frozen.batch, weights=weights)
    optimizer = torch.optim.Adam(
        plain.algorithm.network.parameters(), frozen.config.learner.lr, eps=1e-2
    )
    for update in range(1, 6):
        q, goal, _ = frozen.targets(batch)
        times, items = np.array([step[:2] for step in frozen.trained_steps()]).T
        errors = (goal - q)[times, items, 0].abs()
        losses = (
            errors**2 / 2
            if loss == "squared"
            else torch.where(errors < 1, errors**2 / 2, errors - 0.5)
        )
        optimizer.zero_grad()
        (losses * torch.from_numpy(weights[items])).mean().backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(plain.algorithm.network.parameters(), clip) > clip
        optimizer.step()
        if update % 2 == 0:
            plain.algorithm.target.network.load_state_dict(plain.algorithm.network.state_dict())
        ours.update(batch)
    for network in ("network", "target"):
        theirs = getattr(plain.algorithm, network).state_dict()
        for name, value in getattr(ours.algorithm, network).state_dict().items():
            assert torch.allclose(value, theirs[name], atol=2e-6), name


@pytest.mark.parametrize(
    ("preset", "steps", "eps", "clip"), [("atari-r2d2", 80, 1e-3, 80), ("hanabi", 65, 1.5e-5, 5)]
)
def test_a_presets_update_equals_the_published_one_that_sums_over_time(
    transport, preset, steps, eps, clip
):
    given = dotted_values(load_config(preset))
    keys = "agent.loss agent.sequence_length agent.stride learner.adam_eps learner.max_grad_norm"
    settings = {key.replace(".", "__"): given[key] for key in keys.split()}
    episodes = {"episodes": [(steps, True)]}
    frozen = Frozen(transport, "Spell", episodes, algorithm="r2d2", actors__envs=1, **settings)
    ours, network = copy.deepcopy(frozen.trainer), frozen.trainer.algorithm.network
    ours.update(frozen.batch)

    q, target, valid = frozen.targets()
    assert valid.all() and len(q) == steps
    frozen.trainer.algorithm.td_loss(q, target).sum(0).mean().backward()
    assert torch.nn.utils.clip_grad_norm_(network.parameters(), clip) > clip
    # Adam's first step is lr·g / (|g| + ε), so small gradients show both the clip and ε.
    assert any(((one.grad.abs() / eps).log10().abs() < 1).any() for one in network.parameters())
    torch.optim.Adam(network.parameters(), frozen.config.learner.lr, eps=eps).step()
    for one, other in zip(ours.algorithm.network.parameters(), network.parameters(), strict=True):
        assert torch.allclose(one, other, rtol=0, atol=frozen.config.learner.lr / 100)


def test_a_loss_that_overflows_leaves_the_weights_clean(transport):
    frozen = Frozen(transport, agent__loss="squared")
    before = weights_of(frozen.trainer)
    records = frozen.batch.records | {"return": frozen.batch.records["return"] * 1e30}
    with pytest.raises(RunError, match="not finite at update 1"):
        frozen.trainer.update(dataclasses.replace(frozen.batch, records=records))
    after = weights_of(frozen.trainer)
    assert all((before[name] == after[name]).all() for name in before)


def test_the_learner_returns_priorities_and_publishes_only_the_newest_weights(transport):
    frozen = Frozen(transport, learner__lr=0.1)
    sampler = ReplaySampler(transport, frozen.rig.address, Sample(batches=2, batch_size=8))
    publisher = Publisher(frozen.trainer, Server(transport, "inproc://weights"), "first", 10, int)
    learner = Learner(
        frozen.trainer, Prefetcher(sampler, frozen.plan.layout, frozen.trainer.stage, 0), publisher
    )
    returned = []
    frozen.rig.replay.table.reprioritize = lambda keys, values: returned.extend(values)
    reader = WeightsReader(transport, "inproc://weights")

    def fetch():
        reader.ask()
        learner.step(0)
        return reader.collect(0)

    first = fetch()
    kept = copy.deepcopy(first.arrays)
    assert first.version == ("first", 0, None) and fetch() is None
    while frozen.trainer.updates < 35:
        learner.step(0)
    assert fetch().version == ("first", 35, None)
    assert all((first.arrays[name] == kept[name]).all() for name in kept)
    assert len(returned) >= 8 * 32


def test_a_missing_gpu_is_named():
    assert choose_device("learner.device", "auto").type == (
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    with pytest.raises(ConfigError, match=r"learner\.device: cuda:99"):
        choose_device("learner.device", "cuda:99")


def test_the_learning_rate_falls_as_torchs_linear_schedule_does():
    options = LearnerConfig(lr=0.1, lr_final=0.02, lr_decay_updates=4)
    ours, theirs = (torch.ones(3, requires_grad=True) for _ in range(2))
    adam, plain = configured_optimizer([ours], options), torch.optim.Adam([theirs], 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(plain, 1, 0.2, 4)
    for step in range(7):
        theirs.grad = torch.tensor([1.0, -step, 0.1])
        Optimizers({"main": adam}, options, "Mine").follow_schedule(step)
        adam.step([theirs.grad], None, torch.zeros(()))
        plain.step()
        schedule.step()
        assert torch.allclose(ours, theirs, atol=1e-6)
