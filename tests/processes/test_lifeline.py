"""No process outlives the one that started it, whatever state it is in."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.commands import alive, until

# Each prints the pids of what it has started, and then waits.
POOL = """
import time
from qtroupe.envs import EnvPool
pool = EnvPool("CartPole-v1", num_envs=1, workers=1)
print(*pool.pids, flush=True)
time.sleep(100)
"""
SLURM_TASK = """
from qtroupe.launch.slurm.job import RoleRestarter
RoleRestarter("role", ["sh", "-c", "sleep 100 & echo $$ $!; wait"]).run(lambda status: True)
"""


def kill_and_expect_no_survivor(parent, pids):
    """A stopped child is in the worst state: no thread of its own can notice anything."""
    # Linux wakes a stopped group when it is orphaned, unless the stop is still on its way. A
    # member whose parent lives on has the same effect as that race, every time.
    groups = {os.getpgid(pid) for pid in pids} - {os.getpgid(0)}
    anchors = [subprocess.Popen(["sleep", "100"], process_group=group) for group in groups]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        parent.kill()
        until(lambda: not any(map(alive, pids)), seconds=5)
    finally:
        for pid in filter(alive, pids):
            os.kill(pid, signal.SIGKILL)
        for anchor in anchors:
            anchor.kill()
            anchor.wait()


@pytest.mark.parametrize("script", [POOL, SLURM_TASK], ids=["pool", "slurm"])
def test_a_stopped_child_dies_with_its_parent(script):
    with subprocess.Popen([sys.executable, "-Pc", script], stdout=subprocess.PIPE) as parent:
        pids = [int(word) for word in parent.stdout.readline().split()]
        assert pids
        kill_and_expect_no_survivor(parent, pids)


def test_roles_that_are_stopped_while_they_start_die_with_the_supervisor(commands):
    supervisor = commands.start("train", "cartpole", "--run-dir", "run")
    until(lambda: (commands.run_dir / "processes.json").exists() and len(commands.pids()) == 5)
    kill_and_expect_no_survivor(
        supervisor, [child.pid for child in psutil.Process(supervisor.pid).children(recursive=True)]
    )


def test_a_child_is_tied_before_it_can_run():
    script = """
import signal, time
from qtroupe.processes.lifeline import Lifeline
command = ["sh", "-c", "echo $$; kill -KILL $PPID; exec sleep 100"]
Lifeline().start(command, signal.SIGKILL, whole_group=True)
time.sleep(100)
"""
    with subprocess.Popen([sys.executable, "-Pc", script], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        until(lambda: not alive(child), seconds=20)
