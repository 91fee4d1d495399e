import re
import signal

import pytest
from support.commands import until
from support.small_runs import TINY, summaries

from qtroupe.launch import ConfigError
from qtroupe.launch.sweep import plan_sweep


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


def test_the_runs_of_a_killed_sweep_save_and_end(commands):
    options = ["stop.env_steps=1e9", "--inline", "--sweep-dir=."]
    sweep = commands.start("sweep", commands.config(TINY), *options)
    commands.run_dir = commands.folder / "seed=0"
    commands.wait_for_updates()
    sweep.kill()
    until(lambda: not commands.survivors())
    assert commands.read("summary.json")["stop_reason"] == "interrupted"


def test_the_runs_of_a_sweep_that_fails_itself_are_saved(commands):
    options = ["--grid=stop.env_steps=1e9,2000,101", "--inline", "--jobs=2", "--sweep-dir=."]
    (commands.folder / "configs/stop.env_steps=101,seed=0.log").mkdir(parents=True)
    result = commands.invoke("sweep", commands.config(TINY), *options)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "the sweep failed, and its runs are saved: [Errno 21]" in result.stderr
    reasons = sorted(one["stop_reason"] for one in summaries(commands.folder).values())
    assert reasons == ["env_steps", "interrupted"]
