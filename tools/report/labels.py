"""Short labels that tell groups of runs apart."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from ...configs.changes import overlaps
from ...configs.yaml_text import flow_yaml
from ...tracking.sweep_names import grid_keys

Settings = Mapping[str, Any]
_IGNORED_KEYS = ("seed", "cluster.", "checkpoint.")
_CAUSES = ("algorithm", "env.id")  # from which the defaults of many other keys follow
_FEW_KEYS = 2
_LONGEST_TEXT = 48


class Unlabelled(NamedTuple):
    """A group's settings, and the names of its runs' folders."""

    settings: Settings
    names: list[str]


def differing_keys(settings: Sequence[Settings]) -> list[str]:
    """The config keys that differ, apart from seed, cluster and checkpoints."""
    return [
        key
        for key in dict.fromkeys(key for one in settings for key in one)
        if not key.startswith(_IGNORED_KEYS) and len({repr(one.get(key)) for one in settings}) > 1
    ]


def label_groups(groups: Sequence[Unlabelled]) -> list[str]:
    """A label for each group: its point of a sweep's grid, its few own settings, or its name."""
    differing = differing_keys([group.settings for group in groups])
    labels = [_label(group, groups, differing) for group in groups]
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        places = [place for place, one in enumerate(labels) if one == label]
        keys = _telling_keys([groups[place].settings for place in places])
        keys = [key for key in keys if f" {key}=" not in f" {label}"]
        for place in places if keys else ():
            labels[place] = f"{label}, {_pairs(groups[place].settings, keys)}"
    counts = Counter(labels)  # values may differ only where they were cut
    return [one + f" ({place})" * (counts[one] > 1) for place, one in enumerate(labels, 1)]


def _label(group: Unlabelled, groups: Sequence[Unlabelled], differing: list[str]) -> str:
    settings, paths = group.settings, [PurePath(name) for name in group.names]
    folder = str(paths[0].parent) if len({path.parent for path in paths}) == 1 else "."
    grids = [grid_keys(path.name) for path in paths]
    if keys := _leaves(next(filter(None, grids), []), settings, differing):
        return f"{_cut(folder)}: " * (folder != ".") + _pairs(settings, keys)
    if 0 < len(differing) <= _FEW_KEYS:
        return _pairs(settings, differing)
    if len(paths) == 1 and grids[0] is None:
        return _cut(group.names[0])
    others = {PurePath(name).parent for one in groups if one is not group for name in one.names}
    if folder != "." and paths[0].parent not in others:
        return _cut(folder)
    if differing:
        return _pairs(settings, _telling_keys([one.settings for one in groups])) + ", …"
    return f"{settings['algorithm']} on {settings['env.id']}"


def _leaves(grid: list[str], settings: Settings, differing: list[str]) -> list[str]:
    """The settings that show a grid's keys, of which one may be a section or part of a value."""
    leaves = []
    for key in grid:
        key = key if key in settings else key.removesuffix(".id")
        known = key in settings or key in differing
        leaves += [key] if known else [one for one in differing if overlaps(one, [key])]
    return list(dict.fromkeys(leaves))


def _telling_keys(settings: Sequence[Settings]) -> list[str]:
    """Few keys whose values tell all these apart."""
    keys, differing = [], differing_keys(settings)

    def kinds(*more: str) -> int:
        return len({repr([one.get(key) for key in (*keys, *more)]) for one in settings})

    keys += [key for key in _CAUSES if key in differing]
    while differing and kinds(best := max(differing, key=kinds)) > kinds():
        keys.append(best)
    return keys


def _pairs(settings: Settings, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={_cut(flow_yaml(settings.get(key)))}" for key in keys)


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"
