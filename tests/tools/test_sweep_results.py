"""A sweep's groups, as tables and reports name and score them, and `qtroupe eval` of its folder."""

import json
import shutil
import statistics

import matplotlib as mpl
import pytest
from support.small_runs import TINY

from qtroupe.agents.loading import complete_config
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, train
from qtroupe.launch.sweep import plan_sweep
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.report import figures
from qtroupe.tools.report.groups import group_runs
from qtroupe.tools.report.runs import Metrics, Run
from qtroupe.tools.report.tables import group_table


def run(name, *overrides, scores=(1,), summary=None):
    config = complete_config(load_config({"env.id": "Pendulum-v1"}, overrides))
    return run_of(name, config, scores, summary)


def run_of(name, config, scores=(1,), summary=None):
    rows = [
        {"kind": "evaluation", "env_steps": step, "seconds": step, "eval_return": score}
        for step, score in enumerate(scores)
    ]
    return Run(name, config, Metrics(rows), summary or {}, None)


def labels(runs):
    return [group.label for group in group_runs(runs)]


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        (["algorithm=apex,dpg"], ["algorithm=apex", "algorithm=dpg"]),
        (["algorithm.id=r2d2,rdpg"], ["algorithm=r2d2", "algorithm=rdpg"]),
        ([], ["apex on Pendulum-v1"]),
        (
            ["learner.lr=0.1", "agent={n_step: 1},{n_step: 2}", "env.kwargs.g=3"],
            [f"learner.lr=0.1, agent.n_step={n}, env.kwargs.g=3" for n in (1, 2)],
        ),
        (
            ["algorithm={id: dpg, kwargs: {noise: 0.5}},{id: dpg, kwargs: {noise: 0.25}}"],
            [f"algorithm=dpg, algorithm.kwargs.noise={noise}" for noise in (0.5, 0.25)],
        ),
    ],
)
def test_a_sweeps_groups_are_named_by_its_grid(tmp_path, grid, expected):
    trials = plan_sweep("cartpole", ["env.id=Pendulum-v1"], grid, 3, tmp_path)
    assert labels([run_of(one.name, complete_config(one.config)) for one in trials]) == expected


def test_loose_runs_get_short_names_and_several_seeds_never_that_of_one():
    seeds = [
        run(f"{name}-{seed}", f"algorithm={name}", f"seed={seed}")
        for name in ("apex", "dpg")
        for seed in (0, 1)
    ]
    assert labels([*seeds, run("tuned", "learner.lr=1")])[::2] == [
        "algorithm=apex, learner.lr=0.0006, …",
        "tuned",
    ]
    sweeps = [
        run(f"{name}/{point}seed={seed}", f"algorithm={name}", f"seed={seed}")
        for name, point in [("apex", ""), ("dpg", ""), ("r2d2", "agent.gamma=0.99,")]
        for seed in (0, 1)
    ]
    assert labels(sweeps) == ["apex", "dpg", "agent.gamma=0.99, algorithm=r2d2"]
    long = [run(str(n), f"env.kwargs.map={'a' * 99}{n}{'a' * 99}") for n in (1, 2)]
    assert len({*labels(long)}) == 2 and max(map(len, labels(long))) < 80


@pytest.mark.parametrize(("envs", "count"), [("AB", 2), ("A", 22)])
def test_the_same_settings_have_one_colour_of_their_own_in_every_panel(envs, count):
    points = [(f"env.id={env}", f"agent.n_step={n + 1}") for env in envs for n in range(count)]
    runs = [run(",".join([*point, "seed=0"]), *point, scores=(1, 2)) for point in points]
    colours, groups = {}, group_runs(runs)
    for _, figure in figures.draw(groups, figures.paint(groups)):
        (legend,) = figure.legends
        shown = [mpl.colors.to_hex(line.get_color()) for line in legend.get_lines()]
        assert len({*shown}) == len(shown)
        for axes in figure.axes:
            assert [mpl.colors.to_hex(line.get_color()) for line in axes.lines] in ([], shown)
        for text, colour in zip(legend.get_texts(), shown, strict=True):
            colours.setdefault(text.get_text().partition("n_step")[2], set()).add(colour)
    assert [len(one) for one in colours.values()] == [1] * count


def test_a_table_never_quotes_the_highest_of_many_scores():
    lucky = {"scores": (10, 500, 171)}
    runs = [
        run("new", "agent.n_step=1", **lucky, summary={"eval_return": 7890.0, "held_out": True}),
        run("older", "agent.n_step=2", **lucky, summary={"eval_return": 500, "held_out": False}),
        run("live", "agent.n_step=3", **lucky),
    ]
    assert [row[2:4] for row in group_table(group_runs(runs))] == [
        ["last return", "best return"],
        ["171", "7,890"],
        ["171", "-"],
        ["171", "-"],
    ]


def push_left(observation):
    return 0


def test_eval_scores_each_run_and_each_group_of_a_sweep(commands):
    from qtroupe.tools.evaluation import evaluate_sweep, format_sweep

    home, settings = commands.folder / "sweep", {"env.id": "CartPole-v1", "stop.env_steps": 8}
    names = [f"agent.n_step={n},seed={seed}" for n, seed in [(1, 0), (1, 1), (1, 2), (2, 0)]]
    for name in names:
        own = settings | {key: int(one) for key, one in (p.split("=") for p in name.split(","))}
        train(TINY, own, run_dir=home / name, inline=True, quiet=True)
    empty = shutil.copytree(home / names[-1], home / "agent.n_step=2,seed=1")
    for file in [*empty.glob("*.safetensors"), empty / "summary.json"]:
        file.unlink()

    longer, baseline = "env.max_episode_steps=50", f"{__name__}:push_left"
    options = ["--episodes=6", "--seed=3", "--epsilon=0.5", f"--baseline={baseline}", "--json"]
    report = json.loads(commands.invoke("eval", home, longer, *options).stdout)
    singly = [
        evaluate_run(PlayRequest(home / name, 6, 3, 0.5, 0, [longer]), baseline) for name in names
    ]
    assert [one["run"] for one in report["runs"]] == names
    assert [one["returns"] for one in report["runs"]] == [one["returns"] for one in singly]
    means, (three, one) = [one["mean_return"] for one in singly], report["groups"]
    assert (three["group"], three["runs"]) == ("agent.n_step=1", names[:3])
    assert three["mean_return"] == pytest.approx(sum(means[:3]) / 3)
    assert 0 < three["standard_error"] == pytest.approx(statistics.stdev(means[:3]) / 3**0.5)
    lead = three["mean_return"] - singly[0]["baseline"]["mean_return"]
    assert three["baseline"]["lead"] == pytest.approx(lead)
    assert (one["mean_return"], one["standard_error"]) == (means[3], None)

    lines = format_sweep(report).splitlines()
    assert [line.split()[0] for line in lines[1:5]] == names
    assert lines[7].startswith("agent.n_step=1  3  ") and "±" in lines[7]
    assert lines[-1] == f"{empty.name} is left out: it has no policy"
    with pytest.raises(ConfigError, match=rf"{names[0]}: .*do not fit"):
        evaluate_sweep(PlayRequest(home, 1, 0, 0, overrides=["env.id=Acrobot-v1"]))
