"""Keys, addresses, and servers under hostile or careless peers."""

import socket

import numpy as np
import psutil
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from support.coordinated import Run
from support.rig import plan_for
from support.served import Served, chunk

from qtroupe.configs.cluster import ClusterConfig
from qtroupe.configs.loading import dump_config
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import Version, Weights
from qtroupe.learner.learner import Publisher
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol import codec
from qtroupe.protocol import messages as wire
from qtroupe.protocol.keys import Keys, read_keys, write_keys
from qtroupe.protocol.sockets import Client, Server, Transport
from qtroupe.protocol.weights import WeightsReader
from qtroupe.roles.addresses import coordinator_endpoint, listen


@pytest.fixture
def keys(tmp_path):
    write_keys(tmp_path / "key")
    return read_keys(tmp_path / "key")


def test_a_key_file_is_private_and_is_never_overwritten_or_shown(tmp_path, keys):
    path = tmp_path / "key"
    assert path.stat().st_mode & 0o777 == 0o600 and keys.secret.decode() not in repr(keys)
    with pytest.raises(ConfigError, match="File exists"):
        write_keys(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_keys(path) == keys
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ConfigError, match=r"cluster\.key_file: .* was not made by"):
        read_keys(path)


def test_a_peer_without_the_key_gets_nothing(keys):
    with (
        Transport(keys) as guarded,
        Transport() as plain,
        Transport(Keys(*zmq.curve_keypair())) as other,
    ):
        server, heard = Server(guarded, "tcp://127.0.0.1:*"), []
        strangers = [Client(transport, server.address, "server") for transport in (plain, other)]
        # This one has learnt the public key, which is enough for CURVE alone.
        informed = plain.socket(zmq.DEALER)
        informed.curve_publickey, informed.curve_secretkey = zmq.curve_keypair()
        informed.curve_serverkey = keys.public
        informed.connect(server.address)
        informed.send_multipart(codec.encode(wire.Done(), 1))
        for stranger in strangers:
            stranger.send(wire.Done())
        member = Client(guarded, server.address, "server")
        member.send(wire.GetStatus())
        for timeout in (10, 0.5):
            server.serve(lambda message, _: heard.append(message) or wire.Done(), timeout)
        assert heard == [wire.GetStatus()] and member.receive(wire.Done, 10)
        assert not informed.poll(0) and not any(s.receive(wire.Done, 0) for s in strangers)


def test_bound_and_advertised_addresses_are_separate(transport):
    local = ClusterConfig()
    assert coordinator_endpoint(local) == "tcp://127.0.0.1:7700"
    assert listen(transport, local, "a")[1].startswith("tcp://127.0.0.1:")
    server, advertised = listen(
        transport, ClusterConfig(bind="127.0.0.2", advertise="outside:9"), "a"
    )
    assert server.address.startswith("tcp://127.0.0.2:") and advertised == "tcp://outside:9"
    wide = ClusterConfig(coordinator="tcp://head:7700", key_file="k")
    assert coordinator_endpoint(wide) == "tcp://0.0.0.0:7700"
    for exposed in ({"bind": "0.0.0.0"}, {"coordinator": "tcp://127.0.0.1.example.com:1"}):
        with pytest.raises(ValueError, match="keygen"):
            ClusterConfig(**exposed)
        assert not ClusterConfig(**exposed, insecure=True).local


def test_a_client_follows_a_server_that_has_moved(transport):
    place = ["inproc://old"]
    client = Client(transport, lambda: place[0], "server")
    client.send(wire.Done())
    server, place[0] = Server(transport, "inproc://new"), "inproc://new"
    transport.run_servers = lambda: server.serve(lambda *_: wire.Done(), 0)
    assert [client.receive(wire.Done, 0) for _ in range(2)] == [None, wire.Done()]


def test_a_connection_that_has_gone_dead_is_replaced(transport):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        client = Client(transport, address, "server", probe_seconds=0.05)
        client.send(wire.Done())
        silent, _ = listener.accept()  # stays open and says nothing, as after a partition
    server = Server(transport, address)
    for _ in range(200):
        server.serve(lambda *_: wire.Done(), 0.01)
        if reply := client.receive(wire.Done, 0.01):
            break
    silent.close()
    assert reply == wire.Done()


