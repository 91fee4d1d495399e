"""Makes a game for several players, and checks that the chosen methods suit it."""

import contextlib
import dataclasses
import functools

import gymnasium as gym

from ...configs.agent import TeamConfig
from ...configs.env import EnvConfig
from ...core.errors import ConfigError
from ...core.seats import one_seat
from ...core.spec import EnvSpec
from ...core.teams import AWAY, GREEDY_MOVE, ON_TURN, SEAT
from ...games import COUNTS_CARDS, GameRules, find_rules
from ...games.rules import OtherPlay
from ...processes.user_code import build_afresh
from ..copies import copy_config
from ..making import blame_config, modules_of, refuse_wrapping
from .common_spec import require_one_network
from .random_play import RandomPlay, has_rivals, why_moves_are_hidden
from .sides import find_sides
from .spiel import SpielGame
from .teams import UNEQUAL_REWARDS, Game, rewards_are_equal
from .zoo import open_zoo_game


def make_game(config: EnvConfig, index: int, for_sides: bool = False) -> gym.Env:
    """Builds a copy of the configured PettingZoo or OpenSpiel game, with its time limit."""
    game = open_game(copy_config(config, index), for_sides)
    game.everyone_observes = not for_sides
    limit = config.max_episode_steps
    return gym.wrappers.TimeLimit(game, limit) if limit else game


def open_game(config: EnvConfig, for_sides: bool = False) -> Game:
    refuse_wrapping(config, "only for Gymnasium. Wrap a game in the function that env.id names.")
    with blame_config(config.id, config.kwargs):
        spiel = functools.partial(SpielGame, for_sides=for_sides)
        make = spiel if config.library == "openspiel" else open_zoo_game
        return build_afresh(lambda: make(config), modules_of(config.id))


def refuse_team_settings(team: TeamConfig) -> None:
    """Raises ConfigError for `team.*` keys that a Gymnasium environment cannot support.

    A team of one is fine with either `team.method`.
    """
    for key in ("sad", "auxiliary_weight", "card_beliefs", "other_play"):
        if getattr(team, key):
            raise ConfigError(f"team.{key}: needs a game for several players (env.library)")


def probe_game(
    config: EnvConfig, team: TeamConfig, seed: int, stored: EnvSpec | None, new_run: bool
) -> EnvSpec:
    """Returns one player's spec, with all that the `team` settings add to it.

    It plays a little at random, to find any sides, and to refuse settings that do not suit the
    game. `stored` and `new_run` are as in `probe_env`.
    """
    if team.card_beliefs and (config.frame_stack or 1) > 1:
        raise ConfigError("env.frame_stack: team.card_beliefs reads one observation, no stack")
    has_sides = stored.sides is not None if stored else config.sides is not None
    with contextlib.closing(open_game(config, has_sides)) as game:
        sample = RandomPlay(game, seed)
        if not (stored or has_sides):
            # With `average_rewards`, the user says that all are on one side.
            doubtful = new_run and not (team.average_rewards or sample.is_shared)
            has_sides = game.is_constant_sum or sample.is_competitive
            has_sides = has_sides or (doubtful and has_rivals(game, seed, sample))
        if has_sides:
            return _spec_for_sides(config, team, game.for_sides(), sample, seed, stored)
        require_one_network(config.id, game.player_spec)
        spec = game.after_play(_apply_team_settings(config, game, team))
        if team.sad and (reason := why_moves_are_hidden(game, seed)):
            raise ConfigError(f"team.sad: needs turns with public moves, and {config.id} {reason}")
    needs_equal = spec.vdn and not team.average_rewards
    if needs_equal and not rewards_are_equal(sample.rewards, sample.playing):
        raise ConfigError(f"team.method: in {config.id}, {UNEQUAL_REWARDS}")
    assert spec.team is not None
    away = stored.has(AWAY) if stored else sample.has_returners and not spec.vdn
    found = dataclasses.replace(spec.team, forbids_actions=sample.forbids_actions)
    return dataclasses.replace(spec, leaves=spec.leaves + (AWAY,) * away, team=found)


def _refuse_with_sides(config: EnvConfig, team: TeamConfig) -> None:
    for key in ("method", "average_rewards", "sad", "auxiliary_weight", "other_play"):
        if getattr(team, key) != getattr(TeamConfig(), key):
            reason = "env.sides is set" if config.sides else f"{config.id} is competitive"
            raise ConfigError(
                f"team.{key}: is for a game that one team plays, and {reason}. Each player then "
                "learns from its own rewards."
            )


def _spec_for_sides(
    config: EnvConfig,
    team: TeamConfig,
    game: Game,
    sample: RandomPlay,
    seed: int,
    stored: EnvSpec | None,
) -> EnvSpec:
    _refuse_with_sides(config, team)
    spec = game.after_play(_apply_team_settings(config, game, team))
    sides = find_sides(config, game, sample, seed, stored and stored.sides)
    assert spec.team is not None
    found = dataclasses.replace(spec.team, forbids_actions=sample.forbids_actions)
    shows_seat = spec.players > 1 and (team.show_seat or max(sides.networks) > 0)
    return one_seat(dataclasses.replace(spec, team=found), sides, shows_seat)


def with_extras(spec: EnvSpec, seat: bool, greedy_move: bool) -> EnvSpec:
    """The spec with the player's seat and SAD's greedy move as leaves, if they are asked for."""
    extras = [(SEAT, spec.players)] * seat + [(GREEDY_MOVE, spec.actions)] * greedy_move
    leaves = [dataclasses.replace(leaf, starts=(0,), sizes=(size,)) for leaf, size in extras]
    leaves += [ON_TURN] * bool(spec.action_tree and spec.team and spec.team.takes_turns)
    leaves += [AWAY] * spec.has(AWAY)
    return dataclasses.replace(spec, leaves=(*spec.game_leaves, *leaves))


def _apply_team_settings(config: EnvConfig, game: Game, settings: TeamConfig) -> EnvSpec:
    """The game's spec under the `team.*` keys. Those that the game cannot support are refused."""
    spec, team = game.player_spec, game.player_spec.team
    assert team is not None
    for key in ("sad", "other_play"):
        if spec.picked and getattr(settings, key):
            raise ConfigError(
                f"team.{key}: needs actions whose indices keep their meaning, and here an index is "
                f"only a row of {spec.picked.name} (env.sets). Leave this key out."
            )
    name, rules = find_rules(config)
    if not rules.fits(spec):
        name, rules = "", GameRules()
    if settings.card_beliefs and name != COUNTS_CARDS:
        raise _unknown(config, "card_beliefs", "cards that it knows how to count")
    if settings.other_play:
        if not (symmetries := rules.symmetries()):
            raise _unknown(config, "other_play", "symmetries, such as of colours")
        OtherPlay(symmetries, spec, games=0)  # which checks them
    if settings.auxiliary_weight:
        cards, kinds = rules.hidden()
        if not (cards > 0 and 0 < kinds < 128):
            raise _unknown(config, "auxiliary_weight", "hidden cards, of from 1 to 127 kinds")
        team = dataclasses.replace(team, guessed_cards=cards, guessed_kinds=kinds)
    team = dataclasses.replace(
        team,
        game=name,
        parameters=rules.parameters,
        other_play=settings.other_play,
        vdn=settings.method == "vdn",
        averages_rewards=settings.average_rewards,
    )
    return dataclasses.replace(with_extras(spec, settings.show_seat, settings.sad), team=team)


def _unknown(config: EnvConfig, key: str, need: str) -> ConfigError:
    return ConfigError(f"team.{key}: needs {need}, and {config.id} has none that are known")
