"""`qtroupe collect` on observations and wrappers that Minari cannot take as they are."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces

from qtroupe.launch import train
from qtroupe.tools.dataset import collect_dataset
from qtroupe.tools.evaluation import PlayRequest

KEYS = {"arm/speed": "arm_speed_", "arm_speed": "arm_speed", "": "_", ".": "__", "größe": "größe"}
NUMBERS = (-1, 0, 10**9)


class Keyed(gym.Env):
    """Each field shows its own place among the fields, and the time."""

    action_space = spaces.Discrete(2)

    def __init__(self):
        box = spaces.Box(0, 99, (2,))
        numbered = spaces.Dict([(key, box) for key in NUMBERS])
        self.observation_space = spaces.Dict(
            [(key, box) for key in KEYS]
            + [
                ("in/side", spaces.Tuple([spaces.Text(3), numbered])),
                ("no", spaces.Box(0, 1, (0,))),
            ]
        )

    def reset(self, *, seed=None, options=None):
        self.time = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        seen = {key: np.float32([place, self.time]) for place, key in enumerate([*KEYS, *NUMBERS])}
        numbered = {key: seen.pop(key) for key in NUMBERS}
        seen |= {"in/side": ("abc", numbered), "no": np.zeros(0, np.float32)}
        return seen, 1.0, self.time == 3, False, {}


class Scaled(gym.RewardWrapper):
    """It does not inherit from RecordConstructorArgs."""

    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def tripled(env):
    return Scaled(env, 3)


def collected(tmp_path, monkeypatch, env):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    config = {"env": env, "stop.env_steps": 1, "actors.envs": 1, "evaluation.episodes": 1}
    train(config, run_dir=tmp_path / "run", inline=True, quiet=True)
    report = collect_dataset(PlayRequest(tmp_path / "run", 2, 0, 0), "lab/robots/arm-v0")
    assert list(minari.list_local_datasets()) == [report["dataset"]]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/robots"]
    return minari.load_dataset(report["dataset"])


def test_every_key_that_trains_is_read_back_with_its_own_values(tmp_path, monkeypatch, caplog):
    dataset = collected(tmp_path, monkeypatch, {"id": Keyed})
    assert "['arm/speed'], so the dataset calls it 'arm_speed_'" in caplog.text
    assert set(dataset.observation_space) == {*KEYS.values(), "in_side"}
    for seen in (dataset[0].observations, dataset[1].observations):
        (numbered,) = seen["in_side"]
        fields = [seen[name] for name in KEYS.values()] + [numbered[str(key)] for key in NUMBERS]
        for place, field in enumerate(fields):
            assert field.tolist() == [[place, time] for time in range(4)]


@pytest.mark.parametrize("wrapper", [{"id": Scaled, "kwargs": {"factor": 3}}, tripled])
def test_a_wrapper_need_not_record_its_arguments(tmp_path, monkeypatch, caplog, wrapper):
    dataset = collected(tmp_path, monkeypatch, {"id": "CartPole-v1", "wrappers": [wrapper]})
    assert set(dataset[1].rewards) == {3}
    if wrapper is tripled:
        assert dataset.env_spec is None and "recover_environment() will not work" in caplog.text
    else:
        (env := dataset.recover_environment()).reset()
        assert env.step(0)[1] == 3
