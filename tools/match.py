"""`qtroupe match`: a table of how each of some players does against, or with, each other one."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.readable import aligned, readable, with_error
from ..evaluation.lineups import DRAWN, LOST, MARGIN, OTHERS, SIDE, WON, play_match
from ..evaluation.ratings import fit_elo, points_of
from ..evaluation.rounds import finish
from ..evaluation.scoring import Evaluation
from ..tracking.run_folder import short_names
from .entrants import Entrants
from .evaluation import Report, summarise

_WIDTH = 256  # games at once
_ROUNDING = 1e-6  # of the largest return, within which a game's returns cancel
Pairs = dict[tuple[int, ...], Any]  # by the players' indices
Play = Callable[..., Evaluation]  # of the players with these indices


def match(entrants: Entrants, opening: int = 0) -> Report:
    """Plays each pair on the same games, whose first `opening` moves are random."""
    request, sides, count = entrants.host, entrants.sides, len(entrants.players)
    games = range(request.seed, request.seed + request.episodes)
    limits = request.config.evaluation.max_steps, None
    with entrants.seated(_WIDTH) as (envs, entries):

        def play(*players: int) -> Evaluation:
            chosen = [entries[index] for index in players]
            return finish(play_match(envs, sides, chosen, games, limits, opening))

        found = _opposed(play, count, max(sides) + 1) if any(sides) else _together(play, count)
    return {
        "players": [str(one) for one in entrants.players],
        "game": request.config.env.id,
        "seats": len(sides),
        "sides": entrants.side_names,
        "episodes": request.episodes,
        "seed": request.seed,
        "opening": opening,
    } | found


def _together(play: Play, count: int) -> Report:
    """Cross-play: every ordered pair as one team."""
    pairs = itertools.product(range(count), repeat=2)
    cells = {pair: summarise(play(*dict.fromkeys(pair))) for pair in pairs}
    own = [cells[i, i]["mean_return"] for i in range(count)]
    mixed = [cell["mean_return"] for (i, j), cell in cells.items() if i != j]
    means = {
        "self_play": statistics.fmean(own),
        "cross_play": statistics.fmean(mixed) if mixed else None,
    }
    return means | _tables(cells, count) | {"elo": None}


def _opposed(play: Play, count: int, sides: int) -> Report:
    """Two sides' games serve both players. With more, one plays a side and the other the rest."""
    played: Pairs = {}
    for i, j in itertools.permutations(range(count), 2):
        played[i, j] = _from_other_side(played[j, i]) if sides == 2 and j < i else play(i, j)
    cells = {pair: _describe(one, sides) for pair, one in played.items()}
    points, games = np.zeros((2, count, count))
    for pair, one in played.items():
        points[pair] = points_of(one.estimates[MARGIN], one.estimates[SIDE]).sum()
        games[pair] = len(one.returns)
    if sides > 2:  # where one side rarely beats all others, so both ways round count
        points, games = points + (games - points).T, games + games.T
    cancels = _cancel(list(played.values()), sides)
    for i in range(count):
        if cancels:  # so its mean over the sides is 0, which needs no games
            known = {"mean_return": 0.0, "standard_error": 0.0, "games": 0, "distinct_episodes": 0}
            cells[i, i] = dict.fromkeys(cells[0, 1]) | known
        else:
            cells[i, i] = _against_itself(play(i, i), sides)
    return _tables(cells, count) | {"elo": fit_elo(points, games, np.full(count, np.nan)).tolist()}


def _from_other_side(played: Evaluation) -> Evaluation:
    """The same games of two sides, as the second player has had them."""
    own, outcomes = played.estimates, played.outcomes
    return dataclasses.replace(
        played,
        returns=own[OTHERS],
        estimates={SIDE: 1 - own[SIDE], MARGIN: -own[MARGIN], OTHERS: played.returns},
        outcomes=outcomes | {WON: outcomes[LOST], LOST: outcomes[WON]},
    )


def _cancel(played: Sequence[Evaluation], sides: int) -> bool:
    """Whether some game paid anything, and the sides' returns summed to 0 in all."""
    largest = max((abs(one.returns).max() for one in played), default=0)
    sums = (one.returns + (sides - 1) * one.estimates[OTHERS] for one in played)
    return largest > 0 and all(abs(one).max() <= _ROUNDING * largest for one in sums)


