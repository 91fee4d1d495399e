"""Turns a `qtroupe` command into a stand-in for a fork: see `support.stand_ins`."""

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
    request = [os.getpid(), sys.orig_argv, arguments, os.getcwd(), dict(os.environ)]  # noqa: PTH109
    link.sendall(json.dumps(request).encode() + b"\n")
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


for place, word in enumerate(sys.orig_argv[1:5], 1):
    if word == "qtroupe.launch" or word.endswith("/bin/qtroupe"):
        stand_in(sys.orig_argv[place + 1 :])
