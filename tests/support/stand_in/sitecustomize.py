"""Turns `python -m qtroupe.launch` into a stand-in for a fork: see `support.stand_ins`."""

import contextlib
import json
import os
import signal
import socket
import sys


def stand_in(arguments):
    link = socket.socket(socket.AF_UNIX)
    link.connect(os.environ["TEST_STAND_INS"])
    socket.send_fds(link, [b" "], [0, 1, 2])
    link.sendall(json.dumps([os.getpid(), arguments, os.getcwd(), dict(os.environ)]).encode())  # noqa: PTH109
    link.sendall(b"\n")
    answers = link.makefile()
    pid = int(answers.readline())

    def pass_on(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], pass_on)
    if (status := int(answers.readline())) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if "qtroupe.launch" in sys.orig_argv[:5]:
    stand_in(sys.orig_argv[sys.orig_argv.index("qtroupe.launch") + 1 :])
