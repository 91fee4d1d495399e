"""Where a role listens, what it tells the others, and with which keys."""

import contextlib
import resource
import socket

import psutil

from ..configs.cluster import ClusterConfig, is_loopback
from ..core.files import user_path
from ..protocol.keys import read_keys
from ..protocol.sockets import Server, Transport


def open_transport(cluster: ClusterConfig) -> Transport:
    """Makes a process's `Transport` with the cluster's keys, and lifts its limit on open files."""
    # The usual limit of 1,024 files would stop a coordinator at some 500 actors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports no limit, but has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return Transport(read_keys(user_path(cluster.key_file)) if cluster.key_file else None)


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


def own_interface(cluster: ClusterConfig) -> str:
    """The name of the network interface on which the other roles reach this machine.

    It is the one with `cluster.advertise`, unless that lies outside a NAT. Next come the one with
    the bound address, and the one on the route to the coordinator.
    """
    own = {
        one.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family == socket.AF_INET
    }
    address = "127.0.0.1"
    if not cluster.local:
        address = _on_route(cluster) if _interface(cluster) == "0.0.0.0" else _interface(cluster)
        # A host's own name may resolve to 127.0.1.1, which no interface has.
        with contextlib.suppress(OSError):
            advertised = socket.gethostbyname(advertised_host(cluster))
            address = advertised if advertised in own else address
    return own.get(address) or own["127.0.0.1"]


def listening_socket(cluster: ClusterConfig) -> socket.socket:
    """A TCP socket on a free port, for a library that would listen on every interface."""
    return socket.create_server((_interface(cluster), 0))


def reserve_port() -> socket.socket:
    """A socket that keeps a free port for a ZeroMQ server, which may come later, and come again.

    While it is open, the kernel gives that port to nobody who asks for any free one, as `srun`
    does. It does not listen, so a server that names the port can.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation


def _on_route(cluster: ClusterConfig) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((cluster.host, 1))  # sends nothing: it only picks the route
        return probe.getsockname()[0]


def _interface(cluster: ClusterConfig) -> str:
    """The address to bind: `cluster.bind`, else loopback for a local coordinator, else all."""
    host = cluster.host or ""
    return cluster.bind or (host if is_loopback(host) else "0.0.0.0")
