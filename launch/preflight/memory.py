"""The memory that each role is expected to take, and the refusal of what cannot fit."""

import dataclasses
import logging
import math

from ...actors.builder import history_bytes
from ...core.errors import ConfigError
from ...core.experience import count_bytes
from ...core.spec import MemoryHints
from ...processes.machine import prefetch_threads, usable_memory
from ...replay.footprint import bytes_per_step, reserve_bytes
from ...replay.snapshots import PIECE_BYTES
from ...roles.place import Plan

_MIB = 2**20
# Measured, with the libraries loaded and nothing else.
_PYTHON = 80 * _MIB
_TORCH = 260 * _MIB
_KERNELS = 40 * _MIB  # of convolutions
_WORKER = 60 * _MIB
_EMULATOR = 2 * _MIB
# Both networks, gradients, Adam's two, a checkpoint of those, and weights on their way out.
_LEARNER_COPIES = 12
_log = logging.getLogger(__name__)
_SMALLER_BY = {
    "replay": "replay.capacity, or set replay.max_bytes",
    "learner": "learner.batch_size or learner.prefetch",
    "actor": "actors.count, actors.envs or replay.block_length",
    "inference": "inference.count or inference.batch_size",
    "relay": "learner.relays",
    "evaluator": "evaluation.envs",
    "coordinator": "the network's size",
}


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 999.5 * _MIB else f"{size / _MIB:.3g} MiB"


def stored_bytes(plan: Plan, hints: MemoryHints) -> float:
    """The bytes that all shards hold, when they are as full as this run can make them."""
    config = plan.config
    steps = min(config.replay.capacity, config.stop.env_steps or math.inf)
    size = steps * bytes_per_step(config, plan.layout, hints)
    size += config.replay.shards * (hints.compression or 1) * reserve_bytes(config, plan.layout)
    return min(size, config.replay.max_bytes or math.inf)


def steps_within_max_bytes(plan: Plan) -> int:
    replay, layout = plan.config.replay, plan.layout
    if replay.max_bytes is None:
        return replay.capacity
    room = replay.max_bytes - replay.shards * reserve_bytes(plan.config, layout)
    return min(replay.capacity, int(room / bytes_per_step(plan.config, layout, plan.hints)))


def process_bytes(plan: Plan) -> dict[str, float]:
    """The expected memory of one process of each role."""
    config, facts, layout = plan.config, plan.facts.algorithm, plan.layout
    actors, library = config.actors, plan.hints.library_bytes
    weights, activations, row = (
        4 * facts.acting_parameters,
        facts.activations,
        count_bytes(layout.rows),
    )
    torch = _TORCH + _KERNELS * plan.agent.network.convolves
    network = torch + 4 * weights
    game = _EMULATOR * plan.hints.atari
    playing = 4 * activations + 4 * row * layout.stack
    acting = (
        game + playing + history_bytes(plan.spec, facts, layout) + 2 * layout.block_length * row
    )
    workers = 0 if game else actors.workers * (_WORKER + library)
    asked = min(actors.count * actors.envs, max(actors.envs, config.inference.batch_size))
    scored = min(config.evaluation.envs, config.evaluation.episodes)
    requests = 3 * plan.prefetch * plan.batch_bytes
    stored = stored_bytes(plan, plan.hints) / config.replay.shards
    learning = (
        _LEARNER_COPIES * max(weights, 4 * facts.trained_parameters)
        + requests / config.learner.count
        + _batch_bytes(plan, activations)
    )
    return {
        "replay": _PYTHON + stored + requests + min(stored, 2 * PIECE_BYTES),
        "learner": torch + learning,
        "relay": _PYTHON + 4 * weights,
        "inference": network + asked * playing,
        "actor": (_PYTHON if actors.inference == "remote" else network)
        + library
        + workers
        + actors.envs * acting,
        "evaluator": network + library + scored * (game + playing),
        "coordinator": _PYTHON + library + 6 * weights,
    }


def _batch_bytes(plan: Plan, activations: int) -> float:
    """The memory of a learner's unpacked batches and its update. `auto` counts as a CPU."""
    config, layout = plan.config, plan.layout
    items, gpu = (
        config.learner.batch_size // config.learner.count,
        config.learner.device.startswith("cuda"),
    )
    rows, row = items * len(layout.offsets), count_bytes(layout.rows)
    packed = row - count_bytes(layout.plain_rows)
    frames = packed * (rows + 2 * items * (layout.stack - 1))
    unpacked = frames * (1 + prefetch_threads(math.inf, bool(packed), gpu))
    if gpu:  # each has a pinned copy, whose size is rounded up to a power of two
        return 3 * unpacked
    trained = rows + items * layout.offsets[0]  # without the burn-in
    return unpacked + 2 * rows * row * layout.stack + 4 * trained * activations


def run_bytes(plan: Plan, inline: bool = False) -> dict[str, float]:
    """The expected memory of all processes of each role. An inline run loads libraries once."""
    config = plan.config
    counts = config.processes | {"coordinator": 1} | ({"relay": 0} if inline else {})
    actor = _PYTHON if config.actors.inference == "remote" else _TORCH
    shared = {"replay": _PYTHON, "inference": _TORCH, "actor": actor, "evaluator": _TORCH}
    shared = shared if inline else {}
    return {
        role: counts[role] * (size - shared.get(role, 0))
        for role, size in process_bytes(plan).items()
        if counts[role]
    }


def _list_sizes(sizes: dict[str, float]) -> str:
    parts = ", ".join(f"{role} {format_bytes(size)}" for role, size in sizes.items())
    return f"expected memory: {format_bytes(sum(sizes.values()))} ({parts})"


def describe_memory(plan: Plan, sizes: dict[str, float]) -> str:
    text = _list_sizes(sizes)
    if plan.config.replay.max_bytes:
        return f"{text}. replay.max_bytes holds some {steps_within_max_bytes(plan):,} steps"
    if plan.layout.packed:
        worst = stored_bytes(plan, dataclasses.replace(plan.hints, compression=1))
        text += (
            f". Frames compress to {plan.hints.compression or 1:.1%}; if they ceased to, replay "
            f"would grow to {format_bytes(worst)}, unless replay.max_bytes is set"
        )
    return text


def check_fits(plan: Plan, sizes: dict[str, float], resuming: bool = False) -> None:
    """Refuses a run whose roles on this machine, with these `sizes`, would not fit.

    A run that exists is only warned, since the settings that would help cannot change any more.
    """
    config, (limit, whose) = plan.config, usable_memory()
    needed = max(config.replay.warmup, config.learner.batch_size * plan.layout.trained_steps)
    if sum(sizes.values()) > limit:
        problem = f"{_list_sizes(sizes)}, but {whose} has {format_bytes(limit)}"
        advice = f"Lower {_SMALLER_BY[max(sizes, key=lambda role: sizes[role])]}."
    elif "replay" in sizes and (steps := steps_within_max_bytes(plan)) < needed:
        problem = f"replay.max_bytes holds some {steps:,} steps"
        advice = f"The warm-up or one batch needs {needed:,}."
    else:
        return
    if not resuming:
        raise ConfigError(f"{problem}. {advice}")
    _log.warning("%s", problem)
