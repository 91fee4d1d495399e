"""Images on their way from the environment to the learner: compressed, stored once, restacked."""

import dataclasses
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from known_envs import Flash, film_frame
from support.frozen import Frozen
from support.rig import (
    LISTING,
    SPELL,
    UNUSED_NETWORK,
    Rig,
    ScriptedPolicy,
    contents,
    plan_for,
    record_chunks,
)
from support.snapshots import series

from qtroupe.agents import load_policy
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.core.experience import Packed
from qtroupe.core.spec import MemoryHints
from qtroupe.launch import train
from qtroupe.learner.sampling import merge
from qtroupe.protocol import packing
from qtroupe.protocol.codec import ProtocolError
from qtroupe.protocol.packing import CODECS
from qtroupe.protocol.sockets import Transport
from qtroupe.replay import snapshots
from qtroupe.replay.footprint import bytes_per_step, least_bytes
from qtroupe.replay.server import check_chunk
from qtroupe.replay.shard import Shard

IMAGE = "observation['image0']"
SHAPES = [(6, 7), (3, 6, 7), (6, 7, 3), (50, 45)]


def stack_at(kwargs, shape, stack, name, episode, step):
    facts = shape, kwargs.get("dtype", "uint8"), name, episode
    steps = range(max(0, step - stack + 1), step + 1)
    frames = [film_frame(*facts, t, kwargs.get("noisy", True)) for t in steps]
    frames = [np.zeros(shape, frames[0].dtype)] * (stack - len(frames)) + frames
    return np.stack(frames) if stack > 1 else frames[0]


def check_stacks(plan, batch):
    """Each real row's images must be those of the step that its three numbers spell."""
    kwargs, stack = plan.config.env.kwargs, plan.layout.stack
    offsets, sequences = np.array(plan.layout.offsets)[:, None], plan.config.algorithm.id == "r2d2"
    real = (offsets >= -batch.before) & ((offsets <= batch.after) | (not sequences))
    for time, item in zip(*np.nonzero(real), strict=True):
        place = batch.rows[SPELL][time, item, 0].astype(int).tolist()
        for index, shape in enumerate(kwargs["shapes"]):
            got = batch.rows[f"observation['image{index}']"][time, item, 0]
            wanted = stack_at(kwargs, tuple(shape), stack, *place)
            assert got.dtype == wanted.dtype and got.tobytes() == wanted.tobytes()


def filled(transport, kwargs, steps, policy=ScriptedPolicy, **options):
    options = LISTING | UNUSED_NETWORK | {"actors__envs": 2, "learner__prefetch": 4} | options
    rig = Rig(plan_for("Film", {"shapes": [(6, 7)]} | kwargs, **options), transport)
    chunks = record_chunks(rig)
    rig.act(rig.actor(policy), steps)
    return rig, chunks


def films(dtype, shapes):
    episodes = st.lists(st.tuples(st.integers(1, 14), st.booleans()), min_size=1, max_size=4)
    shapes = st.lists(st.sampled_from(shapes), min_size=1, max_size=2)
    return st.fixed_dictionaries({"episodes": episodes, "shapes": shapes, "dtype": st.just(dtype)})


@settings(max_examples=30)
@given(
    films("uint8", SHAPES) | films("float32", SHAPES[1:3]),
    st.fixed_dictionaries(
        {
            "algorithm": st.sampled_from(["apex", "r2d2"]),
            "env__frame_stack": st.integers(1, 5),
            "agent__n_step": st.integers(1, 7),
            "agent__burn_in": st.integers(0, 4),
            "replay__block_length": st.integers(1, 9),
            "replay__compression": st.sampled_from(list(CODECS)),
            "replay__capacity": st.sampled_from([40, 1000]),
        }
    ),
    st.sampled_from([1, 5000, 2**20]),
)
@example(
    {"episodes": [(n, True) for n in range(1, 6)], "shapes": [(6, 7)]}, {"env__frame_stack": 4}, 1
)
@example(
    {"episodes": [(n, False) for n in range(1, 6)], "shapes": [(6, 7)]},
    {"env__frame_stack": 4, "algorithm": "r2d2"},
    2**20,
)
def test_stacks_are_rebuilt_byte_for_byte(kwargs, options, group_bytes):
    seen = []

    class Spy(ScriptedPolicy):
        def q_values(self, rows):
            seen.extend(zip(rows[SPELL][:, 0].astype(int).tolist(), rows[IMAGE][:, 0], strict=True))
            return super().q_values(rows)

    small = {"agent__sequence_length": 3, "learner__batch_size": 10, "learner__prefetch": 20}
    with Transport() as transport, pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_GROUP_BYTES", group_bytes)
        rig, _ = filled(transport, kwargs, 70, Spy, **small | options)
        check_stacks(rig.plan, rig.everything())
    shape, stack = tuple(kwargs["shapes"][0]), options["env__frame_stack"]
    assert all((got == stack_at(kwargs, shape, stack, *place)).all() for place, got in seen)


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_with_stacks_and_clipped_rewards_the_learner_agrees_with_the_actor(transport, algorithm):
    kwargs = {"episodes": [(3, True), (23, False), (1, False)], "shapes": [(6, 7, 2)]}
    options = {"env__frame_stack": 4, "agent__reward_clip": 1.5, "agent__stride": 2}
    frozen = Frozen(transport, "Film", kwargs, algorithm=algorithm, agent__n_step=1, **options)
    rewards = frozen.batch.rows["reward"] if algorithm == "r2d2" else frozen.batch.records["return"]
    assert rewards.max() == 1.5
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)


