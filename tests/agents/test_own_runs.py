"""A user's algorithm through a whole run: its metrics, its policy and its roles."""

import json
import re
from pathlib import Path

import gymnasium as gym
import pytest
from own_algorithms import CORRIDOR, Cloning, variant
from support.commands import free_address
from support.small_runs import TEN_STEPS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qtroupe.actors import EpisodeCollector, EpsilonGreedy, InferenceClient, InferenceServer
from qtroupe.agents import (
    R2D2,
    ApeX,
    load_policy,
)
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.report.page import write_report

BRIEF_SCORES = {"evaluation.episodes": 2, "evaluation.time_limit": 20}
pytestmark = pytest.mark.xdist_group("cloned")


@pytest.mark.parametrize(
    ("name", "parent"), [pytest.param("apex", ApeX, marks=pytest.mark.long), ("r2d2", R2D2)]
)
@pytest.mark.slow
def test_a_subclass_that_changes_nothing_makes_the_same_run(tmp_path, name, parent):
    weights = []
    for folder, algorithm in (("ours", name), ("theirs", variant(parent))):
        settings = {
            "algorithm": algorithm,
            "replay.warmup": 200,
            "stop.env_steps": 700,
        } | BRIEF_SCORES
        train(CORRIDOR, settings, run_dir=tmp_path / folder, inline=True, quiet=True)
        weights.append(load_policy(tmp_path / folder / "last.safetensors", "own_algorithms").runner)
    ours, theirs = (one.export() for one in weights)
    assert weights[0].updates > 3 and all((ours[key] == theirs[key]).all() for key in ours)


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloned")
    own = {"algorithm": {"id": Cloning, "kwargs": {"width": 5}}, "actors.epsilon": 0.3}
    train(CORRIDOR | {"env.max_episode_steps": 9}, own, run_dir=folder, inline=True, quiet=True)
    return folder


def test_metrics_reach_the_lines_tensorboard_and_the_report(cloned, tmp_path):
    rows = [json.loads(line) for line in (cloned / "metrics.jsonl").read_text().splitlines()]
    own = {(name, row[name]) for row in rows for name in row if name.startswith("algorithm/")}
    assert own == {("algorithm/width", 5), ("algorithm/every_other", 7)}
    scores = [row for row in rows if row["kind"] == "evaluation"]
    assert scores and all("first_q" not in row and "discounted_return" in row for row in scores)
    events = EventAccumulator(str(cloned / "tensorboard")).Reload()
    assert events.Scalars("progress/algorithm/width")[-1].value == 5
    write_report([cloned], tmp_path / "page.html", tmp_path / "all.csv", None)
    assert re.search(r"<h2>Losses.*</h2>.*every_other", (tmp_path / "page.html").read_text(), re.S)
    assert "algorithm/width" in (tmp_path / "all.csv").read_text()
    log = (cloned / "logs/coordinator-0.log").read_text()
    assert "Cloning ignores actors.epsilon." in log


def test_the_reference_has_every_metric_of_a_run(cloned):
    rows = [json.loads(line) for line in (cloned / "metrics.jsonl").read_text().splitlines()]
    names = {re.sub("algorithm/.*", "algorithm/NAME", name) for row in rows for name in row}
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert len(names) > 20 and not [name for name in names if f"`{name}`" not in page]


def test_a_run_records_its_options(cloned):
    assert load_config(cloned / "config.yaml").algorithm.kwargs == {"width": 5, "pair": [0, 1]}


def test_every_way_of_playing_works_without_q_values(cloned, address):
    with pytest.raises(ConfigError, match="would run own_algorithms:Cloning"):
        load_policy(cloned)
    policy = load_policy(cloned, allow="own_algorithms")
    decision = policy.step(10, action_mask=[0, 1, 0])
    assert (decision.action, decision.q_values, decision.outputs) == (6, None, {})
    with InferenceServer(policy, address), InferenceClient(address) as client:
        answer = client.step([10, 11], action_mask=[[0, 1, 0], [1, 0, 0]])
    assert answer.action.tolist() == [6, 5] and answer.q_values is None
    envs = [gym.make("Corridor-v0", disable_env_checker=True) for _ in range(40)]
    with EpisodeCollector(envs, EpsilonGreedy(policy, 1), 9) as collector:
        episodes = collector.collect(0)
    assert set(episodes.action[0]) == {5, 6} and episodes.outputs == {}
    assert evaluate_run(PlayRequest(cloned, 40, 0, 1))["returns"] == episodes.returns.tolist()


@pytest.mark.slow
def test_roles_by_hand_take_the_algorithms_defaults_and_the_coordinator_never_imports_it(commands):
    (commands.folder / "mine.py").write_text(
        "import os\nfrom known_algorithms import Tagged\n"
        "open('importers', 'a').write(f'{os.getpid()} ')\n"
        "print('an algorithm may print')\n"
        "class Mine(Tagged):\n    defaults = {'agent.gamma': 0.5}\n"
    )
    own = {"algorithm": "mine:Mine", "stop": {"env_steps": 400}}
    own |= {"cluster": {"coordinator": free_address()}, "actors.inference": "remote"}
    config = commands.config(TEN_STEPS | own)
    roles = ("coordinator", "replay", "actor", "learner", "inference", "evaluator")
    started = {role: commands.fork(role, config, "--run-dir", "run") for role in roles}
    assert [one.wait(120) for one in started.values()] == [0] * 6
    importers = set(map(int, (commands.folder / "importers").read_text().split()))
    assert [one.pid in importers for one in started.values()] == [False] * 3 + [True] * 3
    assert load_config(commands.run_dir / "config.yaml").agent.gamma == 0.5
    assert any("algorithm/mean_tag" in row for row in commands.metrics("progress"))


@pytest.mark.slow
def test_an_algorithm_in_a_script_trains_inline(commands):
    script = """
from qtroupe.agents import ApeX, load_policy
from qtroupe.launch import train

class Mine(ApeX):
    class Options(ApeX.Options):
        power: float = 1.5

    def td_loss(self, q, target):
        return (q - target).abs() ** self.options.power

summary = train("cartpole", {"algorithm": Mine, "stop.env_steps": 2000}, inline=True, quiet=True)
print(summary.updates > 0, load_policy(summary.run_dir, "__main__").step([0] * 4).q_values.shape)
"""
    assert commands.script(script) == "True (2,)\n"
