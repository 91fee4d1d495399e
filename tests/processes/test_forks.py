"""The fork servers, and what a process that they start finds."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.commands import alive, until

from qtroupe.processes.forks import Forks
from qtroupe.processes.own_process import Tag
from qtroupe.processes.spares import CAN_FORK, new_interpreter

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="only Linux forks")
JOBS = """
import atexit, gzip, json, os, random, sys, time
kept = []

def describe():
    import numpy, psutil
    print(json.dumps({
        "argv": sys.argv, "shown": psutil.Process().cmdline(), "cwd": os.getcwd(),
        "variable": os.getenv("FOR_THE_JOB"), "torch": "torch" in sys.modules,
        "draws": [random.random(), numpy.random.rand()], "leads": os.getpgid(0) == os.getpid(),
        "files": len(os.listdir("/proc/self/fd")),
    }))

def leave_a_file_open():
    kept.append((gzip.open if sys.argv[1].endswith("gz") else open)(sys.argv[1], "wt"))
    kept[0].write("in a buffer, ")
    atexit.register(kept[0].write, "and at exit")
    sys.exit(3)

def sleep():
    time.sleep(300)

def sleep_in_a_daemon():
    if not os.fork():
        os.setsid()
        sleep()
"""


@pytest.fixture(scope="module")
def shared_forks():
    with contextlib.closing(Forks()) as forks:
        until(forks.is_ready)
        yield forks


@pytest.fixture
def forks(shared_forks, tmp_path, monkeypatch):
    """Its servers were started before the jobs' module, its folder or the variable existed."""
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOR_THE_JOB", "größe")
    return shared_forks


@contextlib.contextmanager
def sleeper(forks):
    process = forks.spare(torch=True).run("jobs:sleep", [])
    try:
        yield process
    finally:
        process.kill()


def description(spare):
    with Path("output").open("w+b") as output:
        assert spare.run("jobs:describe", ["a b", "$(c)"], output=output.fileno()).wait(60) == 0
    return json.loads(Path("output").read_text())


@pytest.mark.parametrize("torch", [False, True])
def test_a_fork_finds_what_a_new_interpreter_would(forks, tmp_path, torch):
    with sleeper(forks):  # whose files it must not get
        first, second = (description(forks.spare(torch)) for _ in range(2))
    fresh = description(new_interpreter(own_group=True))
    assert first["torch"] == torch and not fresh["torch"]
    assert first["argv"] == first["shown"][:3] == ["qtroupe", "a b", "$(c)"]
    assert (first["cwd"], first["variable"], first["leads"]) == (str(tmp_path), "größe", True)
    assert not set(first["draws"]) & set(second["draws"])
    assert first["files"] <= fresh["files"] + 1  # the light server's lifeline


def test_the_servers_have_no_thread_and_no_main_module(forks):
    with sleeper(forks) as process:
        with_torch = psutil.Process(process.pid).parent()
        light = with_torch.parent()
    assert light.ppid() == os.getpid()
    assert light.num_threads() == with_torch.num_threads() == 1
    assert light.cmdline()[:3] == ["qtroupe", "fork-server", "light"]


@pytest.mark.parametrize(("name", "opener"), [("log", open), ("log.gz", gzip.open)])
def test_a_forks_exit_runs_its_handlers_and_closes_its_files(forks, name, opener):
    assert forks.spare(torch=True).run("jobs:leave_a_file_open", [name]).wait(60) == 3
    with opener(name, "rt") as file:
        assert file.read() == "in a buffer, and at exit"


def test_stops_and_kills_are_reported(forks):
    with sleeper(forks) as process:
        for number, stopped in [(signal.SIGSTOP, True), (signal.SIGCONT, False)]:
            os.kill(process.pid, number)
            until(lambda: process.poll() is None and process.stopped == stopped)  # noqa: B023
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM


def test_a_tag_finds_a_daemon_that_a_fork_has_forked(forks):
    tag = Tag()
    assert forks.spare(torch=True).run("jobs:sleep_in_a_daemon", [], tag.variables).wait(60) == 0
    (daemon,) = tag.bearers()
    daemon.kill()


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_forks_outlive_their_server_and_new_ones_still_come(forks, number):
    with sleeper(forks) as process:
        os.kill(psutil.Process(process.pid).ppid(), number)
        time.sleep(0.1)
        assert process.poll() is None
        process.kill()
        assert process.wait(60) == -signal.SIGKILL
    until(forks.is_ready)
    assert description(forks.spare(torch=True))["torch"]


def test_a_script_without_a_main_guard_runs_once_and_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text(
        "import psutil, socket, sys\n"
        "socket.setdefaulttimeout(0.01)\n"
        "from qtroupe.launch import train\n"
        "print('ran', file=sys.stderr)\n"
        "train('cartpole', ['stop.env_steps=1', 'actors.workers=2'], quiet=True)\n"
        "print(psutil.Process().children(), file=sys.stderr)\n"
    )
    without_output = ["sh", "-c", '"$0" script.py >&-', sys.executable]
    done = subprocess.run(without_output, cwd=tmp_path, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "ran\n[]\n")
    assert not any("ran" in log.read_text().split() for log in tmp_path.rglob("*.log"))


def test_a_run_outlives_its_fork_server_and_restarts_a_role(commands):
    run = commands.start("train", "cartpole", "stop.eval_return=null", "--run-dir", "run")
    commands.wait_for_updates()
    before = commands.pids()
    psutil.Process(before["actor", 0]).parent().kill()
    os.kill(before["actor", 0], signal.SIGKILL)
    until(lambda: commands.metrics("progress")[-1]["restarts"] == 1)
    assert alive(before["learner", 0])
    family = [one.pid for one in psutil.Process(run.pid).children(recursive=True)]
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    until(lambda: not any(map(alive, [*family, *before.values()])), seconds=10)
