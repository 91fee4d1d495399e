"""The processes of user code and of a calling script, and a platform that cannot fork."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.commands import alive, until
from support.small_runs import QUICK

from qtroupe.launch import RunError, train
from qtroupe.tracking.run_folder import RunFolder

POOLED = """
import multiprocessing, os, pathlib
import gymnasium as gym

POOL = multiprocessing.get_context("fork").Pool(1)
pathlib.Path(f"imported-{os.getpid()}").write_text(str(POOL.apply(os.getpid)))

class Sim(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, POOL.apply(abs, [-7.0]), True, False, {}
"""
SCRIPT = """
import multiprocessing, os, subprocess, sys, time
from qtroupe.launch import train

context, started = multiprocessing.get_context("fork"), []

def callback(line):
    if not started:
        with context.Pool(1) as pool:  # its end takes SIGTERM, as the worker is busy
            pool.apply_async(time.sleep, [100])
            time.sleep(0.2)
        started.append(subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL).pid)
        if not (fork := os.fork()):
            os.close(1)
            time.sleep(100)
            os._exit(0)
        print(started[0], fork, flush=True)
    return sys.argv[1] != "endless"

train(sys.argv[2], run_dir=sys.argv[3], inline=sys.argv[1] == "inline", quiet=True,
      on_evaluation=callback)
"""
# What macOS lacks, and its answer for the number of files.
LIKE_MACOS = """
import fcntl, os
del fcntl.F_SETSIG, os.memfd_create, os.sched_getaffinity
sysconf = os.sysconf
os.sysconf = lambda name: 2**63 - 1 if name == "SC_OPEN_MAX" else sysconf(name)
import qtroupe.processes.keeper
qtroupe.processes.keeper.CAN_FORK = False
"""


def pooled_config(commands):
    (commands.folder / "pooled.py").write_text(POOLED)
    return commands.config(QUICK | {"env": {"id": "pooled:Sim"}, "stop": {"env_steps": 120}})


def test_a_module_with_a_shared_pool_is_swept_and_leaves_nothing(commands, forked_sweeps):
    sweep = commands.fork("sweep", pooled_config(commands), "--sweep-dir", "sweep")
    assert sweep.wait(90) == 0, sweep.stdout.read()
    (summary,) = commands.folder.glob("sweep/*/summary.json")
    assert json.loads(summary.read_text())["final_eval_return"] == 7
    (processes,) = commands.folder.glob("sweep/*/processes.json")
    supervisor = json.loads(processes.read_text())[0]["pid"]
    imports = {
        int(one.name[9:]): int(one.read_text()) for one in commands.folder.glob("imported-*")
    }
    assert imports and not imports.keys() & {sweep.pid, supervisor}
    assert not any(map(alive, imports.values()))


@pytest.mark.slow
def test_an_inline_run_with_a_shared_pool_exits(commands):
    run = commands.start("train", pooled_config(commands), "--inline", "--run-dir", "run")
    assert run.wait(60) == 0 and commands.read("summary.json")["final_eval_return"] == 7


@pytest.mark.parametrize("mode", ["inline", pytest.param("endless", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_scripts_processes_are_left_alone_and_hold_nothing_of_ours(commands, mode):
    (home := commands.folder / "exp 12:30").mkdir()
    (home / "script.py").write_text(SCRIPT)
    (home / "beside.py").write_text("from known_envs import Forever")
    config = commands.config(QUICK | {"env": {"id": "beside:Forever", "max_episode_steps": 10}})
    command, theirs = [sys.executable, home / "script.py", mode, config, commands.run_dir], []
    script = subprocess.Popen(command, cwd=commands.folder, stdout=subprocess.PIPE)
    try:
        theirs = [int(pid) for pid in script.stdout.readline().split()]
        if mode == "endless":
            script.kill()
        assert script.wait(60) == (-signal.SIGKILL if mode == "endless" else 0)
        until(lambda: not commands.survivors(), seconds=10)
        assert len(theirs) == 2 and all(map(alive, theirs))
        assert not RunFolder(commands.run_dir).is_held()
        held = [file.path for file in psutil.Process(theirs[1]).open_files()]
        assert not [path for path in held if path.startswith(str(commands.run_dir))]
    finally:
        script.kill()
        for pid in filter(alive, theirs):
            os.kill(pid, signal.SIGKILL)


def test_an_environment_that_crashes_in_its_probe_does_not_take_the_caller_along(tmp_path):
    (tmp_path / "trial.follow_a_null_pointer").touch()
    env = {"id": "troubled_env:Troubled-v0", "kwargs": {"folder": str(tmp_path)}}
    with pytest.raises(RunError, match=r"(?s)killed \(Segmentation fault.*follow_a_null_pointer"):
        train({"env": env, "stop": {"env_steps": 1}}, run_dir=tmp_path / "run")


@pytest.mark.slow
def test_a_platform_without_forks_trains(commands):
    (site := commands.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(LIKE_MACOS)
    variables = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"}
    config = commands.config(
        QUICK | {"env": {"id": "known_envs:Forever-v0", "max_episode_steps": 10}}
    )
    overrides = ["actors.workers=1", "stop.env_steps=1000", "--run-dir=run"]
    run = commands.start("train", config, *overrides, env=variables)
    until(
        lambda: run.poll() is not None or commands.run_dir.joinpath("logs/learner-0.log").exists()
    )
    assert run.poll() is None, run.stderr.read()
    for one in psutil.Process(run.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "forks:serve" not in (shown := " ".join(one.cmdline())) and "fork-" not in shown
    assert run.wait(120) == 0 and commands.survivors() == []
    summary = commands.read("summary.json")
    assert summary["updates"] > 0 and summary["final_eval_return"] == 10
