"""`qtroupe slurm`: the job that it writes, and that job's life on a real Slurm."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support.commands import alive, restore_shard, until
from support.slurm_cluster import running_slurm, why_no_slurm
from support.small_runs import TEN_STEPS, TINY, summaries

from qtroupe.agents.loading import complete_config
from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import probe_env
from qtroupe.launch import ConfigError, RunError
from qtroupe.launch.slurm import commands as slurm_commands
from qtroupe.launch.slurm import job as slurm_job
from qtroupe.launch.slurm.commands import check_not_queued
from qtroupe.launch.slurm.job import JobFiles, Restarter
from qtroupe.launch.slurm.layout import (
    count_slots,
    deal_tasks,
    job_tasks,
    learner_cpus,
    parse_slots,
)
from qtroupe.launch.slurm.submit import submit, submit_array
from qtroupe.launch.sweep import plan_sweep
from qtroupe.processes.interrupts import Interrupts
from qtroupe.protocol.keys import own_key_file

QTROUPE = (sys.executable, "-P", "-m", "qtroupe.launch")
AWKWARD = """it's "%j" $HOME `id` \\ #1"""

# A user's defaults, and what a surrounding `srun --pty bash` leaves in the environment.
MISLEADING = [
    *("SBATCH_JOB_NAME=other", "SBATCH_NO_REQUEUE=1", "SBATCH_EXPORT=NONE", "SBATCH_WAIT=1"),
    *("SBATCH_ARRAY_INX=0-1", "SBATCH_SIGNAL=KILL@9", "SQUEUE_PARTITION=urgent"),
    *("SLURM_JOB_ID=999", "SLURM_CPUS_PER_TASK=64", "SLURM_CPU_BIND=mask_cpu:0xF000"),
    *("SLURM_MEM_PER_CPU=9999", "SLURM_MEM_PER_NODE=9999", "SLURM_GPUS_PER_NODE=1"),
]


def assignments(variables):
    return [f"{name}={value}" for name, value in variables.items()]


def flaky(folder, *programs):
    """A folder of Slurm's programs that time out at every other call."""
    (folder := folder / "bin").mkdir()
    for name in programs:
        (folder / name).write_text(
            f'#!/bin/sh\nrmdir "$0.failed" 2>/dev/null && PATH=${{PATH#*:}} exec {name} "$@"\n'
            'mkdir "$0.failed"; echo "Socket timed out on send/recv operation" >&2; exit 1\n'
        )
        (folder / name).chmod(0o755)
    return folder


def test_a_job_with_a_gpu_gets_the_defaults_for_one(commands, monkeypatch):
    monkeypatch.chdir(commands.folder)
    task = {"env": {"id": "known_envs:Noise-v0", "kwargs": {"space": "pixels"}}}
    submit(task, [], commands.run_dir, ["--gpus-per-node=1"], 90, True)
    config = load_config(JobFiles(commands.run_dir).config)
    assert (config.agent.network.conv, config.learner.device) == ("wide", "auto")


def test_a_dry_run_writes_the_job_and_no_key(commands, monkeypatch):
    monkeypatch.chdir(commands.folder)
    files = JobFiles(commands.run_dir)
    overrides = ["actors.count=5", "replay.shards=2", "cluster.port=9"]
    submit("cartpole", overrides, commands.run_dir, ["--time=1:00:00", "--exclusive"], 90, True)
    lines = files.script.read_text().splitlines()
    for option in ("ntasks=9", "time=1:00:00", "exclusive", "signal=B:USR1@90", "requeue"):
        assert f"#SBATCH --{option}" in lines
    assert " -m qtroupe.launch.slurm_job batch " in lines[-1]  # as in every release
    asked = load_config("cartpole", overrides[:2])
    assert load_config(files.config) == complete_config(asked, probe_env(asked.env, 0))
    assert sorted(commands.run_dir.rglob("*")) == [files.folder, files.config, files.script]

    (files.folder / "qtroupe.key").write_text("as earlier releases left it")
    submit("cartpole", [], commands.run_dir, [], 90, True)
    assert not list(commands.run_dir.rglob("*.key")) and "--ntasks=4" in files.script.read_text()


