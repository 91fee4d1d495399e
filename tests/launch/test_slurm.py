"""`qtroupe slurm`: the job that it writes, and that job's life on a real Slurm."""

import json
import os
import signal
import stat
import sys
import time

import pytest
from commands import restore_shard, until
from slurm_cluster import running_slurm, why_no_slurm
from test_launch import TEN_STEPS
from test_sweep import TINY, summaries

from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, slurm_job
from qtroupe.launch.slurm import submit
from qtroupe.launch.slurm_job import JobFiles, RoleRestarter, task_roles

QTROUPE = (sys.executable, "-P", "-m", "qtroupe.launch")
AWKWARD = """it's "%j" $HOME `id` \\ #1"""


def test_a_dry_run_writes_the_job_and_keeps_its_keys(commands, monkeypatch):
    monkeypatch.chdir(commands.folder)
    files = JobFiles(commands.run_dir)
    overrides = ["actors.count=5", "replay.shards=2", "cluster.port=9"]
    submit("cartpole", overrides, commands.run_dir, ["--time=1:00:00", "--exclusive"], 90, True)
    lines = files.script.read_text().splitlines()
    for option in ("ntasks=9", "time=1:00:00", "exclusive", "signal=B:USR1@90", "requeue"):
        assert f"#SBATCH --{option}" in lines
    assert load_config(files.config) == load_config("cartpole", overrides[:2])
    assert stat.S_IMODE(files.keys.stat().st_mode) == 0o600

    keys = files.keys.read_text()
    submit("cartpole", [], commands.run_dir, [], 90, True)
    assert files.keys.read_text() == keys and "--ntasks=4" in files.script.read_text()


@pytest.mark.parametrize(
    ("overrides", "option", "message"),
    [
        (["learner.rl=1"], "--time=5", "unknown key"),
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
    ("ending", "starts", "status"),
    [("exit 0", 1, 0), ("exit 1", 5, 1), ("kill -KILL $$", 5, 1), ("kill -STOP $$", 5, 1)],
)
def test_restarts_are_bounded(tmp_path, monkeypatch, ending, starts, status):
    monkeypatch.setattr(slurm_job, "_FIRST_BACK_OFF", 0)
    monkeypatch.setattr(slurm_job, "_POLL_SECONDS", 0.001)
    restarter = RoleRestarter(
        "role", ["sh", "-c", f'echo >>"$0"; {ending}', str(tmp_path / "starts")]
    )
    assert restarter.run(lambda status: status == 0) == status
    assert (tmp_path / "starts").read_text() == "\n" * starts


@pytest.fixture(scope="module")
def slurm():
    if reason := why_no_slurm():
        pytest.skip(reason)
    with running_slurm() as slurm:
        yield slurm


class Job:
    def __init__(self, slurm, commands, *arguments):
        self._slurm, self._files = slurm, JobFiles(commands.run_dir)
        result = slurm.run(
            *QTROUPE, "slurm", *arguments, "--run-dir", commands.run_dir, cwd=commands.folder
        )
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


def test_a_job_outlives_a_kill_a_preemption_and_its_time_limit(slurm, commands):
    commands.run_dir = commands.folder / f"{AWKWARD}\n#SBATCH --hold"
    files = JobFiles(commands.run_dir)
    job = Job(slurm, commands, commands.config(TEN_STEPS), "--nodes=2", f"--job-name={AWKWARD}")
    assert slurm.field(job.id, "Name") == AWKWARD
    commands.wait_for_updates()

    # No periodic save is due yet, so whatever is stored was saved at the pre-emption.
    slurm.run("sbatch", "--partition=urgent", "--ntasks=6", "--wrap=true")
    assert job.wait() == ("PENDING", 1)
    first = commands.read("summary.json")
    assert first["stop_reason"] == "interrupted" and first["updates"] > 0
    assert restore_shard(commands.run_dir) is not None
    with pytest.raises(AssertionError, match=f"job {job.id}, which is still in the queue"):
        Job(slurm, commands, "config.yaml")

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
    secret = files.keys.read_bytes().split()[1]
    stored = [path for path in commands.run_dir.rglob("*") if path.is_file()]
    assert [path for path in stored if secret in path.read_bytes()] == [files.keys]


def test_a_cancelled_job_is_not_requeued(slurm, commands):
    job = Job(slurm, commands, commands.config(TEN_STEPS), "--nodes=1")
    until(lambda: "joined the run" in job.log())
    assert "listening on tcp://127.0.0.1:" in job.log()
    slurm.run("scancel", job.id)
    assert job.wait() == ("CANCELLED", 0) and "CANCELLED AT" in job.log()
    assert commands.read("summary.json")["stop_reason"] == "interrupted"


def test_inference_servers_get_tasks_right_after_the_learners():
    config = load_config(
        "cartpole", {"actors": {"count": 2, "inference": "remote"}, "inference.count": 2}
    )
    assert task_roles(config)[:4] == [
        ("learner", 0),
        ("inference", 0),
        ("inference", 1),
        ("replay", 0),
    ]
    assert len(task_roles(config)) == 7


def test_a_sweep_runs_as_a_job_array(slurm, commands):
    home = commands.folder / AWKWARD
    arguments = [commands.config(TINY), "--seeds=2", "--inline", "--slurm", "--sweep-dir", home]
    result = slurm.run(*QTROUPE, "sweep", *arguments, "--sbatch=--time=5", cwd=commands.folder)
    assert result.returncode == 0, result.stderr
    until(lambda: not slurm.run("squeue", "-h", "--name=qtroupe-sweep").stdout)
    reasons = {name: one["stop_reason"] for name, one in summaries(home).items()}
    assert reasons == {"seed=0": "env_steps", "seed=1": "env_steps"}
