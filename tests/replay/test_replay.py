import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import Rig, plan_for
from support.served import LAYOUT, Served, chunk

from qtroupe.core.errors import CrashError
from qtroupe.core.experience import Column
from qtroupe.protocol.clients import ReplaySampler, ReplayWriter
from qtroupe.protocol.codec import ProtocolError, SupersededError
from qtroupe.protocol.messages import Batches, Done, Priorities, Sample
from qtroupe.protocol.sockets import Client, RefusedError, Server, Transport
from qtroupe.replay.blocks import Streams
from qtroupe.replay.shard import RateLimiter, Shard
from qtroupe.replay.table import Table


def table_of(priorities, capacity=100, alpha=0.5, beta=1.0):
    table = Table(LAYOUT, capacity, alpha, beta, np.random.default_rng(0))
    streams = Streams(1, LAYOUT.depth)
    table.insert(streams, chunk(0, priorities))
    return table, streams


def frequencies(table):
    return np.bincount(table.sample(20_000, 1).records["value"].astype(int).ravel()) / 20_000


@pytest.mark.parametrize(
    ("priorities", "alpha", "shares"),
    [
        ([100, 1, 25], 0.5, [10 / 16, 1 / 16, 5 / 16]),
        ([100, 1, 25], 0, [1 / 3] * 3),
        ([0, 0, 0], 0.6, [1 / 3] * 3),
        ([1e-5, 3e-5, 4e-5], 1, [1 / 8, 3 / 8, 4 / 8]),
    ],
)
@pytest.mark.parametrize("set_by", ["actor", "learner"])
def test_frequencies_and_weights_follow_the_formula(priorities, alpha, shares, set_by):
    table, _ = table_of(priorities if set_by == "actor" else [7, 7, 7], alpha=alpha, beta=0.4)
    if set_by == "learner":
        table.reprioritize(table.sample(1, 3).keys[0], np.float32(priorities))
    assert frequencies(table) == pytest.approx(shares, abs=0.01)
    batch = table.sample(1, 64).at(0)
    weights = (3 * np.array(shares)) ** -0.4
    assert batch.weights == pytest.approx(
        (weights / weights.max())[batch.records["value"].astype(int)]
    )


@given(st.integers(1, 30), st.integers(1, 20))
def test_the_table_holds_exactly_the_newest_steps(capacity, blocks):
    table, streams = table_of([1, 1, 1], capacity)
    for number in range(1, blocks):
        table.insert(streams, chunk(number))
    newest = list(range(4 * blocks - 1))[-capacity:]
    batch = table.sample(1, len(newest)).at(0)
    assert sorted(batch.records["value"]) == newest and table.steps == len(newest)
    assert (batch.rows["row"] == batch.records["value"] + np.array([[0], [1]])).all()
    assert len(table.blocks) <= capacity / 4 + 2


def test_late_priorities_leave_the_new_items_alone():
    table, streams = table_of([1, 1, 1], capacity=4)
    old_keys = table.sample(1, 3).keys[0]
    table.insert(streams, chunk(1))
    table.reprioritize(np.append(old_keys, [-1, 2**40, 99]), np.float32([1e6] * 6))
    assert frequencies(table)[3:] == pytest.approx([0.25] * 4, abs=0.01)
    assert table.late_priorities == 6


def test_a_chunk_without_priorities_gets_the_highest_of_the_learners_latest(transport):
    served = Served(transport, alpha=1)
    table = served.server.table

    def report(*values):
        keys = served.sample().stacked.keys[0, : len(values)]
        assert served.sample(Priorities(incarnation="now", keys=keys, values=np.float32(values)))

    def first_priorities(number):
        before = len(table)
        assert served.insert(number, priorities=None)
        return table.masses()[before:].tolist()

    assert first_priorities(0) == [1] * 3
    assert served.insert(1, priorities=np.float32([50] * 4))  # an actor's do not count
    assert first_priorities(2) == [1] * 4
    report(2, 8, 3)
    assert first_priorities(3) == [8] * 4
    report(0.25, 0.5)
    assert first_priorities(4) == [0.5] * 4
    report()
    assert first_priorities(5) == [0.5] * 4


