"""Roles that hang, crash or leak in user code, while the rest of the run goes on."""

import time

import pytest
from known_envs import Forever
from support.commands import free_address, until, wait_until_whole
from support.small_runs import QUICK, faulty

from qtroupe.launch import RunError, train


@pytest.mark.slow
def test_each_trouble_is_shown_with_its_role_and_stack_and_the_role_is_replaced(commands):
    env = {"id": "troubled_env:Troubled-v0", "kwargs": {"folder": "."}}
    config = commands.config(QUICK | {"env": env, "cluster": {"timeout": 5}})
    overrides = ["actors.count=2", "replay.ratio=null", "evaluation.every=50"]
    with (screen := commands.folder / "screen").open("w") as output:
        process = commands.fork(
            "train", config, *overrides, "--run-dir=run", stdout=output.fileno()
        )
    wait_until_whole(commands.run_dir, 5)
    old = commands.pids()
    (commands.run_dir / "config.yaml").write_text("half: [edited")  # no successor may mind
    for name in ("actor.wait_for_the_socket", "actor.spin_in_the_solver"):
        (commands.folder / name).touch()
    (commands.folder / "evaluator.follow_a_null_pointer").touch()
    gone = [old["actor", 0], old["actor", 1], old["evaluator", 0]]
    report = wait_until_whole(commands.run_dir, 5, without=gone)
    assert [row["restarts"] for row in report["roles"]] == [0, 0, 1, 1, 1]

    shown = screen.read_text()
    assert shown.count("stuck in one call for over 5 s") == 2 and "Segmentation fault" in shown
    for function in ("wait_for_the_socket", "spin_in_the_solver", "follow_a_null_pointer"):
        assert f"in {function}" in shown
    assert "in follow_a_null_pointer" in (commands.run_dir / "logs/evaluator-0.log").read_text()

    assert "may leak" not in shown
    (commands.folder / "actor.leak").touch()
    until(lambda: "may leak" in screen.read_text())
    assert "actor" in next(line for line in screen.read_text().splitlines() if "may leak" in line)
    process.terminate()
    assert process.wait() == 130 and commands.survivors() == []


def test_a_role_that_was_started_by_hand_ends_itself_and_the_coordinator_shows_where(commands):
    settings = {"cluster": {"coordinator": free_address()}, "evaluation": {"every": 10**9}}
    config = commands.config(faulty("hang", at=50) | settings)
    coordinator, *_ = (
        commands.fork(role, config, "--run-dir=run")
        for role in ("coordinator", "replay", "learner", "evaluator")
    )
    until((commands.run_dir / "coordinator.json").exists)
    assert commands.invoke("actor", config, "cluster.timeout=2", "--run-dir=run").returncode == 1
    assert any("time.sleep(600)" in line for line in coordinator.stdout)


def test_an_inline_run_that_hangs_fails_with_the_stack_and_keeps_its_weights(tmp_path):
    with pytest.raises(RunError, match=r"(?s)stuck in one call.*known_envs.py.*time.sleep\(600\)"):
        train(faulty("hang", at=200), ["cluster.timeout=2"], run_dir=tmp_path, inline=True)
    assert list(tmp_path.glob("checkpoints/learner/checkpoint-*"))


def hanging_factory():
    time.sleep(600)


@pytest.mark.slow
def test_an_environment_that_never_opens_fails_the_start(tmp_path):
    config = {"env": {"id": hanging_factory}, "cluster": {"timeout": 0.5}}
    with pytest.raises(RunError, match=r"(?s)stuck in one call.*in hanging_factory"):
        train(config, run_dir=tmp_path / "run", inline=True)
    assert not (tmp_path / "run").exists()


class NeverCloses(Forever):
    played = 0

    def step(self, action):
        self.played += 1
        return super().step(action)

    def close(self):
        if self.played > 100:
            time.sleep(600)


def test_an_inline_run_ends_well_though_close_hangs(tmp_path, capsys):
    env = {"id": NeverCloses, "max_episode_steps": 10}
    overrides = {"actors.envs": 1, "stop.env_steps": 200, "cluster.timeout": 2}
    summary = train(QUICK | {"env": env}, overrides, run_dir=tmp_path, inline=True)
    assert summary.stop_reason == "env_steps" and "in close" in capsys.readouterr().out
