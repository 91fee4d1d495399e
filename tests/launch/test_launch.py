"""Whole runs, started the ways that users start them."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import free_address, until
from support.small_runs import QUICK, ROLES, TEN_STEPS, faulty
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qtroupe.agents import load_policy
from qtroupe.agents.loading import complete_config
from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import probe_env
from qtroupe.launch import ConfigError, RunError, train


def test_three_actors_share_a_budget_and_fill_the_run_folder(commands):
    config = commands.config(TEN_STEPS)
    overrides = ["actors.count=3", "stop.env_steps=12e3", "env.kwargs.talks=true"]
    process = commands.start("train", config, *overrides, "--run-dir", "run")
    commands.wait_for_updates()
    pids = commands.pids()
    assert pids.keys() == ROLES | {("actor", 1), ("actor", 2)} and len(set(pids.values())) == 7
    if sys.platform == "linux":
        with_torch = {
            r for (r, _), pid in pids.items() if "libtorch" in Path(f"/proc/{pid}/maps").read_text()
        }
        assert with_torch == {"learner", "actor", "evaluator"}
    output, errors = process.communicate()
    assert (process.returncode, errors, commands.survivors()) == (0, "", [])
    for role, work in [("learner", "training"), ("actor 0", "acting"), ("evaluator", "evaluating")]:
        assert f"{role}: {work} on " in output
    assert "steps: " in output and "\x1b" not in output and "\r" not in output

    summary, last = commands.read("summary.json"), commands.metrics("progress")[-1]
    assert 12_000 <= summary["env_steps"] < 12_000 + 3 * 4
    assert (summary["stop_reason"], summary["eval_return"]) == ("env_steps", 10)
    assert 0 <= last["env_steps"] - 10 * last["episodes"] < 3 * 4 * 10
    assert last["env_steps"] - last["stored_steps"] < 3 * 4 * 3 * 16
    assert summary["updates"] * 64 / summary["env_steps"] == pytest.approx(8, rel=0.1)
    assert {
        row["train_return"] for row in commands.metrics("progress") if "train_return" in row
    } == {10}

    # Every score ties, so the best weights are the last.
    run = commands.run_dir
    assert commands.metrics("evaluation")[-1]["updates"] == summary["updates"]
    assert (run / "best.safetensors").read_bytes() == (run / "last.safetensors").read_bytes()
    asked = load_config(commands.folder / config, overrides)
    assert load_config(run / "config.yaml") == complete_config(asked, probe_env(asked.env, 0))
    assert {log.stem for log in (run / "logs").iterdir()} == {f"{role}-{i}" for role, i in pids}
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert events.Scalars("evaluation/eval_return")[-1].value == 10

    report = json.loads(commands.invoke("eval", "run", "--episodes", 5, "--json").stdout)
    assert (report["mean_return"], report["returns"]) == (10, [10] * 5)
    again = commands.invoke("train", config, "--run-dir", "run")
    assert again.returncode == 2 and "already holds a run" in again.stderr
    assert commands.read("summary.json") == summary


def test_roles_start_by_hand_in_any_order_and_exit_with_the_run(commands):
    address = free_address()
    config = commands.config(TEN_STEPS | {"cluster": {"coordinator": address}})
    roles = [
        commands.fork(role, config, "--run-dir", "run")
        for role in ("actor", "actor", "evaluator", "learner")
    ]
    stranger = commands.fork("actor", config, "agent.gamma=0.5")
    assert "no coordinator at" in roles[0].stderr.readline()
    roles.append(commands.fork("coordinator", config, "stop.env_steps=2000", "--run-dir", "run"))
    roles[-1].stdout.close()  # as `| head` would
    assert stranger.wait() == 2
    assert "agent.gamma is 0.5 here and 0.996 in the run" in stranger.stderr.read()
    roles.append(commands.fork("replay", config, "--run-dir", "run"))
    assert [role.wait() for role in roles] == [0] * 6  # the spare actor too
    assert len(set(commands.pids().values()) & {role.pid for role in roles}) == 5
    summary = commands.read("summary.json")
    assert (summary["env_steps"], summary["final_eval_return"]) == (2000, 10)
    assert len(list((commands.run_dir / "logs").iterdir())) == 5


@pytest.mark.slow
def test_ctrl_c_on_a_terminal_saves_the_policy_with_an_actor_frozen(commands):
    ours, theirs = pty.openpty()
    process = commands.fork(
        *("train", commands.config(TEN_STEPS), "actors.count=2", "--run-dir", "run"),
        stdout=theirs,
        variables={"TERM": "xterm"},
    )
    os.close(theirs)
    screen = b""
    while not (b"for the learner" in screen or b"for the actors" in screen or b"nobody" in screen):
        screen += os.read(ours, 65536)
    assert all(word in screen for word in (b"\x1b[", b"steps", b"updates", b"return", b"time left"))
    os.kill(commands.pids()["actor", 1], signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(10) == 130
    os.close(ours)
    assert commands.survivors() == [] and process.stderr.read() == ""
    summary = commands.read("summary.json")
    assert (summary["stop_reason"], summary["final_eval_return"]) == ("interrupted", 10)
    assert load_policy(commands.run_dir / "last.safetensors").step([1]).q_values.max() > 1


@pytest.mark.slow
def test_ctrl_c_ends_roles_whose_peers_are_gone_or_that_are_stuck(commands, address):
    config = commands.config(faulty("hang", at=100) | {"cluster": {"coordinator": address}})
    names = ("coordinator", "replay", "learner", "actor", "evaluator")
    roles = [commands.fork(role, config, "--run-dir", "run") for role in names]
    commands.wait_for_updates()
    until(lambda: commands.metrics("progress")[-1]["env_steps"] == 4 * 99)
    roles[0].kill()
    roles[1].kill()
    for role in roles[2:]:
        role.send_signal(signal.SIGINT)
    until(lambda: all(role.poll() is not None for role in roles), seconds=10)
    assert [role.returncode for role in roles[2:]] == [130] * 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "ZeroDivisionError: the gearbox fell out"),
        ("nan", "observation['speed'] is NaN"),
    ],
)
def test_an_environments_fault_reaches_the_terminal(commands, fault, message):
    result = commands.invoke("train", commands.config(faulty(fault)), "--run-dir", "run")
    assert result.returncode == 1 and message in result.stderr
    assert commands.survivors() == [] and commands.read("summary.json")["stop_reason"] == "failed"
    decision = load_policy(commands.run_dir).step({"speed": [0, 0], "gear": 0}, action_mask=[1, 1])
    assert decision.action in (0, 1)


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_its_neighbouring_environment(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/mine.py").write_text(
        "import gymnasium, known_envs\ngymnasium.register('Mine-v0', known_envs.Cue)"
    )
    (tmp_path / "project/go.py").write_text(
        "from qtroupe.launch import train\nprint('once')\n"
        "summary = train({'env': {'id': 'mine:Mine-v0'}}, ['stop.env_steps=50'], quiet=True)\n"
        "print(summary.updates, summary.stop_reason, 1 <= summary.eval_return <= 2)"
    )
    result = subprocess.run(
        [sys.executable, "project/go.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "once\n0 env_steps True\n", result.stderr
    assert len(list(tmp_path.glob("runs/mine-Mine-v0-*/best.safetensors"))) == 1


def test_a_mistake_that_only_a_role_can_see_frees_the_folder(tmp_path):
    with pytest.raises(ConfigError, match=r"learner\.device"):
        train(TEN_STEPS, ["learner.device=cuda:99"], run_dir=tmp_path)
    assert (
        train(TEN_STEPS, ["stop.seconds=0.2"], run_dir=tmp_path, inline=True).stop_reason
        == "seconds"
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "ratio"),
    [
        pytest.param("apex", "CartPole-v1", 1, marks=pytest.mark.long),
        ("r2d2", "CartPole-v1", 8),
        ("apex", "known_envs:Global-v0", 1),
    ],
)
@pytest.mark.slow
def test_inline_runs_repeat_exactly(tmp_path, algorithm, env, ratio):
    def weights(name, seed):
        config = QUICK | {
            "algorithm": algorithm,
            "seed": seed,
            "replay.ratio": ratio,
            "env": {"id": env, "max_episode_steps": 50},
        }
        overrides = {"stop.env_steps": 2000, "actors.count": 2, "learner.batch_size": 32}
        assert train(config, overrides, run_dir=tmp_path / name, inline=True).updates > 10
        return [(tmp_path / name / f"{file}.safetensors").read_bytes() for file in ("last", "best")]

    assert weights("first", 0) == weights("second", 0) != weights("other", 1)


def test_an_inline_fault_keeps_its_cause_for_the_debugger(tmp_path):
    with pytest.raises(RunError, match="gearbox") as caught:
        train(faulty("raise"), run_dir=tmp_path, inline=True)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert json.loads((tmp_path / "summary.json").read_text())["stop_reason"] == "failed"


@pytest.mark.slow
def test_a_goal_is_confirmed_on_a_hundred_fresh_episodes(commands):
    # One episode reaches the goal by luck every other time; a hundred cannot without memory.
    lucky = QUICK | {
        "env": {"id": "known_envs:Cue-v0"},
        "evaluation": {"episodes": 1, "every": 100},
    }
    tried = []
    for seed in range(3):
        stop = {"seed": seed, "stop": {"eval_return": 2, "env_steps": 400}}
        commands.run_dir = commands.folder / str(seed)
        assert train(lucky, stop, run_dir=commands.run_dir, inline=True).stop_reason == "env_steps"
        tried += [row for row in commands.metrics("evaluation") if row["eval_episodes"] == 100]
    assert tried and all(row["eval_return"] < 1.8 for row in tried)

    summary = train(
        TEN_STEPS, ["stop.eval_return=10"], run_dir=commands.folder / "sure", inline=True
    )
    assert (summary.stop_reason, summary.eval_return) == ("eval_return", 10)


def test_evaluation_says_that_it_cut_an_endless_episode(commands, capsys):
    overrides = ["env.max_episode_steps=null", "evaluation.max_steps=30", "stop.env_steps=200"]
    assert train(TEN_STEPS, overrides, run_dir=commands.run_dir, inline=True).eval_return == 30
    assert "evaluation cut 4 of 4 episodes" in capsys.readouterr().out
    result = commands.invoke("eval", "run", "--episodes", 2, "--json")
    assert json.loads(result.stdout)["cut_episodes"] == 2 and "cut 2 episodes" in result.stderr
