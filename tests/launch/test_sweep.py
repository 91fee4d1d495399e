import functools
import os
import re
import signal
import sys
from unittest import mock

import pytest
from support.commands import until
from support.small_runs import TINY, summaries

from qtroupe.configs.changes import other_experiment
from qtroupe.configs.import_paths import ImportPath
from qtroupe.configs.loading import PRESETS, SCHEDULE, load_config
from qtroupe.launch import ConfigError
from qtroupe.launch.slurm.submit import submit_array
from qtroupe.launch.sweep import plan_sweep, read_list, sweep, taking_over
from qtroupe.tracking.labels import read_labels


def test_a_grid_has_every_point_with_every_seed_and_safe_names(tmp_path):
    grid = ["learner.lr=1e-3, 0.01", "agent.network.hidden=[8], [8, 8]", "env.id=../a,.. a"]
    runs = plan_sweep("cartpole", ["seed=5"], grid, 2, tmp_path)
    points = [
        (t.config.seed, t.config.learner.lr, t.config.agent.network.hidden, t.config.env.id)
        for t in runs
    ]
    assert points == [
        (seed, lr, hidden, env)
        for seed in (5, 6)
        for lr in (0.001, 0.01)
        for hidden in ((8,), (8, 8))
        for env in ("../a", ".. a")
    ]
    assert {run.folder.path.resolve().parent for run in runs} == {tmp_path.resolve()}
    assert plan_sweep("cartpole", [], grid[:1], 1, tmp_path)[1].name == "learner.lr=0.01,seed=0"


