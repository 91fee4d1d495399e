"""A private Docker engine, in network, mount and PID namespaces of its own.

It has no route out, and shares no socket, image or firewall rule with an engine of the host's.
All of its processes and mounts end with the benchmark, even if that is killed.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

_UNPACKED = ("docker.io", "containerd", "runc", "tini")  # installing them would start a service
_COMPOSE = "docker-compose=2.29"
_NEEDED = {
    "apt-get": "Debian 12",
    "debootstrap": "`apt-get install debootstrap`",
    "ip": "`apt-get install iproute2`",
    "iptables": "`apt-get install iptables`",
    "micromamba": "micromamba, to get Docker Compose from conda-forge",
}
# As PID 1 of its namespace, tini reaps what dockerd leaves, and takes all along when it ends.
_START = """
mount -t tmpfs tmpfs /run && ip link set lo up || exit
containerd --config containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
exec dockerd --config-file daemon.json
"""
_CONTAINERD = """
version = 2
root = {root}
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""
_START_SECONDS = 120
_COMMAND_SECONDS = 1800  # a build of all extras, on a busy machine


class CommandError(Exception):
    """A command against the engine failed, or took too long."""


def check_requirements() -> None:
    if sys.platform != "linux" or os.geteuid():
        raise SystemExit("this benchmark starts a Docker engine, so it needs Linux and root")
    if missing := [remedy for tool, remedy in _NEEDED.items() if not shutil.which(tool)]:
        raise SystemExit(f"this benchmark needs {'; '.join(missing)}")


def fetch_programs(cache: Path) -> Path:
    """Unpacks Debian's engine and conda-forge's Compose into a folder of `cache`, once."""
    programs = cache / "programs"
    if programs.exists():
        return programs
    with tempfile.TemporaryDirectory(dir=cache) as draft:
        unpacked, conda = Path(draft, "programs"), Path(draft, "conda")
        download = ["apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", *_UNPACKED]
        subprocess.run(download, cwd=draft, check=True, stdout=sys.stderr)
        for package in Path(draft).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, unpacked], check=True)
        create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--prefix", conda]
        channel = ["--root-prefix", draft, "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *channel, _COMPOSE], check=True, stdout=sys.stderr)
        shutil.copy(conda / "bin/docker-compose", unpacked / "usr/bin")
        return unpacked.rename(programs)


class Engine:
    """A dockerd with its images and volumes in `cache`, and its socket and log in `folder`."""

    def __init__(self, cache: Path, folder: Path) -> None:
        programs = fetch_programs(cache)
        self._cache, self._folder, self._cgroup = cache, folder, folder.name
        self._env = {
            "PATH": f"{programs}/usr/bin:{programs}/usr/sbin:{os.environ['PATH']}",
            "HOME": str(folder),
            "DOCKER_HOST": f"unix://{folder}/docker.sock",
        }
        plugins = folder / ".docker/cli-plugins"
        plugins.mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(programs / "usr/bin/docker-compose")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._write_settings()
        tied = ["setpriv", "--pdeathsig", "KILL"]
        apart = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        with (self._folder / "engine.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*tied, *apart, "tini", "--", "sh", "-c", _START],
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_up()
            yield
        finally:
            self._process.kill()
            self._process.wait()
            self._remove_cgroups()

    def join_network(self) -> None:
        """Moves the calling thread, and all that it starts from now on, to the engine's network."""
        with Path(f"/proc/{self._process.pid}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "could not join the engine's network")

    def run(self, *arguments: object, env: Mapping[str, str] | None = None) -> str:
        """Runs a Docker client against this engine, and returns its output."""
        words = list(map(str, arguments))
        try:
            done = subprocess.run(
                words,
                env=self._env | dict(env or {}),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_COMMAND_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise CommandError(str(error)) from None
        if done.returncode:
            output = f"{done.stdout[-1500:]}{done.stderr[-1500:]}".strip()
            raise CommandError(f"`{' '.join(words)}` exited with {done.returncode}: {output}")
        return done.stdout

    def _write_settings(self) -> None:
        settings = {
            "hosts": [self._env["DOCKER_HOST"]],
            "data-root": str(self._cache / "docker"),
            "exec-root": "/run/docker",  # this /run is the engine's own
            "containerd": "/run/containerd/containerd.sock",
            "pidfile": str(self._folder / "docker.pid"),
            "deprecated-key-path": str(self._folder / "key.json"),  # or it writes to /etc/docker
            "dns": ["127.0.0.1"],  # for the name of a container that is down
            "builder": {"gc": {"enabled": True, "defaultKeepStorage": "5GB"}},
            "cgroup-parent": f"/{self._cgroup}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
        }
        (self._folder / "daemon.json").write_text(json.dumps(settings))
        root = json.dumps(str(self._folder / "containerd"))
        (self._folder / "containerd.toml").write_text(_CONTAINERD.format(root=root))

    def _wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(CommandError):
                self.run("docker", "version")
                return
            time.sleep(0.2)
        log = (self._folder / "engine.log").read_text()
        raise SystemExit(f"the engine did not start:\n{log[-2000:]}")

    def _remove_cgroups(self) -> None:
        """They belong to no namespace, and can go only once their processes have."""
        mount, deadline = Path("/sys/fs/cgroup"), time.monotonic() + _START_SECONDS
        while tops := [*mount.glob(self._cgroup), *mount.glob(f"*/{self._cgroup}")]:
            try:
                for group, _, _ in os.walk(tops[0], topdown=False):
                    Path(group).rmdir()
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
