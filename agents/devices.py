"""Which device a network runs on."""

import logging
import os
import warnings
from pathlib import Path

import torch
from torch import nn

from ..core.errors import ConfigError
from .tensors import CPU, has_float64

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
            problems.append(_why_not(device, _first_line(error)))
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
        problem = f"torch {torch.__version__} says: {_first_line(error)}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return problem if visible is None else f"{problem} (CUDA_VISIBLE_DEVICES is {visible!r})"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _has_nvidia_card() -> bool:
    """Asks Linux, which knows of a card that has no driver too."""
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
