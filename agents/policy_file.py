"""The policy file: safetensors weights, with a blueprint of their network in the metadata."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from ..core.errors import ConfigError
from ..core.experience import Arrays, Weights
from ..core.files import check_format, write_atomic
from .networks.spec import Blueprint

FORMAT = 3
BEST = "best.safetensors"
LAST = "last.safetensors"
_KEY = "qtroupe"  # just one, because safetensors writes several in a random order


class StoredPolicy(NamedTuple):
    blueprint: Blueprint
    arrays: Arrays
    updates: int
    eval_return: float | None


def write_policy(
    path: Path, blueprint: Blueprint, weights: Weights, score: float | None = None
) -> None:
    description = {
        "format": FORMAT,
        "blueprint": dataclasses.asdict(blueprint),
        "updates": weights.version.updates,
        "eval_return": score,
    }
    write_atomic(path, safetensors.numpy.save(weights.arrays, {_KEY: json.dumps(description)}))


def read_policy(path: Path) -> StoredPolicy:
    """From a policy file, or from a run folder's best."""
    if path.is_dir():
        path /= BEST
    if not path.is_file():
        raise ConfigError(f"there is no policy at {path}")
    try:
        with safe_open(path, "numpy") as file:
            description = json.loads((file.metadata() or {})[_KEY])
            check_format(path, description["format"], FORMAT)
            blueprint = TypeAdapter(Blueprint).validate_python(description["blueprint"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return StoredPolicy(
                blueprint, arrays, description["updates"], description["eval_return"]
            )
    except ConfigError:
        raise
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{path} is damaged or is no qtroupe policy: {error}") from None
