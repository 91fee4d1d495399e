"""Through real processes that die or lag, each step of a rollout is used as often as it should."""

import os
import signal
from collections import Counter

import numpy as np
import pytest
from audited import TAKEN, USED
from support.commands import until

ENVS, LENGTH, EPOCHS = 4, 16, 3
MEMORY = {"agent.network.core": "lstm", "agent.network.lstm": 8, "agent.sequence_length": 8}


class Audit:
    """A run of two actors. Actor 0 has the copies 0 to 3, and actor 1 those from 4 to 7."""

    def __init__(self, commands, mode, settings):
        self.commands, self.uses = commands, 1 if mode == "free" else EPOCHS
        ppo = {"id": "audited:AuditedPPO", "kwargs": {"epochs": EPOCHS}}
        config = {
            "algorithm": "audited:AuditedIMPALA" if mode == "free" else ppo,
            "env": {"id": "audited:Spelled", "kwargs": {"folder": str(commands.folder)}},
            "agent": {"rollout_mode": mode, "rollout_length": LENGTH},
            "agent.network": {"hidden": [16], "core": None},
            "actors": {"count": 2, "envs": ENVS, "stagger": False},
            "learner": {"batch_size": 64, "lr": 0.01},
            "evaluation.episodes": 2,
        }
        overrides = [f"{key}={value}" for key, value in settings.items()]
        self.process = commands.fork("train", commands.config(config), *overrides, "--run-dir=run")
        self.wait_for(0, 4)

    def read(self, name, dtype):
        path = self.commands.folder / name
        data = path.read_bytes() if path.exists() else b""
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)

    def wait_for(self, *copies, batches=4):
        """Until each of these copies has been in so many more batches."""
        before = len(self.read("used", USED))

        def trained():
            assert self.process.poll() is None, self.process.communicate()
            new = self.read("used", USED)[before:]
            return all(len(set(new["batch_at"][new["copy"] == one])) > batches for one in copies)

        until(trained, 60)

    def kill(self, role, index=0):
        os.kill(pid := self.commands.pids()[role, index], signal.SIGKILL)
        return pid

    def finish(self):
        self.process.terminate()
        assert self.process.wait(30) == 130, self.process.communicate()
        self.late_steps = self.commands.metrics("progress")[-1]["late_steps"]
        self.taken, self.used = self.read("taken", TAKEN), self.read("used", USED)

    def count_lost(self, dead=()):
        """Checks each step's uses. Returns how many had none, apart from each copy's last ones."""
        steps = self.used[list(TAKEN.names)]
        counts = Counter(steps.tolist())
        assert counts.keys() <= set(self.taken.tolist())
        # The stop may cut the last batch short.
        last = set(steps[self.used["batch_at"] == self.used["batch_at"].max()].tolist())
        assert {count for step, count in counts.items() if step not in last} == {self.uses}
        assert max(counts.values()) == self.uses
        lost = 0
        for copy in set(self.taken["copy"].tolist()):
            was_used = [step in counts for step in self.taken[self.taken["copy"] == copy].tolist()]
            tail = was_used[::-1].index(True)
            # At the stop, the learner, the queue and the actor may each hold a rollout.
            assert tail <= LENGTH * (1 if copy in dead else 3), copy
            lost += was_used.count(False) - tail
        return lost

    def batches_behind(self):
        """For each use, how many batches were trained on between its step and its own batch."""
        starts = np.unique(self.used["batch_at"])
        assert np.isin(self.used["acted_at"], starts).all()
        acted, trained = (starts.searchsorted(self.used[one]) for one in ("acted_at", "batch_at"))
        return trained - acted

    def check_strict(self):
        assert not self.batches_behind().any()
        ratios, first = self.used["ratio"], self.used["update"] == self.used["batch_at"]
        assert ratios[first] == pytest.approx(1, abs=1e-4)
        assert abs(ratios[~first] - 1).max() > 0.01

    def check_overlapped(self):
        assert set(self.batches_behind()[self.used["batch_at"] > 0]) == {1}


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        pytest.param("strict", MEMORY, id="strict with memory"),
        pytest.param("overlapped", {}, id="overlapped", marks=pytest.mark.slow),
        pytest.param("free", {}, id="impala", marks=pytest.mark.long),
        pytest.param("strict", {"actors.workers": 2}, id="workers", marks=pytest.mark.long),
        pytest.param("free", MEMORY | {"replay.shards": 2}, id="shards", marks=pytest.mark.long),
    ],
)
def test_a_killed_actor_costs_only_its_own_unsent_steps(commands, mode, settings):
    audit = Audit(commands, mode, settings)
    audit.kill("actor", 1)
    audit.wait_for(0, 8)
    audit.kill("replay")
    audit.wait_for(0, 8, batches=8)
    audit.finish()
    assert audit.count_lost(dead=range(4, 8)) == audit.late_steps == 0
    if mode == "strict":
        audit.check_strict()
    if mode == "overlapped":
        audit.check_overlapped()


