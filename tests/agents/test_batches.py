"""A `Policy` on batches, stacked vectors, and the learning rate's schedules."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.rig import plan_of

from qtroupe.agents import Policy
from qtroupe.agents.batch import ALONE
from qtroupe.agents.optimizers import Optimizers, configured_optimizer
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.configs.roles import LearnerConfig
from qtroupe.core.errors import BadValueError
from qtroupe.core.trees import flatten


@pytest.mark.parametrize(
    "settings",
    [
        {"env.id": "CartPole-v1", "algorithm": "r2d2"},
        {"env.id": "Blackjack-v1", "env.frame_stack": 3},
        {"env.id": "known_envs:Corridor-v0", "env.frame_stack": 2, "algorithm": "r2d2"},
        {
            "env": {"id": "Pendulum-v1", "max_episode_steps": 4, "frame_stack": 2},
            "algorithm": "rdpg",
        },
    ],
)
def test_a_batch_decides_as_a_policy_for_each_row_would(settings):
    config = load_config(settings)
    runner, count = PolicyRunner(plan_of(config).agent), 3
    limit = {"max_episode_steps": config.env.max_episode_steps or 7}
    envs = gym.make_vec(config.env.id, count, "sync", **limit)
    batched, singles = Policy(runner), [Policy(runner) for _ in range(count)]
    observation, info = envs.reset(seed=0)
    state, reward, first, ended = None, np.zeros(count), np.ones(count, bool), np.zeros(count, bool)
    for _ in range(20):
        masks = info.get("action_mask")
        decision = batched.step_batch(observation, state, reward, masks, first)
        rows = gym.vector.utils.iterate(envs.observation_space, observation)
        for row, (policy, own) in enumerate(zip(singles, rows, strict=True)):
            if first[row]:
                policy.reset()
            if masks is not None and not masks[row].any():  # a final observation
                continue
            alone = policy.step(own, reward[row], None if masks is None else masks[row])
            for name, values in (alone.outputs | flatten("action", alone.action)).items():
                given = decision.outputs | flatten("action", decision.action)
                np.testing.assert_allclose(given[name][row], values, atol=1e-5)
        state, first = decision.state, ended
        observation, reward, terminated, truncated, info = envs.step(decision.action)
        ended = terminated | truncated
    with pytest.raises(BadValueError, match="state should be this policy's own, with 3 rows"):
        fewer = {name: column[:2] for name, column in state.items()}
        batched.step_batch(observation, fewer, reward, masks)
    with pytest.raises(BadValueError, match="a row for each observation"):
        batched.step_batch(own)


def test_stacked_vectors_are_the_latest_observations_oldest_first():
    runner = PolicyRunner(
        plan_of(load_config({"env": {"id": "CartPole-v1", "frame_stack": 3}})).agent
    )
    policy, frames = Policy(runner), np.random.default_rng(0).random((4, 4), np.float32)
    values = [policy.step(frame).q_values for frame in frames]
    for time, stack in [(0, [[0] * 4, [0] * 4, frames[0]]), (3, frames[1:])]:
        np.testing.assert_allclose(Policy(runner).step(np.float32(stack)).q_values, values[time])
    assert not np.allclose(Policy(runner).step(frames[:0:-1]).q_values, values[3])


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
@pytest.mark.parametrize(
    ("schedule", "quarter"), [("linear", 0.75), ("cosine", (1 + math.sqrt(0.5)) / 2)]
)
def test_each_update_has_the_scheduled_rate(optimizer, schedule, quarter):
    """Under a constant gradient, Adam moves a weight by just the rate."""
    settings = {"lr_warmup_updates": 2, "lr_decay_updates": 4, "lr_schedule": schedule}
    kwargs = {"weight_decay": 0} if optimizer == "adamw" else {}
    config = LearnerConfig(
        lr=1, lr_final=0, optimizer={"id": optimizer, "kwargs": kwargs}, **settings
    )
    weight, rates = torch.zeros((), requires_grad=True), []
    optimizers = Optimizers({"main": configured_optimizer([weight], config)}, config, "Mine")
    for update in range(8):
        before = weight.item()
        optimizers.follow_schedule(update)
        optimizers.step(weight + 0, 1, ALONE)
        rates.append(before - weight.item())
    assert rates == pytest.approx([0.5, 1, 1, quarter, 0.5, 1 - quarter, 0, 0], abs=1e-4)