def test_each_frame_is_sent_once_whatever_the_stack(transport):
    kwargs = {"episodes": [(999, True)], "shapes": [(50, 45)]}
    rig, chunks = filled(transport, kwargs, 320, env__frame_stack=4)
    frames = sum(len(chunk.streams) for chunk in chunks) * 16
    assert frames * 2250 < sum(chunk.packed[IMAGE].data.size for chunk in chunks) < frames * 2260
    assert frames * 2250 < rig.replay.table.blocks.packed_bytes < frames * 2260


def test_batches_of_several_shards_unpack_as_one(transport):
    rig, _ = filled(transport, {"episodes": [(9, True)]}, 100, env__frame_stack=3)
    parts = [rig.replay.table.sample(3, size) for size in (5, 1, 7)]
    merged = merge(parts, [1.0, 2.0, 3.0])
    for index in range(3):
        check_stacks(rig.plan, packing.Unpacker(rig.plan.layout).unpack(merged.at(index)))


def flipped(packed):
    data = packed.data.copy()
    data[len(data) // 3] ^= 1
    return Packed(data, packed.sizes)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (flipped, "checksum"),
        (lambda p: Packed(p.data[1:], p.sizes), "do not fit"),
        (lambda p: Packed(p.data, p.sizes + np.array([1, -1])), "not zstd"),
        (lambda p: packing.pack(np.zeros((2, 10**6), np.uint8)), "declares 1000000 bytes, not 672"),
        (lambda p: Packed(p.data, p.sizes[:1]), "sizes of"),
    ],
)
def test_replay_refuses_damaged_blocks_without_decoding(transport, change, reason):
    rig, (chunk, *_) = filled(transport, {}, 40, env__frame_stack=2)
    check_chunk(chunk, rig.plan.layout, 2, "actor 0")
    damaged = dataclasses.replace(chunk, packed={IMAGE: change(chunk.packed[IMAGE])})
    with pytest.raises(ProtocolError, match=reason):
        check_chunk(damaged, rig.plan.layout, 2, "actor 0")


@pytest.mark.parametrize("size", [1, 2**16, 2**16 + 1, 2**22 + 5])
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("codec", CODECS)
def test_blocks_of_any_size_come_back_and_pass_for_no_other_codec(codec, noisy, size):
    blocks = np.random.default_rng(0).integers(1 + 255 * noisy, size=(3, size), dtype=np.uint8)
    packed = packing.pack(blocks, codec)
    packing.check_packed("x", packed, size, codec)
    assert np.array_equal(CODECS[codec](size).decode(packed.data, np.empty_like(blocks)), blocks)
    with pytest.raises(ValueError, match="a block of x is not"):
        packing.check_packed("x", packed, size, "lz4" if codec == "zstd" else "zstd")


@pytest.mark.parametrize("codec", CODECS)
def test_the_learner_names_a_block_that_does_not_decode(transport, codec):
    rig, _ = filled(transport, {}, 40, env__frame_stack=2, replay__compression=codec)
    batch = rig.replay.table.sample(1, 2).at(0)
    packed = batch.packed[IMAGE]
    for data in (packed.data[:-9], np.zeros_like(packed.data)):
        with pytest.raises(RunError, match="damaged block"):
            damaged = dataclasses.replace(batch, packed={IMAGE: Packed(data, packed.sizes)})
            packing.Unpacker(rig.plan.layout).unpack(damaged)


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
@pytest.mark.parametrize("shape", [(50, 45), (6, 7)])
def test_max_bytes_holds_while_frames_cease_to_compress(algorithm, shape):
    options = {"algorithm": algorithm, "replay__capacity": 2e9, "replay__block_length": 4}
    options |= UNUSED_NETWORK | {"agent__sequence_length": 4, "agent__burn_in": 0}
    recorded = []
    for noisy, length in [(False, 999), (True, 999), (True, 1)]:
        with Transport() as transport:
            kwargs = {"shapes": [shape], "noisy": noisy, "episodes": [(length, True)]}
            rig, chunks = filled(transport, kwargs, 80, **options | {"replay__capacity": 1000})
            recorded.append(chunks[-1])
    limit = 2 * least_bytes(rig.plan.config, rig.plan.layout)
    kwargs = {"shapes": [shape]}
    plan = plan_for("Film", kwargs, actors__envs=2, replay__max_bytes=limit, **options)

    shard = Shard(plan.config, plan.layout)
    table, streams, number, fullest = shard.table, shard.sender(0, "a").streams, 0, 0
    for chunk in recorded:
        for _ in range(400):
            numbers = np.full(2, number := number + 1)
            table.insert(streams, dataclasses.replace(chunk, block_numbers=numbers))
            assert table.bytes <= limit and table.mass == pytest.approx(table.masses().sum())
            fullest = max(fullest, table.bytes)
        assert len(table) >= len(chunk.priorities)
    assert fullest > 0.8 * limit


