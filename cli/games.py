"""Commands that seat several players at a game."""

import os
import re
import secrets
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ..core.errors import ConfigError, require_extra
from ..storage.drafts import check_output
from . import terminal
from .arguments import (
    Allowed,
    AsJson,
    EnvOverrides,
    EpisodeCount,
    OwnConfig,
    Played,
    PoolWorkers,
    Seed,
)

GameConfig = Annotated[
    str | None, Option(help="A preset or a file that has the game. Default: the first run's.")
]

commands = Typer()


@commands.command()
def match(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="PLAYER... [KEY=VALUE]...",
            help="Runs, policy files, random, mcts:N or MODULE:NAME. Keys such as env.id=GAME.",
        ),
    ],
    config: GameConfig = None,
    episodes: Annotated[int, Option(min=1, max=10**6, help="Games for each pair.")] = 200,
    seed: Seed = 0,
    opening: Annotated[int, Option(min=0, max=10**6, help="Random moves that open each game.")] = 0,
    workers: PoolWorkers = 0,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Play each pair of players with rotating seats, for a table of returns and Elo ratings."""
    from ..tools.entrants import Entrants
    from ..tools.match import format_match, match

    # A sweep's run is named like an override, as in `seed=0`.
    overrides = [one for one in arguments if re.match(r"[\w.]+=", one) and not os.path.exists(one)]  # noqa: PTH110
    if not (players := [one for one in arguments if one not in overrides]):
        raise ConfigError(
            "match needs a player: a run, a policy file, random, mcts:N or MODULE:NAME"
        )
    show = terminal.printer(as_json)
    entrants = Entrants(players, episodes, seed, workers, overrides, config, allow)
    show(match(entrants, opening), format_match)


@commands.command()
def crossplay(
    run_dirs: Annotated[list[Path], Argument(metavar="RUN_DIR...", help="Runs, or policy files.")],
    episodes: EpisodeCount = 1000,
    seed: Seed = 0,
    heat_map: Annotated[Path, Option(help="A .png, .svg or .pdf.")] = Path("crossplay.png"),
    workers: PoolWorkers = 0,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Pair separately trained policies of one game in every seat, for a table and a heat map."""
    from ..tools import crossplay as pairs
    from ..tools.entrants import Entrants

    if len(run_dirs) < 2:
        raise ConfigError("crossplay needs two runs or more. For one, use `qtroupe eval`.")
    require_extra("crossplay", "multiplayer", "matplotlib")
    show, heat_map = (
        terminal.printer(as_json),
        check_output("--heat-map", heat_map, ".png", ".svg", ".pdf"),
    )
    report = pairs.crossplay(Entrants(run_dirs, episodes, seed, workers, allow=allow))
    show(report, pairs.format_crossplay)
    pairs.draw_heat_map(report, heat_map)
    print(f"wrote {heat_map}", file=sys.stderr)


@commands.command()
def play(
    run_dir: Played,
    overrides: EnvOverrides = [],
    config: OwnConfig = None,
    seat: Annotated[str, Option(help="Your seat's number or name.")] = "0",
    seed: Annotated[
        int | None, Option(min=0, max=2**31, help="Of the deal and the policy. Default: a new one.")
    ] = None,
    allow: Allowed = [],
) -> None:
    """Play one game against a run's best policy, in the terminal."""
    from ..tools.entrants import Entrants
    from ..tools.play import play

    seed = secrets.randbelow(10**6) if seed is None else seed
    play(Entrants([run_dir], 1, seed, 0, overrides, config, allow), seat)
