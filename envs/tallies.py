"""Reads figures from `info`, and gathers them over an episode as `env.metrics` says."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.figures import Figures, is_name
from ..core.leaves import FLOAT32_MAX

Rules = Mapping[str, str]  # `last`, `sum` or `mean`, by name

_MAX_DEPTH = 4  # of dicts within one another
_MAX_ENTRIES = 1024  # that are looked at in one `info`
_PLAIN_NUMBERS = frozenset({float, bool, np.float64, np.float32, np.int64, np.bool_})


class Tally:
    """The figures of one Gymnasium environment's episode.

    Its owner sets `info` at each step, which is all that it takes unless it has `totals` to `add`.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.info: Any = None
        self._final: Figures | None = None
        self.totals = {name: [0.0, 0] for name, rule in rules.items() if rule != "last"}

    def add(self) -> None:
        for name, total in self.totals.items():
            if (value := _number_at(self.info, name)) is not None:
                total[0] += value
                total[1] += 1

    def end(self) -> Figures:
        """Reads the last `info` at once, since environments may share one dict."""
        self._final = self.figures()
        return self._final

    def figures(self) -> Figures:
        final = self._final
        return _episode_figures(self.info, self._rules, self.totals) if final is None else final


class VectorTally:
    """The same for a `VectorEnv`, whose `info` has an array for each name, and flags in `_name`."""

    def __init__(self, rules: Rules, count: int) -> None:
        self._rules, self._count, self._info = rules, count, None
        self._totals = {name: np.zeros((count, 2)) for name in Tally(rules).totals}
        self._finals: dict[int, Figures] = {}

    def add(self, info: Any, first: np.ndarray, last: np.ndarray, same_step: bool) -> None:
        """Takes a step's `info`, which is that of a reset where `first`."""
        self._info, self._finals = info, {}
        if not (info or self._rules):
            return
        self._add_up(info, ~(first | last))
        if last.any():
            final = info.get("final_info") if same_step else info
            if isinstance(final, np.ndarray):  # a dict for each environment
                each = list(map(read_figures, final))
                final = {name: [other.get(name) for other in each] for one in each for name in one}
            self._add_up(final, last)
            self._finals = {env: self._read(final, env) for env in np.flatnonzero(last).tolist()}
            for totals in self._totals.values():
                totals[last] = 0

    def figures(self, env: int) -> Figures:
        return self._finals[env] if env in self._finals else self._read(self._info, env)

    def _read(self, info: Any, env: int) -> Figures:
        if not (info or self._rules):
            return {}
        totals = {name: one[env] for name, one in self._totals.items()}
        return _episode_figures(self._row(info, env, _MAX_DEPTH), self._rules, totals)

    def _row(self, info: Any, env: int, depth: int) -> dict[Any, Any]:
        """One environment's `info`."""
        row = {}
        for key, value in info.items() if isinstance(info, Mapping) and depth else ():
            if key in ("final_obs", "final_info") or self._flags_of(info, key)[env] == 0:
                continue
            if isinstance(value, Mapping):
                row[key] = self._row(value, env, depth - 1)
            elif not (str(key).startswith("_") and str(key)[1:] in map(str, info)):
                row[key] = value[env] if self._has_rows(value) else value
        return row

    def _add_up(self, info: Any, among: np.ndarray) -> None:
        for name, totals in self._totals.items():
            if not (entry := _find_entry(info, name)):
                continue
            values = entry[0][entry[1]]
            if not (
                type(values) is np.ndarray and values.dtype.kind in "biuf" and values.ndim == 1
            ):
                each = values if self._has_rows(values) else [values]
                values = np.array(list(map(_as_number, each)), float)
            if len(values) in (1, self._count):
                given = among & self._flags_of(*entry) & (abs(values) <= np.float64(FLOAT32_MAX))
                totals[:, 0] += np.where(given, values, 0)
                totals[:, 1] += given

    def _flags_of(self, info: Mapping[Any, Any], key: Any) -> np.ndarray:
        flags = info.get(f"_{key}")
        fits = isinstance(flags, np.ndarray) and flags.shape == (self._count,)
        return flags.astype(bool, copy=False) if fits else np.ones(self._count, bool)  # pyright: ignore

    def _has_rows(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.shape[:1] == (self._count,)
        return isinstance(value, list | tuple) and len(value) == self._count


def read_figures(info: Any) -> Figures:
    """Each number of an `info`. One within a dict is called `outer/inner`."""
    figures, room = {}, _MAX_ENTRIES
    unread = [("", info, 1)] if isinstance(info, Mapping) else []
    for prefix, holder, depth in unread:
        for key, value in holder.items():
            if (room := room - 1) < 0:
                return figures
            if (number := _as_number(value)) is not None:
                if is_name(name := f"{prefix}{key}"):
                    figures[name] = number
            elif depth < _MAX_DEPTH and isinstance(value, Mapping):
                unread.append((f"{prefix}{key}/", value, depth + 1))
    return figures


def _episode_figures(info: Any, rules: Rules, totals: Mapping[str, Any]) -> Figures:
    """From an episode's latest `info`, and its sum and count for each name that is added up."""
    figures = read_figures(info)
    for name, rule in rules.items():
        figures.pop(name, None)
        if rule == "last":  # by its name, in case that the `info` is too large to be read whole
            value = _number_at(info, name)
        else:
            total, count = totals[name]
            value = float(total) if rule == "sum" else float(total / count) if count else None
        if value is not None:
            figures[name] = value
    return figures


def _number_at(info: Any, name: str) -> float | None:
    entry = _find_entry(info, name)
    return entry and _as_number(entry[0][entry[1]])


def _find_entry(info: Any, name: str) -> tuple[Mapping[Any, Any], Any] | None:
    """The dict and the key that have the figure of this name, if any do."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return None
    if name in info:
        return info, name
    if "/" in name or name.isdigit():  # keys may hold a slash themselves, or be numbers
        for key, value in info.items():
            if name == f"{key}":
                return info, key
            inner = name.removeprefix(f"{key}/")
            if inner != name and (found := _find_entry(value, inner)):
                return found
    return None


def _as_number(value: Any) -> float | None:
    """The value of a number, a boolean or an array of one. None for others, and if not finite."""
    if type(value) in _PLAIN_NUMBERS:
        value = float(value)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 and value.dtype.kind in "biuf" else np.nan
    elif not isinstance(value, numbers.Real):
        return None
    return float(value) if abs(value) <= FLOAT32_MAX else None  # pyright: ignore
