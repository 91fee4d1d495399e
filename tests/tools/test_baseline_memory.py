"""A baseline that remembers its last observation is scored as in a plain loop."""

import gymnasium as gym
import pytest

from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, train
from qtroupe.tools.baseline import Baseline
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

MEMORY = {"angle": 0.0}


def damped(observation):
    """Balances the pole by its angle, and the angle's change since the last call."""
    change, MEMORY["angle"] = observation[2] - MEMORY["angle"], observation[2]
    return int(observation[2] + 25 * change > 0)


def test_a_controller_gets_its_own_episodes_last_observation(tmp_path):
    config = {"env": {"id": "CartPole-v1", "max_episode_steps": 100}, "stop.env_steps": 100}
    env, wanted = gym.make("CartPole-v1", max_episode_steps=100), []
    for seed in range(8):
        (observation, _), steps, done = env.reset(seed=seed), 0, False
        while not done:
            observation, _, terminated, truncated, _ = env.step(damped(observation))
            steps, done = steps + 1, terminated or truncated
        wanted.append(steps)
    assert wanted == [100] * 8
    train(config, run_dir=tmp_path, inline=True, quiet=True)
    name = f"{__name__}:damped"
    assert evaluate_run(PlayRequest(tmp_path, 8, 0, 0), name)["baseline"]["returns"] == wanted
    assert Baseline(name).score_as_in_run(load_config(config)).mean_return == 100
    with pytest.raises(ConfigError, match="is a switch"):
        overrides = ["env.kwargs.sutton_barto_reward=no"]
        evaluate_run(PlayRequest(tmp_path, 8, 0, 0, overrides=overrides))
