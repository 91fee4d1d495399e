"""Replay snapshots and learner checkpoints: exact, incremental, safe from damage and full disks."""

import copy
import dataclasses
import errno
import os
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.frozen import Frozen
from support.rig import contents, weights_of
from support.served import LAYOUT
from support.snapshots import Stored, series

from qtroupe.agents.spec import AgentSpec
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import Column
from qtroupe.learner.learner import Checkpoints
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.sockets import Server
from qtroupe.replay import snapshots as module
from qtroupe.replay.server import ReplayServer
from qtroupe.replay.snapshots import Snapshots
from qtroupe.storage.archive import Archive, DamagedError


@settings(max_examples=25)
@given(
    st.integers(1, 60),
    st.sampled_from([1, 200, 2**20]),
    st.lists(st.sampled_from([0, 0, 0, 1, 2, "step", "train", "restart"]), max_size=40),
)
def test_a_shard_that_restarts_equals_one_that_never_did(capacity, piece_bytes, events):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "PIECE_BYTES", piece_bytes)
        patch.setattr(os, "fsync", lambda _: None)
        ours, twin = Stored(f"{folder}/a", capacity), Stored(f"{folder}/b", capacity)
        for event in [0, *events, "restart", 0, 1]:
            if event == "restart":
                ours.save()
                ours = ours.reopen(capacity=capacity)
            elif event == "step":
                ours.snapshots.step(ours.shard)
            for stored in (ours, twin):
                if event == "train":
                    batch = stored.shard.table.sample(1, 3).at(0)
                    stored.shard.table.reprioritize(batch.keys, batch.records["value"] + 5)
                    stored.shard.limiter.trained += 3
                elif isinstance(event, int):
                    stored.insert(event)
            assert contents(ours.shard) == contents(twin.shard)
        ours.snapshots.close()
        twin.snapshots.close()


@pytest.mark.parametrize(("ratio", "trained"), [(2, 10), (5, 55), (None, 10)])
def test_a_new_ratio_holds_from_the_snapshot_on(tmp_path, ratio, trained):
    stored = Stored(tmp_path, ratio=2)
    stored.insert(blocks=3)
    stored.shard.limiter.trained = 10
    stored.save()
    limiter = stored.reopen(ratio=ratio).shard.limiter
    assert (limiter.collected, limiter.trained) == (11, trained)


@pytest.mark.parametrize("alpha", [0, 0.1, 1])
def test_a_new_alpha_applies_to_the_restored_items(tmp_path, alpha):
    stored, twin = Stored(tmp_path / "a", alpha=0.6), Stored(tmp_path / "b", alpha=alpha)
    for one in (stored, twin):
        one.insert(blocks=3)
    assert len(set(stored.shard.table.masses())) > 5
    stored.save()
    table, wanted = stored.reopen(alpha=alpha).shard.table, twin.shard.table.masses()
    assert table.masses() == pytest.approx(wanted) and table.mass == pytest.approx(wanted.sum())


def test_a_snapshot_writes_only_what_is_new_and_old_pieces_go(tmp_path):
    stored = Stored(tmp_path, capacity=4000)
    stored.insert(blocks=900)
    stored.save()
    first = stored.pieces()
    stored.insert(blocks=10)
    stored.save()
    assert first.items() <= stored.pieces().items()
    assert sum(stored.pieces().values()) < 1.05 * sum(first.values())
    for _ in range(3):
        stored.insert(blocks=600)
        stored.save()
    assert not first.keys() & stored.pieces().keys()
    assert len(list(tmp_path.glob("snapshot-*"))) == 2


def test_a_slow_disk_holds_up_no_insert_and_memory_is_not_doubled(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PIECE_BYTES", 2**20)
    layout = dataclasses.replace(LAYOUT, rows={"row": Column((25_000,), "uint8")})
    stored = Stored(tmp_path, capacity=800, layout=layout)
    stored.insert(blocks=250, rows={"row": np.uint8(1)})
    disk = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk.wait(60))
    tracemalloc.start()
    for _ in range(100):  # evicts much of what the snapshot set out to write
        stored.snapshots.step(stored.shard)
        stored.insert(rows={"row": np.uint8(2)})
    assert stored.snapshots.written == 0
    disk.set()
    while not stored.snapshots.written:
        stored.snapshots.step(stored.shard)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * 800 * 25_000
    rows = stored.reopen(capacity=800, layout=layout).shard.table.sample(1, 50).rows["row"]
    assert set(np.unique(rows)) == {1, 2}


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"\x93NUMPY") + 130] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "empty": lambda path: path.write_bytes(b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["snapshot", "piece"])
def test_a_damaged_newest_snapshot_falls_back_and_says_so(tmp_path, caplog, damage, file):
    stored = Stored(tmp_path)
    stored.insert(blocks=3)
    before, old = stored.save(), set(tmp_path.iterdir())
    stored.insert(blocks=3)
    stored.save()
    (newest,) = set(tmp_path.glob(f"{file}-*")) - old
    DAMAGE[damage](newest)
    stored = stored.reopen()
    assert contents(stored.shard) == before
    assert f"{newest} is damaged" in caplog.text and "snapshot-000000001.npz" in caplog.text
    stored.insert(blocks=2)
    assert stored.save() == contents(stored.reopen().shard)