@pytest.mark.parametrize(
    ("overrides", "grid", "seeds", "reason"),
    [
        ([], ["learner.rl=1,2"], 1, "unknown key"),
        ([], ["learner.lr"], 1, "should list values"),
        ([], ["learner.lr=1e-3,0.001"], 1, "given twice"),
        ([], ["learner.lr=1,-1"], 1, "learner.lr: should be greater"),
        ([], ["seed=1,2"], 2, "either there or"),
        (["stop.seconds=null"], [], 2, "so that each run ends"),
        ([], ["learner.lr=1,2"], 5001, "10,000 runs"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, overrides, grid, seeds, reason):
    with pytest.raises(ConfigError, match=reason):
        plan_sweep("cartpole", overrides, grid, seeds, tmp_path)


@pytest.mark.slow
def test_a_sweep_outlives_a_failure_and_an_interrupt_and_repeats_no_work(commands):
    home = commands.folder / "sweep"
    sweep = ["sweep", commands.config(TINY), "--inline", "--jobs=2", "--sweep-dir", home]
    first = commands.invoke(*sweep, "agent.loss=squared", "--grid", "learner.lr=1e30,0.001")
    assert first.returncode == 1 and "1 of 2 runs failed" in first.stderr
    done = summaries(home)["learner.lr=0.001,seed=0"]
    assert (done["stop_reason"], done["eval_return"]) == ("env_steps", 5)

    sweep += ["agent.loss=squared", "--grid", "learner.lr=[0.001]"]
    changed = commands.invoke(*sweep, "actors.count=2")
    assert changed.returncode == 2 and "actors.count is 2 here" in changed.stderr
    listed = commands.invoke(*sweep, "--seeds=2", "stop.env_steps=100", "--dry-run")
    assert listed.stdout == "learner.lr=0.001,seed=1\n" and not list(home.glob("configs/*seed=1*"))
    longer = commands.fork(*sweep, "--seeds=2", "stop.env_steps=1e9")
    commands.run_dir = home / "learner.lr=0.001,seed=1"
    commands.wait_for_updates()
    until(lambda: "learner.lr=0.001,seed=0" not in summaries(home))
    second = commands.invoke(*sweep, "stop.env_steps=2e9")
    assert second.returncode == 2 and "in use" in second.stderr
    longer.send_signal(signal.SIGINT)
    assert longer.wait(60) == 130 and not commands.survivors()
    assert "to finish and save" in longer.stdout.read()
    steps = summaries(home)[commands.run_dir.name]["env_steps"]

    assert commands.invoke(*sweep, "--seeds=2", f"stop.env_steps={steps + 100}").returncode == 0
    after = summaries(home)
    assert steps + 100 <= after[commands.run_dir.name]["env_steps"] <= steps + 104
    assert len((commands.run_dir / "provenance.jsonl").read_text().splitlines()) == 2
    last = commands.invoke(*sweep, "--seeds=2", f"stop.env_steps={steps + 100}")
    assert last.stdout.startswith("every run has finished\n") and summaries(home) == after
    # They form two groups if the first run was already past the new budget, and else one.
    rows = [re.split(" {2,}", row) for row in last.stdout.splitlines()[3:-1]]
    assert sum(int(row[1]) for row in rows) == 2 and {row[2] for row in rows} == {"5"}


@pytest.mark.slow
def test_the_runs_of_a_killed_sweep_save_and_end(commands):
    options = ["stop.env_steps=1e9", "--inline", "--sweep-dir=."]
    sweep = commands.start("sweep", commands.config(TINY), *options)
    commands.run_dir = commands.folder / "seed=0"
    commands.wait_for_updates()
    sweep.kill()
    until(lambda: not commands.survivors())
    assert commands.read("summary.json")["stop_reason"] == "interrupted"


@pytest.mark.slow
def test_the_runs_of_a_sweep_that_fails_itself_are_saved(commands):
    options = ["--grid=stop.env_steps=1e9,2000,101", "--inline", "--jobs=2", "--sweep-dir=."]
    (commands.folder / "configs/stop.env_steps=101,seed=0.log").mkdir(parents=True)
    result = commands.invoke("sweep", commands.config(TINY), *options)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "the sweep failed, and its runs are saved: [Errno 21]" in result.stderr
    reasons = sorted(one["stop_reason"] for one in summaries(commands.folder).values())
    assert reasons == ["env_steps", "interrupted"]


def planned(home, tasks=None, variants=None, texts=(), grid=(), seeds=1, source="cartpole"):
    lists = read_list("task", tasks), read_list("variant", variants, texts)
    return plan_sweep(source, {"agent.gamma": 0.5}, grid, seeds, home, (), *lists)


def test_tasks_cross_with_variants_the_grid_and_seeds(tmp_path):
    (tmp_path / "tasks.yaml").write_text(
        "swing: {env: {id: Pendulum-v1, kwargs: {g: 3}, wrappers: ['a:B']}, agent.gamma: 0.6}\n"
        "2048: {env.id: Recall-v0, algorithm: r2d2}"
    )
    noisy = "noise=0.3={algorithm.kwargs.noise: 0.3, algorithm: dpg, env: {kwargs: {m: 2}}}"
    grid = {"learner.lr": (0.1, 0.2)}
    runs = planned(tmp_path, tmp_path / "tasks.yaml", {"plain": None}, [noisy], grid, 2)
    assert [(*run.labels, run.config.learner.lr, run.config.seed) for run in runs] == [
        (task, variant, lr, seed)
        for seed in (0, 1)
        for task in ("swing", "2048")
        for variant in ("plain", "noise=0.3")
        for lr in (0.1, 0.2)
    ]
    assert runs[0].name == "task=swing,variant=plain,learner.lr=0.1,seed=0"
    configs = [run.config for run in runs[:8:2]]
    assert [(one.algorithm, one.env.kwargs, one.agent.gamma) for one in configs] == [
        (ImportPath("apex"), {"g": 3}, 0.6),
        (ImportPath("dpg", {"noise": 0.3}), {"g": 3, "m": 2}, 0.6),
        (ImportPath("r2d2"), {}, 0.5),
        (ImportPath("dpg", {"noise": 0.3}), {"m": 2}, 0.5),
    ]
    assert [len(one.env.wrappers) for one in configs] == [1, 1, 0, 0]


def test_what_an_entry_extends_replaces_only_the_preset(tmp_path):
    (tmp_path / "base.yaml").write_text("{extends: pong, agent.n_step: 7}")
    (tmp_path / "tasks.yaml").write_text("{own: {extends: base.yaml}, usual: {}}")
    source = {"extends": "cartpole", "stop.seconds": 9}
    runs = planned(tmp_path, tmp_path / "tasks.yaml", source=source)
    own = ["stop.seconds=9", "agent.gamma=0.5"]
    expected = load_config("pong", [*own, "agent.n_step=7"]), load_config("cartpole", own)
    for run, config in zip(runs, expected, strict=True):
        assert not other_experiment(run.config.replacing({SCHEDULE: "budget"}), config)
        assert run.config.stop == config.stop


def test_any_label_is_kept_and_stays_out_of_paths_and_scripts(tmp_path):
    labels = ["../up", "a b", "a/b", "a_b", "x,seed=1", "$(touch no); '\"%j", "ε" * 80, "-n"]
    runs = planned(tmp_path, variants=dict.fromkeys(labels), tasks={"seed=3": {}})
    with taking_over(runs):
        submit_array(runs, True, None, [], dry_run=True)
    assert [read_labels(run.folder) for run in runs] == [("seed=3", one) for one in labels]
    assert all(re.fullmatch(r"task=[\w.+-]+,variant=[\w.+-]+,seed=0", one.name) for one in runs)
    assert len([*tmp_path.glob("task=*")]) == len(labels)
    assert "$(touch" not in (tmp_path / "configs/array.sh").read_text()
    (runs[3].folder.path / "labels.json").write_text("{")
    assert read_labels(runs[3].folder).variant == "a_b"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"variants": {"a": {"learner.rl": 1}}}, "variant 'a': learner.rl: unknown key"),
        ({"tasks": {"t": {"learner.rl": 1}}}, "task 't': learner.rl: unknown key"),
        ({"tasks": {"t": {"stop": None}}}, "task 't': a sweep needs stop"),
        ({"variants": {"a": {}}, "texts": ["A={}"]}, "label is given twice"),
        ({"variants": {"a\nb": {}}}, "needs a label"),
        ({"variants": {"a": ["seed=1"]}}, "variant 'a': should hold settings"),
        ({"variants": {}}, "should map labels to settings"),
        ({"variants": "nowhere.yaml"}, "cannot read nowhere.yaml"),
        ({"texts": ["agent.n_step=3"]}, "should be like"),
        ({"texts": ["a={agent: {n_step: 2}}"], "grid": ["agent.n_step=1,3"]}, "--grid sets it too"),
        ({"tasks": {"t": {"env.id": "A"}}, "texts": ["a={env.id: B}"]}, "replace the task's"),
        ({"tasks": {"t": {"extends": "pong"}}, "texts": ["a={extends: pong}"]}, "only one of"),
        ({"grid": {"learner.lr": 0.1}}, "should list values"),
        ({"seeds": 0}, "at least 1"),
    ],
)
def test_a_bad_list_is_refused_with_its_label(tmp_path, given, reason):
    with pytest.raises(ConfigError, match=reason):
        planned(tmp_path, **given)


