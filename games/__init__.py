"""What is known about particular games. This is the only general file that names one."""

from typing import Any

from ..configs.env import EnvConfig
from ..configs.import_paths import import_for
from ..core.spec import EnvSpec
from .hanabi import Hanabi
from .rules import GameRules

__all__ = ["RULES", "GameRules"]

RULES: dict[str, type[GameRules]] = {"hanabi": Hanabi}
"""By an OpenSpiel game's name, or a PettingZoo game's whole `env.id`. The module that `env.id`
names may add its own games when it is imported."""
COUNTS_CARDS = "hanabi"  # the game that `team.card_beliefs` is for


def find_rules(config: EnvConfig) -> tuple[str, GameRules]:
    """The configured game's key in `RULES` and its rules. An unknown game has the key ""."""
    module, _, name = config.id.rpartition(":")
    if module:
        import_for("env.id", config.id, module)
    key = name if config.library == "openspiel" else config.id
    return (key, RULES[key].from_kwargs(config.kwargs)) if key in RULES else ("", GameRules())


def game_rules(spec: EnvSpec) -> GameRules:
    """The rules that a spec records. It imports nothing, since the spec may be a stranger's."""
    team = spec.team
    return RULES[team.game](**team.parameters) if team and team.game in RULES else GameRules()


def card_beliefs(spec: EnvSpec) -> Any:
    """The encoder of `team.card_beliefs`. Only this call imports torch."""
    from .hanabi_beliefs import CardBeliefs

    rules = game_rules(spec)
    assert isinstance(rules, Hanabi)
    return CardBeliefs(rules)
