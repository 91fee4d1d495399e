"""Health metrics, the record of each start, and the report's statistics and files."""

import csv
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from support.rig import LISTING, OBSERVATION, Rig, plan_for
from support.small_runs import TINY

from qtroupe.agents import load_policy
from qtroupe.coordinator.roster import Roster
from qtroupe.coordinator.status import Meter, describe_training
from qtroupe.core.readable import readable
from qtroupe.launch import train
from qtroupe.storage.files import lock_folder
from qtroupe.tools.report import figures
from qtroupe.tools.report.estimates import estimate
from qtroupe.tools.report.groups import Group, group_runs
from qtroupe.tools.report.runs import Metrics, Run, read_runs

HOSTILE = "=1+<img src=x>$^$"


def rows_of(run_dir, kind):
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


@pytest.mark.parametrize("count", [1, 3, 4, 7, 10])
def test_estimates_agree_with_scipy(count):
    values = np.random.default_rng(count).exponential(size=count)
    middle, low, high = estimate(values)
    assert middle == pytest.approx(scipy.stats.trim_mean(values, 0.25))
    if count > 1:
        theirs = scipy.stats.bootstrap(
            (values,),
            lambda one, axis: scipy.stats.trim_mean(one, 0.25, axis),
            method="percentile",
            rng=0,
        )
        assert (low, high) == pytest.approx(theirs.confidence_interval, abs=0.1 * (high - low))


def test_a_curve_ends_with_its_shortest_run_unless_that_met_its_goal():
    def run(reason, *points):
        rows = [{"kind": "evaluation", "env_steps": x, "eval_return": y} for x, y in points]
        return Run("", {}, Metrics(rows), {"stop_reason": reason}, None)

    long = run("env_steps", (0, 0), (100, 10))
    for reason, end, last in [("interrupted", 50, 12.5), ("eval_return", 100, 15)]:
        x, (middle, low, high) = Group("", [long, run(reason, (10, 3), (50, 20))]).curve(
            "eval_return", "env_steps"
        )
        assert (x[0], middle[0], x[-1], middle[-1], high[-1]) == (10, 2, end, last, 20)
        assert low[0] == 1
    failed = run("failed", (5, -99))
    failed.summary["error"] = "it broke"
    group = Group("", [long, failed, run("interrupted")])
    assert group.counted == [long] and group.curve("eval_return", "env_steps")[1].low[-1] == 10


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_first_q_and_the_discounted_return(tmp_path, algorithm):
    agent = {"gamma": 0.5, "reward_clip": 0.5, "value_rescaling": True}
    train(TINY, {"algorithm": algorithm, "agent": agent}, run_dir=tmp_path, inline=True)
    row = rows_of(tmp_path, "evaluation")[-1]
    assert (row["eval_return"], row["discounted_return"]) == (5, 31 / 32)
    values = load_policy(tmp_path / "last.safetensors").step([1.0]).q_values
    assert row["first_q"] == pytest.approx(values.max())


def test_a_teams_first_q_is_the_sum_or_the_mean_of_its_players(tmp_path):
    for method, combine in [("vdn", np.sum), ("independent", np.mean)]:
        env = {"library": "pettingzoo", "id": "known_games:Matrix"}
        settings = {"env": env, "team.method": method, "agent.gamma": 0.5}
        run_dir = train(TINY, settings, run_dir=tmp_path / method, inline=True).run_dir
        row, policy = rows_of(run_dir, "evaluation")[-1], load_policy(run_dir / "last.safetensors")
        policy.reset(0)
        left = policy.step([0]).q_values.max()
        policy.reset(1)
        assert row["first_q"] == pytest.approx(combine([left, policy.step([0, 1]).q_values.max()]))
        assert row["discounted_return"] == row["eval_return"] / 2


def test_a_run_has_a_curve_before_any_episode_ends(transport):
    rig = Rig(plan_for("Spell", {"episodes": [(10**6, False)]}, **LISTING), transport)
    actor, roster = rig.actor(), Roster(rig.plan.config)
    roster.totals = lambda role: Counter(actor.counters() if role == "actor" else {})
    meter, rows, before = Meter(rig.plan.config, roster, 1), [], 0
    meter.read(0)
    for second in (1, 2):
        rig.act(actor, 20 * second)
        rows.append(row := meter.read(second) | {"kind": "progress"})
        paid, steps = actor._returns.sum() - before, row["env_steps_per_second"]
        assert row["train_reward"] == pytest.approx(paid / steps) != 0
        assert describe_training(row) == f"{readable(paid / steps)} per step"
        before += paid

    for ended, panels in (({}, 3), ({"train_return": 5}, 2)):
        metrics = Metrics([row | ended for row in rows])
        groups = [Group("", [Run("", rig.plan.config, metrics, {}, None)])]
        _, figure = next(figures.draw(groups, figures.paint(groups)))
        assert [len(axes.lines) for axes in figure.axes] == [0, 0, 1][:panels]


