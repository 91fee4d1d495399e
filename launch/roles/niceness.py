"""The CPU priority of the roles that `train` starts beside a learner."""

import contextlib
import os
import sys

import psutil

from ...configs.schema import Config
from ...processes.own_process import descendants

NICENESS = 5


def gives_way(role: str, config: Config) -> bool:
    """An evaluator that keeps to a share of the CPUs does not, so that its scores come sooner."""
    return role != "learner" and not (role == "evaluator" and config.evaluation.cpu_share)


def give_way_to_learner() -> None:
    """Makes this role share a CPU with the other roles before it shares the learner's.

    It is called after start-up, which on a busy machine would else take three times as long.
    """
    level = os.getpriority(os.PRIO_PROCESS, 0) + NICENESS
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.Error):
            # On Linux, each thread has a priority of its own.
            ids = [one.id for one in process.threads()] if sys.platform == "linux" else []
            for one in ids or [process.pid]:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, one, level)
