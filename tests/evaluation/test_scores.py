"""Scores that can be quoted: held-out episodes, the grid, and what `status` says."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support.commands import until

from qtroupe.agents.policy.file import read_policy
from qtroupe.core import seeds
from qtroupe.evaluation.evaluator import _HELD_OUT, _SEED_RANGE
from qtroupe.launch import resume, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.status import fetch_status, format_status

ZERO_MEAN = {
    "env": {"id": "scored_envs:ZeroMean", "kwargs": {"length": 4}},
    "agent": {"network": {"hidden": [8]}},
    "actors": {"envs": 4},
    "replay": {"warmup": 16, "block_length": 4},
    "learner": {"batch_size": 16, "lr": 0.1, "publish_every": 1},
    "evaluation": {"episodes": 4, "every": 20},
    "checkpoint": {"replay": False},
    "stop": {"env_steps": 240},
}
GRID = {"evaluation.schedule": "grid"}
QUICK = {"actors.envs": 1, "replay.ratio": 4, "evaluation.every": 16, "stop.env_steps": 128}


def run(folder, overrides=(), **options):
    return train(ZERO_MEAN, overrides, run_dir=folder, inline=True, **{"quiet": True} | options)


def scores(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == "evaluation"]


def assert_on_grid(lines, every, total, slack):
    """One line for each multiple, at most `slack` steps past it."""
    late = [line["env_steps"] - every * number for number, line in enumerate(lines, 1)]
    assert len(lines) == total // every and 0 <= min(late) <= max(late) <= slack, late


def test_the_reported_score_is_from_episodes_that_did_not_choose_the_policy(tmp_path):
    summary, usual = run(tmp_path, QUICK), seeds.evaluation_seed(0)
    curve = [line["eval_return"] for line in scores(tmp_path)]

    def played(seed):
        return evaluate_run(PlayRequest(tmp_path, 4, seed, 0))["mean_return"]

    assert played(usual) == max(curve) > min(curve)
    assert played(usual + _SEED_RANGE * _HELD_OUT) == summary.eval_return not in curve
    assert read_policy(tmp_path).eval_return == summary.eval_return
    assert curve[-1] == summary.final_eval_return


@pytest.mark.long
def test_where_every_policy_earns_nothing_the_reported_scores_say_so(tmp_path):
    summaries = [run(tmp_path / str(seed), QUICK | {"seed": seed}) for seed in range(20)]
    highest = [max(line["eval_return"] for line in scores(one.run_dir)) for one in summaries]

    def in_standard_errors(values):
        return np.mean(values) / (np.std(values, ddof=1) / len(values) ** 0.5)

    assert abs(in_standard_errors([one.eval_return for one in summaries])) < 3
    assert abs(in_standard_errors([one.final_eval_return for one in summaries])) < 3
    assert in_standard_errors(highest) > 3  # so the task can tell
    for one in summaries:
        assert read_policy(one.run_dir).eval_return == one.eval_return
        assert scores(one.run_dir)[-1]["eval_return"] == one.final_eval_return


def test_a_goal_that_luck_has_met_is_not_the_reported_score_and_stays_met(tmp_path, capsys):
    days = {"env": {"id": "scored_envs:Days", "kwargs": {"days": 10}}, "stop.eval_return": 8}
    counts = {"evaluation.episodes": 1, "evaluation.confirmation_episodes": 1}
    summary = train(ZERO_MEAN | days, GRID | counts, run_dir=tmp_path, inline=True)
    assert summary.stop_reason == "eval_return" and summary.eval_return < 8  # days 8 and 9 are past
    assert summary.eval_return != summary.final_eval_return
    both = f"best policy {summary.eval_return:.4g}, final policy {summary.final_eval_return:.4g}"
    assert both in capsys.readouterr().out
    assert both in format_status(fetch_status(str(tmp_path), None))
    assert resume(tmp_path, inline=True, quiet=True) == summary


def test_after_a_resume_policies_compete_with_the_score_that_chose_the_best(tmp_path):
    run(tmp_path, GRID)
    resume(tmp_path, {"stop.env_steps": 480}, inline=True, quiet=True)
    lines = scores(tmp_path)
    assert_on_grid(lines, 20, 480, 3)
    winner = max(lines, key=lambda line: (line["eval_return"], line["updates"]))
    best = read_policy(tmp_path)
    assert best.updates == winner["updates"] and best.eval_return != winner["eval_return"]


def test_an_interrupted_run_has_both_scores_and_its_grid_goes_on(tmp_path):
    def interrupt(line):
        if line["env_steps"] >= 100 and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))

    sent = []
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, GRID | {"stop.env_steps": None}, on_evaluation=interrupt)
    status, lines = fetch_status(str(tmp_path), None), scores(tmp_path)
    assert status["eval_return"] not in [None, *(line["eval_return"] for line in lines)]
    assert status["final_eval_return"] == lines[-1]["eval_return"]
    resume(tmp_path, {"stop.env_steps": 300}, inline=True, quiet=True)
    multiples = {line["env_steps"] // 20 for line in scores(tmp_path) if line["env_steps"] % 20 < 4}
    assert multiples == set(range(1, 16))


def test_an_older_releases_score_is_marked_until_a_resume_replaces_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/run-1-apex", tmp_path / "run")
    assert "highest of many" in format_status(fetch_status(str(folder), None))
    summary = resume(folder, inline=True, quiet=True)
    assert summary.held_out and summary.eval_return is not None
    assert "highest of many" not in format_status(fetch_status(str(folder), None))


@pytest.mark.parametrize(
    ("settings", "every", "slack"),
    [
        pytest.param(
            {"evaluation.episodes": 64, "evaluation.envs": 1, "replay.ratio": None},
            30,
            3,
            marks=pytest.mark.slow,
        ),
        ({"actors.envs": 32, "replay.block_length": 1, "stop.env_steps": 256}, 16, 16),
        ({"actors.count": 3}, 60, 24),
        ({"env.single_copy": True, "env.kwargs.length": 70, "evaluation.episodes": 1}, 20, 0),
    ],
)
def test_on_a_grid_every_multiple_gets_a_score(tmp_path, settings, every, slack):
    summary = run(tmp_path, GRID | settings | {"evaluation.every": every})
    lines = scores(tmp_path)
    assert_on_grid(lines, every, summary.env_steps, slack)
    updates = [line["updates"] for line in lines]
    assert updates == sorted(updates) and len(set(updates)) > 2


@pytest.mark.slow
def test_the_grid_outlasts_killed_roles_and_a_killed_run(commands):
    def kill(role):
        os.kill(commands.pids()[role, 0], signal.SIGKILL)

    def wait_for_more():
        count = len(commands.metrics("evaluation"))
        until(lambda: len(commands.metrics("evaluation")) > count + 2)

    slow = GRID | {"evaluation.episodes": 32, "evaluation.envs": 1, "stop.env_steps": None}
    settings = [f"{key}={json.dumps(value)}" for key, value in slow.items()]
    process = commands.fork("train", commands.config(ZERO_MEAN), *settings, "--run-dir", "run")
    for role in ("evaluator", "learner"):
        wait_for_more()
        kill(role)
    wait_for_more()

    status = fetch_status(str(commands.run_dir), None)
    latest = status["latest_evaluation"]
    assert f"from step {latest['env_steps']:,} (" in format_status(status)
    assert 0 <= latest["age_seconds"] <= status["seconds"] + 2

    process.kill()
    process.wait()
    total = (len(commands.metrics("evaluation")) + 5) * 20
    until(lambda: fetch_status(str(commands.run_dir), None)["phase"] == "dead")
    resume(commands.run_dir, {"stop.env_steps": total}, inline=True, quiet=True)
    assert_on_grid(commands.metrics("evaluation"), 20, total, 3)


def test_under_a_budget_a_run_says_why_it_has_no_curve(tmp_path, capsys):
    budget = {"evaluation.schedule": "budget", "evaluation.episodes": 64}
    run(tmp_path / "costly", budget, quiet=False)
    assert "its evaluations take long" in capsys.readouterr().out
    run(tmp_path / "short", budget | {"evaluation.every": 1000}, quiet=False)
    assert "only 1 score: it was too short" in capsys.readouterr().out


def test_long_episodes_that_only_repeat_leave_time_for_a_curve(tmp_path):
    year = {"env.id": "scored_envs:Task", "env.kwargs.length": 20, "stop.env_steps": 1100}
    run(
        tmp_path,
        year | {"evaluation.schedule": "budget", "evaluation.episodes": 32, "replay.ratio": 1},
    )
    assert len(scores(tmp_path)) >= 5
    assert {line["distinct_episodes"] for line in scores(tmp_path)} == {1}
