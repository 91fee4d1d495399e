"""Gathers each environment's figures over an episode, as `env.metrics` says."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.figures import MAX_DEPTH, PLAIN_NUMBERS, Figures, as_number, find_entry, read_figures
from ..core.spec import FLOAT32_MAX

Rules = Mapping[str, str]  # `last`, `sum` or `mean`, by name


def _episode_figures(info: Any, rules: Rules, sums: Any, counts: Any) -> Figures:
    """From an episode's latest `info`, and its totals for each of the rules."""
    figures = read_figures(info)
    for (name, rule), total, count in zip(rules.items(), sums, counts, strict=True):
        figures.pop(name, None)
        if rule == "last":  # by its name, in case that the `info` is too large to be read whole
            entry = find_entry(info, name)
            value = entry and as_number(entry[0][entry[1]])
        else:
            value = float(total) if rule == "sum" else float(total / count) if count else None
        if value is not None:
            figures[name] = value
    return figures


class Tally:
    """The figures of one Gymnasium environment's episode.

    Its owner sets `info` at each step, which is all that it takes unless it `adds_up`.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._added = [(i, name) for i, (name, rule) in enumerate(rules.items()) if rule != "last"]
        self.adds_up = bool(self._added)
        self.restart()

    def restart(self) -> None:
        self.info: Any = None
        self._final: Figures | None = None
        self._sums, self._counts = [0.0] * len(self._rules), [0] * len(self._rules)

    def add(self) -> None:
        info = self.info
        for index, name in self._added:
            # The usual case comes first, since this runs for every step of every environment.
            if type(info) is dict and type(value := info.get(name)) in PLAIN_NUMBERS:
                value = float(value)  # pyright: ignore
            else:
                entry = find_entry(info, name)
                value = entry and as_number(entry[0][entry[1]])
            if value is not None and -FLOAT32_MAX <= value <= FLOAT32_MAX:
                self._sums[index] += value
                self._counts[index] += 1

    def end(self) -> Figures:
        """Reads the last `info` at once, since environments may share one dict."""
        self._final = self.figures()
        return self._final

    def figures(self) -> Figures:
        if self._final is not None:
            return self._final
        return _episode_figures(self.info, self._rules, self._sums, self._counts)


class VectorTally:
    """The same for a `VectorEnv`, whose `info` has an array for each name, and flags in `_name`."""

    def __init__(self, rules: Rules, count: int) -> None:
        self._rules, self._count = rules, count
        self._added = [(i, name) for i, (name, rule) in enumerate(rules.items()) if rule != "last"]
        self._sums, self._counts = np.zeros((2, count, len(rules)))
        self._info: Any = None
        self._finals: dict[int, Figures] = {}

    def restart(self) -> None:
        self._sums[:] = self._counts[:] = 0
        self._info, self._finals = None, {}

    def add(self, info: Any, first: np.ndarray, last: np.ndarray, same_step: bool) -> None:
        """Takes a step's `info`, which is that of a reset where `first`."""
        self._info, self._finals = info, {}
        if not (info or self._rules):
            return
        final = info.get("final_info") if same_step else info
        if isinstance(final, np.ndarray):  # a dict for each environment
            final = _stacked(final)
        for index, name in self._added:
            self._add_up(info, index, name, ~(first | last))
            if last.any():
                self._add_up(final, index, name, last)
        if last.any():
            self._finals = {env: self._read(final, env) for env in np.flatnonzero(last).tolist()}
            self._sums[last] = self._counts[last] = 0

    def figures(self, env: int) -> Figures:
        if env in self._finals:
            return self._finals[env]
        return self._read(self._info, env) if self._info or self._rules else {}

    def _read(self, info: Any, env: int) -> Figures:
        own = self._row(info, env, MAX_DEPTH)
        return _episode_figures(own, self._rules, self._sums[env], self._counts[env])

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

    def _add_up(self, info: Any, index: int, name: str, among: np.ndarray) -> None:
        if not (entry := find_entry(info, name)):
            return
        values = entry[0][entry[1]]
        if not (type(values) is np.ndarray and values.dtype.kind in "biuf" and values.ndim == 1):
            values = np.array(
                list(map(as_number, values if self._has_rows(values) else [values])), float
            )
        if len(values) in (1, self._count):
            given = among & self._flags_of(*entry) & (abs(values) <= np.float64(FLOAT32_MAX))
            self._sums[:, index] += np.where(given, values, 0)
            self._counts[:, index] += given

    def _flags_of(self, info: Mapping[Any, Any], key: Any) -> np.ndarray:
        flags = info.get(f"_{key}")
        fits = isinstance(flags, np.ndarray) and flags.shape == (self._count,)
        return flags.astype(bool, copy=False) if fits else np.ones(self._count, bool)  # pyright: ignore

    def _has_rows(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.shape[:1] == (self._count,)
        return isinstance(value, list | tuple) and len(value) == self._count


def _stacked(infos: np.ndarray) -> dict[str, list[float | None]]:
    each = [read_figures(info) for info in infos]
    return {name: [other.get(name) for other in each] for one in each for name in one}