def test_large_weights_do_not_pile_up_for_a_paused_actor(transport, address):
    plan = plan_for("Cue", agent__network={"hidden": [2240, 2240]}, learner__device="cpu")
    trainer = Trainer(plan.agent)
    publisher = Publisher(trainer, Server(transport, address), "l", 1, int)
    size = sum(array.nbytes for array in publisher.newest().arrays.values())
    paused, awake = WeightsReader(transport, address), WeightsReader(transport, address)
    paused.ask()
    memory = []
    for updates in range(40):
        trainer.algorithm.updates = updates
        awake.ask()
        while awake.collect(0.001) is None:
            publisher.serve()
        memory.append(psutil.Process().memory_info().rss)
    assert size > 20e6 and max(memory[10:]) - max(memory[:10]) < 4 * size
    assert paused.collect(10).version.updates < 10
    paused.ask()
    while (newest := paused.collect(0.001)) is None:
        publisher.serve()
    assert newest.version.updates == 39


def open_server(name, transport, folder):
    """Its address, a good request with arrays or without, and its count of refusals."""
    if name == "replay":
        served = Served(transport)
        good = wire.Insert(slot=0, incarnation="a", number=0, chunk=chunk(0))
        return "inproc://replay", good, lambda: served.server.counters()["refused_requests"]
    if name == "learner":
        plan, server = plan_for("Cue"), Server(transport, "inproc://learner")
        publisher = Publisher(Trainer(plan.agent), server, "l", 1, int)
        transport.run_servers = publisher.serve
        return "inproc://learner", wire.GetWeights(have=Version("l", 0)), lambda: server.refused
    run = Run(folder, transport)
    weights = Weights(Version("l", 0), 0, {"a": np.ones(2, "f"), "b": np.ones(3, "f")})
    facts = {"mean_return": 0, "episodes": 1, "cut": 0, "confirmed": False, "final": False}
    good = wire.Score(incarnation=run.roles["evaluator"].incarnation, weights=weights, **facts)
    client = Client(transport, "inproc://c", "coordinator")
    return (
        "inproc://c",
        good,
        lambda: client.call(wire.GetStatus(), wire.Status, 0).report["coordinator_refused"],
    )


@st.composite
def spoiled(draw, frames):
    index = draw(st.integers(0, len(frames) - 1))
    frame, others = frames[index], frames[:index] + frames[index + 1 :]
    choices = [
        [*frames[:index], frame[: draw(st.integers(0, len(frame) - 1))], *frames[index + 1 :]],
        draw(st.lists(st.binary(max_size=40), min_size=1, max_size=4)),
        [frames[0][:12] + draw(st.binary(max_size=60)), *frames[1:]],
        [draw(st.binary(max_size=8)), *frames],
        [*frames, draw(st.binary(max_size=8))],
    ]
    if others:
        order = draw(st.permutations(range(len(frames))).filter(lambda o: o != sorted(o)))
        choices += [others, [frames[place] for place in order]]
    return draw(st.sampled_from(choices))


@pytest.mark.parametrize("name", ["replay", "learner", "coordinator"])
def test_spoiled_frames_are_refused_and_counted_and_the_next_request_is_served(
    name, transport, tmp_path
):
    address, good, refusals = open_server(name, transport, tmp_path)
    frames = [bytes(frame) for frame in codec.encode(good, 1)]
    raw = transport.socket(zmq.DEALER)
    raw.connect(address)

    def ask(frames):
        raw.send_multipart(frames)
        transport.run_servers()
        return codec.decode(raw.recv_multipart(zmq.NOBLOCK))

    @settings(max_examples=150)
    @given(spoiled(frames).filter(lambda bad: bad != frames))
    def throw(bad):
        before = refusals()
        assert isinstance(ask(bad), wire.Refused)
        assert refusals() == before + 1
        assert ask(frames) == wire.Done()

    throw()


def test_a_request_for_another_role_or_a_slot_that_is_not_there_is_refused(transport, tmp_path):
    run = Run(tmp_path, transport)
    client, config = (
        Client(transport, "inproc://c", "coordinator"),
        dump_config(run.coordinator.config),
    )
    for request, reason in [
        (wire.Sample(batches=1, batch_size=1), "no request for the coordinator"),
        (
            wire.Register(role="replay", incarnation="x", pid=1, config=config, index=3),
            "no replay 3",
        ),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            client.call(request, wire.Done, 0)
