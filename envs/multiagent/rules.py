"""Looks up what we know about a particular game. No other general file names one."""

from ...core.spec import EnvSpec
from .base_rules import GameRules
from .hanabi import HanabiRules

__all__ = ["SPECIAL_SETTINGS", "GameRules", "game_rules", "openspiel_rules"]

SPECIAL_SETTINGS = HanabiRules.settings
"""Every `team.*` key that only some game supports, with what it needs of a game."""


def game_rules(spec: EnvSpec) -> GameRules:
    """The rules of the game that `spec` describes. Any other environment gets the plain default."""
    return HanabiRules(spec) if spec.team and spec.team.hanabi else GameRules()


def openspiel_rules(name: str) -> type[GameRules]:
    """The rules' class for an OpenSpiel game that is about to be loaded."""
    return HanabiRules if name == "hanabi" else GameRules
