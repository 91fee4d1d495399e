"""OpenSpiel's games."""

import operator
import random
from typing import Any

import numpy as np

from ...configs.env import EnvConfig
from ...core.errors import BadValueError, ConfigError, suggest
from ...core.leaves import MASK, Leaf
from ...core.spec import EnvSpec
from ...core.teams import Team
from ...core.trees import Tree
from ...games import find_rules
from ..making import import_for
from .teams import Game

_CHANCE, _EVERYONE, _TERMINAL = -1, -2, -4  # OpenSpiel's `PlayerId`s
_SEED = "rng_seed"  # the parameter of a game that draws its own chance events
_WAY_OUT = "Choose another game, or write a Gymnasium or PettingZoo environment around it."
_NO_TENSOR = f"gives its observations only as text, which no network can read. {_WAY_OUT}"


class SpielGame(Game):
    """An OpenSpiel game as a `Game`.

    One step is a turn, or a simultaneous move, with the chance events that follow it. `for_sides`,
    a player sees all that it knows: its information state, or a board in the board's shape.
    """

    def __init__(self, config: EnvConfig, for_sides: bool = False) -> None:
        spiel: Any = import_for(config.id, "pyspiel", "Install the extra qtroupe[multiplayer].")
        from open_spiel.python.observation import make_observation

        _, rules = find_rules(config)  # which imports any module, and checks the kwargs
        self.game = game = _load(spiel, config)
        kind, players, actions = game.get_type(), game.num_players(), game.num_distinct_actions()
        if reason := _why_unsuitable(kind, actions):
            raise ConfigError(f"env.id: {config.id} {reason}")
        self.is_constant_sum = players > 1 and kind.utility.name in ("ZERO_SUM", "CONSTANT_SUM")
        self.is_cooperative = kind.utility.name == "IDENTICAL"
        self.draws_chance = _draws_itself(kind)
        self.hides_information = kind.information.name != "PERFECT_INFORMATION"
        recalls = for_sides and self.hides_information and kind.provides_information_state_tensor
        recalls |= not kind.provides_observation_tensor
        try:
            recall = spiel.IIGObservationType(perfect_recall=True)
            self.observer: Any = make_observation(game, recall if recalls else None)
            if hasattr(game, "make_py_observer") and getattr(self.observer, "dict", None):
                self.observer = _JoinedPieces(self.observer)
            shape = self.observer.tensor.shape
        except (spiel.SpielError, AttributeError):  # whatever its type says
            raise ConfigError(f"env.id: {config.id} {_NO_TENSOR}") from None
        if for_sides and not recalls and len(board := game.observation_tensor_shape()) == 3:
            shape = tuple(board)
        self._seen = self.observer.tensor.reshape(shape)
        self.takes_turns = kind.dynamics.name == "SEQUENTIAL"
        team = Team((actions,) * players, self.takes_turns)
        leaf = Leaf((), shape, rules.observation_dtype)
        flags = actions + self.takes_turns  # the last is the pass
        super().__init__(EnvSpec((leaf,), flags, 0, "info", players, team=team))
        self.config, self._load_game = config, spiel.load_game
        self.everyone_observes = not for_sides
        self._chance, self._seats, self._action_count = random.Random(), range(players), actions
        # Memory views, since they are quicker than NumPy for a few elements.
        self._flags, self._all_flags = [mask.data for mask in self.masks], self.masks.ravel().data
        self._all_passing = np.tile(np.arange(flags) == actions, players).data
        self._paid = self.rewards.data

    def for_sides(self) -> Game:
        return SpielGame(self.config, for_sides=True) if self.everyone_observes else self

    def own_observation(self, seat: int) -> Any:
        mask = self.masks[seat, : self._action_count].astype(np.int8)
        return {"observation": self.leaves[0][seat].copy(), MASK: mask}

    def own_state(self) -> Any:
        return self.state.clone()

    def _start_episode(self, seed: int | None, options: Any) -> None:
        if seed is not None:
            self._chance.seed(seed)
            if self.draws_chance:  # from a generator that only a new game seeds
                kwargs = self.config.kwargs | {_SEED: self._chance.getrandbits(30)}
                self.game = self._load_game(self.game.get_type().short_name, kwargs)
        self.state: Any = self.game.new_initial_state()
        self._returns = [0.0] * len(self.rewards)
        if self._advance_to_decision():
            raise BadValueError("the game ended before anyone had moved")

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        state = self.state
        if self._mover == _EVERYONE:
            state.apply_actions(actions.tolist())
        else:
            state.apply_action(actions.item(self._mover))
        over = self._advance_to_decision()
        # From the returns, so that what a chance event earns is not lost.
        before, returns, paid = self._returns, state.returns(), self._paid
        for seat in self._seats:
            paid[seat] = returns[seat] - before[seat]
        self._returns = returns
        return over, False

    def _advance_to_decision(self) -> bool:
        """Plays the chance events, and writes observations and masks.

        Returns whether the game is over.
        """
        state, seen = self.state, self.leaves[0]
        while (mover := state.current_player()) == _CHANCE:
            state.apply_action(_draw(state.chance_outcomes(), self._chance.random()))
        self._mover, over = mover, mover == _TERMINAL
        if over:
            self.masks.fill(False)
        else:
            self._all_flags[:] = self._all_passing
        movers = self._seats if mover == _EVERYONE else () if over else (mover,)
        for player in self._seats if self.everyone_observes else movers:
            self.observer.set_from(state, player)
            seen[player] = self._seen
        for player in movers:
            if legal := state.legal_actions(player):
                if max(legal) >= self._action_count:
                    raise BadValueError(
                        f"the game says that it has {self._action_count} actions, and offers "
                        f"player {player} action {max(legal)}. {_WAY_OUT}"
                    )
                flags = self._flags[player]
                flags[-1] = False
                for action in legal:
                    flags[action] = True
            elif not self.takes_turns:
                raise BadValueError(f"player {player} has no legal action in a simultaneous game")
        return over


class _JoinedPieces:
    """A Python game's observer as OpenSpiel reads it, by its pieces. Some leave `tensor` stale."""

    def __init__(self, observer: Any) -> None:
        self._observer = observer
        self.tensor = np.zeros(sum(map(np.size, observer.dict.values())), np.float32)

    def set_from(self, state: Any, player: int) -> None:
        self._observer.set_from(state, player)
        np.concatenate(list(self._observer.dict.values()), None, self.tensor, casting="unsafe")


def _draw(outcomes: list[tuple[int, float]], uniform: float) -> int:
    """The outcome into whose probability a number from 0 to 1 falls."""
    for outcome, probability in outcomes:
        uniform -= probability
        if uniform < 0:
            return outcome
    return max(outcomes, key=operator.itemgetter(1))[0]  # their sum was rounded down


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


def _draws_itself(kind: Any) -> bool:
    return kind.chance_mode.name == "SAMPLED_STOCHASTIC"


def _why_unsuitable(kind: Any, actions: int) -> str | None:
    """The reason why this type of game cannot be learned, or None if it can."""
    if kind.dynamics.name == "MEAN_FIELD":
        return "is a mean-field game, which has no fixed team of players."
    if _draws_itself(kind) and _SEED not in kind.parameter_specification:
        return f"draws its own chance events and has no {_SEED}, so its episodes cannot be seeded."
    if not (kind.provides_observation_tensor or kind.provides_information_state_tensor):
        return _NO_TENSOR
    if actions < 1:
        return f"does not number its actions, so no network can choose one. {_WAY_OUT}"
    return None
