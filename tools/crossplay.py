"""`qtroupe crossplay`: how well separately trained policies play together."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..agents.actions import select_action
from ..configs.schema import TeamConfig
from ..core.errors import ConfigError
from ..core.fitting import misfit
from ..core.readable import aligned, readable, with_error
from ..core.spec import GREEDY_MOVE, SEAT
from ..core.trees import Tree
from ..envs.batched import Step
from ..envs.multiagent.games import with_extras
from ..envs.opening import probe_env
from ..evaluation.rounds import Player, Round
from ..games import game_rules
from ..storage.drafts import drafts
from ..tracking.run_folder import short_names
from .evaluation import PlayRequest, Report, summarise

_WIDTH = 256  # games at once


class Pair(Player):
    """One policy in one seat, and its partner in all others.

    That seat is the first of two. Among more, it goes round from game to game.
    """

    def __init__(self, first: PlayRequest, partner: PlayRequest, round_: Round) -> None:
        self._players, seats = (
            (first.seat(round_), partner.seat(round_)),
            first.policy.agent.env.players,
        )
        own = (np.array(round_.seeds) - first.seed) % seats * (seats > 2)
        self._is_own = np.arange(seats) == own[:, None]

    def see(self, step: Step) -> None:
        for player in self._players:
            player.see(step)

    def act(self, step: Step) -> Tree:
        # Seats share nothing, so a player may answer for all, and be heard only in its own.
        return select_action(self._is_own[step.envs], *(one.act(step) for one in self._players))


def crossplay(runs: Sequence[PlayRequest]) -> Report:
    """Plays every ordered pair of the runs' policies, each on the same games."""
    request, env = runs[0], runs[0].config.env
    if env.library == "gymnasium":
        raise ConfigError(f"{request.path} plays alone, and crossplay needs a game for several")
    for run in runs:
        if _game(run) != _game(request):
            raise ConfigError(
                f"{run.path} played {_game(run)}, and {request.path} played {_game(request)}"
            )
    spec = probe_env(env, request.seed, TeamConfig(), request.policy.agent.env)
    if spec.players < 2:
        raise ConfigError(f"{env.id} has one player, and crossplay needs several")
    for run in runs:
        here, own = (
            dataclasses.replace(one, leaves=one.game_leaves) for one in (spec, run.policy.agent.env)
        )
        if problem := misfit(here, own, "learning"):
            raise ConfigError(
                f"env.id: the environment no longer has the spaces of {run.file}: {problem}"
            )

    def cell(first: PlayRequest, second: PlayRequest) -> Report:
        seat = first.seat if first is second else functools.partial(Pair, first, second)
        return summarise(request.score(envs, seat, repeatable=first is second))

    # Each network reads the extras that it was trained with.
    seat, move = (any(run.policy.agent.env.has(one) for run in runs) for one in (SEAT, GREEDY_MOVE))
    with request.open(with_extras(spec, seat, move), _WIDTH) as envs:
        cells = [[cell(first, second) for second in runs] for first in runs]
    tables = {key: [[cell[key] for cell in row] for row in cells] for key in cells[0][0]}
    means = tables["mean_return"]
    strangers = [means[i][j] for i, j in itertools.permutations(range(len(runs)), 2)]
    return {
        "runs": [str(run.path) for run in runs],
        "players": spec.players,
        "episodes": request.episodes,
        "seed": request.seed,
        "self_play": statistics.fmean(np.diagonal(means)),
        "cross_play": statistics.fmean(strangers),
    } | tables


def _game(run: PlayRequest) -> dict[str, Any]:
    """What tells games apart. Known rules count the same, spelled out or left to defaults."""
    game = run.config.env.model_dump(
        exclude={"on_error", "native", "metrics"}, exclude_defaults=True
    )
    parameters = game_rules(run.policy.agent.env).parameters
    return game | {"kwargs": parameters} if parameters else game


def _labels(report: Report) -> tuple[list[str], str, str]:
    """The runs' names, and what rows and columns are."""
    names = short_names([Path(run) for run in report["runs"]])
    if report["players"] == 2:
        return names, "first player", "second player"
    return names, "one player, in each seat in turn", "all other players"


def _cell_texts(report: Report, between: str) -> list[list[str]]:
    return [
        [with_error(mean, error, between) for mean, error in zip(*row, strict=True)]
        for row in zip(report["mean_return"], report["standard_error"], strict=True)
    ]


def format_crossplay(report: Report) -> str:
    names, rows, columns = _labels(report)
    cells = ([name, *row] for name, row in zip(names, _cell_texts(report, " "), strict=True))
    table = "\n".join(aligned([["", *names], *cells], "   "))
    return (
        f"Mean return ± standard error over {report['episodes']:,} games.\n"
        f"Rows: {rows}. Columns: {columns}.\n\n{table}\n\n"
        f"self-play {readable(report['self_play'])}, cross-play {readable(report['cross_play'])}"
    )


def draw_heat_map(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    names, rows, columns = _labels(report)
    side = 2.5 + 0.8 * len(names) + 0.06 * max(map(len, names))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    means = np.array(report["mean_return"])
    image = axes.imshow(means, cmap="viridis", vmin=min(0, means.min()))
    light = np.asarray(image.norm(means)) > 0.6
    for (row, column), text in np.ndenumerate(_cell_texts(report, "\n")):
        colour = "black" if light[row, column] else "white"
        axes.text(column, row, str(text), ha="center", va="center", color=colour)
    places = range(len(names))
    axes.set_xticks(places, names, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(places, names, parse_math=False)
    axes.set(xlabel=columns, ylabel=rows, title=f"Mean return over {report['episodes']:,} games")
    figure.colorbar(image, shrink=0.8)
    with drafts(path) as (draft,):
        figure.savefig(draft, dpi=150)
