"""On which network interface several learners talk."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from qtroupe.configs.cluster import ClusterConfig
from qtroupe.launch import addresses
from qtroupe.learner.group import Rendezvous, use_interface
from qtroupe.protocol.sockets import Server

OWN = {"lo": "127.0.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5"}
FAR = {"coordinator": "tcp://10.0.0.1:7700", "insecure": True}


@pytest.mark.parametrize(
    ("settings", "interface"),
    [
        ({}, "lo"),
        ({"coordinator": "ipc:///tmp/run"}, "lo"),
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
    use_interface(addresses.own_interface(ClusterConfig(**settings)))
    use_interface("later")  # as if the user had set them
    assert os.environ == {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def test_the_learners_store_listens_only_where_the_run_does():
    listener = addresses.listening_socket(ClusterConfig())
    host, port = listener.getsockname()
    first = Rendezvous(f"tcp://{host}:{port}", 20, listener)
    second = Rendezvous(f"tcp://{host}:{port}", 20)
    assert not first.all_present(0, 2) and second.all_present(1, 2)
    sockets = [one for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert [one.laddr.ip for one in sockets if one.laddr.port == port] == ["127.0.0.1"]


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
