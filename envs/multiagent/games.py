"""Makes a team's game, and checks that the chosen methods suit it."""

import contextlib
import dataclasses

import gymnasium as gym

from ...configs.schema import EnvConfig, TeamConfig
from ...core.errors import ConfigError
from ...core.spec import AWAY, GREEDY_MOVE, ON_TURN, SEAT, EnvSpec
from ...games import COUNTS_CARDS, GameRules, find_rules
from ...games.rules import OtherPlay
from ...processes.user_code import build_afresh
from ..copies import copy_config
from ..making import blame_config, modules_of, refuse_wrapping
from .random_play import RandomPlay, find_rivals, why_moves_are_hidden
from .spiel import SpielGame
from .teams import UNEQUAL_REWARDS, Game, rewards_are_equal
from .zoo import open_zoo_game


def make_game(config: EnvConfig, index: int) -> gym.Env:
    """Builds a copy of the configured PettingZoo or OpenSpiel game, with its time limit."""
    game = _open(copy_config(config, index))
    limit = config.max_episode_steps
    return gym.wrappers.TimeLimit(game, limit) if limit else game


def _open(config: EnvConfig) -> Game:
    refuse_wrapping(config, "only for Gymnasium. Wrap a game in the function that env.id names.")
    with blame_config(config.id, config.kwargs):
        make = SpielGame if config.library == "openspiel" else open_zoo_game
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

    It plays a little at random, to refuse a game that is competitive or does not suit the settings.
    `stored` and `new_run` are as in `probe_env`.
    """
    if team.card_beliefs and (config.frame_stack or 1) > 1:
        raise ConfigError("env.frame_stack: team.card_beliefs reads one observation, no stack")
    with contextlib.closing(_open(config)) as game:
        spec = _apply_team_settings(config, game, team)
        if team.sad and (reason := why_moves_are_hidden(game, seed)):
            raise ConfigError(f"team.sad: needs turns with public moves, and {config.id} {reason}")
        if (sample := RandomPlay(game, seed)).is_competitive:
            raise ConfigError(
                f"env.id: {config.id} is competitive: in random play, one player's gain is "
                "another's loss. Teams need a cooperative game."
            )
        # With `average_rewards`, the user says that all are on one side.
        doubtful = new_run and not (team.average_rewards or sample.is_shared)
        if doubtful and (rivals := find_rivals(game, seed, sample)):
            raise ConfigError(
                f"env.id: {config.id} has opposed sides: in random play, what is better for "
                f"{rivals[0]} is worse for {rivals[1]}. Teams need a cooperative game, so let the "
                "environment play one side itself. If all are on one side after all, set "
                "team.average_rewards=true."
            )
        spec = game.after_play(spec)
    needs_equal = spec.vdn and not team.average_rewards
    if needs_equal and not rewards_are_equal(sample.rewards, sample.playing):
        raise ConfigError(f"team.method: in {config.id}, {UNEQUAL_REWARDS}")
    assert spec.team is not None
    away = stored.has(AWAY) if stored else sample.has_returners and not spec.vdn
    found = dataclasses.replace(spec.team, forbids_actions=sample.forbids_actions)
    return dataclasses.replace(spec, leaves=spec.leaves + (AWAY,) * away, team=found)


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
