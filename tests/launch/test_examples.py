import functools
import json
import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from qtroupe import launch

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.xdist_group("onnx")  # whose tests import the same parts of torch


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys, forked_workers):
    """Runs a script in this process, which has imported torch already, and gives its output."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("script", "least"),
    [
        ("pool.py", 400),
        ("policy_gradient.py", 150),
        pytest.param("optuna_search.py 2", 100, marks=pytest.mark.long),
        ("team.py", 10),
    ],
)
@pytest.mark.slow
def test_an_example_reaches_its_return(run_example, script, least):
    output = run_example(*script.split())
    assert float(output.split()[-1]) >= least  # random play gets 22 on CartPole, and 3.7 as a team


@pytest.mark.slow
def test_the_users_own_parts_train_and_play(commands):
    shutil.copytree(EXAMPLES, commands.folder, dirs_exist_ok=True)
    result = commands.invoke("train", "own_parts.yaml", "--run-dir", "run")
    assert result.returncode == 0, result.stderr
    assert json.loads(commands.invoke("eval", "run", "--json").stdout)["mean_return"] == -5


def test_optuna_tunes_a_config_of_the_users(run_example):
    short = ["stop.env_steps=600", "evaluation.episodes=4"]
    assert re.match(
        r"pruned 0 of 1.*reached \d", run_example("optuna_search.py", "1", "cartpole", *short)
    )


@pytest.mark.slow
def test_the_inventory_trains_and_its_rule_suffers_from_variable_demand(commands):
    shutil.copytree(EXAMPLES, commands.folder, dirs_exist_ok=True)
    short = ["stop.env_steps=1200", "evaluation.episodes=4", "--inline"]
    result = commands.invoke("train", "inventory.yaml", *short, "--run-dir", "run")
    assert result.returncode == 0, result.stderr
    compare = ["--baseline", "inventory:base_stock", "--episodes", "4", "--json"]
    usual, variable = (
        json.loads(commands.invoke("eval", "run", *keys, *compare).stdout)["baseline"]
        for keys in ([], ["env.kwargs.variation=0.8"])
    )
    assert -200 < usual["mean_return"] < -130 and variable["mean_return"] < -250
    assert usual["info"]["fill_rate"] > 0.9 and usual["info"]["holding_cost_today"] > 0


@pytest.mark.slow
def test_the_tracker_example_logs_each_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.MagicMock())
    monkeypatch.setattr(launch, "train", functools.partial(launch.train, inline=True))
    run_dir = runpy.run_path(str(EXAMPLES / "tracker.py"))["summary"].run_dir
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    logged = [(c.kwargs["step"], c.args[0]["eval_return"]) for c in mlflow.log_metrics.mock_calls]
    assert logged == [
        (one["env_steps"], one["eval_return"]) for one in lines if "eval_return" in one
    ]
    assert len(logged) > 1


def test_the_version_is_the_projects(commands):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert commands.run("--version").stdout == f"qtroupe {version}\n"
