"""An error of the disk or the network says nothing about a stored file's contents."""

import errno
import io
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from support.rig import contents
from support.snapshots import Stored, series

from qtroupe.core.errors import RunError
from qtroupe.storage.archive import Archive
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun


@pytest.fixture
def fail_reads(monkeypatch):
    """Gives a function that chooses which reads of any `.npz` fail, counted from now."""
    plan = {"fails": lambda _: False, "count": itertools.count()}
    opened = Path.open

    class Flaky(io.BufferedReader):
        def read(self, *size):
            if plan["fails"](next(plan["count"])):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return super().read(*size)

    def open_flaky(path, mode="r", *rest, **options):
        flaky = path.suffix == ".npz" and mode == "rb"
        return Flaky(io.FileIO(path)) if flaky else opened(path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", open_flaky)
    monkeypatch.setattr("time.sleep", lambda _: None)
    return lambda fails: plan.update(fails=fails, count=itertools.count())


def two_archives(folder):
    archives = series(folder)
    for number in (1, 2):
        archives.add(Archive({"number": number}, {"values": np.arange(9)}))
    return archives


def test_the_newest_archive_is_loaded_whichever_read_fails_once(tmp_path, fail_reads):
    archives, failed = two_archives(tmp_path), []
    for turn in itertools.count():
        fail_reads(lambda count, turn=turn: count == turn and not failed.append(turn))
        assert archives.newest(lambda saved: saved.facts["number"]) == 2
        if turn not in failed:
            break
    assert len(failed) > 10 and not list(tmp_path.glob("*.damaged"))


def test_an_error_that_lasts_is_named_and_changes_nothing(tmp_path, fail_reads):
    archives = two_archives(tmp_path)
    fail_reads(lambda _: True)
    with pytest.raises(RunError, match=r"cannot read .*2\.npz: Stale .* left as it is"):
        archives.newest(lambda saved: saved)
    assert len(archives.paths()) == 2


def test_a_snapshot_that_cannot_be_read_just_now_keeps_its_pieces(tmp_path, fail_reads):
    stored = Stored(tmp_path)
    stored.insert(blocks=3)
    older = stored.save()
    stored.insert(blocks=30)
    fail_reads(lambda _: True)
    stored.save()
    fail_reads(lambda _: False)
    max(tmp_path.glob("snapshot-*")).unlink()
    np.testing.assert_equal(contents(stored.reopen().shard), older)


def test_the_last_snapshot_is_whole_although_pieces_were_deleted(tmp_path):
    stored = Stored(tmp_path)
    stored.insert(blocks=3)
    stored.save()
    for piece in tmp_path.glob("piece-*"):
        piece.unlink()
    stored.insert()
    saved = stored.save()
    np.testing.assert_equal(contents(stored.reopen().shard), saved)


def test_a_runs_other_files_are_read_again_too(monkeypatch):
    opened, failed = Path.open, set()

    def fail_once(path, mode="r", *rest, **options):
        if mode == "rb" and path not in failed:
            failed.add(path)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return opened(path, mode, *rest, **options)

    folder = RunFolder(min(Path(__file__).parents[1].glob("stored/**/run.json")).parent)
    before = StoredRun(folder)
    before.survey()
    monkeypatch.setattr(Path, "open", fail_once)
    monkeypatch.setattr("time.sleep", lambda _: None)
    run = StoredRun(folder)
    run.survey()
    assert {folder.marker, folder.best, folder.metrics, folder.config} <= failed
    assert run.notices == before.notices and run.best_file == folder.best
