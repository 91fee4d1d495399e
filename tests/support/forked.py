"""Commands that start as forks of the tests' fork server, and so import nothing anew."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from qtroupe.launch.forks import open_forks
from qtroupe.processes.child import Child, Job
from qtroupe.processes.private_files import private

NETWORK = "TEST_NETWORK"  # a variable that names the network namespace which a command joins
_CONSTANTS = "TEST_CONSTANTS"
_OUR_NETWORK = "/proc/self/ns/net"


class Forked:
    """A `qtroupe` command, or `-c` and a script, with as much of `subprocess.Popen` as tests need.

    Its roles and probes come from the same servers, so they are not its descendants. It leads a
    process group. `streams` may give descriptors for `stdin`, `stdout` and `stderr`, `variables`
    are laid over ours, and only a `heavy` one starts with torch imported. `constants` replaces
    values in its own modules, by their dotted names.
    """

    def __init__(self, arguments, folder, heavy=True, variables=None, constants=None, **streams):
        self.args, self.stdout, self.stderr = arguments, None, None
        with contextlib.ExitStack() as theirs:
            streams.setdefault("stdin", theirs.enter_context(open(os.devnull)).fileno())  # noqa: PTH123
            for name in {"stdout", "stderr"} - streams.keys():
                ours, streams[name] = os.pipe()
                theirs.callback(os.close, streams[name])
                setattr(self, name, open(ours))  # noqa: SIM115, PTH123
            files = [streams[name] for name in ("stdin", "stdout", "stderr")]
            variables = {_CONSTANTS: json.dumps(constants or {})} | (variables or {})
            job = Job("command", "", files, arguments, variables, str(folder))
            self._process = _fork(job, heavy)
        self.pid, self.poll = self._process.pid, self._process.poll

    @property
    def returncode(self):
        return self.poll()

    def wait(self, timeout=200):
        if self._process.wait(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        self._process.signal(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=200):
        with ThreadPoolExecutor(2) as threads:
            texts = threads.map(_read_all, (self.stdout, self.stderr))
            try:
                self.wait(timeout)
            finally:
                self._process.end()
            return tuple(texts)


def _read_all(stream):
    if stream is None or stream.closed:
        return ""
    with stream:
        return stream.read()


def _fork(job, heavy):
    """Starts `main` with the job's three streams and its arguments."""
    with open_forks() as forks:
        files = [*job.files, *(one.fileno() for one in forks._requests)]
        return forks.start(job._replace(function=f"{__name__}:main", files=files), heavy)


def _fork_if_inline(job):
    """Starts a sweep's run. An inline one would spend most of its life importing torch."""
    if "--inline" not in job.arguments:
        return Child(job)
    arguments = job.arguments[job.arguments.index("carry-on") :]
    return _fork(job._replace(files=[0, *job.files], arguments=arguments), heavy=True)


def main(stdin, stdout, stderr, light, heavy, *arguments):
    from qtroupe.cli.main import main as command

    for standard, ours in enumerate((stdin, stdout, stderr)):
        os.dup2(ours, standard)
        os.close(ours)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
    if (network := os.environ.pop(NETWORK, None)) and not Path(network).samefile(_OUR_NETWORK):
        with Path(network).open() as namespace:
            assert not ctypes.CDLL(None).setns(namespace.fileno(), 0)
    for name, value in json.loads(os.environ.pop(_CONSTANTS, "{}")).items():
        mock.patch(name, value).start()
    with open_forks(start=False) as forks:
        forks._requests = [private(socket.socket(fileno=one)) for one in (light, heavy)]
        if arguments[0] == "-c":
            sys.path.insert(0, "")
            exec(arguments[1], vars(sys.modules["__main__"]))
            return
        if arguments[0] == "sweep":
            mock.patch("qtroupe.launch.sweep.local.Child", _fork_if_inline).start()
        sys.argv += arguments
        command()
