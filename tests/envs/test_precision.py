"""Differences that only float64 can tell reach the agent, whatever the space declares."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from qtroupe.agents.algorithms.novelty import CellCounts
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import Leaf
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import resume, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

pytestmark = pytest.mark.usefixtures("forked_workers")


class Late(gym.Env):
    """Is the time past the middle of its minute? The space says float32."""

    observation_space = spaces.Dict(time=spaces.Box(0, np.inf, (1,)), u=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, start=1.7e9):
        self.start = start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.second = self.np_random.uniform(0, 60)
        self.shown = {"time": np.array([self.start + self.second]), "u": self.np_random.random(1)}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == (self.second > 30)), True, False, {}


@pytest.mark.parametrize("workers", [0, 1])
def test_times_reach_the_agent_unrounded(workers):
    config = load_config({"env.id": Late}).env
    spec = probe_env(config, 0)
    assert [leaf.dtype for leaf in spec.leaves] == ["float64", "float32"]
    with contextlib.closing(open_envs(config, spec, 1, workers=workers)) as envs:
        seen = envs.reset(3).observation["observation['time']"]
    assert seen.item() == Late().reset(seed=3)[0]["time"].item()


def test_ordinary_values_and_stored_agents_keep_their_dtype():
    ordinary = probe_env(load_config({"env.id": Late, "env.kwargs.start": 1000}).env, 0)
    assert [leaf.dtype for leaf in ordinary.leaves] == ["float32", "float32"]
    assert probe_env(load_config({"env.id": Late}).env, 0, stored=ordinary) == ordinary


def test_such_a_task_is_learned_resumed_and_played(tmp_path):
    config = {"env.id": Late, "stop.env_steps": 2000, "agent.network.hidden": [32]}
    train(config, {"replay.ratio": 24}, run_dir=tmp_path, inline=True, quiet=True)
    assert resume(tmp_path, {"stop.env_steps": 2500}, inline=True, quiet=True).eval_return > 0.85
    assert evaluate_run(PlayRequest(tmp_path, 100, 0, 0))["mean_return"] > 0.85


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_novelty_tells_large_values_apart(dtype):
    leaf = Leaf((), (1,), dtype)
    seconds = np.array([0] * 9 + [20])[:, None]
    rows = {leaf.name: torch.tensor((1_700_000_000 + seconds).astype(dtype))}
    assert CellCounts([leaf]).add(rows, torch.ones(10, dtype=torch.bool)).tolist() == [9] * 9 + [1]


def test_one_wild_value_does_not_blur_noveltys_cells_for_good():
    leaf = Leaf((), (1,), "float32")
    cells, valid = CellCounts([leaf]), torch.ones(10, dtype=torch.bool)
    cells.add({leaf.name: torch.tensor([[5.0]] * 9 + [[1e9]])}, valid)
    counts = cells.add({leaf.name: torch.tensor([[1.0]] * 9 + [[2.0]])}, valid)
    assert counts.tolist() == [9] * 9 + [1]
