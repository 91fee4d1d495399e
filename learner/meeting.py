"""Where several learners meet, and on which network interface they then talk.

`torch.distributed` has no authentication. So learners keep to one host's loopback, unless
`cluster.insecure` lets them onto the network.
"""

import datetime
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from torch import distributed

from ..configs.cluster import LEARNERS_APART
from ..core.errors import ConfigError
from ..processes.machine import network_identity
from ..roles.addresses import interface_with, own_address
from ..roles.place import LEARNER, Building, Place
from .group import together

_RENDEZVOUS = "learners"  # its name among the run's addresses
_CONNECT_SECONDS = 1.0


def meet(place: Place, servers: list[str]) -> Building[Any]:
    """Yields until the `servers` are known, and all learners have come to one store of torch's.

    Forming a group would block until then, and the role would not hear of the run's end.
    """
    cluster, count = place.config.cluster, place.config.learner.count
    on_network = cluster.insecure and not cluster.local
    store, met_at = (None, "") if place.index else _offer_store(place, on_network)
    while True:
        yield from place.wait_for(_RENDEZVOUS, *servers)
        address = place.member.orders.addresses[_RENDEZVOUS]
        if place.index and address != met_at:  # the first may have started anew
            if not _can_reach(place, address):
                continue
            store, met_at = open_store(address, cluster.timeout), address
        assert store
        with together():
            store.set(f"present-{place.index}", "yes")
            if store.check([f"present-{other}" for other in range(count)]):
                break
    apart = on_network and not met_at.startswith("file://")
    use_interface(interface_with(own_address(cluster) if apart else "127.0.0.1"), not apart)
    return store


def use_interface(name: str, forced: bool = False) -> None:
    """Keeps gloo and NCCL to one interface. Unless `forced`, the user's own variables stand.

    Left alone, gloo takes the address of the host's name, and NCCL any interface but loopback.
    """
    for key, value in ("GLOO_SOCKET_IFNAME", name), ("NCCL_SOCKET_IFNAME", f"={name}"):
        os.environ[key] = value if forced else os.environ.get(key, value)  # "=": not as a prefix


def open_store(address: str, patience: float, listener: socket.socket | None = None) -> Any:
    """A `file://` store on one host, or a `tcp://` one that the owner of the `listener` serves."""
    (scheme, _, path), timeout = address.partition("://"), datetime.timedelta(seconds=patience)
    if scheme == "file":
        store = distributed.FileStore(path, -1)  # pyright: ignore
        store.set_timeout(timeout)
        return store
    host, _, port = path.rpartition(":")
    with together():
        return distributed.TCPStore(  # pyright: ignore
            host,
            int(port),
            is_master=listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )


def _offer_store(place: Place, on_network: bool) -> tuple[Any, str]:
    """For the first learner: makes the store, and announces its address."""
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
    store = open_store(address, cluster.timeout, listener)
    member.addresses = member.addresses | {_RENDEZVOUS: address}
    return store, address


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
