"""One comparison of spaces, for demonstrations, warm starts, evaluation and resume."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from support.rig import plan_of

from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, resume, train
from qtroupe.launch.preflight.origin import gather_demonstrations
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

pytestmark = pytest.mark.xdist_group("fitting")


class Valve(gym.Env):
    high = 100

    def __init__(self, high=None, dtype="float32", first=0):
        self.action_space = spaces.Box(0, high or self.high, (1,), dtype)
        flow, gear = spaces.Box(0, 100, (1,), dtype), spaces.Discrete(2, start=first)
        self.observation_space = spaces.Dict(flow=flow, gear=gear)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), -float(action[0]), True, False, {}


BRIEF = {"env.id": Valve, "algorithm": "dpg", "actors.envs": 4, "replay.warmup": 50}
BRIEF |= {"learner.batch_size": 8, "evaluation.episodes": 1, "stop.env_steps": 100}
WIDER = r"action as float32\[1\] from 0 to 200 in a Box, where the agent has .* from 0 to 100"


def half_closed(observation):
    return np.float32([-0.5])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(BRIEF, run_dir=tmp_path_factory.mktemp("run"), inline=True, quiet=True).run_dir


def demonstrations(source, **settings):
    plan = plan_of(load_config(BRIEF, {"start.demonstrations": source} | settings))
    return gather_demonstrations(plan.config, plan.spec)


def test_every_use_names_the_same_difference(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Valve, "high", 200)
    with pytest.raises(ConfigError, match=f"start.weights: .*{WIDER}"):
        train(BRIEF, {"start.weights": str(trained)}, run_dir=tmp_path, inline=True)
    with pytest.raises(ConfigError, match=WIDER):
        evaluate_run(PlayRequest(trained, 1, 0, 0))
    with pytest.raises(ConfigError, match=WIDER):
        resume(trained, {"stop.env_steps": 200}, inline=True)


def test_a_warm_start_needs_the_same_categories_and_not_the_same_precision(trained, tmp_path):
    settings = {"start.weights": str(trained)}
    with pytest.raises(ConfigError, match=r"2 categories from 1, where .* 2 categories from 0"):
        train(BRIEF, settings | {"env.kwargs.first": 1}, run_dir=tmp_path / "a", inline=True)
    settings["env.kwargs.dtype"] = "float64"
    assert train(BRIEF, settings, run_dir=tmp_path / "b", inline=True).updates


def test_a_teacher_may_not_act_outside_the_space():
    with pytest.raises(ConfigError, match=r"action is -0\.5, outside its space of 0 to 100"):
        demonstrations("test_fitting:half_closed")


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the metadata that it lacks
def test_a_dataset_needs_the_runs_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record(name, actions, action):
        seen = {"flow": np.zeros((2, 1)), "gear": np.zeros(2, np.int64)}
        ends = {"terminations": [True], "truncations": [False]}
        episode = EpisodeBuffer(
            observations=seen, actions=np.array([[action]]), rewards=[0.0], **ends
        )
        observations = Valve(dtype="float64").observation_space
        minari.create_dataset_from_buffers(
            name, [episode], action_space=actions, observation_space=observations
        )
        return name

    with pytest.raises(ConfigError, match=r"from -1 to 1 in a Box, where .* from 0 to 100"):
        demonstrations(record("unit-v0", spaces.Box(-1, 1, (1,)), 0.5))
    own = Valve(dtype="float64").action_space
    with pytest.raises(ConfigError, match="action is 150, outside its space"):
        demonstrations(record("beyond-v0", own, 150.0))
    fewer = {"env.fields": ["flow"], "env.frame_stack": 2}
    assert demonstrations(record("own-v0", own, 75.0), **fewer)["previous_action"][1] == 0.5
