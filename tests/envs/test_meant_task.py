"""A run trains, and is later played, on the task that its user meant."""

import gymnasium as gym
import pytest
from pettingzoo import ParallelEnv

from qtroupe.configs.loading import load_config
from qtroupe.envs.probing import probe_run
from qtroupe.launch import ConfigError, resume, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run


class Noisy(gym.Wrapper):
    def __init__(self, env, noise=False, mode="on"):
        super().__init__(env)


@pytest.mark.parametrize(
    "setting",
    [
        "env.kwargs.is_slippery=no",
        "evaluation.env.kwargs.is_slippery=Off",
        f"env.wrappers=[{{id: '{__name__}:Noisy', kwargs: {{noise: no}}}}]",
        "learner.optimizer={id: 'torch.optim:Adam', kwargs: {amsgrad: off}}",
    ],
)
def test_a_word_that_would_turn_a_switch_on_is_refused(setting):
    with pytest.raises(ConfigError, match=r"is a switch.*Write false"):
        probe_run(load_config({"env.id": "FrozenLake-v1"}, [setting]), 0)


def test_words_that_do_what_they_say_are_allowed():
    env = {"id": "FrozenLake-v1", "kwargs": {"is_slippery": "yes"}}
    env["wrappers"] = [{"id": Noisy, "kwargs": {"mode": "off"}}]
    assert probe_run(load_config({"env": env}), 0)[0].actions == 4


def test_an_inline_run_remembers_how_its_script_registered_the_id(tmp_path, monkeypatch):
    config = {"env.id": "CartPole-v1", "stop.env_steps": 100, "evaluation.episodes": 2}
    with monkeypatch.context() as script:
        script.setattr(gym.spec("CartPole-v1"), "max_episode_steps", 5)
        train(config, run_dir=tmp_path, inline=True, quiet=True)
        assert resume(tmp_path, ["stop.env_steps=200"], inline=True, quiet=True).eval_return == 5
    with pytest.raises(ConfigError, match="max_episode_steps is 5 in training and 500 now"):
        resume(tmp_path, ["stop.env_steps=300"], inline=True)
    with pytest.raises(ConfigError, match="registered otherwise"):
        evaluate_run(PlayRequest(tmp_path, 2, 0, 0))
    stated = PlayRequest(tmp_path, 2, 0, 0, overrides=["env.max_episode_steps=5"])
    assert evaluate_run(stated)["mean_return"] == 5


class Hinted(ParallelEnv):
    possible_agents = agents = ("left", "right")

    def observation_space(self, agent):
        return gym.spaces.Dict(place=gym.spaces.Discrete(2))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return {agent: {"place": 0, "goal": 1} for agent in self.agents}, {}

    def step(self, actions):
        paid, never = (dict.fromkeys(self.agents, one) for one in (1.0, False))
        return self.reset()[0], paid, never, never, {}


def test_a_games_field_that_its_space_lacks_is_named(caplog):
    caplog.set_level("INFO", "qtroupe")
    probe_run(load_config({"env": {"library": "pettingzoo", "id": Hinted}}), 0)
    assert "observation['goal']" in caplog.text
