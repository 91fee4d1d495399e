"""A constant part of all rewards is found, and leaving it out ranks no two episodes anew."""

import numpy as np
import pytest

from qtroupe.configs.loading import load_config
from qtroupe.core.reward_origin import RewardOrigin
from qtroupe.envs.probing import probe_run


@pytest.mark.parametrize(("horizon", "gamma"), [(5, 0.9), (5, 1), (5, 0), (None, 0.9)])
@pytest.mark.parametrize("length", [1, 4, 5, 9])
def test_every_episode_loses_the_same_value(horizon, gamma, length):
    origin, ages = RewardOrigin(100, horizon), np.arange(1, length + 1)
    rewards = 100 + np.random.default_rng(length).random((length, 1))
    centred = origin.centre(rewards, ages, ages == length, gamma)
    lost = float(gamma) ** (ages - 1) @ (rewards - centred)[:, 0]
    wanted = 100 * sum(gamma**step for step in range(horizon or 1000))
    assert lost == pytest.approx(wanted) == origin.value(gamma)


@pytest.mark.parametrize(
    ("settings", "origin"),
    [
        ({"env.kwargs": {"wage": 1e9}}, RewardOrigin(1e9, 20)),
        ({"env.kwargs": {"wage": -50, "windfall": 1e6}}, RewardOrigin(-49, 20)),
        ({"env.kwargs": {"wage": 1e5}, "env.max_episode_steps": 7}, RewardOrigin(1e5, None)),
        ({"env.kwargs": {"wage": 50}, "agent.reward_clip": 100}, None),
        ({"env.kwargs": {"wage": 50, "pay": 0}}, None),
        ({"env.kwargs": {"wage": 1}}, RewardOrigin(1, 20)),
        ({"env.kwargs": {"wage": 0.2}}, None),
        ({"env.kwargs": {"wage": 10}, "env.id": "scaled_envs:Timed"}, None),
        ({"env.kwargs": {"wage": 50}, "env.id": "scaled_envs:Timed"}, RewardOrigin(50, 20)),
        ({"env.kwargs": {"wage": 50}, "algorithm": "known_algorithms:Tagged"}, None),
        ({"env.kwargs": {"wage": -1, "pay": 0.001}, "env.max_episode_steps": 7}, None),
        ({"env.id": "InvertedDoublePendulum-v5"}, None),  # whose 10 a step pays for staying up
    ],
)
def test_only_a_narrow_band_in_episodes_of_one_length_has_an_origin(settings, origin):
    config = load_config({"env.id": "scaled_envs:Side"} | settings)
    assert probe_run(config, 0)[0].reward_origin == origin
