"""A timestamp is found, and the network reads it as a time of day, week and year."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from qtroupe.agents.networks.encoders import Calendar
from qtroupe.agents.policy.export import export_onnx
from qtroupe.agents.policy.file import read_policy
from qtroupe.agents.policy.policy import load_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.spec import EncoderPlan
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import Leaf, Timestamp
from qtroupe.envs import first_step
from qtroupe.envs.opening import probe_env
from qtroupe.launch import train
from qtroupe.tools.check import check

MONDAY = 1_704_067_200  # 1 January 2024
HOUR, DAY = 3600, 86_400


class Series(gym.Env):
    """Shows a constant, and values that move by `gaps` in turn."""

    action_space = spaces.Discrete(2)

    def __init__(self, name="x", starts=(MONDAY,), gaps=(HOUR,), dtype="float64"):
        self.name, self.starts, self.gaps = name, np.array(starts), gaps
        self.observation_space = spaces.Dict({name: spaces.Box(0, 4e18, (1 + len(starts),), dtype)})

    def show(self):
        return {self.name: np.array([7, *self.now], self.observation_space[self.name].dtype)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now, self.t = self.starts, 0
        return self.show(), {}

    def step(self, action):
        self.now, self.t = self.now + self.gaps[self.t % len(self.gaps)], self.t + 1
        return self.show(), 1.0, False, self.t == 6, {}


@pytest.mark.parametrize(
    ("kwargs", "per_second"),
    [
        ({}, 1),
        ({"dtype": "float32"}, 1),
        ({"starts": [MONDAY * 1000], "gaps": [250]}, 1000),
        ({"starts": [MONDAY * 10**9], "gaps": [10**9], "dtype": "int64"}, 10**9),
        ({"name": "event_time", "gaps": [5, 0, 80]}, 1),
        ({"gaps": [7 * DAY]}, 1),
        ({"name": "debt", "gaps": [1000]}, None),
        ({"name": "lifetime_revenue", "gaps": [5, 0, 80]}, None),
        ({"name": "bytes_sent", "gaps": [5, 0, 80]}, None),
        ({"name": "time", "gaps": [5, -3]}, None),
        ({"name": "time", "gaps": [0]}, None),
        ({"name": "time", "starts": [1000]}, None),
        ({"name": "time", "starts": [MONDAY, MONDAY + DAY]}, None),
    ],
)
def test_only_a_lone_time_that_passes_is_a_timestamp(kwargs, per_second):
    (leaf,) = probe_env(load_config({"env": {"id": Series, "kwargs": kwargs}}).env, 0).leaves
    assert leaf.timestamp == (per_second and Timestamp(1, per_second))


@pytest.mark.parametrize(("stored", "now"), [(HOUR, 0), (0, HOUR)])
def test_a_stored_agent_keeps_what_its_first_probe_found(stored, now):
    first, later = (load_config({"env.id": Series, "env.kwargs.gaps": [g]}) for g in (stored, now))
    spec = probe_env(first.env, 0)
    assert bool(probe_env(later.env, 0, stored=spec).leaves[0].timestamp) == bool(stored)


class Rounded(Series):
    """Declares float32 and gives float64. It counts its resets, and may fail after some."""

    resets = 0

    def __init__(self, fails_after=99):
        super().__init__(gaps=(1,))
        self.observation_space, self.fails_after = spaces.Box(0, 4e9, (1,)), fails_after

    def show(self):
        Rounded.resets += self.t == 0
        assert Rounded.resets <= self.fails_after
        return self.now.astype(float)

    def step(self, action):
        return *super().step(action)[:3], False, {}


@pytest.mark.parametrize(("fails_after", "resets", "found"), [(99, 9, 1), (2, 3, 1), (1, 2, 0)])
def test_one_play_shows_dtype_and_timestamp_as_far_as_it_gets(
    monkeypatch, fails_after, resets, found
):
    monkeypatch.setattr(Rounded, "resets", 0)
    monkeypatch.setattr(first_step, "_SECONDS", 60)
    config = load_config({"env.id": Rounded, "env.kwargs.fails_after": fails_after})
    (leaf,) = probe_env(config.env, 0).leaves
    assert (leaf.dtype, leaf.timestamp) == [("float32", None), ("float64", Timestamp(0, 1))][found]
    assert Rounded.resets == resets


@pytest.mark.parametrize("name", ["is_destroyed", "confirmed", "random_steps"])
def test_an_error_of_the_probes_own_code_is_not_hidden(monkeypatch, name):
    monkeypatch.setattr(Rounded, "resets", 0)
    monkeypatch.setattr(first_step, name, lambda *_: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        probe_env(load_config({"env.id": Rounded}).env, 0)


def test_the_encoder_gives_the_phases_of_the_newest_frame_in_place_of_the_number():
    leaf = Leaf((), (2,), "int64", stack=2, timestamp=Timestamp(1, 1000))
    encoder = Calendar(leaf, EncoderPlan("calendar"))
    # 1970 began on a Thursday, and the calendar repeats after 400 years.
    times = 1000 * (MONDAY + 6 * HOUR + 15 + np.array([0, 146_097 * DAY]))
    now, later = encoder(torch.tensor([[[3, 0], [5, time]] for time in times]))
    turns = np.array([15 / 60, 15 / HOUR, 0.25 + 15 / DAY, (4.25 + 15 / DAY) / 7, 0.0004])
    expected = [3, 0, 5, 0, *np.sin(2 * np.pi * turns), *np.cos(2 * np.pi * turns)]
    assert now.tolist() == pytest.approx(expected, abs=2e-3)
    assert later.tolist() == pytest.approx(now.tolist(), abs=1e-4)


class Shop(gym.Env):
    """Pays for opening from 8 to 20, and for closing otherwise."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = 24 * int(self.np_random.integers(730))
        return np.array([MONDAY + HOUR * self.hour], float), {}

    def step(self, action):
        reward, self.hour = float(action == (8 <= self.hour % 24 < 20)), self.hour + 1
        return np.array([MONDAY + HOUR * self.hour], float), reward, False, not self.hour % 24, {}


@pytest.mark.slow
def test_an_agent_knows_the_hours_of_a_later_year_in_onnx_too(tmp_path):
    settings = {"env.id": Shop, "stop.env_steps": 8000, "agent": {"gamma": 0, "n_step": 1}}
    train(settings, "agent.network.hidden=[32]", run_dir=tmp_path, inline=True, quiet=True)
    times = MONDAY + 2500.0 * DAY + HOUR * np.arange(24)[:, None]
    wanted, path = [0] * 8 + [1] * 12 + [0] * 4, tmp_path / "last.safetensors"
    assert [load_policy(path).step(time).action for time in times] == wanted
    runner = PolicyRunner((stored := read_policy(path)).agent)
    runner.load(stored.arrays)
    export_onnx(runner, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], {"observation": times})[0].tolist() == wanted


@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.slow
def test_check_shows_a_timestamp_and_warns_of_dates_that_stay_numbers(times):
    report = check({"env.id": Series, "env.kwargs.starts": [MONDAY] * times}, ())
    assert ("time of day" in report["observation"][0]["input"]) == (times == 1)
    assert any("size of a timestamp" in one for one in report["warnings"]) == (times == 2)
