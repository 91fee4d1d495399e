"""`qtroupe crossplay`: how well separately trained policies play together."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.schema import EnvConfig, TeamConfig
from ..core.errors import ConfigError
from ..core.fitting import misfit
from ..core.readable import with_error
from ..core.spec import GREEDY_MOVE, SEAT
from ..envs.multiagent.games import with_extras
from ..envs.opening import probe_env
from ..games import game_rules
from ..storage.drafts import drafts
from ..tracking.run_folder import short_names
from .evaluation import PlayRequest, summarise

_WIDTH = 256  # games at once


def crossplay(runs: Sequence[PlayRequest]) -> dict[str, Any]:
    """Plays every ordered pair of the runs' policies, each on the same games."""
    request, configs = runs[0], [run.read_config() for run in runs]
    env = configs[0].env
    if env.library == "gymnasium":
        raise ConfigError(f"{request.path} plays alone, and crossplay needs a game for several")
    games = [_game(run, config.env) for run, config in zip(runs, configs, strict=True)]
    for run, game in zip(runs, games, strict=True):
        if game != games[0]:
            raise ConfigError(f"{run.path} played {game}, and {request.path} played {games[0]}")
    policies = [run.load(config) for run, config in zip(runs, configs, strict=True)]
    spec = probe_env(env, request.seed, TeamConfig(), policies[0].agent.env)
    if spec.players < 2:
        raise ConfigError(f"{env.id} has one player, and crossplay needs several")
    for run, policy in zip(runs, policies, strict=True):
        here, own = (
            dataclasses.replace(one, leaves=one.game_leaves) for one in (spec, policy.agent.env)
        )
        if problem := misfit(here, own, "learning"):
            raise ConfigError(
                f"env.id: the environment no longer has the spaces of {run.file}: {problem}"
            )
    # Each network reads the extras that it was trained with.
    seat, move = (any(p.agent.env.has(one) for p in policies) for one in (SEAT, GREEDY_MOVE))
    with request.open(configs[0], with_extras(spec, seat, move), _WIDTH) as envs:
        score = functools.partial(request.score, configs[0], envs)
        cells = [
            [summarise(score(first, None if first is second else second)) for second in policies]
            for first in policies
        ]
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


def _game(run: PlayRequest, env: EnvConfig) -> dict[str, Any]:
    """What tells games apart. Known rules count the same, spelled out or left to defaults."""
    game = env.model_dump(exclude={"on_error", "native", "metrics"}, exclude_defaults=True)
    parameters = game_rules(run.spec).parameters
    return game | {"kwargs": parameters} if parameters else game


def table_labels(report: dict[str, Any]) -> tuple[list[str], str, str]:
    """The runs' names, and what rows and columns are."""
    names = short_names([Path(run) for run in report["runs"]])
    if report["players"] == 2:
        return names, "first player", "second player"
    return names, "one player, in each seat in turn", "all other players"


def cell_texts(report: dict[str, Any], between: str) -> list[list[str]]:
    return [
        [with_error(mean, error, between) for mean, error in zip(*row, strict=True)]
        for row in zip(report["mean_return"], report["standard_error"], strict=True)
    ]


def draw_heat_map(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names, rows, columns = table_labels(report)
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
