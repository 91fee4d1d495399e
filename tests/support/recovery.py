"""Waits for a run to have all its roles again."""

import contextlib

from qtroupe.launch import ConfigError, RunError
from qtroupe.tools.status import fetch_status
from support.commands import until


def status(target, key_file=None):
    with contextlib.suppress(RunError, ConfigError):
        return fetch_status(str(target), key_file)
    return {"roles": [], "updates": 0}


def wait_until_whole(target, roles, key_file=None, without=()):
    """Until this many roles are ready, none of them an old process, and training moves again."""

    def whole():
        report = status(target, key_file)
        ready = [r for r in report["roles"] if r["state"] == "ready" and r["pid"] not in without]
        return len(ready) == roles and report

    updates = until(whole)["updates"]
    until(lambda: status(target, key_file)["updates"] > updates + 5)
    return status(target, key_file)
