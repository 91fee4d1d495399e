"""What a comparison across tasks starts from: each run's score, and each task's scale."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass as checked_dataclass

from ...configs.yaml_text import parse_yaml
from ...core.errors import ConfigError
from ...storage.files import read_bytes, user_path
from ...tracking.metrics import INFO_PREFIX
from .groups import Group, group_runs
from .runs import Run, read_runs

Weights = Literal["final", "best"]
Finite = Annotated[float, Field(allow_inf_nan=False)]
AXES = ("env_steps", "seconds")
_COLUMNS = ("task", "variant", "seed", "score")


@dataclass(frozen=True)
class Outcome:
    """One run's result, in its task's own units. A `score` of None says that it has none yet.

    `curve` has `(env_steps, seconds, score)` for each evaluation. NaN is a counter that is unknown.
    """

    task: str
    variant: str
    seed: int
    score: float | None
    failed: bool = False
    curve: Sequence[Sequence[float]] = ()


@checked_dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Scale:
    """A task's scores that are normalised to 0 and to 1. For a cost, `reference` is the lower."""

    random: Finite
    reference: Finite
    mark: Finite | None = None
    """The score to reach, in the task's own units."""
    metric: str | None = None
    """A figure from `info`, to be scored in place of the return."""

    def __post_init__(self) -> None:
        if self.random == self.reference:
            raise ValueError("random and reference should differ")


def read_scales(path: str | Path) -> dict[str, Scale]:
    """Each task's scale, from a YAML file of `task: {random: …, reference: …}`."""
    tree, scales = parse_yaml(_read(path), str(path)), {}
    if not (isinstance(tree, dict) and tree):
        raise ConfigError(f"{path}: expected lines such as `pong: {{random: -21, reference: 15}}`")
    for task, fields in tree.items():
        try:
            scales[str(task)] = TypeAdapter(Scale).validate_python(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, (task, *first["loc"])))
            raise ConfigError(
                f"{path}: {place}: {first['msg']}. A task has random and reference, and may have "
                "mark and metric."
            ) from None
    return scales


def read_outcomes(
    paths: Iterable[str | Path],
    weights: Weights = "final",
    scales: Mapping[str, Scale] | None = None,
) -> list[Outcome]:
    """The outcomes in runs, folders of runs and CSV files. `scales` may name figures to score."""
    groups, others = read_sources(paths)
    return outcomes_of(groups, weights, scales) + others


def read_sources(paths: Iterable[str | Path]) -> tuple[list[Group], list[Outcome]]:
    """The groups of our own runs, and the outcomes in CSV files."""
    given = list(dict.fromkeys(user_path(one).absolute() for one in paths))
    files = [one for one in given if one.suffix.lower() == ".csv" and not one.is_dir()]
    others = [outcome for file in files for outcome in _read_csv(file)]
    folders = [one for one in given if one not in files]
    return group_runs(read_runs(folders)) if folders else [], others


def outcomes_of(
    groups: Sequence[Group], weights: Weights, scales: Mapping[str, Scale] | None
) -> list[Outcome]:
    if weights not in ("final", "best"):
        raise ConfigError(f"--weights: should be final or best, not {weights!r}")
    metrics = {task: scale.metric for task, scale in (scales or {}).items()}
    return [
        _outcome(group, run, weights, metrics.get(group.task))
        for group in groups
        for run in group.runs
    ]


def _outcome(group: Group, run: Run, weights: Weights, metric: str | None) -> Outcome:
    name = INFO_PREFIX + metric if metric else "eval_return"
    (steps, scores), (seconds, _) = (run.curve(name, axis, "evaluation") for axis in AXES)
    if metric and not len(scores) and run.last() is not None:
        raise ConfigError(f"{group.task}.metric: the evaluations of {run.name} have no {metric}")
    if run.stop_reason in ("not ended", "interrupted", "failed"):
        score = None
    elif weights == "final":
        score = run.last(name) if metric else run.summary.get("final_eval_return")
    elif metric:  # of its figures, the best policy keeps only the one that chose it
        score = run.best("eval_metric") if metric == run.config.evaluation.metric else None
    else:
        score = run.best()
    curve = [*zip(steps.tolist(), seconds.tolist(), scores.tolist(), strict=True)]
    return Outcome(group.task, group.variant, run.config.seed, score, run.failed, curve)


def _read_csv(path: Path) -> list[Outcome]:
    """Several rows of one run are its curve, and the last one has its score."""
    reader = csv.DictReader(io.StringIO(_read(path).decode("utf-8-sig", "replace"), newline=""))
    points: dict[tuple[str, str, int], list[tuple[float, ...]]] = defaultdict(list)
    try:
        if missing := [one for one in _COLUMNS if one not in (reader.fieldnames or ())]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        for row in reader:
            task, variant, seed, score = ((row[one] or "").strip() for one in _COLUMNS)
            if not (task and variant):
                raise ValueError("its task or its variant is empty")
            counters = [float(row.get(axis) or "nan") for axis in AXES]
            earlier = points[task, variant, int(seed)]
            if earlier and score != "failed":
                moves = [new - old for new, old in zip(counters, earlier[-1], strict=False)]
                if not any(one >= 0 for one in moves) or any(one < 0 for one in moves):
                    raise ValueError("this run has a row already, and this one is no later")
            earlier.append((*counters, math.nan if score == "failed" else float(score)))
        if not points:
            raise ValueError("it has no rows")
    except (ValueError, csv.Error) as error:
        raise ConfigError(
            f"{path}, line {reader.line_num}: {error}. Scores need the columns "
            f"{', '.join(_COLUMNS)}, and curves {' or '.join(AXES)}."
        ) from None
    return [
        Outcome(*run, rows[-1][2], curve=[one for one in rows if math.isfinite(one[2])])
        for run, rows in points.items()
    ]


def _read(path: str | Path) -> bytes:
    try:
        return read_bytes(user_path(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