def test_a_variant_keeps_its_record_and_a_new_one_gets_todays_preset(tmp_path, monkeypatch):
    (preset := tmp_path.resolve() / "mine.yaml").write_text("{env.id: A, stop.seconds: 1}")
    monkeypatch.setitem(PRESETS, "mine", preset)
    (begun,) = planned(tmp_path, variants={"old": {}}, grid=["agent.n_step=1"], source="mine")
    with taking_over([begun]):
        begun.folder.create(begun.config, None)
    preset.write_text("{env.id: A, stop.seconds: 1, learner.lr: 0.25}")
    variants, grid = {"old": {}, "new": {}}, ["agent.n_step=1,2"]
    with mock.patch("qtroupe.launch.sweep.planning.preflight", side_effect=ConfigError):
        runs = planned(tmp_path, variants=variants, grid=grid, seeds=2, source="mine")
    assert [bool(run.stored) for run in runs] == [True, *[False] * 7]
    assert [run.config.learner.lr == 0.25 for run in runs] == [False, False, True, True] * 2


@pytest.mark.slow
def test_python_goes_on_with_a_sweep_of_tasks_and_variants(commands):
    (commands.folder / "lists").mkdir()
    (commands.folder / "lists/beside.py").write_text("from gymnasium import Wrapper")
    (commands.folder / "lists/tasks.yaml").write_text("three: {env.wrappers: ['beside:Wrapper']}")
    home, variants = commands.folder / "sweep", ["--variant", "<1 step>={agent.n_step: 1}"]
    options = ["--tasks=lists/tasks.yaml", *variants, "--inline", "--sweep-dir", home]
    first = commands.invoke("sweep", commands.config(TINY), *options)
    assert re.search(r"\nthree, <1 step> +1 +5 ", first.stdout), first.stderr

    before, tasks = summaries(home), commands.folder / "lists/tasks.yaml"
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", [*sys.path]):
        again = functools.partial(sweep, TINY, sweep_dir=home, tasks=tasks, inline=True)
        assert again(variants={"<1 step>": {"agent.n_step": 1}}) == [home / one for one in before]
        with pytest.raises(ConfigError, match=r"agent\.n_step is 2 here and 1"):
            again(variants={"<1 step>": {"agent.n_step": 2}})
    assert summaries(home) == before
