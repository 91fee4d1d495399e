"""The memory and the open files that a run's processes need, and the refusal of what cannot fit."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from typing import Self

import psutil

from ...actors.builder import history_bytes
from ...configs.schema import Config
from ...core.errors import ConfigError
from ...core.experience import count_bytes
from ...core.spec import MemoryHints
from ...processes import keeper
from ...processes.logs import in_background
from ...processes.machine import prefetch_threads, raise_file_limit, usable_memory
from ...processes.own_process import descendants
from ...replay.footprint import bytes_per_step, reserve_bytes
from ...replay.snapshots import PIECE_BYTES
from ...roles.place import Plan
from ..plan import acting_networks, usual_spec

_MIB = 2**20
# Measured, with the libraries loaded and nothing else.
_PYTHON = 80 * _MIB
_TORCH = 260 * _MIB
_KERNELS = 40 * _MIB  # of convolutions
_WORKER = 60 * _MIB
_EMULATOR = 2 * _MIB
# Both networks, gradients, Adam's two, a checkpoint of those, and weights on their way out.
_LEARNER_COPIES = 12
_BUFFER_COPIES = 3  # with the two by which a tape is checked, or a checkpoint
# For each role: its connections for heartbeats, for requests and for leaving.
_COORDINATOR_FILES = 3
# Besides those: the socket to the role's keeper, its record, and one more while it reconnects.
_SUPERVISOR_FILES = _COORDINATOR_FILES + 3
_WORKER_FILES = 3  # in the actor, for each worker of its pool
_OWN_FILES = 20  # ZeroMQ's own, locks, metrics, and what is open for a moment
_LEAK_FACTOR = 3
_WATCHING_SHARE = 0.002  # of the time. Finding the children reads every process of the machine.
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
_WITH_ROLLOUTS = {
    "replay": "actors.count, actors.envs or agent.rollout_length",
    "learner": "actors.envs, agent.rollout_length or learner.batch_size",
    "actor": "actors.count, actors.envs or agent.rollout_length",
}


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 999.5 * _MIB else f"{size / _MIB:.3g} MiB"


def _stored_bytes(plan: Plan, hints: MemoryHints) -> float:
    """The bytes that all shards hold, when they are as full as this run can make them."""
    config, layout = plan.config, plan.usual_layout
    steps = min(config.replay.capacity, config.stop.env_steps or math.inf)
    size = steps * bytes_per_step(config, layout, hints)
    size += config.replay.shards * (hints.compression or 1) * reserve_bytes(config, layout)
    return min(size, config.replay.max_bytes or math.inf)


def _steps_within_max_bytes(plan: Plan) -> int:
    replay, layout = plan.config.replay, plan.usual_layout
    if replay.max_bytes is None:
        return replay.capacity
    room = replay.max_bytes - replay.shards * reserve_bytes(plan.config, layout)
    return min(replay.capacity, int(room / bytes_per_step(plan.config, layout, plan.hints)))


def process_bytes(plan: Plan) -> dict[str, float]:
    """The expected memory of one process of each role."""
    config, facts, layout = plan.config, plan.facts.algorithm, plan.usual_layout
    actors, library = config.actors, plan.hints.library_bytes
    weights, activations = 4 * facts.acting_parameters, _activations(plan)
    row = count_bytes(layout.rows)
    torch = _TORCH + _KERNELS * plan.agent.network.convolves
    network = torch + 4 * weights
    game = _EMULATOR * plan.hints.atari
    # An environment's own step has a set's whole room.
    playing = 4 * activations + 4 * count_bytes(plan.layout.rows) * layout.stack
    building = history_bytes(usual_spec(plan.facts), facts, layout) + 2 * layout.block_length * row
    workers = 0 if game else actors.workers * (_WORKER + library)
    asked = min(actors.count * actors.envs, max(actors.envs, config.inference.batch_size))
    scored = min(config.evaluation.envs, config.evaluation.episodes)
    requests = 3 * plan.prefetch * plan.batch_bytes
    stored = _stored_bytes(plan, plan.hints) / config.replay.shards
    copies = _LEARNER_COPIES * max(weights, 4 * facts.trained_parameters)
    copies += _BUFFER_COPIES * facts.buffer_bytes
    batches = _batch_bytes(plan)
    if plan.has_rollouts:  # as rows, joined, compressed and sent
        building, stored = 4 * plan.batch_bytes / actors.envs, 0
        requests, batches = actors.count * plan.batch_bytes, _rollouts_bytes(plan)
    held = acting_networks(config)
    acting = network + (held - 1) * weights if held else _PYTHON
    pool = config.self_play.pool_size * weights * bool(plan.spec.sides)
    return {
        "replay": _PYTHON + stored + requests + min(stored, 2 * PIECE_BYTES),
        "learner": torch + copies + requests / config.learner.count + batches,
        "relay": _PYTHON + 4 * weights,
        "inference": network + asked * playing,
        "actor": acting + library + workers + actors.envs * (game + playing + building),
        "evaluator": network + library + scored * (game + playing),
        "coordinator": _PYTHON + library + 6 * weights + pool,
    }


def _activations(plan: Plan) -> int:
    """The float32 values that an update holds for one row, with the items to expect."""
    facts, items = plan.facts.algorithm, plan.hints.items
    each = facts.item_activations
    return facts.activations + sum(each[name] * (items.get(name, 1) - 1) for name in each)


def _batch_bytes(plan: Plan) -> float:
    """The memory of a learner's unpacked batches and its update. `auto` counts as a CPU."""
    learner, layout = plan.config.learner, plan.usual_layout
    items, gpu = learner.batch_size // learner.count, learner.device.startswith("cuda")
    rows, row = items * len(layout.offsets), count_bytes(layout.rows)
    packed = row - count_bytes(layout.plain_rows)
    frames = packed * (rows + 2 * items * (layout.stack - 1))
    unpacked = frames * (1 + prefetch_threads(math.inf, bool(packed), gpu))
    if gpu:  # each has a pinned copy, whose size is rounded up to a power of two
        return 3 * unpacked
    trained = rows + items * layout.offsets[0]  # without the burn-in
    return unpacked + 2 * rows * row * layout.stack + 4 * trained * _activations(plan)


