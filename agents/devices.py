"""Which device a network runs on, and how a learner's arrays get there and back."""

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.experience import Arrays
from .tensors import CPU, Tensors, has_float64, moved, to_device, to_tensors

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_log = logging.getLogger(__name__)


def choose_device(key: str, name: str, place: int = 0) -> torch.device:
    """The device that a setting names. The processes of one host take its GPUs by `place`.

    It warns of a GPU that it passes over, and says why. Choosing a CUDA GPU turns TF32 off, so that
    learners and inference servers compute alike.
    """
    if name == "cpu":
        return CPU
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise ConfigError(f"{key}: mps was asked for, but torch finds no Apple GPU")
        return torch.device(name)
    with warnings.catch_warnings(action="ignore"):  # torch's, of what is reported below
        device, problems = _first_working_gpu(name, place)
    why = "; ".join(problems)
    if device:
        torch.backends.cudnn.allow_tf32 = False  # or float32 would keep only 10 bits
        if problems:
            _log.warning("%s: taking %s, since %s", key, device, why)
        return device
    if name != "auto":
        raise ConfigError(f"{key}: {name} was asked for, but {why}")
    if _has_nvidia_card() or torch.cuda.device_count():
        _log.warning("%s: this machine has a GPU, but it is not used: %s", key, why)
    elif torch.backends.mps.is_available():
        _log.warning("%s: Apple's GPU is used only if this is set to mps", key)
    return CPU


@contextlib.contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Keeps a GPU from choosing its kernels by the clock, and from adding in a random order."""
    timed, ordered = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=True)  # a user's layer may have no such form
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = timed
        torch.use_deterministic_algorithms(ordered, warn_only=lenient)


def describe_device(device: torch.device) -> str:
    named = device.type == "cuda"
    return f"{device} ({torch.cuda.get_device_name(device)})" if named else str(device)


def move_to(module: nn.Module, device: torch.device) -> None:
    (module if has_float64(device) else module.float()).to(device)


def _first_working_gpu(name: str, place: int) -> tuple[torch.device | None, list[str]]:
    """The first GPU from `place` on that `name` allows, and what is wrong with those before it."""
    if not torch.cuda.is_available():
        return None, [_why_no_cuda()]
    found, wanted = torch.cuda.device_count(), name.partition(":")[2]
    if wanted and int(wanted) >= found:
        return None, [f"torch finds {found} CUDA devices"]
    problems = []
    for index in [int(wanted)] if wanted else [(place + one) % found for one in range(found)]:
        device = torch.device("cuda", index)
        try:
            _run_a_kernel(device)
        except RuntimeError as error:
            problems.append(_why_not(device, first_line(error)))
        else:
            return device, problems
    return None, problems


def _run_a_kernel(device: torch.device) -> None:
    """torch calls a GPU available even if it has no code for it, or another process owns it."""
    with torch.cuda.device(device):
        torch.ones(1, device=device).add_(1).item()


def _why_not(device: torch.device, error: str) -> str:
    if "no kernel image" not in error:
        return f"{describe_device(device)} fails with: {error}"
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"{describe_device(device)} is sm_{major}{minor}, and torch {torch.__version__} has code "
        f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build of torch for that GPU"
    )


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    problem = "torch finds 0 CUDA devices"
    try:
        torch.cuda.init()  # unlike `is_available`, it says why, as of a driver that is too old
    except RuntimeError as error:
        problem = f"torch {torch.__version__} says: {first_line(error)}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return problem if visible is None else f"{problem} (CUDA_VISIBLE_DEVICES is {visible!r})"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _has_nvidia_card() -> bool:
    """Asks Linux, which knows of a card that has no driver too."""
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


class Delivery(NamedTuple):
    """Tensors on their way to a device or back. They are whole once `event` has passed."""

    tensors: Tensors
    event: Any = None  # only CUDA has one

    @property
    def ready(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> Arrays:
        """Waits for tensors that come to the host."""
        if self.event is not None:
            self.event.synchronize()
        return {name: one.numpy() for name, one in self.tensors.items()}


class Backend:
    """Moves a learner's batches to a CPU or Apple's GPU. It waits for each update."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, arrays: Arrays) -> Delivery:
        """Starts copying arrays to the device. Any thread may call it."""
        return Delivery(to_tensors(arrays, CPU))

    def receive(self, delivery: Delivery) -> Tensors:
        if self._device == CPU:
            return delivery.tensors
        return {name: to_device(one, self._device) for name, one in delivery.tensors.items()}

    def download(self, outputs: Tensors) -> Delivery:
        """Starts copying an update's outputs, which the next replay of a graph would overwrite."""
        return Delivery({name: one.to(CPU, copy=True) for name, one in outputs.items()})


class CudaBackend(Backend):
    """A GPU, for which the host never waits. Uploads go through pinned memory on a side stream."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # shapes never change
        self._device, self._uploads = device, torch.cuda.Stream(device)

    def upload(self, arrays: Arrays) -> Delivery:
        def send(flat: Tensor) -> Tensor:
            # torch keeps a pinned block from reuse until its copy has finished.
            return flat.pin_memory().to(self._device, non_blocking=True)

        with torch.cuda.device(self._device), torch.cuda.stream(self._uploads):
            tensors = {name: moved(one, send) for name, one in to_tensors(arrays, CPU).items()}
            return Delivery(tensors, self._uploads.record_event())

    def receive(self, delivery: Delivery) -> Tensors:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(delivery.event)
        for tensor in delivery.tensors.values():
            tensor.record_stream(stream)  # or the side stream could reuse its memory too soon
        return delivery.tensors

    def download(self, outputs: Tensors) -> Delivery:
        def fetch(flat: Tensor) -> Tensor:
            host = torch.empty(flat.shape, dtype=flat.dtype, pin_memory=True)
            return host.copy_(flat, non_blocking=True)

        tensors = dict(zip(outputs, as_one(fetch, list(outputs.values())), strict=True))
        return Delivery(tensors, torch.cuda.current_stream(self._device).record_event())


def as_one(function: Callable[[Tensor], Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """Sends tensors through one call of a copy or an exchange, end to end."""
    flat = function(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]
