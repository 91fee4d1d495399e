"""`agent.custom` is gone. Stored runs that name one go on, and other uses get the upgrade step."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from former_agents import Layered

from qtroupe.agents import load_policy
from qtroupe.agents.policy.file import read_policy
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, resume

STORED = Path(__file__).parents[1] / "stored"


def checkpoint_of(folder):
    with np.load(max(folder.glob("checkpoints/learner/*.npz"))) as file:
        names = json.loads(file["header"].tobytes())["arrays"]
        return {name: file[f"arr_{place}"] for place, name in enumerate(names)}


def test_a_run_whose_agent_had_no_automatic_scale_goes_on_without_it(tmp_path):
    folder = shutil.copytree(STORED / "agent-3", tmp_path / "run")
    updates = read_policy(folder / "last.safetensors").updates
    for steps in (260, 320):  # the second reads what the first has recorded
        resume(folder, {"stop.env_steps": steps}, inline=True, quiet=True)
        policy = read_policy(folder / "last.safetensors")
        assert policy.agent.network.output_scale == 1 and policy.updates > updates
        updates = policy.updates


def test_a_policy_file_plays_as_it_did_once_its_class_is_ported():
    policy = load_policy(STORED / "agent-4-head/last.safetensors", allow="former_agents")
    q = [policy.step([0, position, 0, 0], reward=1.0).q_values for position in (0, 0.1)]
    np.testing.assert_allclose(q, [[6.803042, 4.678733], [7.070192, 4.796035]], atol=1e-4)


def test_a_run_keeps_its_weights_optimiser_and_replay_once_its_class_is_ported(tmp_path):
    folder = shutil.copytree(STORED / "agent-4-head", tmp_path / "run")
    before = checkpoint_of(folder)
    # Fewer new steps than the warm-up has, so that updates need the stored replay.
    settings = {"stop.env_steps": 350, "learner.lr": 1e-9}
    summary = resume(folder, settings, inline=True, quiet=True, allow="former_agents")
    after = checkpoint_of(folder)
    assert summary.updates > 36 and after.keys() == before.keys()
    for name in ("modules/network.head.0.weight", "modules/network.core.weight_hh_l0"):
        np.testing.assert_allclose(after[name], before[name], atol=1e-6)
    assert {after[name].item() for name in after if "step" in name} == {summary.updates}
    algorithm = read_policy(folder / "last.safetensors").agent.config.algorithm
    assert (algorithm.id, algorithm.kwargs["width"]) == ("former_agents:Layered", 5)


def test_a_class_that_is_not_yet_ported_gets_the_upgrade_step(tmp_path, monkeypatch):
    (tmp_path / "former_agents.py").write_text("from qtroupe.agents import Agent")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "former_agents")
    folder = shutil.copytree(STORED / "agent-4-head", tmp_path / "run")
    with pytest.raises(ConfigError, match="Subclass ApeX or R2D2"):
        load_policy(folder, allow="former_agents")
    with pytest.raises(ConfigError, match="Subclass ApeX or R2D2"):
        resume(folder, {"stop.env_steps": 350}, inline=True, quiet=True, allow="former_agents")


@pytest.mark.parametrize(
    "settings",
    [{"agent": {"custom": "m:A"}}, {"agent.custom": Layered}, {"agent.custom.kwargs.width": 1}],
)
def test_a_config_that_sets_the_key_gets_the_upgrade_step(settings):
    with pytest.raises(ConfigError, match=r"agent\.custom is gone.*subclass of ApeX"):
        load_config({"env.id": "X"} | settings)


def test_a_copy_of_an_older_runs_config_still_loads():
    assert load_config({"env.id": "X", "agent": {"custom": None}}) == load_config({"env.id": "X"})
