"""The keys that say where roles meet, and the check that they are guarded."""

import ipaddress
import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from .fields import Number, Positive, Section

_HOST = r"[A-Za-z0-9][\w.-]*"
_MAX_SOCKET_PATH = 90  # the system allows 103 or more, and other roles add a suffix
LEARNERS_APART = (
    "learner.count: learners on several hosts or in several containers talk through "
    "torch.distributed, which has no authentication and ignores cluster.key_file. Put them on one "
    "host, or, if you trust everyone on their network, set cluster.insecure=true for all of them."
)


def is_loopback(host: str) -> bool:
    return re.fullmatch(r"127(\.\d{1,3}){3}", host) is not None


class ClusterConfig(Section):
    coordinator: str = "tcp://127.0.0.1:7700"
    """Where roles that are started one by one meet: `tcp://HOST:PORT` or `ipc://PATH`.
    `qtroupe train` uses a private socket instead, and ignores the next five keys."""
    bind: str | None = None
    """The IPv4 address on which this process listens. `null` is loopback if the coordinator's
    address is, and else every interface."""
    port: Annotated[Positive, Field(le=65535)] | None = None
    """The port on which this process listens. `null` is any free one, or the coordinator's own."""
    advertise: Annotated[str, Field(pattern=rf"^{_HOST}(:\d{{1,5}})?$")] | None = None
    """`HOST` or `HOST:PORT`. Where others reach this process. `null` is the bound address, or the
    one on the route to the coordinator."""
    key_file: str | None = None
    """A file from `qtroupe keygen`, which encrypts the roles' sockets and keeps other peers out.
    It does not cover [the traffic among learners](cluster.md#several-learners)."""
    insecure: bool = False
    """Runs without keys, also beyond loopback, and lets learners spread over hosts. Anyone who
    reaches their addresses can steer the run."""
    timeout: Annotated[Number, Field(gt=0)] = 600.0
    """Seconds after which one call into an environment or a network is stuck, and its role is
    replaced. Also how long a role waits for the coordinator, and the coordinator for a role."""

    @property
    def host(self) -> str | None:
        """The coordinator's, if it is reached by TCP."""
        scheme, _, place = self.coordinator.partition("://")
        return place.rpartition(":")[0] if scheme == "tcp" else None

    @property
    def local(self) -> bool:
        return self.host is None or (is_loopback(self.host) and is_loopback(self.bind or self.host))

    @field_validator("coordinator")
    @classmethod
    def _is_an_address(cls, address: str) -> str:
        scheme, _, place = address.partition("://")
        if scheme == "ipc" and place:
            if len(place.encode()) > _MAX_SOCKET_PATH:
                raise ValueError(f"should have a path of at most {_MAX_SOCKET_PATH} bytes")
            return address
        match = re.fullmatch(rf"tcp://({_HOST}):(\d{{1,5}})", address, re.ASCII)
        if not match or not 0 < int(match[2]) < 65536:
            raise ValueError("should look like tcp://127.0.0.1:7700 or ipc:///tmp/my-run")
        return address.replace("://localhost:", "://127.0.0.1:")

    @field_validator("bind")
    @classmethod
    def _is_an_interface(cls, address: str | None) -> str | None:
        return None if address is None else str(ipaddress.IPv4Address(address))

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        if not (self.local or self.key_file or self.insecure):
            raise ValueError(
                "cluster.coordinator or cluster.bind is beyond loopback, so set cluster.key_file "
                "to a file from `qtroupe keygen`, or opt out with cluster.insecure=true"
            )
        return self
