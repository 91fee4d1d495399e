"""Forks for the `qtroupe` commands that another program starts, such as Slurm or torchrun.

Such a command's interpreter imports nothing, and becomes a stand-in. It hands its arguments,
variables, streams and network to a fork, passes signals on, and exits as the fork does. If the
stand-in is killed, so is the fork.
"""

import contextlib
import contextvars
import json
import os
import select
import socket
import socketserver
import sys
import tempfile
import threading
from pathlib import Path

from support.forked import NETWORK, Forked

SITE = Path(__file__).with_name("stand_in")
_LOOK_SECONDS = 0.05


@contextlib.contextmanager
def serving_stand_ins():
    """Gives the variables under which commands become stand-ins."""
    with_shared_forks, closing = contextvars.copy_context(), threading.Event()

    def serve(link, *_):
        with_shared_forks.copy().run(_fork_for, link, closing)

    # Not under `tmp_path`, which can be too long for a socket.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        socketserver.ThreadingUnixStreamServer(address := f"{home}/socket", serve) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[_LOOK_SECONDS]).start()
        try:
            path = f"{SITE}{os.pathsep}{os.environ['PYTHONPATH']}"
            yield {"TEST_STAND_INS": address, "PYTHONPATH": path}
        finally:
            closing.set()
            server.shutdown()


def _fork_for(link, closing):
    _, files, _, _ = socket.recv_fds(link, 1, 3)
    with link.makefile() as lines:
        pid, command, arguments, folder, variables = json.loads(lines.readline())
    if sys.platform == "linux":
        variables[NETWORK] = f"/proc/{pid}/ns/net"
    streams = dict(zip(("stdin", "stdout", "stderr"), files, strict=True))
    fork = Forked(arguments, folder, True, variables, {"sys.orig_argv": command}, **streams)
    for file in files:
        os.close(file)
    try:
        link.sendall(b"%d\n" % fork.pid)
        while not (closing.is_set() or select.select([link], [], [], _LOOK_SECONDS)[0]):
            if fork.poll() is not None:
                link.sendall(b"%d\n" % fork.returncode)
                break
    finally:
        fork.kill()
        fork.communicate()