@pytest.mark.parametrize("noisy", [False, True])
def test_counted_and_predicted_bytes_are_those_that_are_allocated(transport, noisy):
    kwargs = {"shapes": [(50, 45)], "noisy": noisy, "episodes": [(999, True)]}
    rig, chunks = filled(transport, kwargs, 1000, actors__envs=20, replay__capacity=10_000)
    tracemalloc.start()
    shard = Shard(rig.plan.config, rig.plan.layout)
    for number in range(80):
        chunk = dataclasses.replace(chunks[-1], block_numbers=np.full(20, number))
        shard.table.insert(shard.sender(0, "a").streams, chunk)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert shard.table.bytes == pytest.approx(allocated, rel=0.03)
    compression = chunk.packed[IMAGE].data.size / (20 * 16 * 2250)
    predicted = 10_000 * bytes_per_step(rig.plan.config, rig.plan.layout, MemoryHints(compression))
    assert predicted == pytest.approx(allocated, rel=0.07)


def test_too_small_a_max_bytes_is_refused_with_the_least():
    with pytest.raises(ConfigError, match=r"replay\.max_bytes: should be at least \d"):
        plan_for("Film", {"shapes": [(50, 45)]}, replay__max_bytes="1 MB")
    assert plan_for("Film", replay__max_bytes="1.5 GiB").config.replay.max_bytes == 3 * 2**29


@pytest.mark.parametrize("piece_bytes", [1, 2**24])
@pytest.mark.parametrize("written_by", [1, 2])
def test_snapshots_keep_packed_blocks(transport, tmp_path, monkeypatch, piece_bytes, written_by):
    """Format 1 stored images as they were."""
    monkeypatch.setattr(snapshots, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    options = {"replay__capacity": 100, "replay__block_length": 8}
    rig, _ = filled(transport, {"shapes": [(50, 45), (6, 7)]}, 200, **options)
    written = rig.replay.shard
    if written_by == 1:
        monkeypatch.setattr("qtroupe.actors.layout.PACKED_MIN_BYTES", 10**9)
        with Transport() as other:
            written = filled(other, {"shapes": [(50, 45), (6, 7)]}, 200, **options)[0].replay.shard
        assert not written.table.blocks.packed_bytes
    files = snapshots.Snapshots(series(tmp_path, version=written_by), 0)
    files.save(written)
    files.close()
    files = snapshots.Snapshots(series(tmp_path), 0)
    restored = files.restore(lambda: Shard(rig.plan.config, rig.plan.layout))
    assert contents(restored) == contents(rig.replay.shard)


def test_a_stack_lets_ape_x_learn_values_that_one_frame_hides(tmp_path):
    network = {"hidden": [32], "subtract_background": True}
    config = {
        "env": {"id": "known_envs:Flash-v0", "frame_stack": 2},
        "agent": {"gamma": 0.5, "n_step": 1, "network": network},
        "actors": {"epsilon_spread": 0},
        "learner": {"batch_size": 64, "target_every": 20},
        "replay": {"warmup": 200, "ratio": 4},
        "stop": {"env_steps": 5000},
    }
    summary = train(config, run_dir=tmp_path, inline=True, quiet=True)
    policy = load_policy(tmp_path / "last.safetensors")
    assert summary.final_eval_return == 2
    for cue in (0, 1):
        policy.reset()
        assert policy.step(Flash.screen(cue)).q_values == pytest.approx([1, 1], abs=0.1)
        values = policy.step(Flash.screen(None)).q_values
        assert values == pytest.approx([2 - cue, 1 + cue], abs=0.1)
        policy.reset()
        assert (
            policy.step(np.stack([Flash.screen(cue), Flash.screen(None)])).q_values == values
        ).all()
