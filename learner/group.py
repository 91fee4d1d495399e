"""Several learners as one, through `torch.distributed`.

Each computes the gradient of its part of a batch, scaled so that the sum is the gradient of the
whole. All apply that sum, so their weights stay equal.

NCCL does not notice a learner that has left, and blocks the others' GPUs for good. So before each
update they vote, over gloo: it is made only if all have a batch, and then all must make it.
"""

import contextlib
import datetime
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ..core.errors import CrashError
from ..processes.machine import machine_identity
from ..storage.archive import Archive

_POLL_SECONDS = 0.0002
_PARTING_SECONDS = 5.0  # for which the first learner puts off its last checkpoint
_LEAVING = -1  # in place of a batch's steps


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CrashError(f"lost touch with another learner: {error}") from None


def use_interface(name: str) -> None:
    """Keeps gloo and NCCL to one network interface, unless the user's variables name another.

    Left alone, gloo takes the address of the host's name, and NCCL any interface but loopback.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without "=", it is a prefix


def _gpu_names(device: torch.device) -> tuple[str, str]:
    """A GPU's place on its machine's bus, and its UUID. Learners share it if either is the same.

    MIG slices have UUIDs of their own, but NCCL goes by the bus. A sandbox may hide the machine.
    """
    if device.type != "cuda":
        return "", ""
    gpu: Any = torch.cuda.get_device_properties(device)
    bus_id = f"{gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"
    return f"{machine_identity()} {bus_id}", str(gpu.uuid)


class Rendezvous:
    """Where learners find one another: a `file://` on one host, or else a `tcp://` store.

    The first learner serves that store, on its `listener`.
    """

    def __init__(
        self, address: str, patience: float, listener: socket.socket | None = None
    ) -> None:
        self.patience = datetime.timedelta(seconds=patience)
        scheme, _, place = address.partition("://")
        if scheme == "file":
            self.store: Any = distributed.FileStore(place, -1)  # pyright: ignore
            return
        host, _, port = place.rpartition(":")
        with _together():
            self.store = distributed.TCPStore(  # pyright: ignore
                host,
                int(port),
                is_master=listener is not None,
                timeout=self.patience,
                wait_for_workers=False,
                master_listen_fd=listener.detach() if listener else None,
            )

    def all_present(self, rank: int, size: int) -> bool:
        """Whether all have come. Unlike forming the group, it does not block."""
        with _together():
            self.store.set(f"present-{rank}", "yes")
            return self.store.check([f"present-{other}" for other in range(size)])


class Group:
    """One learner's link to the others."""

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        self._size = size
        self._patience = rendezvous.patience.total_seconds() if rank else _PARTING_SECONDS
        self._vote: tuple[Any, list[Tensor]] | None = None
        self._ours = 0.0, 0
        self._parted = False
        self._gradients = None  # the default group, which is gloo
        with _together():
            distributed.init_process_group(
                "gloo",
                store=rendezvous.store,
                rank=rank,
                world_size=size,
                timeout=rendezvous.patience,
            )
            # NCCL needs a GPU for each learner; gloo also serves CPUs and a shared GPU.
            names = [self._gather_bytes(name) for name in _gpu_names(device)]
            if all(all(kind) and len(set(kind)) == size for kind in names):
                torch.cuda.set_device(device)
                self._gradients = distributed.new_group(backend="nccl", timeout=rendezvous.patience)

    def first_learners(self, state: Archive) -> Archive:
        """The first learner's state, since it alone keeps checkpoints."""
        # Its form comes first, since an optimiser that has not stepped yet has no state at all.
        forms = {name: (one.dtype.name, one.shape) for name, one in state.arrays.items()}
        text = torch.frombuffer(
            bytearray(json.dumps([state.facts, forms]).encode()), dtype=torch.uint8
        )
        length, first = torch.tensor(len(text)), distributed.get_rank() == 0
        with _together():
            distributed.broadcast(length, 0)
            text = text if first else torch.empty(int(length), dtype=torch.uint8)
            distributed.broadcast(text, 0)
            facts, forms = json.loads(text.numpy().tobytes())
            empty = {name: np.empty(shape, dtype) for name, (dtype, shape) in forms.items()}
            arrays = state.arrays if first else empty
            for array in arrays.values():
                distributed.broadcast(torch.from_numpy(array), 0)
        return Archive(facts, arrays)

    @property
    def committed(self) -> bool:
        """Whether this learner has voted for an update, which the others may yet begin."""
        return self._vote is not None and self._ours[1] > 0

    def agree(self, weight_scale: float, steps: int, timeout: float) -> float | None:
        """Votes with a batch of `steps`, or 0 for none. Returns the factor on this learner's loss.

        None means no update yet. It waits only up to `timeout`, because the first learner must go
        on serving weights to the actors.
        """
        if self._vote is None:
            self._cast(weight_scale, steps)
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

    def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        total = flat.cpu() if flat.is_mps else flat  # gloo does not know that device
        with _together():
            distributed.all_reduce(total, group=self._gradients)
        parts = total.to(flat.device).split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def gather(self, tensor: Tensor) -> Tensor:
        """All learners' tensors, stacked. It is a sum, which every backend has for every device."""
        stacked = tensor.new_zeros(self._size, *tensor.shape)
        stacked[distributed.get_rank()] = tensor
        return self.sum([stacked])[0]

    def _cast(self, weight_scale: float, steps: int) -> None:
        self._ours = weight_scale, steps
        ours = torch.tensor(self._ours, dtype=torch.float64)
        votes = [torch.empty_like(ours) for _ in range(self._size)]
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
        scales, counts = torch.stack(votes).T.tolist()
        self._vote, self._parted = None, _LEAVING in counts
        weight_scale, steps = self._ours
        return weight_scale / max(scales) * steps / sum(counts) if min(counts) > 0 else None

    def _gather_bytes(self, text: str) -> list[bytes]:
        """Each learner's short text. `all_gather_object` would pickle."""
        ours = torch.tensor(list(text.encode()[-128:].ljust(128, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(ours) for _ in range(self._size)]
        distributed.all_gather(parts, ours)
        return [part.numpy().tobytes().rstrip(b"\0") for part in parts]
