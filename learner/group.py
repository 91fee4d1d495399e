"""Several learners as one, through `torch.distributed`.

Each computes the gradient of its part of a batch, scaled so that the sum is the gradient of the
whole. All apply that sum, so their weights stay equal.
"""

import contextlib
import datetime
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ..core.archive import Archive
from ..core.errors import CrashError

_POLL_SECONDS = 0.0002


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CrashError(f"lost touch with another learner: {error}") from None


class Rendezvous:
    """Where learners find one another: a file on one host, or else a TCP store of the first."""

    def __init__(self, address: str, first: bool, patience: float) -> None:
        self.patience = datetime.timedelta(seconds=patience)
        scheme, _, place = address.partition("://")
        if scheme == "file":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
            self.store: Any = distributed.FileStore(place, -1)  # pyright: ignore
            self.address = address
            return
        host, _, port = place.rpartition(":")
        with _together():
            self.store = distributed.TCPStore(  # pyright: ignore
                host, int(port), is_master=first, timeout=self.patience, wait_for_workers=False
            )
        self.address = f"tcp://{host}:{self.store.port}"

    def all_present(self, rank: int, size: int) -> bool:
        """Whether all have come. Unlike forming the group, it does not block."""
        with _together():
            self.store.set(f"present-{rank}", "yes")
            return self.store.check([f"present-{other}" for other in range(size)])


class Group:
    """One learner's link to the others."""

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        self._size = size
        self._proposal: tuple[Any, list[Tensor]] | None = None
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
            cuda = device.type == "cuda"
            gpu = str(torch.cuda.get_device_properties(device).uuid) if cuda else ""
            gpus = self._gather_bytes(f"{socket.gethostname()}{gpu}" if cuda else "")
            if all(gpus) and len(set(gpus)) == size:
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

    def agree(self, weight_scale: float, steps: int, timeout: float) -> float | None:
        """This learner's factor on its loss, or None while another has no batch yet.

        It does not block, because the first learner must go on serving weights to the actors.
        """
        with _together():
            if self._proposal is None:
                ours = torch.tensor([weight_scale, steps], dtype=torch.float64)
                parts = [torch.empty_like(ours) for _ in range(self._size)]
                self._proposal = distributed.all_gather(parts, ours, async_op=True), parts
            work, parts = self._proposal
            deadline = time.monotonic() + timeout
            while not work.is_completed():
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
            work.wait()
        self._proposal = None
        scales, counts = torch.stack(parts).T
        return weight_scale / float(scales.max()) * steps / float(counts.sum())

    def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        with _together():
            distributed.all_reduce(flat, group=self._gradients)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def gather(self, tensor: Tensor) -> Tensor:
        """All learners' tensors, stacked. It is a sum, which every backend has for every device."""
        stacked = tensor.new_zeros(self._size, *tensor.shape)
        stacked[distributed.get_rank()] = tensor
        return self.sum([stacked])[0]

    def _gather_bytes(self, text: str) -> list[bytes]:
        """Each learner's short text. `all_gather_object` would pickle."""
        ours = torch.tensor(list(text.encode()[-128:].ljust(128, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(ours) for _ in range(self._size)]
        distributed.all_gather(parts, ours)
        return [part.numpy().tobytes().rstrip(b"\0") for part in parts]
