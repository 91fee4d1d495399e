"""Which device a network runs on, and in which precision."""

import torch

from ..configs.schema import Config
from ..core.errors import ConfigError
from .networks.spec import Blueprint


def choose_device(key: str, name: str, place: int = 0) -> torch.device:
    """`place` counts a role's processes on this host, which take the GPUs in turn."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.cuda.device_count()
    if name != "cpu" and int(name.partition(":")[2] or 0) >= found:
        raise ConfigError(f"{key}: {name} was asked for, but torch finds {found} CUDA devices")
    return torch.device(f"cuda:{place % found}" if name == "cuda" else name)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixes_precision(config: Config, blueprint: Blueprint, device: torch.device) -> bool:
    """bfloat16 keeps 8 bits: all of a byte, but too few of a float or a larger integer."""
    if config.learner.precision != "auto":
        return config.learner.precision == "bfloat16"
    exact = all(leaf.sizes or leaf.numpy_dtype.itemsize == 1 for leaf in blueprint.spec.leaves)
    return exact and blueprint.convolves and not blueprint.own_encoder and has_bfloat16(device)
