"""A command for a run that exists already: its config, and what in it may differ from the run's.

The run's record takes the place of the preset and of the defaults, which may have been retuned
since. Only what the user's own files and overrides say lies on top of it.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ..core.errors import ConfigError
from .loading import Layers, Overrides, Source, parse_config, read_layers, read_overrides
from .schema import Config
from .settings import Pairs, Settings, apply_pairs, dotted_values, validate, yielding
from .yaml_text import flow_yaml

# Keys that concern one process alone, so they need not agree between roles. Each is a prefix.
LOCAL_KEYS = (
    *("stop.", "cluster.", "checkpoint.", "actors.workers", "evaluation.cpu_share"),
    *("inference.device", "inference.threads"),
    *("learner.cuda_graphs", "learner.device", "learner.precision", "learner.threads"),
)
# Keys on which nothing that qtroupe stores depends. What an algorithm stores is tried.
RESUMABLE_KEYS = (
    *LOCAL_KEYS,
    *("algorithm.kwargs.", "env.on_error", "env.single_copy", "inference."),
    *("replay.beta", "replay.max_ratio", "replay.ratio", "replay.warmup"),
    *("agent.double_q", "agent.munchausen", "agent.priority_eta", "agent.trace"),
    *("agent.action_gap", "agent.gamma_warmup", "agent.loss", "actors.patience"),
    *("agent.rollout_length", "agent.rollout_mode"),
    *("actors.count", "actors.epsilon", "actors.exploration", "actors.hold", "actors.inference"),
    *("actors.redraw_epsilon", "actors.stagger", "start.imitation", "start.share"),
    *("learner.adam_eps", "learner.batch_size", "learner.count", "learner.lr"),
    *("learner.max_grad_norm", "learner.prefetch", "learner.publish_every", "learner.relays"),
    *("learner.soft_target", "learner.target_every"),
    *("evaluation.confirmation_episodes", "evaluation.envs"),
    *("evaluation.every", "evaluation.schedule", "self_play."),
)
# Keys that a resume may change within limits, each with its test of the new and the old value.
LIMITED_KEYS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "actors.envs": ("only grow", operator.ge),  # fewer would get seeds that the run has used
    "replay.alpha": ("change unless it was 0", lambda _, old: bool(old)),  # 0 keeps no priorities
    "replay.capacity": ("only grow", operator.ge),
    "replay.max_bytes": ("only grow", lambda new, old: (new or math.inf) >= (old or math.inf)),
    "team.auxiliary_weight": ("change unless it is 0", lambda new, old: bool(new) == bool(old)),
}
_TASK = "env.id"  # a preset for another task is a mistake, and no retuning


def changed_keys(
    given: Config, run: Config, ignored: tuple[str, ...]
) -> dict[str, tuple[Any, Any]]:
    """Each key or option of the algorithm that differs, with the given value and the run's."""
    new, old = dotted_values(given), dotted_values(run)
    if given.algorithm.id == run.algorithm.id:
        for name in given.algorithm.kwargs | run.algorithm.kwargs:
            for values, config in ((new, given), (old, run)):
                values[f"algorithm.kwargs.{name}"] = config.algorithm.kwargs.get(name)
        del old["algorithm"]
    return {
        key: (new[key], value)
        for key, value in old.items()
        if new[key] != value and repr(new[key]) != repr(value)  # NaN equals nothing
        if not key.startswith(ignored)
    }


def describe_changes(changes: dict[str, tuple[Any, Any]]) -> str:
    texts = (f"{key} is {new!r} here and {old!r} in the run" for key, (new, old) in changes.items())
    return "; ".join(texts)


def other_experiment(given: Config, run: Config) -> str:
    """Names each difference that concerns more than one process. Empty if there is none."""
    return describe_changes(changed_keys(given, run, LOCAL_KEYS))


def unresumable(given: Config, run: Config) -> str:
    """Names each difference that a resume refuses. Empty if there is none."""
    found = []
    for key, values in changed_keys(given, run, RESUMABLE_KEYS).items():
        if key not in LIMITED_KEYS:
            found.append(describe_changes({key: values}))
        elif not LIMITED_KEYS[key][1](*values):
            found.append(f"{describe_changes({key: values})}, and may {LIMITED_KEYS[key][0]}")
    return "; ".join(found)


def refuse_changes(changes: str, advice: str = "") -> ConfigError:
    """The error for a resume with these `changes`."""
    advice = advice or "What it has stored depends on that, so start a new run."
    return ConfigError(f"a run cannot go on with other settings: {changes}. {advice}")


def shared_settings(config: Config) -> Settings:
    """The values on which all roles of a run agree."""
    return {
        key: one for key, one in dotted_values(config).items() if not key.startswith(LOCAL_KEYS)
    }


def load_recorded(layers: Layers, recorded: Config, afresh: Iterable[str] = ()) -> Config:
    """The config of the layers over a run's record. The keys or sections `afresh` ignore that."""
    # A user's file is all that there is to say about one process, such as its stop rules.
    afresh = [*afresh, _TASK, *(LOCAL_KEYS if layers.has_file else ["cluster"])]
    settings = {key: one for key, one in layers.inherited.items() if overlaps(key, afresh)}
    kept = {key: one for key, one in dotted_values(recorded).items() if not overlaps(key, afresh)}
    return layers.check(_laid_over(yielding(settings | kept, layers.own), layers.own))


def own_overrides(source: Source, overrides: Overrides) -> list[str]:
    """What the user's own files and overrides set, as `key=value`. Of a preset, only its task."""
    layers = read_layers(source, overrides)
    task = [(_TASK, layers.inherited[_TASK])] if layers.preset else []
    return [f"{key}={flow_yaml(value)}" for key, value in [*task, *layers.own]]


def override_recorded(recorded: Config, overrides: list[str]) -> Config:
    """A run's record with `own_overrides` on top."""
    pairs = [pair for one in overrides for pair in read_overrides(one)]
    return validate(_laid_over(dotted_values(recorded), pairs))


def with_run_settings(config: Config, run_config: str) -> Config:
    """A role's config with the run's settings, but for the keys that concern one process."""
    own = dotted_values(config, only_given=True)
    return validate(own | shared_settings(parse_config(run_config)))


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Whether the key is one of the others, lies within one, or holds one."""
    ours = f"{key}."
    theirs = (f"{one.removesuffix('.')}." for one in others)
    return any(ours.startswith(one) or one.startswith(ours) for one in theirs)


def _laid_over(below: Settings, own: Pairs) -> Settings:
    settings = apply_pairs(below, own)
    # A file that gives some of an algorithm's options leaves the others as they were.
    before, after = below.get("algorithm"), settings.get("algorithm")
    if isinstance(before, dict) and isinstance(after, dict) and after.get("id") == before["id"]:
        options = after.get("kwargs", {})
        if isinstance(options, dict):
            settings["algorithm"] = after | {"kwargs": before.get("kwargs", {}) | options}
    return settings
