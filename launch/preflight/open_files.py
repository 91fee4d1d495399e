"""How many open files a run's processes need. ZeroMQ aborts a process that has too few."""

import math

from ...configs.schema import Config
from ...core.errors import ConfigError
from ...processes.machine import open_files, raise_file_limit

# For each role: its connections for heartbeats, for requests and for leaving.
_COORDINATOR_FILES = 3
# Besides those: the socket to the role's keeper, its record, and one more while it reconnects.
_SUPERVISOR_FILES = _COORDINATOR_FILES + 3
_WORKER_FILES = 3  # in the actor, for each worker of its pool
_OWN_FILES = 20  # ZeroMQ's own, locks, metrics, and what is open for a moment


def check_open_files(config: Config, process: str) -> None:
    """Raises the limit on open files, and refuses a run that needs more in this `process`.

    That is a role's name, or `supervisor`, `coordinator` or `inline`.
    """
    limit = raise_file_limit()
    needed = len(open_files()) + _OWN_FILES + _files_for_peers(config, process)
    if needed > limit:
        keys = "actors.count or actors.workers" if config.actors.workers else "actors.count"
        raise ConfigError(
            f"this run needs about {needed:,} open files in its {process} process, and the hard "
            f"limit is {limit:,}. Raise that (`ulimit -Hn` shows it), or lower {keys}."
        )


def _files_for_peers(config: Config, process: str) -> int:
    counts, shards = config.processes, config.replay.shards
    roles, actors = sum(counts.values()), counts["actor"]
    workers = _WORKER_FILES * config.actors.workers
    actor = workers + 2 * shards  # a socket has a file for its mailbox, and one for its connection
    readers = counts["inference"] or actors
    return {
        "supervisor": max(_SUPERVISOR_FILES * roles, actor),
        "coordinator": _COORDINATOR_FILES * roles,
        "inline": 2 * roles + actors * (workers + shards + 1),
        "replay": actors + counts["learner"],
        "learner": counts["relay"] or readers,
        "relay": math.ceil(readers / (counts["relay"] or 1)),
        "inference": math.ceil(actors / (counts["inference"] or 1)),
        "actor": actor,
    }.get(process, 0)
