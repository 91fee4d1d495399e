"""Test hosts: network namespaces on one bridge, with partitions and packet loss from nftables.

No namespace has a name or a route out. Each lasts only as long as its processes, so even a killed
benchmark leaves none behind.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HUB = "10.77.0.1"  # this process, on the bridge
_CLONE_NEWNET = 0x40000000
_PACKAGES = {
    "ip": "iproute2",
    "nft": "nftables",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}


def check_requirements() -> None:
    if sys.platform != "linux" or os.geteuid():
        raise SystemExit("this benchmark makes network namespaces, so it needs Linux and root")
    if missing := {package for tool, package in _PACKAGES.items() if not shutil.which(tool)}:
        raise SystemExit(f"this benchmark needs: apt-get install {' '.join(sorted(missing))}")


def _run(arguments: list[str], text: str | None = None) -> str:
    return subprocess.run(
        arguments, input=text, stdout=subprocess.PIPE, text=True, check=True, timeout=60
    ).stdout


class Host:
    def __init__(self, number: int) -> None:
        self.address = f"{HUB.rpartition('.')[0]}.{number}"
        # It holds the namespace between a role's lives, and ends when its input closes.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise SystemExit("could not make a network namespace")
        pid = self._holder.pid
        self._namespace = Path(f"/proc/{pid}/ns/net").readlink()
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        outside = f"link add host{number} type veth peer name eth0 netns {pid}\n"
        _run(["ip", "-batch", "-"], f"{outside}link set host{number} master hub up\n")
        inside = f"address add {self.address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        _run([*self.enter, "ip", "-batch", "-"], inside)

    def pids(self) -> set[int]:
        """Whatever runs here, even if it has left its parent, group and session."""
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "ns/net").readlink() == self._namespace:
                    found.add(int(process.name))
        return found - {self._holder.pid}

    def close(self) -> None:
        self._holder.communicate()


class Network:
    """Moves the calling thread, and all that it starts from now on, into the hub's namespace."""

    def __init__(self) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise SystemExit(f"no network namespace: {os.strerror(ctypes.get_errno())}")
        bridge = f"link add hub type bridge\naddress add {HUB}/24 dev hub\n"
        # A fixed hardware address, since a bridge otherwise changes its own as ports are added.
        links = "link set hub address 02:00:00:00:00:01 up\nlink set lo up\n"
        _run(["ip", "-batch", "-"], bridge + links)
        self._hosts: list[Host] = []

    def add_host(self) -> Host:
        self._hosts.append(Host(len(self._hosts) + 2))
        return self._hosts[-1]

    def isolate(self, host: Host) -> None:
        self._drop(f"ip saddr {host.address}", f"ip daddr {host.address}")

    def lose_packets(self, percent: int) -> None:
        self._drop(f"meta l4proto tcp numgen random mod 100 < {percent}")

    def heal(self) -> int:
        """Returns how many packets were dropped."""
        dropped = 0
        for enter in self._everywhere():
            listing = json.loads(_run([*enter, "nft", "-j", "list counter inet faults dropped"]))
            dropped += sum(e["counter"]["packets"] for e in listing["nftables"] if "counter" in e)
            _run([*enter, "nft", "delete table inet faults"])
        return dropped

    def close(self) -> None:
        for host in self._hosts:
            host.close()

    def _everywhere(self) -> list[list[str]]:
        return [[], *(host.enter for host in self._hosts)]

    def _drop(self, *matches: str) -> None:
        """On arrival, so that the sender gets no error, as on a real network."""
        lines = [
            "add table inet faults",
            "add counter inet faults dropped",
            "add chain inet faults arriving { type filter hook input priority 0; }",
            *(
                f"add rule inet faults arriving {match} counter name dropped drop"
                for match in matches
            ),
        ]
        for enter in self._everywhere():
            _run([*enter, "nft", "-f", "-"], "\n".join(lines) + "\n")
