"""Compares variants across tasks, by their normalised scores and the time to reach a mark."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import ConfigError
from .estimates import Estimate, Strata
from .outcomes import AXES, Outcome, Scale

MARK = 0.9
STATISTICS = {"iqm": "IQM", "median": "median", "mean": "mean", "optimality_gap": "optimality gap"}
_THRESHOLDS, _TIMES = 201, 41


@dataclass(frozen=True)
class Interval:
    """A statistic and its 95% interval, which is None unless each task has several runs."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Curve:
    """A statistic at each `x`, with intervals as for `Interval`."""

    x: list[float]
    value: list[float]
    low: list[float] | None
    high: list[float] | None


@dataclass(frozen=True)
class Tally:
    """How some runs went. `runs` are those that count, which include the `failed` ones.

    The times are those by which half of them had reached the mark, or None if half never did.
    `reached` is None too where a run has no curve.
    """

    runs: int
    failed: int
    unfinished: int
    reached: int | None
    steps_to_mark: float | None
    seconds_to_mark: float | None


@dataclass(frozen=True)
class Cell(Tally):
    """One variant on one task: its mean `score`, that `normalised`, and each run's `scores`."""

    score: float | None
    normalised: float | None
    scores: list[float]


@dataclass(frozen=True)
class Aggregate(Tally):
    """One variant on all tasks. `learning` and `reaching` have a curve for each known axis."""

    iqm: Interval
    median: Interval
    mean: Interval
    optimality_gap: Interval
    profile: Curve
    learning: dict[str, Curve]
    """The interquartile mean of each run's latest score."""
    reaching: dict[str, Curve]
    """The share of runs that have reached the mark."""


@dataclass(frozen=True)
class Comparison:
    """`aggregates` by variant over the `tasks` that all have, and `cells` by task and variant.

    It is `relative` if the scales came from the scores themselves. `notes` say what is left out.
    """

    relative: bool
    mark: float
    scales: dict[str, Scale]
    tasks: list[str]
    aggregates: dict[str, Aggregate]
    cells: dict[str, dict[str, Cell]]
    notes: list[str]


class _Normalised:
    """A run that counts, on its task's scale. One that failed scores as the random policy does."""

    def __init__(self, outcome: Outcome, scale: Scale, mark: float) -> None:
        span = scale.reference - scale.random
        self.failed = _has_failed(outcome)
        self.score = 0.0 if self.failed else ((outcome.score or 0) - scale.random) / span
        curve = np.array(outcome.curve, float).reshape(-1, 3)
        curve = curve[np.isfinite(curve[:, 2])][: 0 if self.failed else None]
        self._curve = (curve[:, 2] - scale.random) / span
        self.times = {
            axis: times
            for axis, times in zip(AXES, curve.T, strict=False)
            if self.failed or (len(times) and np.isfinite(times).all())
        }
        self._mark = mark if scale.mark is None else (scale.mark - scale.random) / span

    def time_to_mark(self, axis: str) -> float:
        return float(self.times[axis][self._curve >= self._mark - 1e-12].min(initial=math.inf))

    def latest(self, axis: str, times: np.ndarray) -> np.ndarray:
        """Its newest score at each of these times, and 0 before the first."""
        return np.append(0, self._curve)[np.searchsorted(self.times[axis], times, "right")]


def compare(
    outcomes: Iterable[Outcome], scales: Mapping[str, Scale] | None = None, mark: float = MARK
) -> Comparison:
    """Without `scales`, each task's is from its lowest to its highest score, curves included."""
    if not math.isfinite(mark):
        raise ConfigError("--mark: should be a normalised score, such as 0.9")
    found: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in (outcomes := list(outcomes)):
        found[outcome.task][outcome.variant].append(outcome)
    variants = list(dict.fromkeys(outcome.variant for outcome in outcomes))
    used, notes = _choose_scales(found, scales)
    counted: dict[str, dict[str, list[_Normalised]]] = defaultdict(dict)
    cells: dict[str, dict[str, Cell]] = defaultdict(dict)
    for task, scale in used.items():
        for variant, own in found[task].items():
            ended = [one for one in own if one.failed or one.score is not None]
            runs = counted[variant][task] = [_Normalised(one, scale, mark) for one in ended]
            runs.sort(key=lambda run: run.score)  # so that resamples do not depend on their order
            cells[task][variant] = _cell(runs, len(own) - len(runs), scale)
    tasks = [task for task in used if all(counted[one].get(task) for one in variants)]
    for variant in variants:
        if lacking := [task for task in used if not counted[variant].get(task)]:
            notes.append(
                f"Left out of all aggregates, since {variant} has no score: {', '.join(lacking)}."
            )
    aggregates = {}
    if tasks:
        grids = _grids([run for one in variants for task in tasks for run in counted[one][task]])
        for one in variants:
            unfinished = sum(cells[task][one].unfinished for task in tasks)
            aggregates[one] = _aggregate([counted[one][key] for key in tasks], unfinished, grids)
    if single := [name for name, one in aggregates.items() if one.mean.low is None]:
        notes.append(f"No intervals, since a task has only one run: {'; '.join(single)}.")
    return Comparison(scales is None, mark, used, tasks, aggregates, dict(cells), notes)


