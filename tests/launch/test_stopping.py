"""Whatever ends or pauses a run, and whatever its roles are doing then."""

import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from known_envs import Forever
from support.commands import alive, until
from support.small_runs import QUICK, TEN_STEPS

from qtroupe.launch import train
from qtroupe.processes.interrupts import Interrupts
from qtroupe.storage.archive import read_archive, run_id_of
from qtroupe.storage.upgrade import CHECKPOINT

SOONER = {
    "qtroupe.coordinator.coordinator.INTERRUPT_SECONDS": 0.5,
    "qtroupe.coordinator.coordinator.NOTICE_SECONDS": 0.3,
    "qtroupe.launch.inline.NOTICE_SECONDS": 0.3,
}


class Gated(torch.nn.Module):
    """An encoder whose updates last for as long as the file `gate` exists."""

    def __init__(self, example, gate):
        super().__init__()
        self.gate = Path(gate)

    def forward(self, observation):
        while torch.is_grad_enabled() and self.gate.exists():
            self.gate.with_suffix(".reached").touch()
            time.sleep(0.05)
        return observation.float()


def signal_in_a_slow_update(commands, *options):
    gate = commands.folder / "gate"
    encoder = {"id": "test_stopping:Gated", "kwargs": {"gate": str(gate)}}
    config = commands.config(TEN_STEPS | {"agent": {"network": {"encoder": encoder}}})
    process = commands.fork("train", config, "--run-dir", "run", *options, constants=SOONER)
    commands.wait_for_updates()
    gate.touch()
    until(gate.with_suffix(".reached").exists)
    process.terminate()
    assert any("to finish and save" in line for line in process.stdout)
    return process, gate


@pytest.mark.slow
def test_sigterm_in_a_slow_update_waits_for_it_and_saves(commands):
    process, gate = signal_in_a_slow_update(commands)
    time.sleep(3.5)  # past the time that the final evaluation and the other roles get
    gate.unlink()
    assert process.wait() == 130 and commands.survivors() == []
    (checkpoint,) = commands.run_dir.glob("checkpoints/learner/checkpoint-*")
    stored = read_archive(checkpoint, CHECKPOINT, run_id_of(checkpoint))
    summary = commands.read("summary.json")
    assert stored.facts["updates"] == summary["updates"] > 0
    assert (summary["stop_reason"], summary["error"]) == ("interrupted", None)


@pytest.mark.parametrize("options", [(), pytest.param(("--inline",), marks=pytest.mark.slow)])
def test_a_save_that_is_given_up_is_a_failure(commands, options):
    process, _ = signal_in_a_slow_update(commands, *options)
    until(lambda: process.send_signal(signal.SIGINT) or process.poll())  # the key is held down
    assert process.wait() == 1 and commands.survivors() == []
    assert "learner" in (errors := process.stderr.read()) and "was not saved" in errors
    assert commands.read("summary.json")["stop_reason"] == "failed"


@pytest.mark.slow
def test_ctrl_z_pauses_all_and_a_closed_terminal_saves_and_leaves_nothing(commands):
    env = {"id": "troubled_env:Troubled-v0", "kwargs": {"folder": ".", "helpers": True}}
    config = commands.config(QUICK | {"env": env, "actors": {"envs": 2, "workers": 1}})
    terminal, theirs = pty.openpty()
    streams = {"stdout": theirs, "stderr": theirs, "variables": {"TERM": "xterm"}}
    process = commands.fork("train", config, "--run-dir", "run", **streams)
    os.close(theirs)
    reader = subprocess.Popen(["cat"], stdin=terminal, stdout=subprocess.DEVNULL)
    os.close(terminal)
    commands.wait_for_updates()
    roles = [psutil.Process(pid) for pid in commands.pids().values()]
    (worker,) = [
        child
        for child in psutil.Process(commands.pids()["actor", 0]).children(recursive=True)
        if child.name() == "qtroupe worker"
    ]

    learner = psutil.Process(commands.pids()["learner", 0])
    assert worker.nice() == worker.parent().parent().nice() == min(19, learner.nice() + 5)
    assert psutil.Process(commands.pids()["evaluator", 0]).nice() == learner.nice()

    os.killpg(process.pid, signal.SIGTSTP)
    until(lambda: {one.status() for one in [*roles, worker]} == {psutil.STATUS_STOPPED})
    before = commands.metrics("progress")[-1]
    os.killpg(process.pid, signal.SIGCONT)
    until(lambda: commands.metrics("progress")[-1]["updates"] > before["updates"])

    sockets = Path(commands.read("coordinator.json")["address"].removeprefix("ipc://")).parent
    assert sockets.is_dir()
    reader.kill()
    reader.wait()
    for _ in range(2):  # from the kernel, and from the shell
        os.killpg(process.pid, signal.SIGHUP)
    assert process.wait() == 130 and commands.survivors() == [] and not sockets.exists()
    assert commands.metrics("progress")[-1]["restarts"] == 0
    for state in ("learner/checkpoint", "replay-0/snapshot"):
        assert list(commands.run_dir.glob(f"checkpoints/{state}-*"))
    helpers = [int(path.name.split("-")[1]) for path in commands.folder.glob("helper-*")]
    assert len(helpers) >= 1 + 2 + 4  # of the probe, the actor and the evaluator
    until(lambda: not any(map(alive, helpers)), seconds=10)


class SlowAfterSignal(Forever):
    steps = 0

    def step(self, action):
        SlowAfterSignal.steps += 1
        if SlowAfterSignal.steps == 100:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(0.05 * (SlowAfterSignal.steps > 100))
        return super().step(action)


def test_an_inline_run_cuts_its_last_evaluation_short_after_a_signal(tmp_path, monkeypatch):
    monkeypatch.setattr("qtroupe.coordinator.coordinator.INTERRUPT_SECONDS", 0.2)
    config = {"env": {"id": SlowAfterSignal}, "actors": {"envs": 1}, "evaluation": {"episodes": 1}}
    with pytest.raises(KeyboardInterrupt):
        train(config, run_dir=tmp_path, inline=True, quiet=True)
    assert SlowAfterSignal.steps < 120 and list(tmp_path.glob("checkpoints/learner/checkpoint-*"))


def test_nohup_keeps_sighup_ignored():
    former = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Interrupts() as interrupts:
            signal.raise_signal(signal.SIGHUP)
            assert not interrupts.caught
            signal.raise_signal(signal.SIGTERM)
            assert interrupts.caught
    finally:
        signal.signal(signal.SIGHUP, former)