@pytest.mark.parametrize(
    "mode",
    [pytest.param("strict", marks=pytest.mark.slow), pytest.param("free", marks=pytest.mark.long)],
)
def test_a_slow_or_stuck_actor_does_not_hold_up_the_other(commands, mode):
    audit = Audit(commands, mode, {})
    slow = [commands.folder / f"slow-{copy}" for copy in range(4, 8)]
    for path in slow:
        path.touch()
    audit.wait_for(0, batches=1)
    before = len(audit.read("used", USED))
    audit.wait_for(4, batches=1 if mode == "free" else 6)
    copies = audit.read("used", USED)[before:]["copy"]
    assert (copies < 4).sum() > 2 * (copies >= 4).sum()
    for path in slow:
        path.unlink()

    # Not by SIGSTOP, with which the test would race the supervisor that replaces such an actor.
    (stuck := commands.folder / "stuck-4").touch()
    until(lambda: audit.read("used", USED)["copy"][-4 * audit.uses * ENVS * LENGTH :].max() < 4)
    audit.wait_for(0)
    stuck.unlink()
    audit.wait_for(0, 4, batches=8)
    audit.finish()
    assert audit.count_lost() == audit.late_steps <= (0 if mode == "free" else ENVS * LENGTH)
    if mode == "strict":
        audit.check_strict()


@pytest.mark.long
@pytest.mark.parametrize("mode", ["strict", "overlapped", "free"])
def test_remote_inference_outlives_its_server_and_the_relay(commands, mode):
    audit = Audit(commands, mode, MEMORY | {"actors.inference": "remote", "learner.relays": 1})
    for role in ("inference", "relay"):
        pid = audit.kill(role)
        until(lambda role=role, pid=pid: commands.pids()[role, 0] != pid)
        audit.wait_for(0, 4, batches=8)
    audit.finish()
    assert audit.count_lost() == audit.late_steps <= 2 * ENVS * LENGTH
    if mode == "strict":
        audit.check_strict()
    if mode == "overlapped":
        assert audit.batches_behind().max() == 1


@pytest.mark.parametrize(
    ("mode", "learners"),
    [
        pytest.param("strict", 2, marks=pytest.mark.slow),
        pytest.param("overlapped", 1, marks=pytest.mark.long),
        pytest.param("free", 2, marks=pytest.mark.long),
    ],
)
def test_learners_share_out_each_batch_and_go_on_from_a_checkpoint(commands, mode, learners):
    settings = {"learner.count": learners, "replay.shards": 2, "checkpoint.every": 0.2}
    audit = Audit(commands, mode, settings)
    until(lambda: list(commands.run_dir.glob("checkpoints/learner/checkpoint-*")))
    pid = audit.kill("learner", learners - 1)
    until(lambda: commands.pids()["learner", learners - 1] != pid)
    log = commands.run_dir / "logs/learner-0.log"
    until(lambda: "restored the checkpoint" in log.read_text())
    audit.wait_for(0, 4, batches=0)
    before = len(audit.read("used", USED))
    audit.wait_for(0, 4, batches=8)
    audit.finish()
    # Updates since the checkpoint are made again, on other steps.
    counts = Counter(audit.used[list(TAKEN.names)].tolist())
    assert max(counts.values()) == audit.uses
    after = audit.used[before:]
    whole = after[after["batch_at"] < after["batch_at"].max()][list(TAKEN.names)]
    assert {counts[step] for step in whole.tolist()} == {audit.uses}
    assert len(audit.taken) - len(counts) <= 2 * 6 * ENVS * LENGTH
    if mode == "strict":
        first = audit.used["update"] == audit.used["batch_at"]
        assert audit.used["ratio"][first] == pytest.approx(1, abs=1e-4)
