"""What a sweep varies: a list of tasks, a list of variants and a grid, all crossed."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...configs.loading import Layers, Source, read_layers, read_overrides
from ...configs.settings import EXTENDS, Pairs, apply_pairs, merging_pairs, pairs_of
from ...configs.yaml_text import flow_yaml, parse_yaml
from ...core.errors import ConfigError
from ...storage.files import read_bytes, user_path
from ...tracking.labels import Labels
from ...tracking.run_folder import run_name

Listed = Mapping[str, Mapping[str, Any]] | str | Path  # settings by label, or a file of those
Grid = Mapping[str, Iterable[Any]] | Sequence[str]  # values by key, or texts such as `key=a,b`

MAX_RUNS = 10_000
_LONGEST_LABEL = 80
_THE_TASKS_OWN = ("env.id", "env.wrappers")  # which a variant could only replace whole


class Entry(NamedTuple):
    """A task or a variant."""

    label: str = ""
    pairs: Pairs = []  # noqa: RUF012
    base: str | None = None  # what it extends
    folder: Path | None = None  # of its file, beside which its modules may lie


class Point(NamedTuple):
    """The settings of one group of runs."""

    task: Entry
    variant: Entry
    values: list[str]  # of the grid, as `key=value`

    @property
    def labels(self) -> Labels:
        return Labels(self.task.label, self.variant.label)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(one.partition("=")[0] for one in self.values)

    @property
    def overrides(self) -> list[str]:
        """A variant's mappings are merged with the task's, as a file's are with its base's."""
        below = apply_pairs({}, self.task.pairs)
        merged = [
            pair
            for key, value in self.variant.pairs
            for pair in merging_pairs(key, value, below.get(key))
        ]
        return [*as_texts([*self.task.pairs, *merged]), *self.values]

    def name(self, seed: int) -> str:
        return run_name([*self.labels.in_name(), *self.values], seed)

    def layers(self, source: Source, overrides: list[str]) -> Layers:
        """What an entry extends takes the place of the source's preset."""
        layers = read_layers(source, [*overrides, *self.overrides])
        if extended := self.variant.base or self.task.base:
            base = read_layers(extended)
            own, has_file = [*base.own, *layers.own], base.has_file or layers.has_file
            layers = Layers(
                base.preset, base.inherited, own, has_file, base.folders + layers.folders
            )
        folders = [one.folder for one in (self.task, self.variant) if one.folder]
        return layers._replace(folders=[*layers.folders, *folders])


def cross(tasks: Sequence[Entry], variants: Sequence[Entry], grid: Grid, seeds: int) -> list[Point]:
    """Every combination. It refuses one in which a setting would silently undo another."""
    axes = dict(named := _axes(grid))
    if seeds < 1:
        raise ConfigError("--seeds: should be at least 1")
    if len(axes) < len(named) or ("seed" in axes and seeds > 1):
        raise ConfigError("--grid: give each key once, and seeds either there or with --seeds")
    tasks, variants = tasks or [Entry()], variants or [Entry()]
    if math.prod(map(len, (tasks, variants, *axes.values()))) * seeds > MAX_RUNS:
        raise ConfigError(f"a sweep may have {MAX_RUNS:,} runs")
    for task, variant in itertools.product(tasks, variants):
        with naming(Labels(task.label, variant.label)):
            ours, theirs = ({key for key, _ in one.pairs} for one in (task, variant))
            for key in sorted((ours | theirs) & axes.keys()):
                raise ConfigError(f"{key}: --grid sets it too, and would undo this")
            for key in sorted(ours & theirs & {*_THE_TASKS_OWN}):
                raise ConfigError(f"{key}: the variant would replace the task's")
            if task.base and variant.base:
                raise ConfigError(f"{EXTENDS}: only one of the two can have it")
    combinations = itertools.product(tasks, variants, itertools.product(*axes.values()))
    return [Point(task, variant, [*values]) for task, variant, values in combinations]


def read_list(kind: str, listed: Listed | None, texts: Iterable[str] = ()) -> list[Entry]:
    """The tasks or variants of a mapping or a file, and then those of `LABEL={…}` texts."""
    option, folder, entries = f"--{kind}s", None, []
    if isinstance(listed, str | Path):
        path = user_path(listed)
        try:
            listed, folder = parse_yaml(read_bytes(path), str(path)) or {}, path.resolve().parent
        except OSError as error:
            raise ConfigError(f"{option}: cannot read {path}: {error.strerror}") from None
    if listed is not None:
        if not (isinstance(listed, Mapping) and listed):
            raise ConfigError(f"{option}: should map labels to settings, as `a: {{seed: 1}}` does")
        entries += [_entry(kind, label, settings, folder) for label, settings in listed.items()]
    for text in texts:
        if not (match := re.fullmatch(r"(.*?)=\s*(\{.*)", text, re.DOTALL)):
            raise ConfigError(f"--{kind}: {text!r} should be like 'long={{agent.n_step: 8}}'")
        entries.append(_entry(kind, match[1], parse_yaml(match[2], f"--{kind} {match[1]}"), None))
    folded = [entry.label.casefold() for entry in entries]  # as some file systems have them
    for entry in [one for one in entries if folded.count(one.label.casefold()) > 1]:
        raise ConfigError(f"{kind} {entry.label!r}: the label is given twice, in whatever case")
    return entries


@contextlib.contextmanager
def naming(labels: Labels) -> Iterator[None]:
    """Begins the message of a ConfigError with the task and the variant that it concerns."""
    try:
        yield
    except ConfigError as error:
        named = ", ".join(f"{kind} {one!r}" for kind, one in labels._asdict().items() if one)
        raise ConfigError(f"{named}: {error}" if named else str(error)) from None


def as_texts(pairs: Iterable[tuple[str, Any]]) -> list[str]:
    return [f"{key}={flow_yaml(value)}" for key, value in pairs]


def _entry(kind: str, label: Any, settings: Any, folder: Path | None) -> Entry:
    label = str(label).strip() if type(label) in (str, int, float) else ""
    if not (0 < len(label) <= _LONGEST_LABEL and label.isprintable()):
        raise ConfigError(f"each {kind} needs a label: a line of 1 to {_LONGEST_LABEL} characters")
    with naming(Labels(**{kind: label})):
        if not isinstance(settings, Mapping | None):
            raise ConfigError("should hold settings, such as {agent.n_step: 8}")
        tree = dict(read_overrides(settings or {}))
        if not isinstance(base := tree.pop(EXTENDS, None), str | None):
            raise ConfigError(f"{EXTENDS}: should be one preset's name, or the path of one file")
        if base and folder and (folder / user_path(base)).is_file():
            base = str(folder / user_path(base))
        return Entry(label, pairs_of(tree), base, folder)


def _axes(grid: Grid) -> list[tuple[str, list[str]]]:
    """Each key of the grid, with an override for each of its values."""
    axes = []
    for key, values in read_overrides(grid) if isinstance(grid, Mapping) else map(_axis, grid):
        if not (isinstance(values, list) and values):
            raise ConfigError(f"--grid: {key!r} should list values, as in learner.lr=1e-3,3e-4")
        axes.append((key, as_texts((key, one) for one in values)))
    return axes


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    values = parse_yaml(f"[{listed}]", f"--grid {key}")
    has_brackets = len(values) == 1 and isinstance(values[0], list)
    return key.strip(), values[0] if has_brackets else values
