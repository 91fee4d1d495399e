"""Learning does not depend on the units of observations and rewards."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch
from known_envs import spell_reward
from support.frozen import Frozen, algorithms, filmed
from support.reference import Episode
from support.rig import OBSERVATION, SCALED, plan_for

from qtroupe.agents import load_policy
from qtroupe.agents.batch import ALONE
from qtroupe.agents.networks.encoders import build_encoder
from qtroupe.agents.networks.scales import Standardizer
from qtroupe.core.experience import Batch
from qtroupe.launch import train
from qtroupe.learner.calibration import ReturnSizes, calibrate, take_sample
from qtroupe.learner.trainer import Trainer
from qtroupe.storage.archive import strip_prefix


def sample_of(frozen, device="cpu"):
    staged = frozen.trainer.stage(frozen.batch)
    rows = {k: one.to(device) for k, one in strip_prefix("rows", staged.delivery.tensors).items()}
    items, sizes = frozen.trainer._items, ReturnSizes(frozen.config).measure(staged.returns, 0)
    return take_sample(frozen.batch, rows, sizes, items.anchor, items.stride)


class InOtherUnits(gym.Wrapper):
    def __init__(self, env, lengths, money):
        super().__init__(env)
        self.lengths, self.money = np.float32(lengths), money
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation * self.lengths, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation * self.lengths, reward * self.money, *rest


@pytest.mark.parametrize("algorithm", ["apex", pytest.param("r2d2", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_whole_run_is_the_same_in_other_units(tmp_path, algorithm):
    def values(name, lengths, money):
        wrapper = {"id": InOtherUnits, "kwargs": {"lengths": lengths, "money": money}}
        config = {
            "algorithm": algorithm,
            "env": {"id": "CartPole-v1", "wrappers": [wrapper]},
            "agent.network": {"hidden": [16], "lstm": 8},
            # First priorities come from before any reward is known, and so would stored states.
            "replay": {"alpha": 0, "warmup": 200},
            "agent.sequence_length": 200 if algorithm == "r2d2" else 16,
            "agent.stride": 200 if algorithm == "r2d2" else 8,
            "actors": {"envs": 4, "epsilon": 1},
            "learner": {"batch_size": 16 if algorithm == "r2d2" else 256, "lr": 1e-2},
            "evaluation": {"episodes": 1, "every": 10**9},
            "stop.env_steps": 3000,
        }
        run = train(config, run_dir=tmp_path / name, inline=True, quiet=True).run_dir
        policy = load_policy(run / "last.safetensors")
        seen = np.float32([0.01, -0.2, 0.03, 0.4]) * np.float32(lengths)
        return policy.step(seen).q_values / money

    small = values("small", [2**-20, 1, 2**10, 2**-5], 2**-20)
    assert small.min() > 5
    assert values("large", [2**30, 2**-10, 1, 2**5], 2**-10) == pytest.approx(small, rel=1e-3)
    assert values("larger", [1, 1, 1, 1], 2**20) == pytest.approx(small, rel=0.15)


def test_statistics_equal_those_of_all_batches_at_once():
    rng, standardizer = np.random.default_rng(0), Standardizer(4)
    batches = np.float32([rng.uniform(step, 2 * step + 4, (50, 4)) for step in range(6)])
    batches[..., 0] += 1e4
    batches[..., 1] *= 1e-20
    batches[..., 2] = 7.3
    batches[..., 3] = 0
    batches[4, 0, 3] = 1
    for batch in batches:
        standardizer.observe(torch.from_numpy(batch))
    values = batches.reshape(-1, 4)
    ours, exact = standardizer(torch.from_numpy(values)).numpy(), np.float64(values[:, :2])
    assert ours[:, :2] == pytest.approx((exact - exact.mean(0)) / exact.std(0), abs=1e-3)
    assert not ours[:, 2].any()
    assert ours[:, 3].max() == pytest.approx(6, abs=0.03)  # and not its 17 deviations
    farthest = 10 + np.log(1e9)
    far = standardizer(torch.full((4,), 1e30)).tolist()
    assert far == pytest.approx([farthest, farthest, 0, farthest])


class Counts(gym.Env):
    """Shows 0, 1, 2 and 3, and pays 10, 20 and 30."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 10.0 * self.count, self.count == 3, False, {}


def test_a_runs_statistics_are_those_of_its_episodes_without_padding(tmp_path):
    config = {"algorithm": "r2d2", "env.id": Counts, "replay.warmup": 100, "stop.env_steps": 500}
    run = train(config, run_dir=tmp_path / "run", inline=True, quiet=True).run_dir
    stored = safetensors.numpy.load_file(run / "last.safetensors")
    # The mean, the variance, the minimum and the maximum.
    assert stored["encoders.0.standardizer.moments"][:, 0] == pytest.approx([1.5, 1.25, 0, 3])
    assert stored["rewards.moments"][:, 0] == pytest.approx([20, 200 / 3, 10, 30])


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "apex", "agent__n_step": 5},
        {"algorithm": "r2d2"},
        {"algorithm": "r2d2", "agent__burn_in": 7, "agent__sequence_length": 5, "agent__stride": 2},
        {"algorithm": "r2d2", "agent__burn_in": 0, "agent__sequence_length": 7, "agent__stride": 7},
    ],
)
def test_each_row_and_reward_of_an_episode_is_in_the_statistics_once(transport, settings):
    frozen = Frozen(transport, **settings)
    sample = sample_of(frozen)
    seen = sorted(sample.observations[OBSERVATION].int().tolist())
    reached = {(name, number): time for name, number, time in seen}
    assert seen == [[*key, time] for key, last in reached.items() for time in range(last + 1)]
    episodes = {Episode(frozen.config, *key): last for key, last in reached.items()}
    assert sum(one.length == last for one, last in episodes.items()) >= len(episodes) - 3 > 10
    if sample.rewards is not None:
        paid = [
            spell_reward(one.number, time, one.actions[time])
            for one, last in episodes.items()
            for time in range(min(last + 1, one.length))
        ]
        assert sorted(sample.rewards.tolist()) == sorted(paid)


