"""A fork server's own process: it imports the libraries once, and then forks a spare on request.

It starts no thread, makes no CUDA context and imports no user's module, so a fork of it is sound.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import weakref

from .handles import CHANGES, REPORT
from .spares import do_job
from .user_code import take_arguments

READY, SAME_GROUP, OWN_GROUP = b"r", b"s", b"o"
_MODULES = {
    "light": (
        "cli.main",
        "launch.role_process",
        "tracking.resumption",
        "replay.role",
        "actors.role",
        "launch.preflight.preflight",
        "envs.pool.worker",
    ),
    "torch": (
        "launch.preflight.trial",
        "agents.algorithms.q_learning",
        "learner.role",
        "launch.demonstration_table",
    ),
}


def main() -> None:
    """Serves until its requests end. The arguments: what it is, their socket, and a lifeline."""
    _, kind, descriptor, *_ = take_arguments()
    requests = socket.socket(fileno=int(descriptor))
    _import(_MODULES[kind])
    changes, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    reports: dict[int, socket.socket] = {}
    _send(requests, READY)
    while True:
        if changes in select.select([requests, changes], [], [])[0]:
            changes.recv(4096)
            _report_changes(reports)
            continue
        try:
            group, files, _, _ = socket.recv_fds(requests, 1, 2)
        except ConnectionError:
            return
        if not group:
            return
        link, report = (socket.socket(fileno=file) for file in files)
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for one in (requests, changes, waker, report, *reports.values()):
                one.close()
            do_job(link)
        link.close()
        if group == OWN_GROUP:
            os.setpgid(pid, pid)
        reports[pid] = report
        _send(report, REPORT.pack(pid))


def _import(modules: tuple[str, ...]) -> None:
    gc.disable()
    for module in modules:
        with contextlib.suppress(Exception):  # the role that needs it will report it
            importlib.import_module(f"qtroupe.{module}")
    # torch's would take its operators apart at each fork's exit.
    for finalizer in list(weakref.finalize._registry):  # pyright: ignore
        finalizer.atexit = False
    gc.freeze()  # or each fork's first collection would write to every page
    gc.enable()


def _report_changes(reports: dict[int, socket.socket]) -> None:
    while reports and (change := os.waitpid(-1, CHANGES))[0]:
        pid, status = change
        _send(reports[pid], REPORT.pack(status))
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            reports.pop(pid).close()


def _send(to: socket.socket, data: bytes) -> None:
    with contextlib.suppress(OSError):  # nobody listens any more
        to.send(data, socket.MSG_DONTWAIT)
