"""Tells machines apart where host names cannot, as between containers."""

import hashlib
import socket
from pathlib import Path


def machine_identity() -> str:
    """The same for all processes on one running kernel, in whichever container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def network_identity() -> str:
    """The same for all processes that share one loopback interface."""
    try:
        namespace = Path("/proc/self/ns/net").readlink()
    except OSError:
        namespace = ""
    return hashlib.sha256(f"{machine_identity()} {namespace}".encode()).hexdigest()[:16]
