"""`qtroupe status`: asks a run's coordinator for its state, or reads an ended run's summary."""

import socket
from pathlib import Path
from typing import get_args

from ..configs.loading import load_config
from ..coordinator.status import Report
from ..core.errors import ConfigError, RunError
from ..protocol.messages import Role
from ..roles.addresses import ask_for_status
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun

_ANSWER_SECONDS = 5.0


def fetch_status(target: str, key_file: str | None) -> Report:
    """Returns a live run's status report, or an ended run's summary.

    `target` is a coordinator's address or a run folder.
    """
    address = target
    if "://" not in target:
        run = StoredRun(RunFolder(Path(target)))
        if not run.is_live:
            run.survey()
            ended = run.ending.as_stored() if run.ending else {}
            return ended | {"phase": "ended" if ended else "dead", "roles": []}
        if not (contact := run.contact):
            raise RunError(
                f"the run is live, but {run.folder.contact} gives no address: it is inline, or its "
                "coordinator is not listening yet"
            )
        address, key_file = contact.address, key_file or contact.key_file
    settings = {"coordinator": address, "key_file": key_file, "insecure": True}
    cluster = load_config({"env": {"id": "any"}, "cluster": settings}).cluster
    status = ask_for_status(cluster, _ANSWER_SECONDS)
    if status is None:
        hint = "" if key_file else " If the run has keys, give --key-file."
        raise RunError(f"no answer from a coordinator at {address}.{hint}")
    return status.report


def check_health(report: Report, role: str) -> None:
    """Raises RunError unless this host has a process of `role` that is ready and heard from.

    It serves as a container's health check.
    """
    if role not in (*get_args(Role), "coordinator"):
        raise ConfigError(f"--check: should be coordinator or one of {', '.join(get_args(Role))}")
    host = socket.gethostname()
    ready = [row for row in report["roles"] if (row["host"], row["state"]) == (host, "ready")]
    if role != "coordinator" and not any(row["role"] == role for row in ready):
        raise RunError(f"no {role} of {host} is ready")
