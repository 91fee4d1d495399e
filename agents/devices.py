"""Which device a network runs on, and in which precision."""

import torch

from ..configs.schema import Config
from ..core.errors import ConfigError
from .networks.spec import NetworkSpec


def choose_device(key: str, name: str, place: int = 0) -> torch.device:
    """The device that a setting names. A role's processes on one host take its GPUs by `place`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.cuda.device_count()
    if name != "cpu" and int(name.partition(":")[2] or 0) >= found:
        raise ConfigError(f"{key}: {name} was asked for, but torch finds {found} CUDA devices")
    return torch.device(f"cuda:{place % found}" if name == "cuda" else name)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixes_precision(config: Config, network: NetworkSpec, device: torch.device) -> bool:
    """Whether to compute in bfloat16. Its 8 bits hold a byte, but too little of a float."""
    if config.learner.precision != "auto":
        return config.learner.precision == "bfloat16"
    exact = all(leaf.sizes or leaf.numpy_dtype.itemsize == 1 for leaf in network.env.leaves)
    return exact and network.convolves and not network.custom_encoder and has_bfloat16(device)
