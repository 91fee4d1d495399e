"""Where several learners meet, and on which network interface they then talk.

`torch.distributed` has no authentication. So learners keep to one host's loopback, unless
`cluster.insecure` lets them onto the network.
"""

import os
import shutil
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from ..configs.cluster import LEARNERS_APART
from ..core.errors import ConfigError
from ..processes.machine_identity import network_identity
from ..roles.addresses import interface_with, own_address
from ..roles.place import RoleContext

if TYPE_CHECKING:
    from .group import Rendezvous

RENDEZVOUS = "learners"  # its name among the run's addresses
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 1.0


class LearnerMeeting:
    """One learner's part in bringing all of them together."""

    def __init__(self, context: RoleContext) -> None:
        self._context, self._member = context, context.membership
        self._cluster = cluster = context.plan.config.cluster
        self._on_network = cluster.insecure and not cluster.local
        self._rendezvous: Rendezvous | None = None
        self._met_at = ""

    def open(self, own_folder: Path) -> None:
        """For the first learner: makes the meeting place, and announces it."""
        from .group import Rendezvous

        cluster, member, listener = self._cluster, self._member, None
        if self._on_network:
            listener = socket.create_server((own_address(cluster), 0))
            address = "tcp://{}:{}".format(*listener.getsockname())
        else:
            # Where a supervisor or a successor removes it, should this process be killed.
            path = cluster.coordinator.removeprefix("ipc://")
            folder = own_folder / RENDEZVOUS if cluster.host else Path(f"{path}.{RENDEZVOUS}")
            shutil.rmtree(folder := folder.absolute(), ignore_errors=True)
            folder.mkdir(0o700)
            self._context.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            address = f"file://{folder}/{member.incarnation}.{network_identity()}"
        self._rendezvous = Rendezvous(address, cluster.timeout, listener)
        member.addresses = member.addresses | {RENDEZVOUS: address}

    def attend(self) -> "Rendezvous | None":
        """The rendezvous, once all learners have come to it. It does not wait for them."""
        from .group import Rendezvous, use_interface

        index, address = self._context.welcome.index, self._member.orders.addresses[RENDEZVOUS]
        if index and address != self._met_at:  # the first may have started anew
            if not self._can_reach(address):
                return None
            self._rendezvous, self._met_at = Rendezvous(address, self._cluster.timeout), address
        assert self._rendezvous
        if not self._rendezvous.all_present(index, self._context.plan.config.learner.count):
            return None
        if self._on_network and not self._met_at.startswith("file://"):
            use_interface(interface_with(own_address(self._cluster)))
        else:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # sites set these for all
                os.environ.pop(name, None)
            use_interface(interface_with(_LOOPBACK))
        return self._rendezvous

    def _can_reach(self, address: str) -> bool:
        """Raises ConfigError if it cannot, unless the address is that of a learner that is gone."""
        if address.startswith("file://"):
            same_host = address.endswith(network_identity()) and Path(address[7:]).parent.exists()
            if same_host or self._cluster.local:
                return True
        elif self._cluster.insecure:
            return True
        host, _, port = self._member.orders.addresses["learner-0"][6:].rpartition(":")
        try:
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        except (OSError, ValueError):
            return False
        raise ConfigError(LEARNERS_APART)
