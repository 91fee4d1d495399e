"""Figures from `info` and `set_progress`, through every way of stepping environments."""

import contextlib
import json

import gymnasium as gym
import numpy as np
import pytest
from project_envs import RULES, Ledger, Messy, Told, ledger_figures

from qtroupe.actors import Choice, EpisodeCollector
from qtroupe.configs.env import EnvConfig
from qtroupe.core.figures import MAX_NAMES
from qtroupe.envs import EnvPool
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.envs.tallies import read_figures
from qtroupe.envs.wrappers import progress_listeners

pytestmark = pytest.mark.usefixtures("forked_workers")

WAYS = {
    "serial": ({"id": "project_envs:Ledger-v0"}, 0),
    "pool": ({"id": "project_envs:Ledger-v0"}, 2),
    "next step": ({"id": "project_envs:LedgerVector-v0", "kwargs": {"mode": "NextStep"}}, 0),
    "same step": ({"id": "project_envs:LedgerVector-v0", "kwargs": {"mode": "SameStep"}}, 0),
}


def opened(settings, count, workers=0):
    config = EnvConfig(**settings)
    return contextlib.closing(open_envs(config, probe_env(config, 0), count, workers=workers))


def idle(turn):
    return Choice(np.zeros(len(turn.episodes), np.int64))


@pytest.mark.parametrize("way", WAYS)
def test_each_episodes_figures_equal_the_reference(way):
    settings, workers = WAYS[way]
    with opened(settings | {"metrics": RULES}, 4, workers) as envs:
        step, numbers, checked = envs.reset(20), [20, 21, 22, 23], 0
        while checked < 60:
            ended = step.envs[step.last].tolist()
            for env, figures in zip(ended, envs.figures(ended), strict=True):
                assert figures == ledger_figures(numbers[env])
                numbers[env], checked = numbers[env] + 1, checked + 1
            step = envs.step(step.envs, np.zeros((len(step.envs), 1), np.int64))


@pytest.mark.parametrize("pooled", [False, True])
def test_collected_episodes_have_their_figures_even_if_cut(pooled):
    envs = EnvPool(Ledger, 6, workers=1, buffers=2) if pooled else [Ledger() for _ in range(6)]
    with EpisodeCollector(envs, idle, max_steps=3, metrics=RULES) as collector:
        for seed in (0, 9):
            episodes = collector.collect(seed)
            expected = [ledger_figures(seed + episode, 3) for episode in range(6)]
            assert episodes.cut.any() and episodes.info.keys() == set().union(*expected)
            for name, column in episodes.info.items():
                np.testing.assert_array_equal(column, [one.get(name, np.nan) for one in expected])


def test_what_is_no_number_is_passed_over_and_names_are_bounded():
    with EpisodeCollector([Messy(), Messy()], idle, metrics={"late": "last"}) as collector:
        info = collector.collect(0).mean_info
    assert len(info) == MAX_NAMES and info["late"] == 7 and info["3"] == 1.5
    assert all(name in ("late", "3") or name.startswith("order") for name in info)
    arrays = {"one": np.ones((1, 1)), "flag": np.True_, "a": {"b": {"c": np.int8(3)}}}
    assert read_figures(arrays) == {"one": 1, "flag": 1, "a/b/c": 3}
    assert read_figures(None) == read_figures([1.0]) == {}


def test_a_team_has_each_players_figures():
    settings = {"id": "project_games:Pair", "library": "pettingzoo", "metrics": {"b/moves": "sum"}}
    with opened(settings, 1) as envs:
        envs.set_progress(7)
        step = envs.reset(0)
        while not step.last[0]:
            step = envs.step(step.envs, np.zeros((1, 2), np.int64))
        assert envs.figures([0]) == [{"a/progress": 7, "b/moves": 1 + 2 + 3}]


@pytest.mark.parametrize("workers", [0, 1])
def test_every_layer_is_told_the_progress_before_its_reset(tmp_path, workers):
    logs = [tmp_path / name for name in ("inner", "outer")]
    wrappers = [{"id": "project_envs:Told", "kwargs": {"log": str(log)}} for log in logs]
    with opened({"id": "project_envs:Ledger-v0", "wrappers": wrappers}, 1, workers) as envs:
        for log in logs:
            log.unlink()
        envs.set_progress(0)
        step = envs.reset(0)
        envs.set_progress(500)
        envs.step(step.envs, np.zeros((1, 1), np.int64))
    for log in logs:
        events = [json.loads(line)[:2] for line in log.read_text().splitlines()]
        assert events == [["told", 0], ["reset", 0], ["told", 500]]


def test_the_environments_within_a_vector_are_told(tmp_path):
    vector = gym.vector.SyncVectorEnv([lambda: Told(Ledger(), tmp_path / "log")] * 2)
    for listener in progress_listeners([gym.wrappers.vector.ClipReward(vector, 0, 1)]):
        listener(9)
    assert [env.told for env in vector.envs] == [9, 9]