def _has_failed(outcome: Outcome) -> bool:
    return outcome.failed or not math.isfinite(outcome.score or 0)


def _choose_scales(
    found: Mapping[str, Mapping[str, list[Outcome]]], given: Mapping[str, Scale] | None
) -> tuple[dict[str, Scale], list[str]]:
    """The scale of each task that has one and has runs, and notes on the other tasks."""
    scales = dict(given or {})
    for task, by_variant in found.items() if given is None else ():
        runs = [one for own in by_variant.values() for one in own if not _has_failed(one)]
        seen = [score for one in runs for score in (one.score, *(row[2] for row in one.curve))]
        if len(seen := {one for one in seen if one is not None and math.isfinite(one)}) > 1:
            scales[task] = Scale(min(seen), max(seen))
    used = {task: scale for task, scale in scales.items() if task in found}
    if given is not None and not used:
        raise ConfigError(f"--references: it has none of the tasks, which are {', '.join(found)}")
    lack = "no two scores that differ" if given is None else "no reference score"
    others = {lack: [one for one in found if one not in used]}
    others["no runs"] = [one for one in scales if one not in used]
    return used, [
        f"Left out, with {why}: {', '.join(some)}." for why, some in others.items() if some
    ]


def _tally(by_task: Sequence[Sequence[_Normalised]], unfinished: int) -> Tally:
    runs = [run for own in by_task for run in own]
    reached, halfway = None, {}
    for axis in _axes(runs):
        times = np.array([run.time_to_mark(axis) for run in runs])
        reached = int(np.isfinite(times).sum())
        if math.isfinite(time := Strata([*map(len, by_task)]).halfway(times)):
            halfway[axis] = time
    failed = sum(run.failed for run in runs)
    return Tally(len(runs), failed, unfinished, reached, *map(halfway.get, AXES))


def _axes(runs: Sequence[_Normalised]) -> list[str]:
    return [axis for axis in AXES if runs and all(axis in run.times for run in runs)]


def _cell(runs: Sequence[_Normalised], unfinished: int, scale: Scale) -> Cell:
    scores = [run.score for run in runs]
    mean = float(np.mean(scores)) if scores else None
    score = None if mean is None else scale.random + mean * (scale.reference - scale.random)
    return Cell(**vars(_tally([runs], unfinished)), score=score, normalised=mean, scores=scores)


def _grids(runs: Sequence[_Normalised]) -> dict[str, np.ndarray]:
    """Where the curves of all variants are taken: the profile's thresholds, and each axis."""
    scores = [run.score for run in runs]
    # One score far outside the scale would leave no room for the rest.
    low, high = max(-1, min(0, *scores)), min(2, max(1, *scores))
    grids = {"profile": np.linspace(low, high, _THRESHOLDS)}
    for axis in AXES:
        times = np.concatenate([run.times.get(axis, []) for run in runs])
        if len(times := times[times > 0]):
            grids[axis] = np.geomspace(times.min(), times.max(), _TIMES)
    return grids


def _aggregate(
    by_task: Sequence[Sequence[_Normalised]], unfinished: int, grids: Mapping[str, np.ndarray]
) -> Aggregate:
    strata, runs = Strata([*map(len, by_task)]), [run for own in by_task for run in own]
    scores = np.array([run.score for run in runs])

    def plain(found: Estimate) -> list:
        return [
            one.tolist() if strata.has_intervals or not i else None for i, one in enumerate(found)
        ]

    learning, reaching = {}, {}
    for axis in [one for one in _axes(runs) if one in grids]:
        x = grids[axis]
        latest = np.stack([run.latest(axis, x) for run in runs], 1)
        means = Estimate(*np.transpose([strata.iqm(one) for one in latest]))
        learning[axis] = Curve(x.tolist(), *plain(means))
        times = np.array([run.time_to_mark(axis) for run in runs])
        x = np.unique([x[0], x[-1], *times[(x[0] < times) & np.isfinite(times)]])
        reaching[axis] = Curve(x.tolist(), *plain(strata.mean(times[:, None] <= x)))
    return Aggregate(
        **vars(_tally(by_task, unfinished)),
        iqm=Interval(*plain(strata.iqm(scores))),
        median=Interval(*plain(strata.median(scores))),
        mean=Interval(*plain(strata.mean(scores))),
        optimality_gap=Interval(*plain(strata.optimality_gap(scores))),
        profile=Curve(grids["profile"].tolist(), *plain(strata.profile(scores, grids["profile"]))),
        learning=learning,
        reaching=reaching,
    )
