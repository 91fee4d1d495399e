"""Who can take a seat in a game: an agent, chance, a search or a user's function."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..agents.policy.acting import ActorState
from ..configs.import_paths import ImportPath
from ..configs.self_play import kind_of
from ..core.errors import ConfigError
from ..core.fitting import misfit
from ..core.leaves import MASK
from ..core.seats import SeatActions, all_seats
from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows
from ..envs.batched import Step
from ..envs.multiagent.seats import SeatRows, place_actions
from ..envs.multiagent.spiel import SpielGame
from ..envs.multiagent.tables import MOVING, Tables
from ..envs.multiagent.teams import TeamEnvs
from ..storage.files import user_path
from .players import AgentPlayer, call_function
from .rounds import Round

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

PLAYER_FORMS = "A player is a run, a policy file, random, mcts:N or my_module:name."
_UCT, _ROLLOUTS, _SEARCH_MEGABYTES = 2, 1, 1000


class Contestant(Protocol):
    """Plays some seats of some games."""

    def join(self, round_: Round) -> None:
        """In a `Lineup`, gets the round before its first row."""

    def see(self, step: Step) -> None:
        """In a `Lineup`, gets every row of every game, and the final ones too."""

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        """Writes the moves of its `[batch, seat]` own seats into `[game, seat, ...]` actions.

        It gets every row of a game in which it has a seat, except perhaps the last.
        """


Entry = Callable[[np.random.Generator], Contestant]  # makes one, with its source of chance


class AgentContestant(Contestant):
    """A trained agent, with a memory of its own for each seat."""

    def __init__(self, tables: Tables, runner: "PolicyRunner", rng: np.random.Generator) -> None:
        agent, self.runner, self._rng = runner.agent, runner, rng
        spec = agent.sized_for(tables.spec).env
        self._rows, seats = SeatRows(spec, tables.count), tables.count * spec.seats
        self._state = ActorState(spec, runner.state_shape, agent.input_reward_clip, seats)

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        rows = self._rows(step, own, finals=False)
        if len(rows.envs):
            inputs = self._state.observe(rows.envs, rows.first, rows.observation, rows.reward)
            self.runner.rng = self._rng
            self._state.advance(rows.envs, answer := self.runner.step(inputs))
            place_actions(actions, rows.envs, inputs.for_env(answer.action))


class TeamContestant(Contestant):
    """An agent that was trained as a whole team.

    Seats share nothing, so it answers for all, and is heard only in its own.
    """

    def __init__(self, runner: "PolicyRunner") -> None:
        self._runner = runner

    def join(self, round_: Round) -> None:
        self._player = AgentPlayer(round_, self._runner)

    def see(self, step: Step) -> None:
        self._player.see(step)

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        rows, seats = np.nonzero(own)
        chosen = at_rows(self._player.act(step), (rows[:, None], seats[:, None]))
        place_actions(actions, step.envs[rows] * own.shape[1] + seats, chosen)


class RandomContestant(Contestant):
    """Uniform among the legal moves."""

    def __init__(self, spec: EnvSpec, rng: np.random.Generator) -> None:
        self._spec, self._rng = spec, rng

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        rows, seats = np.nonzero(own & step.observation.get(MOVING, True))  # a team's masks pass
        if len(rows):
            mask = step.observation[MASK][rows, seats][:, None]
            drawn = self._spec.action_space.random(mask, mask.shape[:2], self._rng)
            place_actions(actions, step.envs[rows] * self._spec.players + seats, drawn)


class SearchContestant(Contestant):
    """OpenSpiel's Monte Carlo tree search, with random rollouts and its solver."""

    def __init__(self, tables: Tables, name: str, rng: np.random.Generator) -> None:
        import pyspiel

        spiel: Any = pyspiel
        self._games: list[Any] = tables.games(name)
        simulations, (one, other) = int(name.partition(":")[2]), rng.integers(2**31, size=2)
        evaluator = spiel.RandomRolloutEvaluator(_ROLLOUTS, one)
        settings = _UCT, simulations, _SEARCH_MEGABYTES, True, other, False
        self._bot = spiel.MCTSBot(self._games[0].game, evaluator, *settings)

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        for row, seat in np.argwhere(own & step.observation[MOVING]).tolist():
            game = step.envs[row]
            actions[game, seat] = self._bot.step(self._games[game].state)


