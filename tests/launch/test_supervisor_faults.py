"""Whatever goes wrong around the supervisor, the run goes on, or is saved, or is refused."""

import contextlib
import contextvars
import os
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from support.commands import until
from support.small_runs import TEN_STEPS

from qtroupe.configs.loading import load_config
from qtroupe.coordinator.coordinator import Coordinator
from qtroupe.launch import RunError, train
from qtroupe.launch import forks as run_forks
from qtroupe.launch.progress import Progress
from qtroupe.launch.supervisor import HEALTHY_SECONDS, Supervisor, _Slot
from qtroupe.processes.child import DEATH_LIMIT, Child, Job
from qtroupe.processes.forks import Forks
from qtroupe.processes.keeper import CAN_FORK
from qtroupe.storage.archive import read_archive, run_id_of, series_paths
from qtroupe.storage.upgrade import CHECKPOINT
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun


def saved_updates(run_dir):
    """By the newest checkpoint of a run that has a snapshot too."""
    assert series_paths(run_dir / "checkpoints/replay-0", "snapshot")
    newest = series_paths(run_dir / "checkpoints/learner", "checkpoint")[0]
    return read_archive(newest, CHECKPOINT, run_id_of(newest), arrays=False).facts["updates"]


@pytest.mark.slow
def test_a_run_outlives_its_logs_its_sockets_and_its_working_directory(commands):
    (home := commands.folder / "home").mkdir()
    config = commands.folder / commands.config(TEN_STEPS)
    commands.folder = home
    run = commands.fork("train", config, "--run-dir", commands.run_dir)
    commands.wait_for_updates()
    sockets = Path(commands.read("coordinator.json")["address"].removeprefix("ipc://")).parent
    before = commands.pids()
    for folder in (commands.run_dir / "logs", home, sockets):
        shutil.rmtree(folder)
    os.kill(before["actor", 0], signal.SIGKILL)

    def progress():
        assert run.poll() is None, run.stderr.read()
        return commands.metrics("progress")[-1]

    reached = until(lambda: (row := progress())["restarts"] >= 3 and row)
    until(lambda: all(progress()[name] > reached[name] + 20 for name in ("env_steps", "updates")))
    run.terminate()
    assert run.wait(60) == 130 and not sockets.exists()
    assert saved_updates(commands.run_dir) == commands.read("summary.json")["updates"]
    assert "joined the run" in (commands.run_dir / "logs/actor-0.log").read_text()


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        pytest.param(Progress, "show", SystemExit("no terminal"), marks=pytest.mark.long),
        (Coordinator, "step", OSError(5, "no socket")),
    ],
    ids=["the display", "the coordinator"],
)
def test_an_error_in_the_supervisor_saves_the_run(tmp_path, monkeypatch, owner, method, error):
    def fail(*_):
        raise error

    def break_once_it_trains(line):
        if line["updates"]:
            monkeypatch.setattr(owner, method, fail)

    told = "(?s)the supervisor failed: .*no [st].*state of replay and learner is saved.$"
    with pytest.raises(RunError, match=told):
        train(TEN_STEPS, run_dir=tmp_path, quiet=True, on_evaluation=break_once_it_trains)
    assert saved_updates(tmp_path) > 0


def test_a_callback_may_raise_keyboard_interrupt_and_delete_the_folder(tmp_path):
    def interrupt(line):
        if line["updates"] and not interrupted:
            interrupted.append((tmp_path / "run").rename(tmp_path / "gone"))
            raise KeyboardInterrupt

    interrupted = []
    with pytest.raises(KeyboardInterrupt):
        train(TEN_STEPS, run_dir=tmp_path / "run", quiet=True, on_evaluation=interrupt)
    run = StoredRun(RunFolder(tmp_path / "run"))
    assert saved_updates(tmp_path / "run") == run.summary.updates > 0
    assert run.id == StoredRun(RunFolder(tmp_path / "gone")).id


@pytest.mark.parametrize(("ready_seconds", "fails"), [(1, True), (HEALTHY_SECONDS + 1, False)])
def test_only_deaths_in_a_row_are_a_crash_loop(tmp_path, ready_seconds, fails):
    supervisor, slot = Supervisor(load_config("cartpole")), _Slot("actor", 0, "", tmp_path / "log")
    coordinator = Mock(config=supervisor.config, roster=Mock(members={}))
    vars(supervisor).update(
        _coordinator=coordinator, _slots=[slot], _forks=Mock(Forks), _socket=tmp_path
    )
    slot.log.write_text("its last words")
    for _ in range(DEATH_LIMIT):
        slot.child = Child(Job.command(["false"], (1, 2)))
        slot.child.wait()
        slot.ready_at = time.monotonic() - ready_seconds
        supervisor._check_slots()
    assert ("its last words" in str(coordinator.fail.call_args)) == fails


def test_a_run_that_needs_too_many_files_is_refused(commands):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    run = commands.start("train", "cartpole", "actors.count=40", "--run-dir=run", preexec_fn=limit)
    assert run.wait(60) == 2 and not commands.run_dir.exists()
    assert "the hard limit is 256" in run.stderr.read()


@pytest.mark.skipif(not CAN_FORK, reason="only Linux forks")
@pytest.mark.slow
def test_a_fork_server_that_is_stopped_at_the_start_is_continued(commands):
    run = commands.start("train", commands.config(TEN_STEPS), "stop.env_steps=1")

    def with_torch():
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(run.pid).children(recursive=True)
            return [one for one in family if "fork-server heavy" in " ".join(one.cmdline())]

    server = until(with_torch)[0]
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(5):  # so that one stop comes while the supervisor waits for the server
            server.suspend()
            time.sleep(0.05)
            until(lambda: server.status() != psutil.STATUS_STOPPED, seconds=30)
    assert run.wait(60) == 0


@pytest.mark.skipif(not CAN_FORK, reason="only Linux forks")
def test_a_fork_server_that_never_answers_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "gymnasium.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("qtroupe.launch.preflight.probe.IMPORT_SECONDS", 0)
    monkeypatch.setattr(run_forks, "_open", contextvars.ContextVar("none shared", default=None))
    with pytest.raises(RunError, match=r"fork server has not answered.*cluster\.timeout"):
        train(TEN_STEPS, ["cluster.timeout=1"], run_dir=tmp_path / "run")
