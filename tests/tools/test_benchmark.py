"""Scores across tasks: the statistics, what counts in them, and the report's page and files."""

import csv
import dataclasses
import json
import math
import re
import statistics

import numpy as np
import pytest
import scipy.stats
from support.made_up_runs import make_up

from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError
from qtroupe.launch.sweep import plan_sweep, read_list, taking_over
from qtroupe.tools.report import figures
from qtroupe.tools.report.benchmark import (
    Outcome,
    Scale,
    compare,
    format_comparison,
    read_outcomes,
    read_scales,
)
from qtroupe.tools.report.estimates import Strata
from qtroupe.tools.report.groups import group_runs
from qtroupe.tools.report.page import write_report
from qtroupe.tools.report.runs import Metrics, Run, read_runs
from qtroupe.tracking.labels import Labels

UNIT = dict.fromkeys("abcd", Scale(0, 1))
ODD = "=<b>$x$"


def outcomes(variant="v", **by_task):
    return [
        Outcome(task, variant, seed, score)
        for task, scores in by_task.items()
        for seed, score in enumerate(scores)
    ]


def values(aggregate):
    found = aggregate.mean, aggregate.median, aggregate.iqm, aggregate.optimality_gap
    return [one.value for one in found]


def test_known_answers_on_scales_of_returns_and_of_a_cost():
    scales = {"a": Scale(10, 20), "b": Scale(-100, 0), "c": Scale(500, 100), "d": Scale(0, 1)}
    runs = outcomes(a=[10, 12], b=[-60, -40], c=[100, 180], d=[5, -1])
    result = compare(runs, scales)  # normalised: 0, 0.2; 0.4, 0.6; 1, 0.8; 5, -1
    found = result.aggregates["v"]
    assert values(found) == pytest.approx([7 / 8, 0.7, 0.5, 5 / 8])
    profile = dict(zip(np.round(found.profile.x, 3), found.profile.value, strict=True))
    assert [profile[x] for x in (-1, -0.1, 0.5, 2)] == [7 / 8, 7 / 8, 4 / 8, 1 / 8]
    assert (result.cells["c"]["v"].score, result.cells["c"]["v"].scores) == (140, [0.8, 1])
    assert compare(runs[::-1], scales) == result and not result.notes


