"""Real processes that are killed, frozen, slow or spread over TCP."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.commands import free_address, restore_shard, status, until, wait_until_whole
from support.small_runs import ROLES, TEN_STEPS, faulty

from qtroupe.launch import ConfigError, RunError, resume, train
from qtroupe.processes import child


def test_every_role_is_killed_or_frozen_and_then_the_supervisor(commands):
    config = commands.config(TEN_STEPS | {"checkpoint": {"every": 0.3}})
    impatient = {"qtroupe.processes.child.FROZEN_SECONDS": 1}
    process = commands.fork("train", config, "--run-dir", "run", constants=impatient)
    run = commands.run_dir
    until(lambda: (run / "processes.json").exists() and commands.pids().keys() == ROLES)
    os.kill(commands.pids()["learner", 0], signal.SIGKILL)  # before it has anything to return from
    early = wait_until_whole(run, 4)["roles"][1]["restarts"]  # 1 if that learner had registered
    assert early in (0, 1)
    with pytest.raises(ConfigError, match="two cannot own one folder"):
        resume(run)

    until(lambda: len(list(run.glob("checkpoints/replay-0/snapshot-*"))) == 2)
    old = commands.pids()
    for role, fault in [
        ("replay", "STOP"),
        ("learner", "KILL"),
        ("actor", "KILL"),
        ("evaluator", "TERM"),
    ]:
        os.kill(old[role, 0], signal.Signals[f"SIG{fault}"])
    report = wait_until_whole(run, 4, without=old.values())
    assert [row["restarts"] for row in report["roles"]] == [1, 1 + early, 1, 1]
    assert "restored the checkpoint" in (run / "logs/learner-0.log").read_text()
    assert "restored" in (run / "logs/replay-0.log").read_text()
    shown = commands.invoke("status", "run").stdout
    assert all(word in shown for word in ("bottleneck", "restarts", "updates/s", "lag", "actor 0"))

    os.kill(commands.pids()["actor", 0], signal.SIGSTOP)
    process.kill()
    until(lambda: not commands.survivors(), seconds=20)
    assert "replay was frozen; restarting it" in process.stdout.read()
    assert status(run)["phase"] == "dead"

    last = commands.metrics("progress")[-1]
    summary = resume(run, {"stop.env_steps": last["env_steps"] + 2000})
    assert summary.stop_reason == "env_steps" and summary.updates > last["updates"]
    limiter = restore_shard(run).limiter
    assert limiter.trained / limiter.collected == pytest.approx(8, rel=0.1)
    steps = [row["env_steps"] for row in commands.metrics("progress")]
    assert steps == sorted(steps)


def test_a_crash_loop_ends_with_the_roles_own_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(child, "DEATH_LIMIT", 2)
    config = faulty("raise", at=5) | {"evaluation": {"every": 10**9}}
    with pytest.raises(RunError, match=r"(?s)actor 0 exited .* keeps dying.*the gearbox fell out"):
        train(config, ["env.on_error=restart"], run_dir=tmp_path)
    assert capsys.readouterr().out.count("restarting it") == 1


@pytest.mark.slow
def test_a_step_that_is_slow_and_holds_up_the_heartbeat_is_no_fault(tmp_path, monkeypatch):
    # Longer than a lease, and than a stopped process is given.
    monkeypatch.setattr(child, "FROZEN_SECONDS", 0.5)
    overrides = ["actors.envs=1", "stop.env_steps=400", "evaluation.max_steps=5"]
    summary = train(faulty("native", at=200), overrides, run_dir=tmp_path)
    assert summary.seconds > 6 and summary.env_steps == 400
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["restarts"] == 0


@pytest.mark.slow
def test_a_cluster_with_keys_and_no_shared_disk_outlives_its_coordinator(commands):
    address, key = free_address(), str(commands.folder / "qtroupe.key")
    assert commands.invoke("keygen").returncode == 0
    cluster = {"coordinator": address, "key_file": key}
    config = commands.config(TEN_STEPS | {"cluster": cluster, "checkpoint": {"every": 0.3}})

    def start(role):
        return commands.fork(role, config, "--run-dir", "run" if role == "coordinator" else role)

    roles = {
        role: start(role) for role in ("coordinator", "replay", "learner", "actor", "evaluator")
    }
    before = wait_until_whole(address, 4, key)
    roles["coordinator"].kill()
    roles["replay"].terminate()
    assert roles["replay"].wait() == 130
    old = [roles["replay"].pid]
    roles |= {role: start(role) for role in ("coordinator", "replay")}
    after = wait_until_whole(address, 4, key, without=old)
    assert after["env_steps"] > before["env_steps"] and after["seconds"] > before["seconds"]
    assert after["stored_steps"] >= before["stored_steps"]
    assert [row["restarts"] for row in after["roles"]] == [1, 0, 0, 0]
    assert (
        commands.invoke("status", address, "--key-file", key, "--check", "learner").returncode == 0
    )

    roles["coordinator"].terminate()
    assert [role.wait(20) for role in roles.values()] == [130] * 5
    assert commands.read("summary.json")["final_eval_return"] == 10
    assert [path.name for path in (commands.run_dir / "checkpoints").iterdir()] == ["coordinator"]
    secret = (commands.folder / "qtroupe.key").read_bytes().split()[1]
    written = [path for path in commands.folder.glob("*/**/*") if path.is_file()]
    assert len(written) > 10 and not any(secret in path.read_bytes() for path in written)


@pytest.mark.slow
def test_two_learners_and_two_shards_restart_together(commands):
    overrides = ["learner.count=2", "replay.shards=2", "actors.count=2", "checkpoint.every=0.3"]
    process = commands.fork("train", commands.config(TEN_STEPS), *overrides, "--run-dir", "run")
    wait_until_whole(commands.run_dir, 7)
    old = commands.pids()
    os.kill(old["learner", 1], signal.SIGKILL)
    os.kill(old["replay", 1], signal.SIGKILL)
    gone = [old["learner", 0], old["learner", 1], old["replay", 1]]
    report = wait_until_whole(commands.run_dir, 7, without=gone)
    assert [row["restarts"] for row in report["roles"]] == [0, 1, 1, 1, 0, 0, 0]

    def both_collect():  # training moves on as soon as one shard has steps
        shards = status(commands.run_dir)["roles"][:2]
        return all(row["counters"]["collected_steps"] for row in shards)

    until(both_collect)
    process.terminate()
    assert process.wait(20) == 130 and commands.survivors() == []
    assert commands.read("summary.json")["error"] is None


@pytest.mark.slow
def test_learners_under_torchrun(commands, stand_ins):
    cluster = {"coordinator": free_address()}
    config = commands.config(TEN_STEPS | {"cluster": cluster, "stop": {"env_steps": 1500}})
    options = [config, "learner.count=2", "--run-dir", "run"]
    roles = [
        commands.fork(role, *options) for role in ("coordinator", "replay", "actor", "evaluator")
    ]
    meeting = f"--rdzv-endpoint={commands.folder}/store"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", meeting]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "-m", "qtroupe.launch", "learner", *options],
        cwd=commands.folder,
        env=os.environ | stand_ins | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert result.returncode == 0, result.stderr
    assert [role.wait() for role in roles] == [0] * 4
    assert commands.read("summary.json")["updates"] * 64 / 1500 == pytest.approx(8, rel=0.25)


def allocated(process):
    """Without the pages of torch's libraries, which a first evaluation maps whenever it comes."""
    memory = process.memory_info()
    return memory.rss - memory.shared


