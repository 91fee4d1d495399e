"""The policy file: safetensors weights, with what is needed to rebuild their agent as metadata."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import SafetensorError

from ...configs.loading import config_from_tree
from ...core.errors import ConfigError
from ...core.experience import Arrays, Weights
from ...storage.files import patiently, read_bytes, write_atomic
from ...storage.upgrade import POLICY
from ..spec import AgentSpec, NetworkSpec

BEST = "best.safetensors"
LAST = "last.safetensors"
_KEY = "qtroupe"  # just one, because safetensors writes several in a random order
_adapter: Any = functools.cache(TypeAdapter)  # slow to build, and a report opens many policies
_STORED_NAMES = {
    "env": "spec",
    "core_size": "lstm",
    "core_layers": "lstm_layers",
    "custom_encoder": "own_encoder",
}
_SECTIONS = {"algorithm", "agent", "team", "actors", "replay", "learner"}  # that hold no paths
_TRAINING_PARTS = {"actors": {"exploration"}, "learner": {"optimizer"}}  # which playing never runs


class Measured(NamedTuple):
    """The mean return of some episodes, and their mean of `evaluation.metric`."""

    mean_return: float
    metric: float | None = None
    standard_error: float | None = None


class StoredPolicy(NamedTuple):
    """The contents of a policy file.

    The highest of many noisy scores flatters. So a best policy has two: the one that it was
    `chosen_by`, which later policies must beat, and the `reported` one, from held-out episodes.
    """

    agent: AgentSpec
    arrays: Arrays
    updates: int
    reported: Measured | None
    chosen_by: Measured | None
    held_out: bool  # False where an earlier release has reported the score that chose it

    @property
    def eval_return(self) -> float | None:
        return self.reported and self.reported.mean_return


def write_policy(
    path: Path,
    agent: AgentSpec,
    weights: Weights,
    chosen_by: Measured | None = None,
    reported: Measured | None = None,
) -> None:
    """Writes a policy file atomically."""
    mean_return, metric, error = reported or (None, None, None)
    chosen = chosen_by and {"return": chosen_by.mean_return, "metric": chosen_by.metric}
    config, network = agent.config, dataclasses.asdict(agent.network)
    blueprint = {_STORED_NAMES.get(name, name): value for name, value in network.items()} | {
        "algorithm": config.algorithm.id,
        "env_id": config.env.id,
    }
    description = {
        "format": POLICY.number,
        "blueprint": blueprint,
        "settings": config.model_dump(include=_SECTIONS, exclude=_TRAINING_PARTS),
        "updates": weights.version.updates,
        "eval_return": mean_return,
        "evaluation": {"standard_error": error, "chosen_by": chosen},
    }
    description |= {} if metric is None else {"eval_metric": metric}
    write_atomic(path, safetensors.numpy.save(weights.arrays, {_KEY: json.dumps(description)}))


def read_policy(path: Path, data: bytes | None = None) -> StoredPolicy:
    """Reads a policy file, or a run folder's best. It imports nothing that the file names.

    `data` is a copy of the file, which is read in its place.
    """
    if data is None and patiently(path, Path.is_dir):
        path /= BEST
    if data is None and not patiently(path, Path.is_file):
        raise ConfigError(f"there is no policy at {path}")
    try:
        if data is None:
            data = read_bytes(path)  # since `safe_open` calls every I/O error a missing file
        arrays = safetensors.numpy.load(data)  # which also checks the header
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        description = POLICY.read(path, json.loads(header["__metadata__"][_KEY]))
        agent = _read_agent(description["blueprint"], description["settings"])
        more, reported = description["evaluation"], None
        if (mean_return := description["eval_return"]) is not None:
            reported = Measured(mean_return, description["eval_metric"], more["standard_error"])
        chosen = more["chosen_by"]
        chosen = Measured(chosen["return"], chosen["metric"]) if chosen else reported
        updates, held_out = description["updates"], description["held_out"]
        return StoredPolicy(agent, arrays, updates, reported, chosen, held_out)
    except ConfigError:
        raise
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is damaged or is no qtroupe policy: {error}") from None


def _read_agent(blueprint: dict[str, Any], settings: dict[str, Any]) -> AgentSpec:
    own_names = {stored: name for name, stored in _STORED_NAMES.items()}
    network = _adapter(NetworkSpec).validate_python(
        {own_names.get(name, name): value for name, value in blueprint.items()}
    )
    try:
        config = config_from_tree(settings | {"env.id": blueprint["env_id"]})
    except ConfigError as error:
        raise ValueError(error) from None
    if config.actors.exploration or not config.learner.optimizer.built_in:
        raise ValueError("it names classes that only training runs")
    return AgentSpec(config, network)
