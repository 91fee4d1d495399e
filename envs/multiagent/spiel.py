"""OpenSpiel's games."""

import random
from typing import Any

from ...configs.schema import EnvConfig
from ...core.errors import BadValueError, ConfigError, suggest
from ...core.spec import EnvSpec, Leaf, Team
from ...core.trees import Tree
from ...games import find_rules
from ..making import import_for
from .teams import Game

_WAY_OUT = "Choose another game, or write a Gymnasium or PettingZoo environment around it."
_NO_TENSOR = f"gives its observations only as text, which no network can read. {_WAY_OUT}"


class SpielGame(Game):
    """An OpenSpiel game as a `Game`.

    One step is a turn, or a simultaneous move, with the chance events that follow it.
    """

    def __init__(self, config: EnvConfig) -> None:
        spiel: Any = import_for(config.id, "pyspiel", "Install the extra qtroupe[multiplayer].")
        from open_spiel.python.observation import make_observation

        _, rules = find_rules(config)  # which imports any module, and checks the kwargs
        self._game = game = _load(spiel, config)
        kind, players, actions = game.get_type(), game.num_players(), game.num_distinct_actions()
        if reason := _why_unsuitable(kind, players, actions):
            raise ConfigError(f"env.id: {config.id} {reason}")
        recall = spiel.IIGObservationType(perfect_recall=True)
        try:
            self._observer: Any = make_observation(
                game, None if kind.provides_observation_tensor else recall
            )
            size = self._observer.tensor.size
        except (spiel.SpielError, AttributeError):  # whatever its type says
            raise ConfigError(f"env.id: {config.id} {_NO_TENSOR}") from None
        self.takes_turns = kind.dynamics.name == "SEQUENTIAL"
        team = Team((actions,) * players, self.takes_turns)
        leaf = Leaf((), (size,), rules.observation_dtype)
        flags = actions + self.takes_turns  # the last is the pass
        super().__init__(EnvSpec((leaf,), flags, 0, "info", players, team=team))
        self._chance = random.Random()

    def _start_episode(self, seed: int | None, options: Any) -> None:
        if seed is not None:
            self._chance.seed(seed)
        self._state: Any = self._game.new_initial_state()
        self._returns = [0.0] * len(self.rewards)
        if self._advance_to_decision():
            raise BadValueError("the game ended before anyone had moved")

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        state = self._state
        if state.is_simultaneous_node():
            state.apply_actions(list(map(int, actions)))
        else:
            state.apply_action(int(actions[state.current_player()]))
        over = self._advance_to_decision()
        # From the returns, so that what a chance event earns is not lost.
        before, self._returns = self._returns, state.returns()
        self.rewards[:] = [now - then for now, then in zip(self._returns, before, strict=True)]
        return over, False

    def _advance_to_decision(self) -> bool:
        """Plays the chance events, and writes observations and masks.

        Returns whether the game is over.
        """
        state, observer, masks = self._state, self._observer, self.masks
        while state.is_chance_node():
            outcomes, odds = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(self._chance.choices(outcomes, odds)[0])
        over = state.is_terminal()
        masks.fill(False)
        for player, (seen, mask) in enumerate(zip(self.leaves[0], masks, strict=True)):
            observer.set_from(state, player)
            seen[:] = observer.tensor
            if over:
                continue
            if legal := state.legal_actions(player):
                mask[legal] = True
            elif self.takes_turns:
                mask[-1] = True
            else:
                raise BadValueError(f"player {player} has no legal action in a simultaneous game")
        return over


def _load(spiel: Any, config: EnvConfig) -> Any:
    """Loads the configured game, and turns OpenSpiel's complaints into a ConfigError."""
    name = config.id.rpartition(":")[2]
    if name not in spiel.registered_names():
        raise ConfigError(
            f"env.id: OpenSpiel has no game {name}.{suggest(name, spiel.registered_names())} "
            "Parameters go in env.kwargs."
        )
    try:
        return spiel.load_game(name, config.kwargs)
    except (spiel.SpielError, TypeError, LookupError) as error:
        reason = str(error).partition("\n")[0]
        kind = next(one for one in spiel.registered_games() if one.short_name == name)
        raise ConfigError(
            f"env.kwargs do not suit {name}: {reason:.300}\n"
            f"Its parameters are: {', '.join(kind.parameter_specification) or 'none'}."
        ) from None


def _why_unsuitable(kind: Any, players: int, actions: int) -> str | None:
    """The reason why a team cannot learn this type of game, or None if it can."""
    if players > 1 and kind.utility.name in ("ZERO_SUM", "CONSTANT_SUM"):
        return "is competitive: one player's gain is another's loss. Teams need a cooperative game."
    if kind.dynamics.name == "MEAN_FIELD":
        return "is a mean-field game, which has no fixed team of players."
    if kind.chance_mode.name == "SAMPLED_STOCHASTIC":
        return "draws its own chance events, so its episodes cannot be seeded."
    if not (kind.provides_observation_tensor or kind.provides_information_state_tensor):
        return _NO_TENSOR
    if actions < 1:
        return f"does not number its actions, so no network can choose one. {_WAY_OUT}"
    return None