def test_learners_are_spread_over_nodes_only_in_an_insecure_job(tmp_path):
    two = ["learner.count=2"]
    with pytest.raises(ConfigError, match=r"cluster\.insecure=true"):
        submit("cartpole", two, tmp_path, ["--nodes=12"], 90, True)
    submit("cartpole", [*two, "cluster.insecure=true"], tmp_path, ["--nodes=2"], 90, True)
    config = load_config(JobFiles(tmp_path).config)
    assert config.cluster.insecure
    nodes = deal_tasks(job_tasks(config, False), [2, 3], 1, learners_apart=False)
    assert [sum(task.role == "learner" for task in node) for node in nodes] == [0, 2]


@pytest.mark.parametrize(
    ("overrides", "option", "message"),
    [
        (["learner.rl=1"], "--time=5", "unknown key"),
        (["start.weights=nowhere"], "--time=5", "start.weights"),
        (["env.id=Nowhere-v0"], "--time=5", "Nowhere"),
        ([], "--job-name=a\necho b", "on one line"),
        ([], "-N2", "long options"),
        ([], "--ntasks=2", "--ntasks"),
        ([], "--arr=1-3", "--arr"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, overrides, option, message):
    with pytest.raises(ConfigError, match=message):
        submit("cartpole", overrides, tmp_path / "run", [option], 120, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ending", "starts"),
    [("exit 0", 1), ("exit 1", 5), ("kill -KILL $$", 5), ("kill -STOP $$", 5)],
)
def test_restarts_are_bounded(tmp_path, monkeypatch, ending, starts):
    monkeypatch.setattr(slurm_job, "_FIRST_BACK_OFF", 0)
    monkeypatch.setattr(slurm_job, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr("qtroupe.processes.child.FROZEN_SECONDS", 0.05)
    restarter, command = Restarter(), ["sh", "-c", f'echo >>"$0"; {ending}', tmp_path / "starts"]
    with pytest.raises(RunError, match="keeps dying") if starts > 1 else contextlib.nullcontext():
        assert restarter.run("role", lambda: restarter.run_role(command), lambda one: one == 0) == 0
    assert (tmp_path / "starts").read_text() == "\n" * starts


@pytest.fixture(scope="module")
def slurm():
    if reason := why_no_slurm():
        pytest.skip(reason)
    with running_slurm() as slurm:
        yield slurm


class Job:
    def __init__(self, slurm, commands, *arguments, variables=()):
        self._slurm, self._files = slurm, JobFiles(commands.run_dir)
        command = ["env", *variables, *QTROUPE, "slurm", *arguments, "--run-dir", commands.run_dir]
        result = slurm.run(*command, cwd=commands.folder)
        assert result.returncode == 0, result.stderr
        self.id = self._files.job_id.read_text().strip()

    def log(self):
        return self._files.log.read_text() if self._files.log.exists() else ""

    def wait(self):
        """Until it has no nodes. Returns its state and how often it was requeued."""
        until(lambda: self._slurm.field(self.id, "State") not in ("RUNNING", "COMPLETING"))
        print(self.log())
        return self._slurm.field(self.id, "State"), int(self._slurm.field(self.id, "RestartCnt"))

    def hurry(self):
        """Slurm holds a requeued job for two minutes, and refuses it within the same second."""
        time.sleep(1.1)
        self._slurm.run("scontrol", "update", f"JobId={self.id}", "StartTime=now")
        until(lambda: self._slurm.field(self.id, "State") == "RUNNING")


@pytest.mark.slow
def test_a_job_outlives_a_kill_a_preemption_and_its_time_limit(slurm, commands, stand_ins):
    commands.run_dir = commands.folder / f"{AWKWARD}\n#SBATCH --hold"
    files = JobFiles(commands.run_dir)
    programs = flaky(commands.folder, "squeue", "scontrol", "scancel")
    forking = assignments(stand_ins)
    variables = [*MISLEADING, *forking, f"PATH={programs}:{os.environ['PATH']}"]
    options = ["--nodes=2", f"--job-name={AWKWARD}"]
    job = Job(slurm, commands, commands.config(TEN_STEPS), *options, variables=variables)
    assert slurm.field(job.id, "Name") == AWKWARD
    commands.wait_for_updates()
    check = [*QTROUPE, "status", commands.run_dir, "--check", "learner"]
    assert slurm.run("env", *forking, *check).returncode == 0

    # No periodic save is due yet, so whatever is stored was saved at the pre-emption.
    slurm.run("sbatch", "--partition=urgent", "--ntasks=8", "--wrap=true")
    assert job.wait() == ("PENDING", 1)
    first = commands.read("summary.json")
    assert first["stop_reason"] == "interrupted" and first["updates"] > 0
    saved_steps = restore_shard(commands.run_dir).table.steps
    assert load_config(files.config).replay.warmup <= saved_steps <= first["env_steps"]
    with pytest.raises(AssertionError, match=f"job {job.id}, which is still in the queue"):
        Job(slurm, commands, "config.yaml", variables=forking)

    job.hurry()
    until(lambda: commands.metrics("progress")[-1]["updates"] > first["updates"])
    killed = commands.pids()["evaluator", 0]
    os.kill(killed, signal.SIGKILL)
    until(lambda: "evaluator 0 was killed (Killed); restarting it" in job.log())
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)  # as Slurm does near the limit
    assert job.wait() == ("PENDING", 2)
    second = commands.read("summary.json")
    assert second["updates"] > first["updates"]

    budget = second["env_steps"] + 1000
    stop = {"stop": {"env_steps": budget}}
    files.config.write_text(json.dumps(TEN_STEPS | stop))
    job.hurry()
    assert job.wait() == ("COMPLETED", 2)
    last = commands.read("summary.json")
    assert (last["stop_reason"], last["eval_return"]) == ("env_steps", 10)
    assert budget <= last["env_steps"] < budget + 4 and last["updates"] > second["updates"]
    for counter in ("env_steps", "updates", "seconds"):
        curve = [row[counter] for row in commands.metrics("progress")]
        assert curve == sorted(curve)
    assert commands.survivors() == []
    secret = own_key_file().read_bytes().split()[1]
    stored = [path for path in commands.run_dir.rglob("*") if path.is_file()]
    assert [path for path in stored if secret in path.read_bytes()] == []


@pytest.mark.slow
def test_a_job_outlives_its_srun_and_is_saved_and_not_requeued_when_cancelled(slurm, commands):
    """With no stand-ins: every role is a new interpreter below Slurm's own processes."""
    # The actor's worker gets a task that only reserves its CPU.
    config = commands.config(TEN_STEPS)
    job = Job(slurm, commands, config, "learner.count=2", "actors.workers=1", "--nodes=1")
    commands.wait_for_updates()
    assert "listening on tcp://127.0.0.1:" in job.log() and slurm.field(job.id, "NumTasks") == "6"
    old = commands.pids()
    # With its helper, which would otherwise end the tasks.
    sruns = [one for one in slurm.processes() if one.name() == "srun"]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for srun in sruns:
            srun.send_signal(number)
    until(lambda: job.log().count("learner 0 joined the run") == 2, 180)
    assert [role for role, pid in old.items() if alive(pid)] == [("coordinator", 0)]
    assert "starts afresh" not in job.log() and "fills anew" not in job.log()

    before = commands.metrics("progress")[-1]["updates"]
    until(lambda: commands.metrics("progress")[-1]["updates"] > before)
    processes = [
        one for one in slurm.processes() if one.name().startswith(("python", "qtroupe", "srun"))
    ]
    slurm.run("scancel", job.id)
    assert job.wait() == ("CANCELLED", 0) and "CANCELLED AT" in job.log()
    summary = commands.read("summary.json")
    assert (summary["stop_reason"], summary["error"]) == ("interrupted", None)
    until(lambda: not any(alive(one.pid) for one in processes), 20)
    assert not list(commands.run_dir.rglob("learners"))


def test_in_a_slurm_job_a_second_sigterm_does_not_give_up_saving(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(time, "monotonic", iter([0, 60]).__next__)
    try:
        with Interrupts() as interrupts:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        pytest.fail("it gave up")
    finally:
        monkeypatch.undo()
    assert interrupts.caught


def test_a_slow_scancel_does_not_outlive_its_caller(tmp_path):
    (tmp_path / "scancel").write_text("#!/bin/sh\necho $$ >pid.new; mv pid.new pid; exec sleep 60")
    (tmp_path / "scancel").chmod(0o755)
    script = (
        "import os, threading, time; from qtroupe.launch.slurm.commands import ask\n"
        "threading.Thread(target=ask, args=[['scancel', '7']], daemon=True).start()\n"
        "while not os.path.exists('pid'): time.sleep(0.01)"
    )
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, timeout=60)
    pid = int((tmp_path / "pid").read_text())
    until(lambda: not alive(pid), seconds=5)


def test_a_controller_that_never_answers_is_not_taken_for_an_empty_queue(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho Socket timed out >&2; exit 1")
    (tmp_path / "squeue").chmod(0o755)
    (tmp_path / "job-id").write_text("7")
    monkeypatch.setenv("PATH", str(tmp_path))
    clock = SimpleNamespace(monotonic=itertools.count(step=9).__next__, sleep=lambda _: None)
    monkeypatch.setattr(slurm_commands, "time", clock)
    with pytest.raises(RunError, match="Socket timed out"):
        check_not_queued(tmp_path / "job-id", tmp_path)


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ([], 4),
        (["--gpus-per-node=1"], 7),
        (["--gres=gpu:a100:1", "--cpus-per-task=2"], 5),
        (["--gpus=1", "--cpus-per-task=8"], 4),
    ],
)
def test_a_learner_with_a_gpu_reserves_cpus_for_its_decoding(options, tasks):
    assert count_slots(load_config("cartpole"), options) == tasks


def test_the_roles_that_use_gpus_are_spread_over_the_nodes():
    settings = {"actors": {"count": 3, "inference": "remote"}, "learner.count": 2}
    tasks = job_tasks(load_config("cartpole", settings), gpu_learner=True)
    nodes = deal_tasks(tasks, parse_slots("6(x2),2"), 1)
    assert sorted(task for node in nodes for task in node) == sorted(tasks)
    assert [node[0].role for node in nodes] == ["learner", "learner", "inference"]
    assert [learner_cpus(node, 6) for node in nodes[:2]] == [4, 4]


def test_a_large_sweep_is_split_into_arrays_that_slurm_allows(tmp_path, capsys):
    trials = plan_sweep("cartpole", [], [], 1003, tmp_path)
    submit_array(trials, True, None, [], dry_run=True)
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()[1:]]
    arrays = [(word, one[-1]) for one in commands for word in one if word.startswith("--array")]
    assert arrays == [("--array=0-1000", "0"), ("--array=0-1", "1001")]


@pytest.mark.slow
def test_a_sweep_runs_as_a_job_array(slurm, commands, stand_ins):
    home = commands.folder / AWKWARD
    arguments = [commands.config(TINY), "--seeds=3", "--inline", "--slurm", "--sweep-dir", home]
    arguments += ["--sbatch=--time=5"]
    variables = [*MISLEADING, *assignments(stand_ins)]
    result = slurm.run("env", *variables, *QTROUPE, "sweep", *arguments, cwd=commands.folder)
    assert result.returncode == 0, result.stderr
    until(lambda: not slurm.run("squeue", "-h", "--name=qtroupe-sweep").stdout)
    reasons = {name: one["stop_reason"] for name, one in summaries(home).items()}
    assert reasons == {f"seed={seed}": "env_steps" for seed in range(3)}  # in two arrays
