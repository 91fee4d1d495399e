"""A request is sent again if it was lost, and only then."""

import types

import pytest
from support.served import LAYOUT, Served, chunk

from qtroupe.core.errors import CrashError
from qtroupe.protocol import codec, sockets
from qtroupe.protocol.messages import Done, Grant, Insert, Sample
from qtroupe.protocol.sockets import Client, Server, Transport
from qtroupe.replay.server import ReplayServer


@pytest.fixture
def poll(monkeypatch):
    """Polls a client some times, with its reply overdue each time. Returns the reply, if any."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sockets, "time", clock)

    def poll(client, times, expected=Done):
        for _ in range(times):
            clock.now += 4
            if reply := client.receive(expected, 0):
                return reply
        return None

    return poll


@pytest.fixture
def arrived(monkeypatch):
    """Counts the messages of a kind that servers and clients have decoded."""
    messages, decode = [], codec.decode

    def noting(*arguments):
        messages.append(decode(*arguments))
        return messages[-1]

    monkeypatch.setattr(codec, "decode", noting)
    return lambda kind: sum(isinstance(message, kind) for message in messages)


def with_a_waiting_chunk(transport):
    served = Served(transport, ratio=4, warmup=5)
    assert served.insert(0) and served.insert(1) and served.insert(2) is None
    assert list(served.server._inserts) == [0]
    return served


def test_an_actor_that_must_wait_sends_its_chunk_once(transport, poll, arrived):
    served = with_a_waiting_chunk(transport)
    assert poll(served.clients[0], 100) is None
    while served.sample():
        pass
    assert poll(served.clients[0], 1) == Done()
    assert arrived(Insert) == 3 and len(served.server.table) == 11


def test_a_slow_replay_gets_each_request_once(transport, poll, arrived):
    served = Served(transport)
    assert served.insert(0)
    serve, transport.run_servers = transport.run_servers, None
    actor, learner = served.clients[0], served.clients[3]
    actor.send(Insert(slot=0, incarnation="a", number=1, chunk=chunk(1)))
    learner.send(Sample(batches=1, batch_size=4))
    assert poll(actor, 100) is None and poll(learner, 100) is None
    serve()
    serve()
    assert poll(actor, 1) == Done()
    assert (arrived(Insert), arrived(Sample), served.server.limiter.trained) == (2, 1, 4)


def test_a_waiting_request_reaches_a_server_that_restarts_at_the_same_address(
    transport, address, poll
):
    client, held = Client(transport, address, "server"), []
    with Transport() as first:
        server = Server(first, address)
        client.send(Done())
        server.serve(lambda _, request: held.append(request), 10)
    server = Server(transport, address)
    for _ in range(1000):
        server.serve(lambda *_: Done(), 0.01)
        if reply := poll(client, 1):
            break
    assert held and reply == Done()


def test_a_waiting_chunk_is_stored_once_by_the_replay_that_follows_a_dead_one(transport, poll):
    served = with_a_waiting_chunk(transport)
    actor, dead = served.clients[0], served.server
    successor = Server(transport, "inproc://successor")
    replay = ReplayServer(dead._config, LAYOUT, successor, "later")
    actor._locate, transport.run_servers = lambda: successor.address, lambda: replay.step(0)
    assert poll(actor, 100) == Done()
    assert (replay.counters()["collected_steps"], replay.counters()["duplicate_chunks"]) == (3, 0)


def test_a_waiting_actor_whose_slot_is_taken_hears_of_it(transport, poll):
    served = with_a_waiting_chunk(transport)
    served.clients[1].call(Insert(slot=0, incarnation="b", number=0, chunk=chunk(0)), Done, 0)
    with pytest.raises(CrashError, match="newer process"):
        poll(served.clients[0], 5)


def test_a_chunk_whose_reply_was_lost_is_stored_once(transport, poll):
    served = Served(transport)
    client = served.clients[0]
    client.send(Insert(slot=0, incarnation="a", number=0, chunk=chunk(0)))
    served.server.step(0)
    client._socket.recv_multipart()
    assert poll(client, 5) == Done()
    assert (len(served.server.table), served.server.counters()["duplicate_chunks"]) == (3, 1)


def test_many_receipts_for_one_lost_request_bring_one_copy(transport, poll):
    server, client = Server(transport, "inproc://s"), Client(transport, "inproc://s", "server")
    client.send(Done())
    server.serve(lambda *_: Grant(env_steps=1), 0)
    client.send(Done())  # so the first reply is out of date
    server.serve(lambda *_: None, 0)
    assert poll(client, 5, Grant) is None
    copies = []
    transport.run_servers = lambda: server.serve(lambda _, request: copies.append(request), 0)
    assert poll(client, 10, Grant) is None and len(copies) == 1
    server.reply(copies[0], Grant(env_steps=2))
    assert poll(client, 1, Grant) == Grant(env_steps=2)


def test_a_request_that_is_asked_anew_again_and_again_leaves_a_dead_connection(transport, poll):
    server, client = Server(transport, "inproc://s"), Client(transport, "inproc://s", "server")
    client._socket.disconnect("inproc://s")
    transport.run_servers = lambda: server.serve(lambda *_: Done(), 0)
    replies = []
    for _ in range(20):  # as an actor's claims, each of which it gives up after two seconds
        client.send(Done())
        sockets.time.now += 2
        replies.append(client.receive(Done, 0))
    assert replies[0] is None and replies[-1] == Done()