def slow_statistics(by_task):
    """Repeats each task's runs until all tasks have as many, so that each weighs the same."""
    runs = sum(map(len, by_task))
    each = math.lcm(*map(len, by_task)) * runs
    pooled = sorted(score for own in by_task for score in own for _ in range(each // len(own)))
    cut, means = len(pooled) // runs * (runs // 4), [*map(statistics.fmean, by_task)]
    gap = statistics.fmean(1 - min(score, 1) for score in pooled)
    middle = statistics.fmean(pooled[cut : len(pooled) - cut])
    return statistics.fmean(means), statistics.median(means), middle, gap


@pytest.mark.parametrize("sizes", [(5, 5, 5), (2, 3, 6)])
def test_statistics_and_intervals_agree_with_a_slow_bootstrap(sizes):
    rng = np.random.default_rng(sizes)
    by_task = [(rng.exponential(0.4, size) + 0.3 * at).tolist() for at, size in enumerate(sizes)]
    found = compare(outcomes(**dict(zip("abc", by_task, strict=True))), UNIT).aggregates["v"]
    assert values(found) == pytest.approx(slow_statistics(by_task))
    if len({*sizes}) == 1:
        assert found.iqm.value == pytest.approx(scipy.stats.trim_mean(by_task, 0.25, None))
    draws = [[rng.choice(own, len(own)).tolist() for own in by_task] for _ in range(1500)]
    ends = np.percentile([*map(slow_statistics, draws)], [2.5, 97.5], axis=0).T
    ours = found.mean, found.median, found.iqm, found.optimality_gap
    for one, (low, high) in zip(ours, ends, strict=True):
        assert (one.low, one.high) == pytest.approx((low, high), abs=0.08 * (high - low))


def test_the_interval_of_a_mean_has_the_width_that_theory_gives():
    scores = np.random.default_rng(0).normal([[0], [100]], [[1], [3]], (2, 50))
    middle, low, high = Strata([50, 50]).mean(scores.ravel())
    error = math.sqrt(scores.var(1).sum() / 50) / 2  # the gap between the tasks adds nothing
    assert (middle - low, high - middle) == pytest.approx([1.96 * error] * 2, rel=0.08)


def test_failed_unfinished_and_missing_runs_are_counted_or_named():
    runs = outcomes(a=[1, None], b=[1, math.nan], c=[1, 1], e=[1])
    runs += [*outcomes("w", a=[1, 1], b=[1], c=[None]), Outcome("b", "w", 1, 1, failed=True)]
    result = compare(runs, UNIT)
    one_seed, two = result.aggregates.values()
    assert result.tasks == ["a", "b"] and one_seed.mean.value == two.mean.value == 0.75
    assert (one_seed.runs, one_seed.failed, one_seed.unfinished, two.failed) == (3, 1, 1, 1)
    assert one_seed.iqm.low is one_seed.profile.high is None
    assert (two.mean.low, two.mean.high) == (0.5, 1)
    assert result.notes == [
        "Left out, with no reference score: e.",
        "Left out, with no runs: d.",
        "Left out of all aggregates, since w has no score: c.",
        "No intervals, since a task has only one run: v.",
    ]
    assert "3, of which 1 failed (and 1 unfinished)" in format_comparison(result)
    assert not compare(outcomes(a=[1]) + outcomes("w", b=[1]), UNIT).aggregates


def test_runs_that_never_reach_the_mark_count_against_the_time_to_it():
    def run(task, *scores):
        curve = [(100 * at, at, score) for at, score in enumerate(scores, 1)]
        return Outcome(task, "v", 0, scores[-1], curve=curve)

    runs = [run("a", 0.9, 0), run("a", 0, 0, 0, 1), run("a", 0.8)]
    runs += [run("b", 0.5), run("b", 0, 0), dataclasses.replace(run("b", 1), failed=True)]
    result = compare([*runs, *outcomes("peer", a=[1], b=[1])], UNIT | {"b": Scale(0, 1, mark=0.5)})
    found = result.aggregates["v"]
    tallies = result.cells["a"]["v"], result.cells["b"]["v"], found, result.aggregates["peer"]
    assert [(one.reached, one.steps_to_mark, one.seconds_to_mark) for one in tallies] == [
        (2, 400, 4),
        (1, None, None),
        (3, 400, 4),
        (None, None, None),
    ]
    assert re.search(r"1 of 3 +not reached .*\n.* peer .* no curves", format_comparison(result))
    reaching, learning = found.reaching["env_steps"], found.learning["seconds"]
    assert (reaching.x, reaching.value) == ([100, 400], [2 / 6, 3 / 6])
    assert (learning.value[0], learning.value[-1]) == pytest.approx((1.3 / 4, 1.3 / 4))
    assert min(learning.value) == pytest.approx(0.5 / 4)


def test_without_references_scores_are_relative_and_say_so():
    early = Outcome("a", "w", 0, 30, curve=[(1, 1, -10), (2, 2, 30)])
    result = compare([*outcomes(a=[10], b=[3]), early, *outcomes("w", b=[3])])
    assert result.relative and result.scales == {"a": Scale(-10, 30)}
    assert [one.mean.value for one in result.aggregates.values()] == [0.5, 1]
    text = format_comparison(result)
    assert "Scores are relative" in text and "no two scores that differ: b." in text


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.yaml", "a: {random: 1, reference: 1}", "should differ"),
        ("a.yaml", "a: {random: 1, refrence: 2}", r"a\.reference: Field required"),
        ("a.yaml", "a: {random: .nan, reference: 2}", r"a\.random: .*finite"),
        ("a.yaml", "[1, 2]", "expected lines"),
        ("a.yaml", "z: {random: 0, reference: 1}", "none of the tasks, which are a"),
        ("a.csv", "task,seed,score\n", "line 1: it lacks variant"),
        ("a.csv", "task,variant,seed,score\n", "no rows"),
        ("a.csv", "task,variant,seed,score\na,v,0,high", "line 2: could not convert"),
        ("a.csv", "task,variant,seed,score\na,v,0,1\na,v,0,2", "line 3: this run has a row"),
        ("a.csv", "task,variant,seed,score,seconds\na,v,0,1,5\na,v,0,2,4", "is no later"),
    ],
)
def test_a_bad_file_of_scores_is_refused(tmp_path, name, text, reason):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=reason):
        read_outcomes([path]) if name == "a.csv" else compare(outcomes(a=[1]), read_scales(path))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A sweep of two tasks on one environment, and two variants with the same settings."""
    home = tmp_path_factory.mktemp("made-up")
    tasks = {"near": {"env.kwargs.far": False}, "far": {"env.kwargs.far": True, "learner.lr": 1}}
    lists = read_list("task", tasks), read_list("variant", {"plain": {}, ODD: {}})
    with taking_over(runs := plan_sweep("cartpole", [], [], 2, home, (), *lists)):
        endings = [*["env_steps"] * 6, "interrupted", "failed"]
        for place, (run, ending) in enumerate(zip(runs, endings, strict=True)):
            make_up(run.folder.path, run.config, [0, 50, 10 * place], ending, best=40)
    return home


def test_a_sweeps_outcomes_are_its_final_scores_unless_others_are_asked_for(home):
    def scores(**options):
        found = read_outcomes([home], **options)
        return {
            (one.variant, one.seed): (one.score, one.failed) for one in found if one.task == "far"
        }

    ended = {("plain", 1): (None, False), (ODD, 1): (None, True)}
    assert scores() == {("plain", 0): (20, False), (ODD, 0): (30, False)} | ended
    assert scores(weights="best") == {("plain", 0): (40, False), (ODD, 0): (40, False)} | ended
    assert scores(scales={"far": Scale(0, -9, metric="cost")})["plain", 0] == (-40, False)
    with pytest.raises(ConfigError, match=r"far\.metric: .* have no cots"):
        scores(scales={"far": Scale(0, -9, metric="cots")})


def test_a_report_compares_a_sweep_with_a_peer_and_keeps_labels_as_text(home, commands):
    folder = commands.folder
    (folder / "scales.yaml").write_text("{near: &a {random: 0, reference: 50}, far: *a}")
    rows = "near,peer,0,5,1", "near,peer,0,50,9", "far,peer,0,failed,"
    (folder / "peer.csv").write_text("\n".join(["task,variant,seed,score,seconds", *rows]))
    options = "--references=scales.yaml", "--runs-csv=runs.csv", "--json"
    with_few_panels = {"qtroupe.tools.report.figures.MOST_IN_DETAIL": 1}
    result = commands.invoke("report", home, "peer.csv", *options, constants=with_few_panels)
    found = json.loads(result.stdout)["comparison"]["aggregates"]
    means = {name: one["mean"]["value"] for name, one in found.items()}
    assert means == pytest.approx({"plain": 0.4, ODD: 0.45, "peer": 0.5})
    assert (found["peer"]["seconds_to_mark"], found["peer"]["steps_to_mark"]) == (9, None)

    page = (folder / "report.html").read_text()
    assert "<b>" not in page and "<td>far, =&lt;b&gt;$x$</td>" in page
    assert "=&lt;b&gt;$x$ (n = 4)</text>" in page and page.count("<svg") == 6
    with (folder / "runs.csv").open() as file:
        rows = [*csv.DictReader(file)]
    columns = "task", "variant", "seed", "last_return", "env.kwargs.far", "learner.lr"
    cells = [[row[key] for key in columns] for row in rows]
    assert len(rows) == 8 and ["far", f"'{ODD}", "0", "30", "True", "1"] in cells
    with pytest.raises(ConfigError, match="would overwrite it"):
        write_report([home, folder / "peer.csv"], folder / "a.html", folder / "peer.csv")


def test_each_score_gets_a_dot_where_it_was_taken(home):
    groups = group_runs(read_runs([*home.glob("task=near,variant=plain,*")]))
    _, figure = next(figures.draw(groups, figures.paint(groups)))
    for axes, unit in zip(figure.axes, (1000, 2), strict=True):
        taken = [[unit * at, y] for last in (0, 40) for at, y in enumerate((0, 50, last), 1)]
        assert sorted(axes.collections[-1].get_offsets().tolist()) == sorted(taken)


def test_a_variant_has_one_name_on_tasks_whose_other_settings_differ():
    def named(*runs):
        made = [
            Run(name, load_config({"env.id": "A"}, own), Metrics([]), {}, None, Labels(*labels))
            for name, labels, *own in runs
        ]
        return [(group.label, group.variant) for group in group_runs(made)]

    assert named(
        ("task=a,variant=v,agent.n_step=2,seed=0", "av", "agent.n_step=2"),
        ("task=b,variant=v,agent.n_step=2,seed=0", "bv", "agent.n_step=2", "learner.lr=1"),
    ) == [(f"{task}, v, agent.n_step=2", "v, agent.n_step=2") for task in "ab"]
    twice = [(f"{home}/task={task},seed=0", task) for home in ("old", "new") for task in "ab"]
    assert [variant for _, variant in named(*twice)] == ["old", "old", "new", "new"]
    assert named(("env.id=A,seed=0", ""), ("env.id=B,seed=0", "", "env.id=B", "learner.lr=1")) == [
        ("env.id=A", "all runs"),
        ("env.id=B", "all runs"),
    ]