def test_a_record_whose_block_never_came_is_dropped_and_counted():
    table, streams = table_of([1, 1, 1])
    assert table.insert(streams, chunk(2)) == 3
    assert sorted(table.sample(1, 6).records["value"][0]) == [0, 1, 2, 8, 9, 10]
    assert table.dropped_records == 1


def test_memory_follows_what_is_stored_and_then_levels_off():
    layout = dataclasses.replace(LAYOUT, rows={"row": Column((25_000,), "uint8")})
    tracemalloc.start()
    table = Table(layout, 400, 0.5, 1.0, np.random.default_rng(0))
    streams, used = Streams(1, 2), []
    for number in range(500):
        table.insert(streams, dataclasses.replace(chunk(number), rows={"row": np.uint8(0)}))
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[9] < 1.3 * 40 * 25_000
    assert 400 * 25_000 < used[-1] < 1.2 * 400 * 25_000


def test_a_resent_chunk_is_stored_once_and_a_restarted_actor_is_no_duplicate(transport):
    served = Served(transport)
    assert served.insert(0) and served.insert(1) and served.insert(1) and served.insert(0)
    assert (len(served.server.table), served.server.counters()["duplicate_chunks"]) == (7, 2)
    assert served.insert(0, incarnation="b")
    with pytest.raises(CrashError, match="newer process"):
        served.insert(1, incarnation="a")
    assert len(served.server.table) == 10


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (SupersededError("in any words"), CrashError),
        (ProtocolError("the column `has gone to a newer process` is NaN"), RefusedError),
    ],
)
def test_only_a_superseded_actor_restarts_whatever_the_refusal_says(transport, error, raised):
    def refuse(*_):
        raise error

    server = Server(transport, "inproc://refusing")
    transport.run_servers = lambda: server.serve(refuse, 0)
    writer = ReplayWriter(transport, "inproc://refusing", 0, "a")
    writer.offer(chunk(0), 0)
    with pytest.raises(raised):
        writer.settled(0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"priorities": np.float32([1, np.nan, 1, 1])}, "actor 0: priority is NaN"),
        ({"priorities": np.float32([1, np.inf, 1, 1])}, "actor 0: priority is inf"),
        ({"priorities": np.float32([1, -1, 1, 1])}, "priority is negative"),
        ({"records": {"value": np.float32([0, 0, np.nan, 0])}}, "actor 0: value is NaN"),
        ({"records": {}}, "columns are"),
        ({"rows": {"row": np.zeros((1, 5), np.int64)}}, r"row is int64\(1, 5\), not int64\(1, 4\)"),
        ({"streams": np.array([1])}, "streams is outside"),
        ({"spans": chunk(1).spans + np.array([[0], [1], [0], [0], [0]])}, "last row is outside"),
        ({"spans": chunk(1).spans * np.array([[1], [1], [1], [1], [0]])}, "new steps is outside"),
        ({"slot": 3}, "past actors.count"),
    ],
)
def test_a_bad_chunk_is_refused_and_the_table_stays_clean(transport, changes, reason):
    served = Served(transport)
    served.insert(0)
    with pytest.raises(RefusedError, match=reason):
        served.insert(1, **changes)
    assert len(served.server.table) == 3
    assert served.insert(1)
    assert frequencies(served.server.table) == pytest.approx([1 / 7] * 7, abs=0.01)


def test_bad_and_foreign_priorities_change_nothing(transport):
    served = Served(transport)
    served.insert(0)
    keys = served.sample().stacked.keys[0, :1]
    with pytest.raises(RefusedError, match="from the learner: priority is NaN"):
        served.sample(Priorities(incarnation="now", keys=keys, values=np.float32([np.nan])))
    with pytest.raises(RefusedError, match="oversized"):
        served.sample(batch_size=10**9)
    served.sample(Priorities(incarnation="before", keys=keys, values=np.float32([1e6])))
    assert frequencies(served.server.table) == pytest.approx([1 / 3] * 3, abs=0.01)
    served.sample(Priorities(incarnation="now", keys=keys, values=np.float32([1e6])))
    assert frequencies(served.server.table)[0] > 0.99