def _rollouts_bytes(plan: Plan) -> float:
    """The same for a round's rollouts: unpacked, joined, in one pass, and in one minibatch."""
    config, layout = plan.config, plan.usual_layout
    rows = config.actors.count * config.actors.envs * len(layout.offsets)
    row, activations = count_bytes(layout.rows) * layout.stack, _activations(plan)
    return rows * (3 * row + activations) + config.learner.batch_size * (row + 4 * activations)


def run_bytes(plan: Plan, inline: bool = False) -> dict[str, float]:
    """The expected memory of all processes of each role. An inline run loads libraries once."""
    config = plan.config
    counts = config.processes | {"coordinator": 1} | ({"relay": 0} if inline else {})
    actor = _TORCH if acting_networks(config) else _PYTHON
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
    if items := plan.hints.items:
        text += ", for up to " + " and ".join(f"{n:,} items in {one}" for one, n in items.items())
    if plan.has_rollouts:
        return text
    if plan.config.replay.max_bytes:
        return f"{text}. replay.max_bytes holds some {_steps_within_max_bytes(plan):,} steps"
    if plan.layout.packed and not plan.layout.ragged:
        worst = _stored_bytes(plan, dataclasses.replace(plan.hints, compression=1))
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
    has_table = "replay" in sizes and not plan.has_rollouts
    needed = max(config.replay.warmup, config.learner.batch_size * plan.usual_layout.trained_steps)
    if sum(sizes.values()) > limit:
        problem = f"{_list_sizes(sizes)}, but {whose} has {format_bytes(limit)}"
        keys = _SMALLER_BY | _WITH_ROLLOUTS if plan.has_rollouts else _SMALLER_BY
        advice = f"Lower {keys[max(sizes, key=lambda role: sizes[role])]}."
    elif has_table and (steps := _steps_within_max_bytes(plan)) < needed:
        problem = f"replay.max_bytes holds some {steps:,} steps"
        advice = f"The warm-up or one batch needs {needed:,}."
    else:
        return
    if not resuming:
        raise ConfigError(f"{problem}. {advice}")
    _log.warning("%s", problem)


class MemoryWatch:
    """Warns when this process with its children passes 3 times `expected`, and at each doubling.

    A context manager. It looks from a thread of its own, since beside a busy one a look is slow.
    """

    def __init__(self, expected: float, subject: str = "it") -> None:
        self._expected, self._subject, self._closed = expected, subject, threading.Event()

    def __enter__(self) -> Self:
        in_background(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def accept_present_use(self) -> None:
        """Expects at least what is in use now. A GPU's libraries are not part of the estimate."""
        self._expected = max(self._expected, _bytes_in_use())

    def _watch(self) -> None:
        cost = reported = 0.0
        while not self._closed.wait(max(1, cost / _WATCHING_SHARE)):
            started = time.thread_time()
            if (used := _bytes_in_use()) > max(_LEAK_FACTOR * self._expected, 2 * reported):
                reported = used
                text = "%s uses %s of memory, where %s were expected. Something in it may leak."
                _log.warning(text, self._subject, format_bytes(used), format_bytes(self._expected))
            cost = time.thread_time() - started


def _bytes_in_use() -> int:
    total = 0
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.Error):
            if process.name() != keeper.TITLE:  # whose memory is all shared
                total += process.memory_info().rss
    return total


def check_open_files(config: Config, process: str) -> None:
    """Raises the limit on open files, and refuses a run that needs more, or ZeroMQ would abort.

    `process` names this one: it is a role, or `supervisor`, `coordinator` or `inline`.
    """
    counts, shards = config.processes, config.replay.shards
    roles, actors = sum(counts.values()), counts["actor"]
    workers = _WORKER_FILES * config.actors.workers
    actor = workers + 2 * shards  # a socket has a file for its mailbox, and one for its connection
    readers = counts["inference"] or actors
    for_peers = {
        "supervisor": max(_SUPERVISOR_FILES * roles, actor),
        "coordinator": _COORDINATOR_FILES * roles,
        "inline": 2 * roles + actors * (workers + shards + 1),
        "replay": actors + counts["learner"],
        "learner": counts["relay"] or readers,
        "relay": math.ceil(readers / (counts["relay"] or 1)),
        "inference": math.ceil(actors / (counts["inference"] or 1)),
        "actor": actor,
    }.get(process, 0)
    limit, needed = raise_file_limit(), psutil.Process().num_fds() + _OWN_FILES + for_peers
    if needed > limit:
        keys = "actors.count or actors.workers" if config.actors.workers else "actors.count"
        raise ConfigError(
            f"this run needs about {needed:,} open files in its {process} process, and the hard "
            f"limit is {limit:,}. Raise that (`ulimit -Hn` shows it), or lower {keys}."
        )