def test_a_player_who_is_out_is_in_no_statistic():
    values = np.float32([[1, 2], [3, 0], [5, 0]])[:, None]  # [time, batch, player]
    arrays = {OBSERVATION: values, "reward": values, "action_mask": values[..., None] > 0}
    batch = Batch(np.arange(1), np.ones(1), np.int64([0]), np.int64([2]), arrays, {})
    rows = {name: torch.from_numpy(one) for name, one in arrays.items()}
    sample = take_sample(batch, rows, [1, 1, 0, 1], anchor=0, stride=2)
    assert sample.observations[OBSERVATION].tolist() == [1, 2, 3, 5]
    assert sample.rewards.tolist() == [3, 0, 5]  # with the second player's last one


@pytest.mark.parametrize(("dtype", "offset"), [("uint8", 250), ("float32", 1e6)])
def test_faint_images_lose_no_precision(dtype, offset):
    plan = plan_for("Film", {"shapes": [(12, 9, 3)], "dtype": dtype}, **SCALED)
    encoder = build_encoder(plan.spec.leaves[0], plan.agent.network.encoders[0], plan.spec)
    twin, bits = copy.deepcopy(encoder), np.random.default_rng(0).integers(2, size=(7, 12, 9, 3))
    faint, plain = (torch.from_numpy(one.astype(dtype)) for one in (bits + offset, bits))
    encoder.observe(faint)
    twin.observe(plain)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "uint8"):
        features = encoder(faint).float()
    assert torch.allclose(features, twin(plain), atol=0.1)


@pytest.mark.parametrize("background", [False, True])
def test_images_are_standardised_channel_by_channel(background):
    options = SCALED | {"agent__network__subtract_background": background}
    plan = plan_for("Film", {"shapes": [(12, 9, 3)]}, **options)
    encoder = build_encoder(plan.spec.leaves[0], plan.agent.network.encoders[0], plan.spec)
    frames = np.random.default_rng(0).integers([0, 200, 0], [3, 256, 99], (7, 12, 9, 3), np.uint8)
    encoder.observe(torch.from_numpy(frames))
    centre = 0 if background else frames.mean((0, 1, 2))
    images = np.float32((frames - centre) / frames.std((0, 1, 2)))
    plain = encoder.layers(torch.from_numpy(images).movedim(-1, 1)).flatten(1)
    assert torch.allclose(encoder(torch.from_numpy(frames)), plain, atol=1e-4)


@algorithms
def test_a_new_unit_changes_no_value_of_either_network(transport, algorithm):
    frozen = Frozen(transport, algorithm=algorithm, agent__network__output_scale=None)
    trainer, before = frozen.trainer, frozen.targets()
    sample = sample_of(frozen)
    online, target = trainer.algorithm.network, trainer.algorithm.target.network
    for factor in (1, 1000, 100, 10_000):
        size = online.unit.size.item()
        scaled = sample._replace(value_sizes=sample.value_sizes * factor)
        calibrate(online, [target], scaled, False, ALONE.gather)
        assert abs(online.unit.size.item() / size - 1) > 0.2
        for ours, theirs in zip(frozen.targets()[:2], before[:2], strict=True):
            assert torch.allclose(ours, theirs, atol=1e-5)


@algorithms
def test_statistics_go_into_checkpoints_and_to_the_target(transport, algorithm):
    frozen = filmed(transport, algorithm=algorithm, **SCALED)
    trainer, restored = frozen.trainer, Trainer(frozen.plan.agent)
    trainer.update(frozen.batch)
    restored.import_state(trainer.export_state())
    darker = {name: one // 2 if "image" in name else one for name, one in frozen.batch.rows.items()}
    batch = dataclasses.replace(frozen.batch, rows=darker)
    assert (restored.update(batch) == trainer.update(batch)).all()
    online, target = trainer.algorithm.network, restored.algorithm.target.network
    pairs = list(zip(online.statistics(), target.statistics(), strict=True))
    assert len(pairs) == 4 * (2 + (algorithm == "r2d2")) + 3
    assert all(torch.equal(*pair) for pair in pairs)


def test_calibration_never_reads_a_value_on_the_host(transport):
    frozen, meta = filmed(transport, algorithm="r2d2", **SCALED), torch.device("meta")
    sample = sample_of(frozen, meta)
    network = copy.deepcopy(frozen.trainer.algorithm.network).to(meta)
    calibrate(network, [network], sample, True, ALONE.gather)
    assert all(one.is_meta for one in network.statistics())


@algorithms
@pytest.mark.parametrize("layer_norm", [True, False])
def test_the_dense_layers_learn_from_an_observation_that_is_standardised_to_zero(
    transport, algorithm, layer_norm
):
    # If they stay at 0, a memory core has to build steady values out of its own transient. They
    # then rise with time, and bootstrapping from a time limit multiplies that error.
    network = {"hidden": [16, 16], "lstm": 8, "layer_norm": layer_norm}
    frozen = Frozen(transport, "Forever", {}, algorithm=algorithm, agent__network=network, **SCALED)
    frozen.trainer.update(frozen.batch)
    network = frozen.trainer.algorithm.network
    inputs = network.encoders[0](torch.ones(1, 1))
    assert not inputs.any() and network.torso(inputs).max() > frozen.config.learner.lr / 2
