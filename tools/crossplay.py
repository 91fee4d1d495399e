"""`qtroupe crossplay`: how well separately trained policies play together."""

from pathlib import Path

import numpy as np

from ..core.errors import ConfigError
from ..storage.drafts import drafts
from .entrants import Entrants
from .evaluation import Report
from .match import cell_texts, format_match, labels, match


def crossplay(entrants: Entrants) -> Report:
    """The `match` of a team's runs, with their names as `runs`, and its size as `players`."""
    if any(entrants.sides):
        raise ConfigError(
            f"{entrants.host.config.env.id} has opposed sides, and crossplay pairs partners. "
            "`qtroupe match` plays the same runs against one another."
        )
    report = match(entrants)
    return report | {"runs": report["players"], "players": report["seats"]}


def format_crossplay(report: Report) -> str:
    return format_match(_as_match(report))


def _as_match(report: Report) -> Report:
    return report | {"players": report["runs"]}


def draw_heat_map(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    names, rows, columns = labels(_as_match(report))
    side = 2.5 + 0.8 * len(names) + 0.06 * max(map(len, names))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    means = np.array(report["mean_return"])
    image = axes.imshow(means, cmap="viridis", vmin=min(0, means.min()))
    light = np.asarray(image.norm(means)) > 0.6
    for (row, column), text in np.ndenumerate(cell_texts(report, "\n")):
        colour = "black" if light[row, column] else "white"
        axes.text(column, row, str(text), ha="center", va="center", color=colour)
    places = range(len(names))
    axes.set_xticks(places, names, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(places, names, parse_math=False)
    axes.set(xlabel=columns, ylabel=rows, title=f"Mean return over {report['episodes']:,} games")
    figure.colorbar(image, shrink=0.8)
    with drafts(path) as (draft,):
        figure.savefig(draft, dpi=150)