@pytest.mark.slow
def test_more_actors_than_cores_start_no_thread_pools_and_a_slow_learner_fills_no_memory(commands):
    # At this ratio the actors are over 100 times too fast for the learner.
    overrides = ["actors.count=3", "replay.ratio=2000", "env.kwargs.reports_threads=true"]
    config = commands.config(TEN_STEPS)
    process = commands.start(
        "train", config, *overrides, "--run-dir", "run", env=os.environ | {"OMP_NUM_THREADS": "64"}
    )
    wait_until_whole(commands.run_dir, 6)
    until(lambda: status(commands.run_dir)["updates"] > 100)  # so the learner has made its tape
    first = status(commands.run_dir)
    roles = [psutil.Process(pid) for pid in commands.pids().values()]
    before = list(map(allocated, roles))
    until(lambda: status(commands.run_dir)["updates"] > first["updates"] + 600)
    report = status(commands.run_dir)
    growth = [allocated(role) - size for role, size in zip(roles, before, strict=True)]
    assert max(growth) < 5e6
    assert report["bottleneck"] == "learner" and report["env_steps"] < 1000
    process.terminate()
    process.wait()
    for actor in range(3):
        assert "torch threads: 1\n" in (commands.run_dir / f"logs/actor-{actor}.log").read_text()
