"""A real Slurm of two nodes on this machine, in a network namespace of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from support.commands import until

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={home}/munge.socket
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MaxArraySize=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=6
NodeName=two NodeHostname={host} NodeAddr=127.0.0.2 Port=7002 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2 PreemptMode=OFF
"""


def why_no_slurm():
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        return f"needs {', '.join(missing)}"
    if os.geteuid():
        return "Slurm's daemons need root"
    if subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        return "cannot make a network namespace"
    return None


class Slurm:
    def __init__(self, home):
        self._home, self._daemons = home, []
        self._env = os.environ | {"SLURM_CONF": str(home / "slurm.conf")}

    def start(self):
        home = self._home
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, host=socket.gethostname()))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        names = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = ["munged", "-F", "-f", *(f"--{k}={home}/munge.{v}" for k, v in names.items())]
        network = 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"'
        self._daemon("unshare", "-n", "sh", "-c", network, "sh", *munged)
        until((home / "munge.socket").exists, 20)
        self._daemon(*self._inside(), "slurmctld", "-D")
        for node in ("one", "two"):
            self._daemon(*self._inside(), "slurmd", "-D", "-N", node)
        until(lambda: self.run("sinfo", "-hNp", "main", "-o%t").stdout.split() == ["idle"] * 2, 30)

    def run(self, *command, cwd=None):
        command = [*self._inside(), *map(str, command)]
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(command, env=self._env, cwd=cwd or self._home, **options)

    def field(self, job, name):
        return self.run("squeue", "-h", "--states=all", "-j", job, f"-O{name}:200").stdout.strip()

    def processes(self):
        """Job steps detach themselves, so they are found by our config in their environment."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLURM_CONF") == self._env["SLURM_CONF"]:
                    yield process

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def _inside(self):
        return ["nsenter", f"--net=/proc/{self._daemons[0].pid}/ns/net"]

    def _daemon(self, *command):
        with (self._home / "daemons.log").open("ab") as log:
            self._daemons.append(subprocess.Popen(command, env=self._env, stdout=log, stderr=log))


@contextlib.contextmanager
def running_slurm():
    # Not under `tmp_path`, which can be too long for a socket.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        contextlib.closing(Slurm(Path(home))) as slurm,
    ):
        try:
            slurm.start()
            yield slurm
        finally:
            print((Path(home) / "daemons.log").read_text()[-4000:])  # shown if the test fails
