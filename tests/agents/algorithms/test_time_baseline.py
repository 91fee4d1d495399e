"""The time baseline takes out what the time explains, and leaves the true values the solution."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.frozen import Frozen, algorithms

from qtroupe.agents import load_policy
from qtroupe.agents.algorithms.time_baseline import TimeTable
from qtroupe.agents.batch import ALONE
from qtroupe.agents.returns import discount_power
from qtroupe.launch import train

MONDAY = 1_704_067_200


@algorithms
def test_each_trained_step_knows_its_place_in_the_episode(transport, algorithm):
    frozen = Frozen(transport, algorithm=algorithm, agent__time_baseline=0.9)
    batch = frozen.trainer.view(frozen.trainer.stage(frozen.batch).delivery.tensors)
    steps = list(frozen.trained_steps())
    assert [batch.episode_steps[time, item, 0] for time, item, *_ in steps] == [s[3] for s in steps]


def expectations(effects, noise, updates=400):
    """What a table expects of a last batch, and the true effects in that batch."""
    table, rng = TimeTable(), torch.Generator().manual_seed(0)
    for _ in range(updates):
        slots = torch.randint(len(effects), (256,), generator=rng)
        values = 7 + effects[slots] + noise * torch.randn(256, generator=rng)
        values[0], weights = 1e6, torch.arange(256).sign() / 255  # padding
        expected = table(slots, values, weights, ALONE)
    return expected[1:], effects[slots][1:] - effects[slots][1:].mean()


def test_a_table_learns_each_times_difference_from_the_mean():
    expected, wanted = expectations(torch.arange(1000.0).sin(), noise=0)
    assert expected.tolist() == pytest.approx(wanted.tolist(), abs=0.1)


def test_a_table_adds_no_noise_where_the_time_explains_nothing():
    expected, _ = expectations(torch.zeros(1000), noise=1)
    assert expected.abs().max() < 0.1


class Recorded(gym.Env):
    """Pays 1 for naming the larger of two numbers, beside a recorded cost that is 30 times as wild.

    With `dated`, each episode is one step from anywhere in the record.
    """

    observation_space = spaces.Dict(x=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(2)
    costs = 30 * np.random.default_rng(0).normal(size=101)

    def __init__(self, dated):
        self.dated = dated
        if dated:
            time = spaces.Box(0, 4e9, (1,), np.float64)
            self.observation_space = spaces.Dict({**self.observation_space.spaces, "time": time})

    def show(self):
        self.x = self.np_random.random(2, np.float32)
        # Whole weeks apart, so that the calendar says little.
        time = {"time": np.array([MONDAY + 604_800.0 * self.t])} if self.dated else {}
        return {"x": self.x} | time

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(100)) * self.dated
        return self.show(), {}

    def step(self, action):
        reward, self.t = (action == self.x.argmax()) - self.costs[self.t], self.t + 1
        return self.show(), reward, False, self.dated or self.t == 100, {}


def learned(folder, env, **settings):
    config = {"env": env, "agent.network.hidden": [32], "evaluation": {"episodes": 1}} | settings
    config |= {"evaluation.every": 10**9, "actors": {"epsilon": 1, "hold": 1}}
    summary = train(config, run_dir=folder, inline=True, quiet=True)
    return load_policy(summary.run_dir / "last.safetensors")


@pytest.mark.parametrize("dated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_recorded_cost_does_not_drown_the_actions(tmp_path, dated):
    settings = {"agent.gamma": 0, "stop.env_steps": 12_000}
    policy = learned(tmp_path, {"id": Recorded, "kwargs": {"dated": dated}}, **settings)
    starts = [Recorded(dated).reset(seed=seed)[0] for seed in range(200)]
    right = [policy.step(one).action == one["x"].argmax() for one in starts]
    assert np.mean(right) > 0.88  # under 0.7 without the baseline


class Lottery(gym.Env):
    """Three steps, each shown. The second pays 20 once in 20, so the values are 0.9, 1 and 0."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return (
            self.t,
            20.0 * (self.t == 2 and self.np_random.random() < 0.05),
            self.t == 3,
            False,
            {},
        )


@pytest.mark.slow
def test_skewed_errors_at_one_time_leave_its_value_right(tmp_path):
    policy = learned(tmp_path, {"id": Lottery}, **{"agent.gamma": 0.9, "stop.env_steps": 45_000})
    values = [np.mean(policy.step(t).q_values) for t in range(3)]
    assert values == pytest.approx([0.9, 1, 0], abs=0.15)


@pytest.mark.parametrize(
    ("gamma", "warmup", "updates", "horizon"),
    [
        (0.997, 60, 0, 30),
        (0.997, 60, 4200, 100),
        (0.99, 60, 9000, 100),
        (0.9, 60, 0, 10),
        (0.99, 0, 0, 100),
    ],
)
def test_the_horizon_grows_from_30_steps_to_gammas(gamma, warmup, updates, horizon):
    assert 1 / (1 - gamma ** discount_power(gamma, warmup, updates)) == pytest.approx(horizon)


def test_the_first_targets_have_the_short_horizon(transport):
    def errors(**agent):
        with type(transport)() as own:
            frozen = Frozen(own, agent={"n_step": 1} | agent)
        return frozen.trainer.update(frozen.batch)

    warming = errors(gamma=0.999, gamma_warmup=50)
    assert warming == pytest.approx(errors(gamma=29 / 30), abs=1e-5)
    assert warming != pytest.approx(errors(gamma=0.999), abs=1e-5)
