"""A seed fixes the global generators of `random`, NumPy and torch, wherever user code runs."""

import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from qtroupe.launch import role_process, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run


def draws():
    return [random.random(), np.random.random(), torch.rand(()).item()]  # noqa: NPY002


class Careless(gym.Env):
    """Ignores its seed."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.bonus = sum(draws())

    def reset(self, *, seed=None, options=None):
        return np.float32(draws()), {}

    def step(self, action):
        return np.float32(draws()), self.bonus + sum(draws()), sum(draws()) > 2, False, {}


class Drops(nn.Sequential):
    def __init__(self, example):
        super().__init__(nn.Linear(3, 8), nn.Dropout())
        self.register_buffer("offset", torch.tensor(sum(draws())))

    def forward(self, observation):
        return super().forward(observation) + self.offset + sum(draws()) * self.training


CONFIG = {
    "env.id": Careless,
    "agent.network": {"encoder": Drops, "hidden": []},
    "actors.envs": 2,
    "replay": {"warmup": 50, "ratio": 2},
    "learner.batch_size": 8,
    "evaluation": {"episodes": 2, "every": 50},
    "stop.env_steps": 150,
}


def test_inline_runs_and_their_evaluations_follow_from_the_seed(tmp_path):
    def outcome(name, seed):
        draws()  # whatever the program did before
        summary = train(CONFIG, {"seed": seed}, run_dir=tmp_path / name, inline=True, quiet=True)
        weights = (tmp_path / name / "last.safetensors").read_bytes()
        return weights, summary.final_eval_return

    def returns(seed):
        draws()
        return evaluate_run(PlayRequest(tmp_path / "first", 3, seed, 0))["returns"]

    first = outcome("first", 0)
    assert outcome("again", 0) == first
    assert outcome("other", 1)[1] != first[1]
    assert returns(5) == returns(5) != returns(6)


def test_each_role_has_draws_of_its_own_that_follow_from_the_seed(tmp_path, monkeypatch):
    def first_draws(name):
        found.clear()
        draws()
        settings = {"actors": {"count": 2, "inference": "remote"}, "stop.env_steps": 1}
        train(CONFIG, settings, run_dir=tmp_path / name, inline=True, quiet=True)
        return found.copy()

    def noting(place):
        found[place.member.role, place.index] = draws()
        return (yield from builder(place.member.role)(place))

    builder, found = role_process._builder, {}
    monkeypatch.setattr(role_process, "_builder", lambda _: noting)
    first = first_draws("first")
    assert first_draws("again") == first
    assert len(first) == 6 and len(np.unique(list(first.values()))) == 6 * 3


@pytest.mark.slow
def test_torch_is_seeded_in_a_process_that_imports_it_later():
    script = """
import importlib.util, sys
from qtroupe.core.seeds import seed_global_generators
seed_global_generators(6)
seed_global_generators(7)
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import torch
first = torch.rand(3)
seed_global_generators(7)
assert torch.equal(first, torch.rand(3))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
