"""The fork servers, and what a process that they start finds."""

import contextlib
import gzip
import importlib.util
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
from support.small_runs import TEN_STEPS

from qtroupe.launch.forks import WITH_TORCH, WITHOUT_TORCH
from qtroupe.processes.child import Child, Job
from qtroupe.processes.forks import Forks
from qtroupe.processes.keeper import CAN_FORK

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="only Linux forks")
JOBS = """
import atexit, gzip, json, os, random, sys, time
kept = []

def describe(*arguments):
    import numpy, psutil
    print(json.dumps({
        "argv": sys.argv, "arguments": arguments, "cwd": os.getcwd(),
        "shown": " ".join(psutil.Process().cmdline()).strip(),
        "variable": os.getenv("FOR_THE_JOB"), "torch": "torch" in sys.modules,
        "draws": [random.random(), numpy.random.rand()], "leads": os.getpgid(0) == os.getpid(),
        "files": len(os.listdir("/proc/self/fd")),
    }))

def leave_a_file_open(name):
    kept.append((gzip.open if name.endswith("gz") else open)(name, "wt"))
    kept[0].write("in a buffer, ")
    atexit.register(kept[0].write, "and at exit")
    sys.exit(3)

def sleep():
    time.sleep(300)

def sleep_in_a_daemon():
    if not (pid := os.fork()):
        os.setsid()
        sleep()
    while os.getsid(pid) != pid:
        time.sleep(0.01)
    open("daemon", "w").write(str(pid))
"""


@pytest.fixture
def forks(shared_forks, tmp_path, monkeypatch):
    """Its servers were started before the jobs' module, its folder or the variable existed."""
    until(shared_forks.is_ready)
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOR_THE_JOB", "größe")
    return shared_forks


def start(forks, function, *arguments):
    return forks.start(Job("job", f"jobs:{function}", arguments=arguments), heavy=True)


@contextlib.contextmanager
def sleeper(forks):
    child = start(forks, "sleep")
    try:
        yield child
    finally:
        child.end()


def server_of(pid):
    return psutil.Process(pid).parent().parent()  # a keeper stands between


def description(begin):
    log = Path("output").absolute()
    log.unlink(missing_ok=True)
    job = Job("job 1", "jobs:describe", (), ["a b", "$(c)"], lines_per_second=1, log=str(log))
    assert begin(job).end(60) == 0
    return json.loads(log.read_text())


def test_the_modules_that_the_servers_import_exist():
    assert [name for name in WITHOUT_TORCH + WITH_TORCH if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("torch", [False, True])
def test_a_fork_finds_what_a_new_interpreter_would(forks, tmp_path, torch):
    with sleeper(forks):  # whose files it must not get
        first, second = (description(lambda job: forks.start(job, torch)) for _ in range(2))
    fresh = description(Child)
    assert first["torch"] == torch and not fresh["torch"]
    assert (first["argv"], first["arguments"]) == (["qtroupe"], ["a b", "$(c)"])
    assert first["shown"] == fresh["shown"] == "qtroupe job 1"
    assert (first["cwd"], first["variable"], first["leads"]) == (str(tmp_path), "größe", True)
    assert not set(first["draws"]) & set(second["draws"])
    assert first["files"] == fresh["files"]


def test_the_servers_have_no_thread_and_no_main_module(forks):
    with sleeper(forks) as child:
        with_torch = server_of(child.pid)
        light = server_of(with_torch.pid)
    assert server_of(light.pid).pid == os.getpid()
    assert light.num_threads() == with_torch.num_threads() == 1
    assert " ".join(light.cmdline()).strip() == "qtroupe fork-server light"


@pytest.mark.parametrize(("name", "opener"), [("log", open), ("log.gz", gzip.open)])
def test_a_forks_exit_runs_its_handlers_and_closes_its_files(forks, name, opener):
    assert start(forks, "leave_a_file_open", name).end(60) == 3
    with opener(name, "rt") as file:
        assert file.read() == "in a buffer, and at exit"


def test_stops_and_kills_are_reported(forks):
    with sleeper(forks) as child:
        for number, stopped in [(signal.SIGSTOP, True), (signal.SIGCONT, False)]:
            os.kill(child.pid, number)
            until(lambda: child.poll() is None and child.stopped == stopped)  # noqa: B023
        os.kill(child.pid, signal.SIGTERM)
        assert child.wait(60) == -signal.SIGTERM


def test_a_daemon_that_a_fork_has_forked_ends_with_it(forks):
    assert start(forks, "sleep_in_a_daemon").end(60) == 0
    assert not alive(int(Path("daemon").read_text()))


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_forks_outlive_their_server_and_new_ones_still_come(number):
    with contextlib.closing(Forks(["json"], ["decimal"])) as forks:
        child = forks.start(Job("job", "time:sleep", arguments=[300]), heavy=True)
        server_of(child.pid).send_signal(number)
        time.sleep(0.1)
        until(forks.is_ready)
        assert forks.start(Job("job", "sys:exit", arguments=[3]), heavy=True).end(60) == 3
        assert child.poll() is None and child.end() == -signal.SIGKILL


def test_a_script_without_a_main_guard_runs_once_and_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text(
        "import psutil, socket, sys\n"
        "socket.setdefaulttimeout(0.01)\n"
        "from qtroupe.launch import train\n"
        "print('ran', file=sys.stderr)\n"
        f"train({TEN_STEPS}, ['stop.env_steps=1', 'actors.workers=2'], quiet=True)\n"
        "print(psutil.Process().children(), file=sys.stderr)\n"
    )
    without_output = ["sh", "-c", '"$0" script.py >&-', sys.executable]
    done = subprocess.run(without_output, cwd=tmp_path, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "ran\n[]\n")
    assert not any("ran" in log.read_text().split() for log in tmp_path.rglob("*.log"))


@pytest.mark.slow
def test_a_run_outlives_its_fork_server_and_restarts_a_role(commands):
    run = commands.start("train", commands.config(TEN_STEPS), "--run-dir", "run")
    commands.wait_for_updates()
    before = commands.pids()
    server_of(before["actor", 0]).kill()
    os.kill(before["actor", 0], signal.SIGKILL)
    until(lambda: commands.metrics("progress")[-1]["restarts"] == 1)
    assert alive(before["learner", 0])
    family = [one.pid for one in psutil.Process(run.pid).children(recursive=True)]
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    until(lambda: not any(map(alive, [*family, *before.values()])), seconds=10)
