"""Where a role listens, what it tells the others, and with which keys."""

import contextlib
import itertools
import socket
import time

import psutil

from ..configs.cluster import ClusterConfig, is_loopback
from ..protocol.keys import own_keys_for, read_keys
from ..protocol.messages import GetStatus, Status
from ..protocol.sockets import Client, Server, Transport
from ..storage.files import user_path

_ASKED = "the coordinator"


def open_transport(cluster: ClusterConfig) -> Transport:
    """Makes a process's `Transport` with the cluster's keys or else the user's own."""
    if cluster.key_file:
        return Transport(read_keys(user_path(cluster.key_file)))
    return Transport(None if cluster.insecure else own_keys_for(cluster.coordinator))


def ask_for_status(cluster: ClusterConfig, seconds: float) -> Status | None:
    """The coordinator's status, or None if it does not answer in time.

    Without a key file, the run may have this user's own keys or none, so it is asked both ways.
    """
    ways = [False] if cluster.key_file else [False, True]
    with contextlib.ExitStack() as cleanup:
        clients = []
        for insecure in ways:
            transport = open_transport(cluster.model_copy(update={"insecure": insecure}))
            clients.append(Client(cleanup.enter_context(transport), cluster.coordinator, _ASKED))
            clients[-1].send(GetStatus())
        deadline = time.monotonic() + seconds
        for client in itertools.cycle(clients):
            if (status := client.receive(Status, 0.02)) or time.monotonic() > deadline:
                return status
    return None


def coordinator_endpoint(cluster: ClusterConfig) -> str:
    """The address to which the coordinator binds, which may differ from the one that roles dial."""
    if cluster.host is None:
        return cluster.coordinator
    return f"tcp://{_interface(cluster)}:{cluster.port or cluster.coordinator.rpartition(':')[2]}"


def listen(transport: Transport, cluster: ClusterConfig, incarnation: str) -> tuple[Server, str]:
    """Opens a role's server, and returns it with the address to advertise.

    It uses the same kind of transport as the coordinator.
    """
    if cluster.host is None:
        # A new path for each process, so that clients see the change and ask again at once.
        server = Server(transport, f"{cluster.coordinator}.{incarnation[:8]}")
        return server, server.address
    server = Server(transport, f"tcp://{_interface(cluster)}:{cluster.port or '*'}")
    port = (cluster.advertise or "").partition(":")[2] or server.address.rpartition(":")[2]
    return server, f"tcp://{advertised_host(cluster)}:{port}"


def advertised_host(cluster: ClusterConfig) -> str:
    """The host name or IP address at which other roles can reach this machine."""
    if cluster.advertise:
        return cluster.advertise.partition(":")[0]
    if (interface := _interface(cluster)) != "0.0.0.0":
        return interface
    return _on_route(cluster)


def own_address(cluster: ClusterConfig) -> str:
    """The one address of this machine at which the other roles reach it.

    It is `cluster.advertise`, unless that lies outside a NAT. Next come the bound address, and the
    one on the route to the coordinator.
    """
    # A host's own name may resolve to 127.0.1.1, which no interface has.
    with contextlib.suppress(OSError):
        if (advertised := socket.gethostbyname(advertised_host(cluster))) in _own_interfaces():
            return advertised
    return _on_route(cluster) if _interface(cluster) == "0.0.0.0" else _interface(cluster)


def interface_with(address: str) -> str:
    """The name of the network interface that has an address, or else of loopback."""
    own = _own_interfaces()
    return own.get(address) or own["127.0.0.1"]


def reserve_port() -> socket.socket:
    """A socket that keeps a free port for a ZeroMQ server, which may come later, and come again.

    While it is open, the kernel gives that port to nobody who asks for any free one, as `srun`
    does. It does not listen, so a server that names the port can.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation


def _own_interfaces() -> dict[str, str]:
    return {
        one.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family == socket.AF_INET
    }


def _on_route(cluster: ClusterConfig) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((cluster.host, 1))  # sends nothing: it only picks the route
        return probe.getsockname()[0]


def _interface(cluster: ClusterConfig) -> str:
    """The address to bind: `cluster.bind`, else loopback for a local coordinator, else all."""
    host = cluster.host or ""
    return cluster.bind or (host if is_loopback(host) else "0.0.0.0")
