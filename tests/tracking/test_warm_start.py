"""A warm start gets its policy's network, however presets and defaults have been retuned."""

import dataclasses
from pathlib import Path

import pytest
from support.rig import plan_of

from qtroupe.agents.policy.file import read_policy, write_policy
from qtroupe.configs.import_paths import ImportPath
from qtroupe.configs.loading import PRESETS
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import Version, Weights
from qtroupe.launch import train
from qtroupe.launch.preflight.origin import Origin
from qtroupe.launch.sweep import plan_sweep
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun
from qtroupe.tracking.warm_start import load_new_config

STORED = Path(__file__).parents[1] / "stored"
RETUNED = """
env.id: CartPole-v1
algorithm: {id: dpg, kwargs: {width: 64, critics: 2, noise: 0.2}}
agent: {bins: 5, joint_limit: 2, reward_clip: 7, value_rescaling: false}
agent.network: {hidden: [3], core: gru, lstm: 5, lstm_layers: 3, layer_norm: false, conv: wide}
agent.network.output_scale: 9
"""


@pytest.fixture
def retuned(tmp_path, monkeypatch):
    (file := tmp_path.resolve() / "retuned.yaml").write_text(RETUNED)
    monkeypatch.setitem(PRESETS, "retuned", file)


@pytest.mark.parametrize("folder", sorted(STORED.glob("run-*")), ids=lambda path: path.name)
def test_every_stored_policy_fits_a_run_that_leaves_the_network_open(folder, retuned):
    policy = read_policy(folder)
    own = {"start.weights": folder / "best.safetensors"}
    if not (algorithm := policy.agent.config.algorithm).built_in:
        own["algorithm"] = algorithm.id
    for source in ({"env.id": "any"}, "retuned"):
        plan = plan_of(load_new_config(source, own), policy.agent.env)
        assert plan.agent.has_network_of(policy.agent) or not algorithm.built_in
        assert Origin(plan).archives["weights"].arrays.keys() == policy.arrays.keys()
        assert source == "retuned" or not plan.facts.algorithm.warnings


def test_the_users_own_settings_win_and_the_presets_others_stay(retuned):
    own = {"start.weights": STORED / "run-4-dpg", "agent.network.hidden": [5]}
    config = load_new_config({"env.id": "any", "algorithm": {"id": "rdpg", "kwargs": {}}}, own)
    assert config.algorithm.kwargs == {"width": 8, "critics": 1}
    assert load_new_config("retuned", own | {"algorithm.kwargs.width": 12}).algorithm.kwargs == {
        "width": 12,
        "critics": 1,
    }
    with pytest.raises(ConfigError, match=r"layer torso.0.weight is of shape \[8, \d+\] there"):
        Origin(plan_of(config, read_policy(own["start.weights"]).agent.env))
    config = load_new_config("mujoco", {"start.weights": STORED / "run-4-dpg"})
    assert config.env.id == "HalfCheetah-v5" and config.agent.network.hidden == (8,)


def test_no_class_comes_from_the_policy(tmp_path):
    agent, theirs = read_policy(STORED / "run-5-origin").agent, ImportPath("stranger:Part")
    keys = ["algorithm", *(f"agent.network.{part}" for part in ("core", "encoder", "head"))]
    agent = dataclasses.replace(agent, config=agent.config.replacing(dict.fromkeys(keys, theirs)))
    write_policy(file := tmp_path / "theirs.safetensors", agent, Weights(Version("", 0), 0, {}))
    config = load_new_config("cartpole", {"start.weights": file})
    assert config.agent.network.hidden == (8,) and not config.import_paths


def test_a_run_and_a_sweep_record_what_they_took(tmp_path):
    source = {"env.id": "known_envs:Cue-v0", "stop.env_steps": 32, "evaluation.episodes": 1}
    source["start.weights"] = str(STORED / "run-1-r2d2")
    train(source, run_dir=tmp_path / "run", inline=True, quiet=True)
    (planned,) = plan_sweep(source, [], [], 1, tmp_path / "sweep")
    for config in (StoredRun(RunFolder(tmp_path / "run")).config.trained, planned.config):
        network = config.agent.network
        assert (config.algorithm.id, network.core.id, network.hidden) == ("r2d2", "lstm", (8,))
