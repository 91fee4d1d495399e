"""Tries the environment and the algorithm once, for the plan of a run that is about to start.

For a stored run, it also tries whether checkpoints and replay still fit under the new settings.
"""

import contextlib
import logging
import math
import zlib
from collections.abc import Collection, Iterable
from dataclasses import replace

from ...actors.layout import choose_layout
from ...configs.changes import (
    LOCAL_KEYS,
    changed_keys,
    describe_changes,
    refuse_changes,
    shared_settings,
)
from ...configs.loading import with_defaults
from ...configs.schema import FIELDS, Config
from ...configs.settings import apply_pairs, validate
from ...core import seeds
from ...core.algorithm_facts import AlgorithmFacts
from ...core.errors import ConfigError, RunError
from ...core.experience import Arrays, Layout, count_bytes
from ...core.ragged import join
from ...core.sets import gather_items, presence, resized, rooms
from ...core.spec import EnvSpec, MemoryHints
from ...envs.atari import plays_atari
from ...envs.batched import random_steps
from ...envs.multiagent.tables import Tables
from ...envs.opening import open_envs
from ...envs.probing import match_reward_inputs, probe_run
from ...envs.registrations import (
    Registrations,
    as_record,
    refuse_other_registrations,
    registrations_here,
)
from ...evaluation.contestants import try_player
from ...evaluation.referee import enter_fixed
from ...processes.machine import peak_memory
from ...protocol.messages import RunFacts
from ...protocol.packing import pack_column
from ...roles.place import Plan
from ...tracking.resumption import Resumption
from ...tracking.stored_run import StoredRun
from ..plan import make_plan
from .origin import opponent_files
from .probe import probe, probing

_MARGIN = 1.25  # a trained agent sees more than a random one does
_log = logging.getLogger(__name__)


def preflight(
    config: Config,
    imports_algorithm: bool = False,
    run: StoredRun | None = None,
    unwritten: Collection[str] = (),
) -> Plan:
    """Unless it `imports_algorithm`, this process stays free of torch and of the user's code.

    `run` is the one that is to go on. No warning names the keys that are `unwritten` by the user,
    or that stay as that run has them.
    """
    unwritten = _unchanged(config, run) if run else unwritten
    stored, opponents = run and run.spec, opponent_files(config, run)
    with contextlib.nullcontext() if imports_algorithm else probing():
        callers = registrations_here(config)
        spec, evaluation, hints = probe(_probe_envs, config, stored, callers)
        if imports_algorithm and not stored:
            spec = replace(spec, registered=as_record(callers))
        algorithm = probe(_try_algorithm, config, spec, unwritten, torch=True)
        if evaluation and algorithm.state_shape and not stored:
            spec, evaluation = probe(match_reward_inputs, config, _seed(config), spec, evaluation)
        plan = make_plan(config, RunFacts(spec, hints, algorithm, evaluation, opponents))
        if any(name != "random" for _, name in config.fixed_players):
            probe(_try_opponents, plan.config, plan, torch=True)
        # Only sets depend on the hints, and a table's size where images or records are large.
        large = not plan.has_rollouts and (plan.layout.packed or algorithm.defaults.sequences)
        if not (large or spec.sets):
            return plan
        return make_plan(config, replace(plan.facts, hints=probe(_sample, plan.config, plan)))


def preflight_from_spec(config: Config, spec: EnvSpec, run: StoredRun | None = None) -> Plan:
    """The plan of a run whose spec is known, made without opening its environment."""
    unwritten = _unchanged(config, run) if run else ()
    with probing():
        algorithm = probe(_try_algorithm, config, spec, unwritten, torch=True)
    return make_plan(config, RunFacts(spec, MemoryHints(), algorithm))


def show_warnings(plans: Iterable[Plan]) -> None:
    """Logs what the trial has found about the plans' algorithms, each thing once."""
    for warning in dict.fromkeys(one for plan in plans for one in plan.facts.algorithm.warnings):
        _log.warning("warning: %s", warning)


def _unchanged(config: Config, run: StoredRun) -> frozenset[str]:
    return frozenset(FIELDS.keys() - changed_keys(config, run.config.trained, ()).keys())


def check_resumption(plan: Plan, run: StoredRun) -> Resumption:
    """The run's next start. Raises ConfigError for a setting on which anything stored depends."""
    trained = with_defaults(run.config.trained, plan.facts.algorithm.defaults)
    resumption = Resumption(run, plan.agent, trained)
    if changed_keys(plan.config, trained, LOCAL_KEYS):
        probe(_check_changes, plan.config, trained, plan.spec, torch=True)
    return resumption


def _seed(config: Config) -> int:
    return seeds.evaluation_seed(config.seed) - 1


def _probe_envs(
    config: Config, stored: EnvSpec | None, callers: Registrations
) -> tuple[EnvSpec, EnvSpec | None, MemoryHints]:
    """The specs for training and for evaluation, and what the environment's libraries take."""
    peak = peak_memory()
    spec, evaluation = probe_run(config, _seed(config), stored)
    refuse_other_registrations(config, callers)  # once the modules have made their own
    hints = MemoryHints(library_bytes=peak_memory() - peak, atari=plays_atari(config.env))
    return spec, evaluation, hints


