"""A run's log: its own, and no reason for the run to fail."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.small_runs import TEN_STEPS

from qtroupe.launch import train

needs_a_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
SHORT = {"stop.env_steps": 40}


def test_runs_in_two_threads_keep_their_logs_apart(tmp_path):
    logger, both = logging.getLogger("qtroupe"), threading.Barrier(2)
    before = logger.level, logger.propagate, list(logger.handlers)

    def run(name):
        met = []

        def meet(_):  # so that each ends while the other's log is open
            if not met:
                met.append(both.wait(60))

        train(TEN_STEPS, SHORT, run_dir=tmp_path / name, inline=True, on_evaluation=meet)
        return (tmp_path / name / "logs/coordinator-0.log").read_text()

    with ThreadPoolExecutor(2) as threads:
        left, right = threads.map(run, ["left", "right"])
    assert "/left" in left and "/right" not in left
    assert "/right" in right and "/left" not in right
    assert left.count("stopped (") == right.count("stopped (") == 1
    assert (logger.level, logger.propagate, logger.handlers) == before


@needs_a_full_disk
def test_a_log_on_a_full_disk_gives_one_warning(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/coordinator-0.log").symlink_to("/dev/full")
    assert train(TEN_STEPS, SHORT, run_dir=tmp_path, inline=True).env_steps == 40
    shown = capsys.readouterr()
    assert shown.err == "" and shown.out.count("No space left") == 1
