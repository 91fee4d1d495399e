"""Several learners as one, through `torch.distributed`.

Each computes the gradient of its part of a batch, scaled so that the sum is the gradient of the
whole. All apply that sum, so their weights stay equal.

NCCL does not notice a learner that has left, and blocks the others' GPUs for good. So before each
update they vote, over gloo: it is made only if all have a batch, and then all must make it.

`torch.distributed` has no authentication. So learners keep to one host's loopback, unless
`cluster.insecure` lets them onto the network.
"""

import contextlib
import datetime
import io
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ..agents.batch import Learners
from ..configs.cluster import LEARNERS_APART
from ..core.errors import ConfigError, CrashError
from ..processes.machine import machine_identity, network_identity
from ..roles.addresses import interface_with, own_address
from ..roles.place import LEARNER, Building, Place
from ..storage.archive import Archive

_POLL_SECONDS = 0.0002
_PARTING_SECONDS = 5.0  # for which the first learner puts off its last checkpoint
_LEAVING = -1  # in place of a batch's steps
_RENDEZVOUS = "learners"  # its name among the run's addresses
_CONNECT_SECONDS = 1.0


@contextlib.contextmanager
def _together() -> Iterator[None]:
    """Around each call of `torch.distributed`, whose errors mean that a learner has gone."""
    try:
        yield
    except RuntimeError as error:
        raise CrashError(f"lost touch with another learner: {error}") from None


def _gpu_names(device: torch.device) -> tuple[str, str]:
    """A GPU's place on its machine's bus, and its UUID. Learners share it if either is the same.

    MIG slices have UUIDs of their own, but NCCL goes by the bus. A sandbox may hide the machine.
    """
    if device.type != "cuda":
        return "", ""
    gpu: Any = torch.cuda.get_device_properties(device)
    bus_id = f"{gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"
    return f"{machine_identity()} {bus_id}", str(gpu.uuid)


class Group(Learners):
    """One learner's link to the others, whom it has found through the `store`."""

    several = True

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.count = rank, size
        self._patience = store.timeout.total_seconds() if rank else _PARTING_SECONDS
        self._vote: tuple[Any, list[Tensor]] | None = None
        self._ours = 0.0, 0
        self.progress = 0.0
        """The run's, as of the last vote. Each learner hears of it at other times."""
        self._parted = False
        self._gradients = None  # the default group, which is gloo
        with _together():
            store.set(f"gpu-{rank}", json.dumps(_gpu_names(device)))
            gpus = [json.loads(store.get(f"gpu-{other}")) for other in range(size)]
            distributed.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=store.timeout
            )
            # NCCL needs a GPU for each learner; gloo also serves CPUs and a shared GPU.
            if all(all(names) and len(set(names)) == size for names in zip(*gpus, strict=True)):
                torch.cuda.set_device(device)
                self._gradients = distributed.new_group(backend="nccl", timeout=store.timeout)

    def first_learners(self, state: Archive) -> Archive:
        """The first learner's archive, since it alone keeps checkpoints and takes rollouts."""
        members: dict[str, Any] = {**state.arrays, "facts": json.dumps(state.facts)}
        np.savez(packed := io.BytesIO(), **members)
        data = torch.frombuffer(packed.getbuffer(), dtype=torch.uint8)
        with _together():
            distributed.broadcast(length := torch.tensor(len(data)), 0)
            distributed.broadcast(data := data.new_empty(int(length)) if self.rank else data, 0)
        arrays = dict(np.load(io.BytesIO(data.numpy().tobytes())))
        return Archive(json.loads(arrays.pop("facts").item()), arrays)

    @property
    def committed(self) -> bool:
        """Whether this learner has voted for an update, which the others may yet begin."""
        return self._vote is not None and self._ours[1] > 0

    def agree(
        self, weight_scale: float, steps: int, timeout: float, progress: float = 0.0
    ) -> float | None:
        """Votes with a batch of `steps`, or 0 for none. Returns the factor on this learner's loss.

        None means no update yet. It waits only up to `timeout`, because the first learner must go
        on serving weights to the actors.
        """
        if self._vote is None:
            self._cast(weight_scale, steps, progress)
        share = self._count(timeout)
        if self._parted:
            raise CrashError("another learner has left")
        return share

    def leave(self, update: Callable[[float], None]) -> None:
        """Ends the group's work at the same update for all, and makes that one if it is due.

        The first learner soon gives up on a silent one, since it has the run to save.
        """
        if self._vote and (share := self._count(self._patience)) is not None:
            update(share)
        if not (self._vote or self._parted):
            self._cast(0, _LEAVING)
            self._count(self._patience)

    def close(self) -> None:
        """Destroys the group if all have agreed to part. Otherwise that could block."""
        if self._parted:
            distributed.destroy_process_group()

    def sum(self, tensor: Tensor) -> Tensor:
        place = "cpu" if tensor.is_mps else tensor.device  # gloo does not know that device
        total = tensor.detach().reshape(-1).to(place, copy=True)
        with _together():
            distributed.all_reduce(total, group=self._gradients)
        return total.to(tensor.device).view_as(tensor)

    def gather(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_zeros(self.count, *tensor.shape)
        stacked[self.rank] = tensor.detach()
        return self.sum(stacked)  # which every backend has for every device

    def _cast(self, weight_scale: float, steps: int, progress: float = 0.0) -> None:
        self._ours = weight_scale, steps
        ours = torch.tensor([*self._ours, progress], dtype=torch.float64)
        votes = [torch.empty_like(ours) for _ in range(self.count)]
        with _together():
            self._vote = distributed.all_gather(votes, ours, async_op=True), votes

    def _count(self, timeout: float) -> float | None:
        """Waits for the vote under way. Returns this learner's share, if it is for an update."""
        assert self._vote
        (work, votes), deadline = self._vote, time.monotonic() + timeout
        with _together():
            while not work.is_completed():
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
            work.wait()
        scales, counts, progresses = torch.stack(votes).T.tolist()
        self.progress = max(progresses)
        self._vote, self._parted = None, _LEAVING in counts
        weight_scale, steps = self._ours
        return weight_scale / max(scales) * steps / sum(counts) if min(counts) > 0 else None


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
        with _together():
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
    with _together():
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
