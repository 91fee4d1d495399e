"""Where several learners meet, and on which network interface they then talk.

`torch.distributed` has no authentication. So learners keep to one host's loopback, unless
`cluster.insecure` lets them onto the network.
"""

import os
import shutil
import socket
from pathlib import Path

from ..configs.cluster import LEARNERS_APART
from ..core.errors import ConfigError
from ..processes.machine import network_identity
from ..roles.addresses import interface_with, own_address
from ..roles.place import LEARNER, Building, Place
from .group import Rendezvous, use_interface

_RENDEZVOUS = "learners"  # its name among the run's addresses
_CONNECT_SECONDS = 1.0


def meet(place: Place, servers: list[str]) -> Building[Rendezvous]:
    """Yields until the `servers` are known, and all learners have come to the rendezvous."""
    cluster, count = place.config.cluster, place.config.learner.count
    on_network = cluster.insecure and not cluster.local
    rendezvous, met_at = (None, "") if place.index else _open(place, on_network)
    while True:
        yield from place.wait_for(_RENDEZVOUS, *servers)
        address = place.member.orders.addresses[_RENDEZVOUS]
        if place.index and address != met_at:  # the first may have started anew
            if not _can_reach(place, address):
                continue
            rendezvous, met_at = Rendezvous(address, cluster.timeout), address
        if rendezvous and rendezvous.all_present(place.index, count):
            break
    if on_network and not met_at.startswith("file://"):
        use_interface(interface_with(own_address(cluster)))
    else:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # sites set these for all
            os.environ.pop(name, None)
        use_interface(interface_with("127.0.0.1"))
    return rendezvous


def _open(place: Place, on_network: bool) -> tuple[Rendezvous, str]:
    """For the first learner: makes the rendezvous, and announces its address."""
    cluster, member, listener = place.config.cluster, place.member, None
    if on_network:
        listener = socket.create_server((own_address(cluster), 0))
        address = "tcp://{}:{}".format(*listener.getsockname())
    else:
        # Where a supervisor or a successor removes it, should this process be killed.
        beside_socket = Path(f"{cluster.coordinator.removeprefix('ipc://')}.{_RENDEZVOUS}")
        folder = place.checkpoints / "learner" / _RENDEZVOUS if cluster.host else beside_socket
        shutil.rmtree(folder := folder.absolute(), ignore_errors=True)
        folder.mkdir(0o700)
        place.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        address = f"file://{folder}/{member.incarnation}.{network_identity()}"
    rendezvous = Rendezvous(address, cluster.timeout, listener)
    member.addresses = member.addresses | {_RENDEZVOUS: address}
    return rendezvous, address


def _can_reach(place: Place, address: str) -> bool:
    """Raises ConfigError if it cannot, unless the address is that of a learner that is gone."""
    if address.startswith("file://"):
        same_host = address.endswith(network_identity()) and Path(address[7:]).parent.exists()
        if same_host or place.config.cluster.local:
            return True
    elif place.config.cluster.insecure:
        return True
    host, _, port = place.member.orders.addresses[LEARNER][6:].rpartition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    raise ConfigError(LEARNERS_APART)
