"""Tries whether a run's checkpoints and replay still fit its algorithm under other settings."""

import contextlib
import zlib
from typing import Any, NamedTuple

from ...configs.changes import (
    LOCAL_KEYS,
    changed_keys,
    describe_changes,
    refuse_changes,
    shared_settings,
)
from ...configs.loading import with_defaults
from ...configs.schema import Config
from ...configs.settings import apply_pairs, validate
from ...core.errors import ConfigError
from ...core.spec import EnvSpec, MemoryHints
from ...protocol.messages import RunFacts
from ...tracking.resumption import Resumption
from ...tracking.stored_run import StoredRun
from ..plan import Plan, make_plan
from .probe import probe


class Part(NamedTuple):
    """A column of replay, or a tensor of the learner."""

    form: Any  # its shape and dtype
    checksum: int = 0  # of a tensor's first values


def check_resumption(plan: Plan, run: StoredRun) -> Resumption:
    """The run's next start. Raises ConfigError for a setting on which anything stored depends."""
    trained = with_defaults(run.config.trained, plan.facts.algorithm.defaults)
    resumption = Resumption(run, plan.agent, trained)
    if changed_keys(plan.config, trained, LOCAL_KEYS):
        probe(_check_changes, plan.config, trained, plan.spec, torch=True)
    return resumption


def _check_changes(config: Config, trained: Config, spec: EnvSpec) -> None:
    """A tensor that starts otherwise counts too: the checkpoint would silently undo that change."""
    try:
        old = _stored_parts(trained, spec)
    except ConfigError:  # its code has changed, so the learner must judge the checkpoint
        return
    if (new := _stored_parts(config, spec)) == old:
        return
    # Values from a generator that has no seed differ each time, so only their form counts.
    again = _stored_parts(trained, spec)
    unseeded = {name for name in old if old[name] != again.get(name)}

    def misfits(parts: dict[str, Part]) -> list[str]:
        differing = sorted(name for name in old | parts if old.get(name) != parts.get(name))
        return [
            name
            for name in differing
            if not (name in unseeded and name in parts and parts[name].form == old[name].form)
        ]

    if not (found := misfits(new)):
        return
    changes, culprits = changed_keys(config, trained, LOCAL_KEYS), {}
    before = shared_settings(trained)
    for key, values in changes.items():
        with contextlib.suppress(ConfigError):  # the key may need another of the changes
            if misfits(_stored_parts(validate(apply_pairs(before, [(key, values[0])])), spec)):
                culprits[key] = values
    advice = f"The {found[0]} that it has stored depends on that, so start a new run."
    raise refuse_changes(describe_changes(culprits or changes), advice)


def _stored_parts(config: Config, spec: EnvSpec) -> dict[str, Part]:
    from ...agents.loading import build_algorithm
    from ...agents.tensors import export_weights
    from .trial import try_algorithm

    plan = make_plan(config, RunFacts(spec, MemoryHints(), try_algorithm(config, spec)))
    columns = plan.layout.rows | plan.layout.records
    return {f"column {name}": Part(column) for name, column in columns.items()} | {
        f"tensor {name}": Part((array.shape, array.dtype), zlib.crc32(array.tobytes()))
        for name, array in export_weights(build_algorithm(plan.agent, True, seed=0)).items()
    }
