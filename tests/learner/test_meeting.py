"""On which network interface several learners talk."""

import contextlib
import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from qtroupe.configs.cluster import ClusterConfig
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError
from qtroupe.learner.group import meet, use_interface
from qtroupe.protocol.sockets import Server
from qtroupe.roles import addresses
from qtroupe.roles.place import Place

OWN = {"lo": "127.0.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5"}
FAR = {"coordinator": "tcp://10.0.0.1:7700", "insecure": True}


@pytest.mark.parametrize(
    ("settings", "interface"),
    [
        (FAR, "eth0"),
        (FAR | {"advertise": "10.1.0.5:9000"}, "ib0"),
        (FAR | {"bind": "10.1.0.5"}, "ib0"),
        (FAR | {"advertise": "192.0.2.1"}, "eth0"),  # outside a NAT
    ],
)
def test_gloo_and_nccl_follow_the_runs_addresses(monkeypatch, settings, interface):
    found = {k: [SimpleNamespace(family=socket.AF_INET, address=v)] for k, v in OWN.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(addresses, "_on_route", lambda _: OWN["eth0"])
    monkeypatch.setattr(os, "environ", {})
    use_interface(addresses.interface_with(addresses.own_address(ClusterConfig(**settings))))
    use_interface("later")  # as if the user had set them
    assert os.environ == {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


@pytest.fixture
def learners(tmp_path, monkeypatch):
    """Makes two learners' meetings, in a run that listens on all interfaces, as under Slurm."""

    def make(*overrides):
        cluster = ["cluster.bind=0.0.0.0", "cluster.key_file=unread", *overrides]
        config = load_config("cartpole", ["learner.count=2", *cluster])
        first = SimpleNamespace(addresses={"learner-0": f"tcp://127.0.0.1:{port}"})
        first.incarnation = "first"
        first.orders = first  # as if its heartbeats came straight back
        (tmp_path / "learner").mkdir()
        plan, welcomes = SimpleNamespace(config=config), [SimpleNamespace(index=i) for i in (0, 1)]
        places = [Place(plan, first, one, tmp_path, tmp_path, cleanup, True) for one in welcomes]
        meetings = [meet(place, []) for place in places]
        assert not any(map(attend, meetings))  # their first stages
        return meetings

    monkeypatch.setattr(os, "environ", os.environ | {"NCCL_SOCKET_IFNAME": "eth0"})
    with contextlib.ExitStack() as cleanup:
        make.weights_server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = make.weights_server.getsockname()[1]
        yield make


def attend(meeting):
    """The rendezvous, if all have come."""
    try:
        return next(meeting)
    except StopIteration as met:
        return met.value


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}


def test_the_learners_of_one_host_keep_to_loopback_whatever_the_runs_addresses(learners):
    before = listening()
    first, second = learners()
    assert not attend(first) and attend(second) and attend(first)
    assert listening() == before
    loopback = addresses.interface_with("127.0.0.1")
    assert os.environ["NCCL_SOCKET_IFNAME"] == f"={loopback}"


@pytest.mark.parametrize("gone", [False, True])
def test_a_learner_on_another_host_is_refused_unless_the_first_is_gone(learners, monkeypatch, gone):
    _, second = learners()
    monkeypatch.setattr("qtroupe.learner.group.network_identity", lambda: "other")
    if gone:  # so the address is from before a restart
        learners.weights_server.close()
        assert attend(second) is None
    else:
        with pytest.raises(ConfigError, match=r"cluster\.insecure=true"):
            attend(second)


def test_in_an_insecure_run_the_learners_store_listens_on_one_interface(learners):
    before = listening()
    first, second = learners("cluster.insecure=true")
    assert not attend(first) and attend(second)
    assert [address.ip for address in listening() - before] == ["127.0.0.1"]


def test_a_reserved_port_goes_to_no_one_else_but_serves_a_coordinator_again_and_again():
    def any_free_port():  # as srun asks for one
        with socket.create_server(("127.0.0.1", 0)) as other:
            return other.getsockname()[1]

    with addresses.reserve_port() as reservation:
        port = reservation.getsockname()[1]
        for _ in range(2):
            # Linux draws from 7,000 ports, so it would give a released one about 7 times.
            assert port not in {any_free_port() for _ in range(50_000)}
            with addresses.open_transport(ClusterConfig()) as transport:
                assert Server(transport, f"tcp://127.0.0.1:{port}").address.endswith(f":{port}")