def _try_algorithm(
    config: Config, spec: EnvSpec, unwritten: Collection[str] = ()
) -> AlgorithmFacts:
    from .trial import try_algorithm

    return try_algorithm(config, spec, unwritten)


def _try_opponents(config: Config, plan: Plan) -> None:
    """Each on the environment on which it will play."""
    for key, name in config.fixed_players:
        trains, files = key.startswith("self_play"), plan.facts.opponents
        env, spec = (config.env, plan.spec) if trains else plan.evaluation
        with contextlib.closing(open_envs(env, spec, 1, scoring=True)) as tables:
            assert isinstance(tables, Tables)
            if name in files:
                enter_fixed(key, name, tables, config, files)
            else:
                try_player(key, name, tables, config.actors.workers * trains)


def _sample(config: Config, plan: Plan) -> MemoryHints:
    """Plays at random, for the length of episodes, the sizes of sets, and compression.

    A slow environment gives less than a block, which compresses worse. Of a game's seats, it
    follows the one that moves first.
    """
    block: list[Arrays] = []
    sizes: list[tuple[int, int]] = []
    steps = episodes = 0
    followed, most = None, dict.fromkeys(rooms(plan.spec), 1)
    with (
        contextlib.suppress(RunError),  # an actor will meet it too, under `env.on_error`
        contextlib.closing(open_envs(config.env, plan.spec, 1)) as envs,
    ):
        for rows in random_steps(envs, plan.spec, _seed(config)):
            for one in plan.spec.sets:
                counts = presence(plan.spec, one, rows.observation).sum(-1)
                most[one.name] = int(counts.max(initial=most[one.name]))
            followed = rows.envs[0] if followed is None else followed
            if not len((step := rows.select(rows.envs == followed)).envs):
                continue
            block.append(gather_items(plan.spec, step.observation).rows)
            if len(block) == plan.layout.block_length:
                sizes, block = [*sizes, _packed(block, plan.layout)], []
            steps, episodes = steps + int(not step.first[0]), episodes + int(step.last[0])
        sizes = sizes or [_packed(block, plan.layout)]
    items = {one: min(room, _width(most[one])) for one, room in rooms(plan.spec).items()}
    usual = choose_layout(config, resized(plan.spec, items), plan.facts.algorithm)
    length, packed = map(sum, zip((0, 0), *sizes, strict=True))
    raw = length * count_bytes({name: usual.rows[name] for name in usual.packed})
    return replace(
        plan.hints,
        items=items,
        compression=min(1, _MARGIN * packed / raw) if raw else 1,
        episode_steps=steps / episodes if episodes else None,
    )


def _width(most: int) -> int:
    """The columns of a set with so many items, and some more, are this long."""
    return 1 << (math.ceil(_MARGIN * most) - 1).bit_length()


def _packed(block: list[Arrays], layout: Layout) -> tuple[int, int]:
    """A block's rows, and the packed bytes of its images and items."""
    rows = {name: join([row[name][:, None] for row in block], 1) for name in layout.packed if block}
    return len(block), sum(pack_column(rows, name, layout).data.size for name in rows)


def _check_changes(config: Config, trained: Config, spec: EnvSpec) -> None:
    """A tensor that starts otherwise counts too: the checkpoint would silently undo that change."""
    try:
        old = _stored_parts(trained, spec)
    except ConfigError:  # its code has changed, so the learner must judge the checkpoint
        return

    def differences(other: Config) -> set[tuple[str, str]]:
        return {part for part, _ in old.items() ^ _stored_parts(other, spec).items()}

    found = differences(config)
    # Values from a generator that has no seed differ each time, so only their form counts.
    unseeded = found and differences(trained)
    if not (found := found - unseeded):
        return
    changes, culprits = changed_keys(config, trained, LOCAL_KEYS), {}
    before = shared_settings(trained)
    for key, values in changes.items():
        with contextlib.suppress(ConfigError):  # the key may need another of the changes
            if differences(validate(apply_pairs(before, [(key, values[0])]))) - unseeded:
                culprits[key] = values
    advice = f"The {min(found)[0]} that it has stored depends on that, so start a new run."
    raise refuse_changes(describe_changes(culprits or changes), advice)


def _stored_parts(config: Config, spec: EnvSpec) -> dict[tuple[str, str], object]:
    """The form of replay's columns and of the learner's tensors, and the latter's first values."""
    from ...agents.loading import build_algorithm
    from ...agents.tensors import export_weights

    plan, parts = make_plan(config, RunFacts(spec, MemoryHints(), _try_algorithm(config, spec))), {}
    for name, column in (plan.layout.rows | plan.layout.records).items():
        parts[f"column {name}", "form"] = column
    for name, array in export_weights(build_algorithm(plan.agent, True, seed=0)).items():
        parts[f"tensor {name}", "form"] = array.shape, array.dtype
        parts[f"tensor {name}", "values"] = zlib.crc32(array.tobytes())
    return parts
