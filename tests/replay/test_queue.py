"""The queue of rollouts with its clients: each chunk arrives once, whatever is lost on the way."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
from support.flow import FILM, MEMORY, Clock, Flow, rollout_plan

from qtroupe.core.errors import RunError
from qtroupe.core.experience import Packed, Version
from qtroupe.core.rollouts import ACTED, FRAME_INDEX, NO_STATE, STATE_INDEX
from qtroupe.learner.rollouts import join_rollouts
from qtroupe.protocol import sockets
from qtroupe.protocol.clients import QueueReader, ReplayWriter
from qtroupe.protocol.messages import Dequeued, Done
from qtroupe.protocol.sockets import RefusedError, Server, Transport
from qtroupe.replay.queue import QueueServer


@pytest.fixture(scope="module")
def recorded():
    plan = rollout_plan(FILM | MEMORY | {"actors.count": 2, "replay.compression": "lz4"})
    with Transport() as transport:
        return plan, Flow(transport, plan).chunks()[0]


class Queues:
    """Two actors, their shards and a learner. A chunk's updates are its number."""

    def __init__(self, transport, monkeypatch, recorded, shards=1):
        (self.plan, self.chunk), self.transport = recorded, transport
        self.clock, self.addresses, self.queues = Clock(monkeypatch, sockets), {}, {}
        for shard in range(shards):
            self.start(shard, "first")
        transport.run_servers = lambda: [queue.step(0) for queue in self.queues.values()]
        self.places = [lambda shard=shard: self.addresses[shard] for shard in range(shards)]
        self.actors = [ReplayWriter(transport, self.places[i % shards], i, "a") for i in range(2)]
        self.learner = QueueReader(transport, self.places, 1)

    def start(self, shard, name):
        self.addresses[shard] = f"inproc://{name}-{shard}"
        self.server = Server(self.transport, self.addresses[shard])
        self.queues[shard] = QueueServer(self.plan.config, self.plan.layout, self.server)

    def offer(self, slot, number):
        chunk = dataclasses.replace(self.chunk, version=Version("learner", number))
        return self.actors[slot].offer(chunk, 0)

    def receive(self, most=2):
        return [one.chunk.version.updates for one in self.learner.receive(most, 0)]

    def settle(self):
        """All that the learner gets, with the time for each lost request to be sent again."""
        received = []
        for _ in range(8):
            self.clock.now += sockets.PROBE_SECONDS + 1
            received += self.receive()
            settled = [actor.settled(0) for actor in self.actors]
        assert all(settled)
        return received


@pytest.fixture
def queues(transport, monkeypatch, recorded):
    return Queues(transport, monkeypatch, recorded)


def test_chunks_come_oldest_first_and_their_actors_wait_until_then(queues):
    assert queues.offer(1, 1) and not queues.offer(1, 3)
    assert queues.offer(0, 2) and not queues.offer(0, 4)
    assert queues.queues[0].counters()["stored_steps"] == 2 * queues.chunk.steps
    assert queues.receive(most=1) == [1] and queues.offer(1, 3) and not queues.offer(0, 4)
    assert queues.settle() == [2, 3]
    counters = queues.queues[0].counters()
    assert (counters["stored_steps"], counters["collected_steps"]) == (0, 3 * queues.chunk.steps)


def test_each_shard_gives_its_own_actors_chunks(transport, monkeypatch, recorded):
    queues = Queues(transport, monkeypatch, recorded, shards=2)
    for first in (1, 3):
        assert queues.offer(0, first) and queues.offer(1, first + 1)
        assert sorted(queues.settle()) == [first, first + 1]


@pytest.mark.parametrize("kind", [Dequeued, Done])
def test_a_lost_reply_neither_loses_nor_doubles_a_chunk(queues, kind):
    reply, lost = queues.server.reply, []

    def lose_first(request, message):
        if isinstance(message, kind) and not lost:
            lost.append(message)
        else:
            reply(request, message)

    with mock.patch.object(queues.server, "reply", lose_first):
        assert queues.offer(0, 1) and queues.settle() == [1] and lost
        assert queues.offer(0, 2) and queues.settle() == [2]


@pytest.mark.parametrize("delivered", [False, True])
def test_a_restarted_queue_neither_loses_nor_doubles_a_chunk(queues, delivered):
    assert queues.offer(0, 1) and not queues.actors[0].settled(0)
    received = queues.receive() if delivered else []
    queues.start(0, "second")
    assert received == [1] * delivered and received + queues.settle() == [1]


def test_a_new_learner_gets_what_the_last_did_not_confirm(queues):
    assert not queues.receive() and queues.offer(0, 1) and not queues.actors[0].settled(0)
    queues.learner = QueueReader(queues.transport, queues.places, 1)
    assert queues.settle() == [1]


def test_a_new_actors_first_chunk_is_not_taken_for_its_predecessors(queues):
    assert queues.offer(0, 1) and queues.settle() == [1]
    queues.actors[0] = ReplayWriter(queues.transport, queues.places[0], 0, "b")
    assert queues.offer(0, 2) and queues.settle() == [2]


def with_row(name, place, value):
    def change(chunk):
        column = chunk.rows[name].copy()
        column[place] = value
        return {"rows": chunk.rows | {name: column}}

    return change


def with_rows(change):
    return lambda chunk: {"rows": {name: change(one) for name, one in chunk.rows.items()}}


def with_frames(change):
    return lambda chunk: {"frames": {name: change(one) for name, one in chunk.frames.items()}}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _: {"rows": {}}, "columns are"),
        (with_rows(lambda one: one[:0]), "not"),
        (with_rows(lambda one: one[:, :2]), "not"),
        (with_rows(lambda one: one.repeat(2, 0)), "22 rows"),
        (with_row("reward", 3, np.nan), "reward"),
        (with_row(ACTED, -1, True), "its last row has an action"),
        (with_row(STATE_INDEX, 3, 999), "state_index is outside"),
        (with_row(STATE_INDEX, 0, NO_STATE), "the first state_index"),
        (with_row(FRAME_INDEX, 3, -1), "frame_index is outside"),
        (with_row(FRAME_INDEX, 3, 2**30), "frame_index is outside"),
        (lambda _: {"states": None}, "should have states"),
        (lambda chunk: {"states": chunk.states[..., 1:]}, "state is float32"),
        (lambda _: {"frames": {}}, "its frames are"),
        (with_frames(lambda one: Packed(one.data[1:], one.sizes)), "do not fit"),
        (with_frames(lambda one: Packed(one.data[1:], one.sizes - 1)), "not LZ4"),
        *((lambda _, x=x: {"seconds": x}, "seconds") for x in (-1, math.nan, math.inf)),
    ],
)
def test_a_malformed_chunk_is_refused_and_the_queue_goes_on(queues, change, reason):
    queues.actors[0].offer(dataclasses.replace(queues.chunk, **change(queues.chunk)), 0)
    with pytest.raises(RefusedError, match=reason):
        queues.actors[0].settled(0)
    assert queues.offer(1, 1) and queues.settle() == [1]


def test_a_slot_past_the_runs_actors_is_refused(queues):
    actor = ReplayWriter(queues.transport, queues.places[0], 2, "a")
    actor.offer(queues.chunk, 0)
    with pytest.raises(RefusedError, match="slot 2 is past"):
        actor.settled(0)


def test_the_learner_names_frames_that_do_not_decode(recorded):
    plan, chunk = recorded
    change = with_frames(lambda one: Packed(np.zeros_like(one.data), one.sizes))
    with pytest.raises(RunError, match="damaged frames"):
        join_rollouts([dataclasses.replace(chunk, **change(chunk))], plan.layout)