def test_with_no_whole_snapshot_replay_fills_anew(tmp_path, caplog):
    stored = Stored(tmp_path)
    stored.insert()
    stored.save()
    next(tmp_path.glob("piece-*")).unlink()
    assert len(stored.reopen().shard.table) == 0 and "fills anew" in caplog.text


@pytest.mark.parametrize("writes_that_fit", [0, 1, 2])
def test_a_full_disk_loses_nothing_that_was_saved(tmp_path, monkeypatch, caplog, writes_that_fit):
    stored = Stored(tmp_path)
    stored.insert(blocks=3)
    saved = stored.save()
    stored.insert(blocks=30)
    room = iter(range(writes_that_fit))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        while "could not write a snapshot" not in caplog.text:
            stored.snapshots.step(stored.shard)
        with pytest.raises(OSError, match="No space"):
            stored.save()
    assert not list(tmp_path.glob(".*.tmp"))
    copied = tmp_path / "copy"
    copied.mkdir()
    for path in tmp_path.glob("*.npz"):
        (copied / path.name).write_bytes(path.read_bytes())
    assert contents(Stored(copied).shard) == saved
    assert stored.save() == contents(stored.reopen().shard)


def test_state_of_another_run_a_later_format_or_a_live_process_is_refused(tmp_path):
    ours = series(tmp_path, version=2)
    ours.add(Archive({}, {}))
    with pytest.raises(ConfigError, match="in use by another process"):
        series(tmp_path)
    ours.close()
    for options, reason in [
        ({"version": 2, "run_id": "other"}, "another run"),
        ({"version": 1}, "format version 2"),
    ]:
        other = series(tmp_path, **options)
        with pytest.raises(ConfigError, match=reason):
            other.newest(lambda archive: archive)
        other.close()


def test_no_flipped_byte_of_an_archive_is_read_as_other_contents(tmp_path):
    ours = series(tmp_path)
    ours.add(Archive({"updates": 7}, {"w": np.arange(4.0)}))
    (path,) = ours.paths()
    data, refused = path.read_bytes(), 0
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            facts, arrays = ours.read(path)
            assert (facts, arrays["w"].tolist()) == ({"updates": 7}, [0, 1, 2, 3])
        except DamagedError:
            refused += 1
    assert refused > len(data) / 2


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_updates_after_a_checkpoint_equal_those_without_the_break(tmp_path, transport, algorithm):
    frozen = Frozen(transport, algorithm=algorithm, learner__target_every=4)
    unbroken = frozen.trainer
    for _ in range(6):
        unbroken.update(frozen.batch)
    files = series(tmp_path, "checkpoint")
    Checkpoints(files, 60, unbroken).save()
    restored = Trainer(frozen.plan.agent)
    Checkpoints(files, 60, restored).restore()
    unbroken.loss_sum = 0.0
    for _ in range(4):
        assert (unbroken.update(frozen.batch) == restored.update(frozen.batch)).all()
    assert (restored.updates, restored.loss_sum) == (10, unbroken.loss_sum)
    ours, theirs = restored.export_state().arrays, unbroken.export_state().arrays
    assert all((ours[name] == theirs[name]).all() for name in theirs)


def test_a_new_learning_rate_applies_after_a_checkpoint(transport):
    frozen = Frozen(transport)
    frozen.trainer.update(frozen.batch)
    learner = frozen.config.learner.model_copy(update={"lr": 0.0})
    config = frozen.config.model_copy(update={"learner": learner})
    restored = Trainer(AgentSpec(config, frozen.plan.agent.network))
    restored.import_state(frozen.trainer.export_state())
    restored.update(frozen.batch)
    before = weights_of(frozen.trainer)
    assert all((value == before[name]).all() for name, value in weights_of(restored).items())


def test_a_damaged_checkpoint_falls_back_and_all_damaged_is_refused(tmp_path, transport, caplog):
    frozen, files = Frozen(transport), series(tmp_path, "checkpoint")
    fresh = copy.deepcopy(frozen.trainer)
    for _ in range(3):
        frozen.trainer.update(frozen.batch)
        Checkpoints(files, 60, frozen.trainer).save()
    flip(files.paths()[0])
    Checkpoints(files, 60, fresh).restore()
    assert fresh.updates == 2 and "Falling back to checkpoint-000000002.npz" in caplog.text
    flip(files.paths()[0])
    with pytest.raises(ConfigError, match="No checkpoint is whole"):
        Checkpoints(files, 60, fresh).restore()


def test_pieces_of_a_snapshot_that_never_catches_up_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PIECE_BYTES", 1)
    stored = Stored(tmp_path)
    for _ in range(60):
        stored.insert(blocks=3)
        stored.snapshots.step(stored.shard)
        stored.snapshots._writing.result()
    assert stored.snapshots.written == 0 and len(stored.pieces()) <= 12


def test_a_resume_with_fewer_actors_frees_the_others_blocks(tmp_path, transport):
    stored = Stored(tmp_path, capacity=4)
    for slot in (2, 1, 0):
        stored.insert(slot, blocks=3)
    stored.save()
    stored.snapshots.close()
    tree = {
        "env.id": "any",
        "actors.envs": 1,
        "learner.batch_size": 1,
        "replay": {"warmup": 1, "capacity": 4},
    }
    files = Snapshots(series(tmp_path), 60)
    server = ReplayServer(load_config(tree), LAYOUT, Server(transport, "inproc://r"), "r", 0, files)
    assert (len(stored.shard.table.blocks), len(server.table.blocks)) == (6, 2)
