"""User code sees none of our arguments, and its `os.chdir` moves none of our paths."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from qtroupe.agents.shapes import blaming
from qtroupe.configs.import_paths import ImportPath
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.envs.opening import open_envs, probe_env

SIMULATOR = """
import argparse, os, pathlib
import gymnasium as gym

{on_import}

class Sim(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
    moved = False

    def __init__(self, settings="reward"):
        {on_build}

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 1, float(pathlib.Path("reward").read_text()), True, False, {{}}

    def close(self):
        assert pathlib.Path("reward").exists()
"""
MOVES = {
    "on_import": ("os.chdir('data')", "open('reward').close()"),
    "each_copy": ("", "open('data/reward').close(); os.chdir('data')"),
    "once": ("", "Sim.moved or os.chdir('data'); Sim.moved = True; open('reward').close()"),
}


def write_simulator(folder, name, on_import, on_build):
    (folder / "data").mkdir()
    (folder / "data" / "reward").write_text("7")
    (folder / f"{name}.py").write_text(SIMULATOR.format(on_import=on_import, on_build=on_build))


@pytest.mark.parametrize(("when", "workers"), [*((when, 0) for when in MOVES), ("on_import", 1)])
def test_an_environment_keeps_its_directory_and_we_keep_ours(tmp_path, monkeypatch, when, workers):
    write_simulator(tmp_path, name := f"moves_{when}_{workers}", *MOVES[when])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    config = load_config({"env.id": f"{name}:Sim"}).env
    with contextlib.closing(open_envs(config, probe_env(config, 0), 3, workers=workers)) as envs:
        assert Path.cwd() == tmp_path
        step = envs.reset(0)
        while step.first.any():
            step = envs.step(step.envs, np.zeros((len(step.envs), 1), int))
        assert set(step.score) == {7}
    assert Path.cwd() == tmp_path


def test_a_part_is_built_where_its_module_led_and_moves_no_other(tmp_path, monkeypatch):
    part = "os.chdir('data')\ndef part(): open('reward').close(); os.chdir('..'); os.chdir('..')"
    write_simulator(tmp_path, "with_part", part, "open('reward').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with blaming("agent.network.encoder", path := ImportPath("with_part:part")):
        path.bind("agent.network.encoder")()
    probe_env(load_config({"env.id": "with_part:Sim"}).env, 0)
    assert Path.cwd() == tmp_path


def test_a_module_that_needs_arguments_is_told_why_it_has_none(tmp_path, monkeypatch):
    demand = "parser = argparse.ArgumentParser(); parser.add_argument('map'); parser.parse_args()"
    write_simulator(tmp_path, "demanding", demand, "pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["qtroupe"])
    with pytest.raises(ConfigError, match=r"importing demanding exited.*give each a default"):
        probe_env(load_config({"env.id": "demanding:Sim"}).env, 0)


def test_every_role_and_command_serves_a_simulator_that_parses_and_moves(commands):
    parses = "argparse.ArgumentParser().parse_args()"
    write_simulator(commands.folder, "sim", parses, MOVES["each_copy"][1])
    settings = {"env.id": "sim:Sim", "stop.env_steps": 200, "evaluation.episodes": 1}
    config = commands.config(settings | {"actors": {"count": 1, "envs": 2, "workers": 1}})
    trained = commands.invoke("train", config)
    assert trained.returncode == 0, trained.stderr
    (run,) = (commands.folder / "runs").iterdir()
    played = commands.invoke("eval", f"runs/{run.name}", "--episodes", 2, "--json")
    assert json.loads(played.stdout)["returns"] == [7, 7]
    assert [path.name for path in (commands.folder / "data").iterdir()] == ["reward"]
