"""An actor's running totals over the episodes that it has finished."""

from collections.abc import Iterable

from ..core.figures import FIGURE_COUNT, FIGURE_SUM, FigureNames, Figures


class EpisodeTotals:
    """`counters` has their number, and the sums of their returns and figures.

    It is replaced and never changed, so the heartbeats' thread always sees whole episodes.
    """

    def __init__(self, wanted: Iterable[str]) -> None:
        self.counters: dict[str, float] = {"episodes": 0, "return_sum": 0.0}
        self._names = FigureNames(wanted)

    def add(self, return_sum: float, episodes: list[Figures]) -> None:
        counters = self.counters.copy()
        counters["episodes"] += len(episodes)
        counters["return_sum"] += return_sum
        for figures in filter(None, episodes):
            for name, value in figures.items():
                if self._names.admits(name):
                    total, count = FIGURE_SUM + name, FIGURE_COUNT + name
                    counters[total] = counters.get(total, 0) + value
                    counters[count] = counters.get(count, 0) + 1
        self.counters = counters