def test_whichever_side_is_ahead_waits_and_actors_go_in_turn(transport):
    served = Served(transport, ratio=4, warmup=5)
    assert served.insert(0)
    assert served.sample() is None and not served.server.limiter.warm
    assert served.insert(1)
    assert served.clients[3].receive(Batches, 0)
    assert served.insert(0, slot=2) is None and served.insert(0, slot=1) is None
    assert list(served.server._inserts) == [2, 1]

    def admitted():
        return [slot for slot in (1, 2) if served.clients[slot].receive(Done, 0)]

    order = []
    while served.sample():
        order += admitted()
    assert order == [2, 1]
    assert list(served.server._samples) == [(0, 0)]
    assert served.server.limiter.trained == pytest.approx(4 * 13, abs=4)


@given(
    ratio=st.sampled_from([0.25, 1, 30]),
    warmup=st.sampled_from([1, 64]),
    batch=st.sampled_from([1, 16]),
    block=st.sampled_from([1, 50]),
    algorithm=st.sampled_from(["apex", "r2d2"]),
)
@settings(max_examples=25)
@pytest.mark.slow
def test_no_sizes_make_both_sides_wait(ratio, warmup, batch, block, algorithm):
    replay = {"ratio": ratio, "warmup": warmup, "capacity": 64, "block_length": block}
    sizes = {"learner__batch_size": batch, "agent__sequence_length": 4, "actors__envs": 3}
    plan = plan_for("Spell", algorithm=algorithm, replay=replay, **sizes)
    with Transport() as transport:
        rig = Rig(plan, transport)
        actor, learner, limiter = (
            rig.actor(),
            Client(transport, rig.address, "replay"),
            rig.replay.limiter,
        )
        for _ in range(20_000):
            actor.step(0)
            if not learner.busy:
                learner.send(Sample(batches=4, batch_size=batch))
            learner.receive(Batches, 0)
            if limiter.collected > 200 and limiter.trained:
                break
        assert limiter.collected > 200 and limiter.trained
        request = 4 * batch * plan.layout.trained_steps
        band = max(ratio * 3 * block, request) + ratio * (3 * (block + 6) + warmup)
        assert -request <= ratio * limiter.collected - limiter.trained <= band


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=8))
def test_both_ratios_hold_in_each_stretch_whatever_came_before(speeds):
    limiter = RateLimiter(ratio=2, warmup=0, slack=16, bonus=6, burst=8)
    for chunks, batches in speeds:
        collected = trained = 0
        for _ in range(20):
            for _ in range(chunks):
                steps = 4 * limiter.may_insert
                limiter.count_collected(steps)
                collected += steps
            for _ in range(batches):
                steps = 8 * limiter.may_sample
                limiter.count_trained(steps)
                trained += steps
        assert 2 * collected - 32 <= trained <= 8 * collected + 32 + 6 * 8 + 16
        if chunks == 1 and batches >= 4:
            assert trained >= 8 * collected - 32


def test_only_a_timed_run_goes_beyond_the_ratio():
    plan = plan_for("Spell", replay={"ratio": 2, "max_ratio": 5, "warmup": 1})
    for timed, wanted in ((False, 20), (True, 50)):
        limiter = Shard(plan.config, plan.layout, timed=timed).limiter
        limiter.count_collected(10)
        while limiter.may_sample:
            limiter.count_trained(1)
        assert (limiter.trained, limiter.trained + limiter.extra) == (21, wanted + 1)


def test_two_lanes_keep_the_ratio_and_return_every_priority(transport):
    plan = plan_for(
        "Spell",
        learner={"batch_size": 4, "prefetch": 9},
        replay={"ratio": 2, "warmup": 1},
        actors__envs=2,
    )
    rig, used, returned = Rig(plan, transport), 0, []
    rig.replay.table.reprioritize = lambda keys, _: returned.extend(keys)
    actor, sampler = (
        rig.actor(),
        ReplaySampler(transport, rig.address, Sample(batches=9, batch_size=4)),
    )
    assert sampler.next(0) is None and len(rig.replay._samples) == 2
    for _ in range(1000):
        actor.step(0)
        for _ in range(2):
            if batch := sampler.next(0):
                sampler.reprioritize(batch, np.ones(4, "f"))
                used += 4
    assert used > 3000 and used == pytest.approx(2 * rig.replay.limiter.collected, abs=150)
    assert used - 56 <= len(returned) <= used <= rig.replay.limiter.trained <= used + 56