class FunctionContestant(Contestant):
    """A user's function from a player's own observation to its action.

    It also gets those of `seat`, `action_mask` and `state` that it has a parameter for.
    """

    def __init__(self, tables: Tables, key: str, name: str) -> None:
        self._path, self._key, self._spec = ImportPath(name), key, tables.spec
        self._function, self._games = self._path.bind(key), tables.games(f"{key}: {name}")
        self._wanted = {*inspect.signature(self._function).parameters}
        self._seats = [SeatActions(tables.spec, seat) for seat in range(tables.spec.players)]

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        for row, seat in np.argwhere(own & step.observation[MOVING]).tolist():
            game, converter = self._games[step.envs[row]], self._seats[seat]
            mask = converter.narrow(step.observation[MASK][row, seat])
            further = {"seat": seat, MASK: mask.astype(np.int8)}
            if "state" in self._wanted:
                further["state"] = game.own_state()
            further = {name: one for name, one in further.items() if name in self._wanted}
            given = game.own_observation(seat), further
            action = call_function(
                self._key, self._path, self._function, *given, converter.own, mask
            )
            place = np.array([step.envs[row] * self._spec.players + seat])
            place_actions(actions, place, converter.from_own(action))


def enter(key: str, name: str, tables: Tables | TeamEnvs) -> Entry:
    """The player of this name. Raises ConfigError, which names `key`, if it cannot play here."""
    if (kind := kind_of(name)) == "random":
        return lambda rng: RandomContestant(tables.spec, rng)
    if not isinstance(tables, Tables):
        raise ConfigError(f"{key}: {name} can play only a side, and here all players are one team")
    match kind:
        case "mcts":
            game = tables.games(f"{key}: {name}")[0]
            if not (isinstance(game, SpielGame) and game.takes_turns) or game.hides_information:
                raise ConfigError(
                    f"{key}: {name} searches the game's true state, so it needs an OpenSpiel game "
                    "with turns and perfect information"
                )
            return lambda rng: SearchContestant(tables, name, rng)
        case "function":
            function = FunctionContestant(tables, key, name)
            return lambda _: function
        case "policy":
            from ..agents.policy.policy import load_runner

            try:
                return enter_agent(load_runner(user_path(name)), tables)
            except ConfigError as error:
                raise ConfigError(f"{key}: {name}: {error}\n{PLAYER_FORMS}") from None


def try_player(key: str, name: str, tables: Tables, workers: int) -> None:
    """Raises ConfigError unless the player can make a game's first move in a run."""
    if workers and kind_of(name) in ("mcts", "function"):
        raise ConfigError(f"{key}: {name} needs the games in its own process: actors.workers=0")
    leading, step = (tables.count, tables.spec.players), tables.reset(0)
    actions = tables.spec.action_space.random(None, leading, None)
    enter(key, name, tables)(np.random.default_rng(0)).act(step, np.ones(leading, bool), actions)


def enter_agent(runner: "PolicyRunner", tables: Tables | TeamEnvs) -> Entry:
    if problem := _misfit(tables, runner.agent.env):
        raise ConfigError(f"the game does not fit this policy: {problem}")
    if isinstance(tables, TeamEnvs):
        return lambda _: TeamContestant(runner)
    return lambda rng: AgentContestant(tables, runner, rng)


def _misfit(tables: Tables | TeamEnvs, agent: EnvSpec) -> str:
    game = tables.spec
    if isinstance(tables, Tables) != bool(agent.sides):
        return f"it was {'' if agent.sides else 'not '}trained to play a side"
    if game.seats != agent.seats:
        return f"it has {game.seats} players, and the agent expects {agent.seats}"
    if agent.sides:  # which stacks its own frames
        return misfit(game.with_frame_stack(1), all_seats(agent).with_frame_stack(1), "learning")
    here, own = (dataclasses.replace(one, leaves=one.game_leaves) for one in (game, agent))
    return misfit(here, own, "learning")
