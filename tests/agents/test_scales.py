"""Learning does not depend on the units of observations and rewards."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from rig import SCALED, plan_for
from test_learner import Frozen, algorithms
from test_tuned_learner import filmed

from qtroupe.agents import load_policy
from qtroupe.agents.networks.network import build_encoder
from qtroupe.agents.networks.scales import Standardizer, ValueUnit, guess_value_size
from qtroupe.core.archive import strip_prefix
from qtroupe.launch import train
from qtroupe.learner.calibration import calibrate
from qtroupe.learner.trainer import Trainer


def calibration_inputs(trainer, batch):
    """A batch's rows, its returns, and which of those are valid."""
    tensors = trainer.stage(batch).delivery.tensors
    return strip_prefix("rows", tensors), tensors["records/return"], tensors["player_weights"] > 0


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


@algorithms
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
    assert standardizer(torch.full((4,), 1e30)).tolist() == [10, 10, 0, 10]


def test_an_outlier_does_not_silence_its_feature_but_a_lasting_change_is_followed():
    torch.manual_seed(0)
    standardizer = Standardizer(1)
    for batch in [torch.randn(500), torch.randn(500).index_fill(0, torch.tensor(0), 1e6)]:
        standardizer.observe(batch)
    assert 0.3 < standardizer.gain < 1
    for _ in range(12):
        standardizer.observe(1000 * torch.randn(500))
    assert 1 / 1500 < standardizer.gain < 1 / 500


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


def test_the_guess_at_the_values_size_on_literal_numbers():
    real = torch.tensor([True, True, True, False])
    assert guess_value_size(torch.tensor([-1.0, 2, -3, 1e9]), real) == 20
    assert guess_value_size(torch.tensor([0.0, 0, -3, 1e9]), real) == 3
    assert guess_value_size(torch.tensor([[0.5]]), torch.tensor([[True]])) == 5


def test_the_unit_waits_for_a_reward_and_then_averages():
    unit, steps = ValueUnit(), []
    for guess in (0, 0.25, 0, 0.75):
        factor = unit.observe(torch.tensor(guess), torch.tensor(float(guess > 0)))
        steps.append((unit.size.item(), factor.item()))
    assert steps == [(1, 1), (0.25, 1), (0.25, 1), (0.5, 0.5)]


@algorithms
def test_a_new_unit_changes_no_value_of_either_network(transport, algorithm):
    frozen = Frozen(transport, algorithm=algorithm, agent__network__output_scale=None)
    trainer, before = frozen.trainer, frozen.targets()
    rows, returns, valid = calibration_inputs(trainer, frozen.batch)
    online, target = trainer.algorithm.network, trainer.algorithm.target.network
    for factor in (1, 1000, 0.001):
        size = online.unit.size.item()
        calibrate(online, [target], rows, returns * factor, valid, False, None)
        assert abs(online.unit.size.item() / size - 1) > 0.3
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
    rows, returns, valid = calibration_inputs(frozen.trainer, frozen.batch)
    rows = {name: one.to(meta) for name, one in rows.items()}
    network = copy.deepcopy(frozen.trainer.algorithm.network).to(meta)
    calibrate(network, [network], rows, returns.to(meta), valid.to(meta), True, None)
    assert all(one.is_meta for one in network.statistics())