def _against_itself(played: Evaluation, sides: int) -> Report:
    """All sides are its own, so a game's return is their mean."""
    means = (played.returns + (sides - 1) * played.estimates[OTHERS]) / sides
    return _describe(played, sides) | summarise(dataclasses.replace(played, returns=means))


def _describe(played: Evaluation, sides: int) -> Report:
    on_side = (played.returns[played.estimates[SIDE] == side] for side in range(sides))
    return summarise(played) | {
        "side_return": [float(one.mean()) if len(one) else None for one in on_side],
        "games": len(played.returns),
        "cut_episodes": int(played.cut.sum()),
    }


def _tables(cells: Pairs, count: int) -> Report:
    places = range(count)
    return {key: [[cells[i, j].get(key) for j in places] for i in places] for key in cells[0, 0]}


def labels(report: Report) -> tuple[list[str], str, str]:
    """The players' short names, and what the table's rows and columns are."""
    names: list[str] = report["players"]
    paths = [name for name in names if Path(name).exists()]
    short = dict(
        zip(paths, short_names([Path(one) for one in paths]) if paths else (), strict=True)
    )
    names = [short.get(name, name) for name in names]
    if len(report["sides"]) > 1:
        others = "its opponent" + ", on all other sides" * (len(report["sides"]) > 2)
        return names, "one player, on each side in turn", others
    if report["seats"] == 2:
        return names, "first player", "second player"
    return names, "one player, in each seat in turn", "all other players"


def cell_texts(report: Report, between: str) -> list[list[str]]:
    return [
        [with_error(mean, error, between) for mean, error in zip(*row, strict=True)]
        for row in zip(report["mean_return"], report["standard_error"], strict=True)
    ]


def format_match(report: Report) -> str:
    names, rows, columns = labels(report)
    cells = zip(names, cell_texts(report, " "), strict=True)
    table = [["", *names], *([name, *row] for name, row in cells)]
    pairs = list(itertools.permutations(range(len(names)), 2)) or [(0, 0)]
    if report["elo"] is None:
        means = {key.replace("_", "-"): report[key] for key in ("self_play", "cross_play")}
        details = [", ".join(f"{k} {readable(one)}" for k, one in means.items() if one is not None)]
    else:
        pairs = [(i, j) for i, j in pairs if i <= j or len(report["sides"]) > 2]
        details = _results(report, names, pairs)
        if names[1:]:
            for row, cell in zip(table, ["Elo", *map(round, report["elo"])], strict=True):
                row.append(str(cell))
    opening = f", each after {report['opening']} random moves" * bool(report["opening"])
    return "\n".join(
        [
            f"Mean return ± standard error over {report['episodes']:,} games of {report['game']}"
            f"{opening}.",
            f"Rows: {rows}. Columns: {columns}.",
            "",
            *aligned(table, "   "),
            "",
            *details,
            *_notes(report, names, pairs),
        ]
    )


def _results(report: Report, names: list[str], pairs: list[tuple[int, int]]) -> list[str]:
    """A line for each pair, with its outcomes and its return on each side."""
    outcomes, sides = (WON, DRAWN, LOST), [f"as {', '.join(one)}" for one in report["sides"]]
    rows = [
        [
            f"{names[i]} against {names[j]}",
            *(f"{report[f'{outcome}_share'][i][j]:.1%}" for outcome in outcomes),
            *("-" if one is None else readable(one) for one in report["side_return"][i][j]),
        ]
        for i, j in pairs
    ]
    return aligned([["", *outcomes, *sides], *rows], "   ")


def _notes(report: Report, names: list[str], pairs: list[tuple[int, int]]) -> list[str]:
    notes, episodes = [], report["episodes"]
    fewest, i, j = min((report["distinct_episodes"][i][j], i, j) for i, j in pairs)
    if 2 * fewest <= episodes:
        notes.append(
            f"Only {fewest:,} of the {episodes:,} games of {names[i]} and {names[j]} "
            f"{'is' if fewest == 1 else 'are'} distinct. A small game has few. But players who "
            "always make the same moves repeat their games, and `qtroupe match --opening "
            f"{report['opening'] + 2}` varies those with random first moves."
        )
    if "cut_episodes" in report and (cut := sum(report["cut_episodes"][i][j] for i, j in pairs)):
        notes.append(f"{cut:,} games did not end, and were cut (evaluation.max_steps).")
    return notes