def test_health_shows_late_steps_for_rollouts_and_the_sample_age_for_a_table():
    def shown(*metrics):
        rows = [{"kind": "progress", "env_steps": 1, metric: 0} for metric in metrics]
        panels = figures._health(
            [Group("", [Run("", {}, Metrics([row]), {}, None) for row in rows])]
        )
        return {panel.traces[0].metric for panel in panels} & {"late_steps", "sample_age"}

    for metrics in ({"late_steps"}, {"sample_age"}, {"late_steps", "sample_age"}):
        assert shown(*metrics) == metrics


def test_the_sample_age_is_that_of_drawn_items(transport):
    settings = LISTING | {"replay__alpha": 1, "replay__capacity": 3000, "actors__envs": 1}
    rig = Rig(plan_for("Spell", {"episodes": [(10**6, False)]}, **settings), transport)
    assert rig.replay.table.sample_age() == 0
    rig.act(rig.actor(), 5000)
    # Rewards, and so priorities, grow with the step that an observation spells out.
    steps = rig.replay.table.sample(1, 20_000).rows[OBSERVATION][0, 0, :, 0, 2]
    assert rig.replay.table.sample_age() == pytest.approx(steps.max() - steps.mean(), rel=0.01)
    assert rig.replay.table.sample_age() < 1350


def test_a_start_records_versions_the_commit_and_the_command(commands):
    git = [
        "git",
        "-C",
        commands.folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
    ]
    config = commands.config(TINY)
    for arguments in (["init"], ["add", config], ["commit", "--no-gpg-sign", "-m", "config"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    commands.run("train", config, "--inline", "--run-dir=run")
    commands.config({})
    commands.invoke(
        "resume", "run", "stop={env_steps: null, seconds: 2.5}", "learner.publish_every=40"
    )
    first, second = map(
        json.loads, (commands.run_dir / "provenance.jsonl").read_text().splitlines()
    )
    assert [first["git"], second["git"]] == [
        {"commit": commit, "changed": one} for one in (False, True)
    ]
    assert first["command"][0] == sys.executable and first["command"][-1] == "--run-dir=run"
    assert second["packages"]["torch"] == torch.__version__
    live = [row for row in commands.metrics("progress") if "weight_lag" in row]
    assert 0 < max(row["weight_lag"] for row in live) < live[-1]["updates"]
    assert 0 < live[-1]["sample_age"] < live[-1]["stored_steps"]


@pytest.mark.slow
def test_a_report_groups_seeds_and_keeps_text_as_text(commands):
    home = commands.folder / "runs"
    for name, seed, limit in [("a", 0, 5), ("b", 1, 5), (HOSTILE, 0, 7)]:
        settings = {"seed": seed, "env.max_episode_steps": limit, "evaluation.every": 50}
        train(TINY, settings, run_dir=home / name, inline=True)
    with (home / "b/metrics.jsonl").open("a") as live:
        live.write('{"kind": "progr')
    groups = group_runs(read_runs([home, home / "a"]))
    assert [(one.label, [run.name for run in one.runs]) for one in groups] == [
        ("env.max_episode_steps=7", [HOSTILE]),
        ("env.max_episode_steps=5", ["a", "b"]),
    ]

    shutil.copytree(Path(__file__).parents[1] / "stored/run-1-r2d2", home / "old")
    with lock_folder(home / "b"):  # a live run's unfinished line is no damage
        result = commands.invoke("report", home, "--csv", "all.csv", "--pdf", "all.pdf")
    assert result.returncode == 0 and not result.stderr
    page = (commands.folder / "report.html").read_text()
    assert "<td>2</td><td>5</td>" in page and "=1+&lt;img src=x&gt;$^$" in page
    assert ">grad_norm<" in page
    assert not re.search(r'<img|<script|href="(?!#|data:)', page)
    assert "<td>env.max_episode_steps</td><td>7</td><td>5</td>" in page
    assert (commands.folder / "all.pdf").read_bytes().count(b"/Type /Page ") == page.count("<svg")
    with (commands.folder / "all.csv").open() as file:
        scores = {(row["run"], row["eval_return"]) for row in csv.DictReader(file)}
    assert {(f"./{HOSTILE}", "7.0"), ("a", "5.0"), ("b", "5.0")} < scores

    for arguments, reason in [
        (["nowhere"], "no run folder"),
        ([home, "--csv", "no/a.csv"], "--csv"),
    ]:
        result = commands.invoke("report", *arguments)
        assert result.returncode == 2 and reason in result.stderr
