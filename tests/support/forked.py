"""Commands that start as forks of the tests' fork server, and so import nothing anew."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from qtroupe.launch.forks import open_forks
from qtroupe.processes.child import Job
from qtroupe.processes.private_files import private


class Forked:
    """A `qtroupe` command, with as much of `subprocess.Popen` as tests need.

    Its roles and probes come from the same servers, so they are not its descendants.
    """

    def __init__(self, arguments, folder):
        self.args = arguments
        (output, its_output), (errors, its_errors) = os.pipe(), os.pipe()
        self.stdout, self.stderr = open(output), open(errors)  # noqa: SIM115, PTH123
        with open_forks() as forks:
            files = [its_output, its_errors, *(one.fileno() for one in forks._requests)]
            job = Job("command", f"{__name__}:main", files, arguments, directory=str(folder))
            self._process = forks.start(job, heavy=True)
        os.close(its_output)
        os.close(its_errors)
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
    if stream.closed:
        return ""
    with stream:
        return stream.read()


def main(output, errors, light, heavy, *arguments):
    from qtroupe.cli.main import main as command

    sys.argv += arguments
    for ours, standard in ((output, 1), (errors, 2)):
        os.dup2(ours, standard)
        os.close(ours)
    sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
    with open_forks(start=False) as forks:
        forks._requests = [private(socket.socket(fileno=one)) for one in (light, heavy)]
        command()
