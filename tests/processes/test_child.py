"""A child and its keeper: nothing outlives its parent, and nothing else is touched."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.commands import alive, until

from qtroupe.processes import child as child_module
from qtroupe.processes.child import Child, Job

# Each prints the pids of what it has started, and then waits.
POOL = """
import time
from qtroupe.envs import EnvPool
pool = EnvPool("CartPole-v1", num_envs=1, workers=1)
print(*pool.pids, flush=True)
time.sleep(100)
"""
SLURM_TASK = """
from qtroupe.launch.slurm.job import Restarter
Restarter().run_role(["sh", "-c", "sleep 100 & echo $$ $!; wait"])
"""


def shell(script, *arguments, **options):
    return Child(Job.command(["sh", "-c", script, *arguments], (1, 2), **options))


def printing(code, **options):
    return Child(Job("actor 7", "builtins:exec", arguments=[code], **options))


def test_a_childs_end_takes_its_daemons_along_and_nothing_else(tmp_path):
    daemon = '(setsid sleep 60 & echo $! >"$0.new"); mv "$0.new" "$0"; sleep 60'
    one, other = shell(daemon, tmp_path / "one"), shell(daemon, tmp_path / "other")
    until(lambda: (tmp_path / "one").exists() and (tmp_path / "other").exists())
    its, others = (int((tmp_path / name).read_text()) for name in ("one", "other"))
    assert one.started() and alive(its)
    os.kill(one.pid, signal.SIGKILL)
    assert one.wait(20) == -signal.SIGKILL and not alive(its) and alive(others)
    assert one.end() == other.end() == -signal.SIGKILL and not alive(others)


def test_a_child_whose_keeper_is_killed_counts_as_killed():
    child = shell("exec sleep 60")
    assert child.started()
    psutil.Process(child.pid).parent().kill()
    assert child.end(20) == -signal.SIGKILL
    until(lambda: not alive(child.pid), seconds=10)


def test_a_command_ends_its_daemons_but_spares_the_children_that_it_has_from_a_shell():
    code = (
        "import os; from qtroupe.processes.own_process import own_process; own_process();"
        "os.system('setsid sleep 60 >/dev/null & echo $!'); print('all of it')"
    )
    script = 'exec "$0" -c "$1" > >(lines=$(cat); echo "$lines")'
    output = subprocess.check_output(["bash", "-c", script, sys.executable, code], text=True)
    daemon, last = output.splitlines()
    assert last == "all of it" and not alive(int(daemon))


def test_adopted_orphans_do_not_pile_up_as_zombies():
    code = (
        "import os, psutil, time; from qtroupe.processes import own_process as own;"
        "own.own_process(); own._MOST_ZOMBIES = 3; os.system('true & ' * 5); time.sleep(0.2);"
        "own.descendants(); print(psutil.Process().children())"
    )
    assert subprocess.check_output([sys.executable, "-Pc", code]) == b"[]\n"


def kill_and_expect_no_survivor(parent, pids):
    """A stopped child, with a stopped keeper, is the worst case: neither can notice anything."""
    # Linux wakes a stopped group when it is orphaned, unless the stop is still on its way. A
    # member whose parent lives on has the same effect as that race, every time.
    pids = [*pids, *(one.pid for one in psutil.Process(parent.pid).children(recursive=True))]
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
    kill_and_expect_no_survivor(supervisor, [])


def test_a_child_is_tied_before_it_can_run():
    script = """
import os, time
from qtroupe.processes.child import Child, Job
command = ["sh", "-c", f"echo $$; kill -KILL {os.getpid()}; exec sleep 100"]
child = Child(Job.command(command, (1, 2)))
time.sleep(100)
"""
    with subprocess.Popen([sys.executable, "-Pc", script], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        until(lambda: not alive(child), seconds=20)


def test_a_child_that_stays_stopped_is_frozen(monkeypatch):
    monkeypatch.setattr(child_module, "FROZEN_SECONDS", 0.1)
    child = shell("kill -STOP $$")
    assert until(child.fault) == "was frozen" and child.end() == -signal.SIGKILL


WATCHED = """
import ctypes
from qtroupe.processes.watchdog import Watchdog
ours = {"__name__": "qtroupe.stand_in"}
exec("def each(calls):\\n    for call in calls:\\n        call()", ours)
def slow(sleep=ctypes.PyDLL(None).usleep): sleep(100_000)
def endless(sleep=ctypes.PyDLL(None).sleep): print("it begins"); sleep(600)
with Watchdog(0.5):
    ours["each"]([slow] * 12 + [endless])
"""


def test_the_parent_times_each_native_call_that_holds_the_gil_and_gets_its_stack(capsys):
    child = printing(WATCHED, lines_per_second=1)
    fault = until(lambda: child.fault(0.5))
    child.end()
    assert fault.startswith("was stuck in one call for over 0.5 s") and fault.endswith("endless")
    assert capsys.readouterr().out == "[actor 7] it begins\n"


def test_output_keeps_its_stream_and_gets_the_childs_name(tmp_path, capsys):
    code = "import os; print('größe\\nzwei'); os.write(2, b'\\xff from C'); os._exit(0)"
    assert printing(code, lines_per_second=5, log=str(tmp_path / "log")).end(20) == 0
    assert tuple(capsys.readouterr()) == (
        "[actor 7] größe\n[actor 7] zwei\n",
        "[actor 7] � from C\n",
    )
    assert (tmp_path / "log").stat().st_size == len("größe\nzwei\n. from C".encode())


def test_a_flood_is_logged_whole_shown_in_part_and_never_waits_for_the_parent(tmp_path, capsys):
    log, started = tmp_path / "log", time.monotonic()
    child = printing("for i in range(50_000): print(f'{i:99}')", lines_per_second=5, log=str(log))
    until(lambda: log.exists() and log.stat().st_size == 5_000_000)
    assert child.end(20) == 0
    shown = capsys.readouterr().out.splitlines()
    assert 50 < len(shown) < 53 + 5 * (time.monotonic() - started)
    assert shown.count(f"[actor 7] prints too much to show it all. See {log}") == 1


def test_a_flood_does_not_fill_a_pipe_that_nobody_reads(monkeypatch):
    unread, output = os.pipe()
    with os.fdopen(unread, "rb"), os.fdopen(output, "w") as pipe:
        os.set_blocking(output, False)
        monkeypatch.setattr(sys, "stdout", pipe)
        assert printing("for _ in range(2000): print('x' * 999)", lines_per_second=999).end(20) == 0
        assert os.write(output, bytes(2**13)) == 2**13


def test_output_is_shown_in_a_long_file_that_a_shell_has_opened_to_append(tmp_path, monkeypatch):
    (path := tmp_path / "errors").write_bytes(bytes(2**16))
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as appended:
        monkeypatch.setattr(sys, "stdout", appended)
        assert printing("print('a warning')", lines_per_second=1).end(20) == 0
    assert path.read_text().endswith("[actor 7] a warning\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_a_print_to_a_log_on_a_full_disk_is_no_error(capsys):
    assert printing("print(1, flush=True)", lines_per_second=1, log="/dev/full").end(20) == 0
    assert capsys.readouterr().out == "[actor 7] 1\n"
