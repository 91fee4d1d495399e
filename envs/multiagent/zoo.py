"""PettingZoo's parallel and turn-based environments."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...configs.env import EnvConfig
from ...core.errors import BadValueError, ConfigError, suggest
from ...core.leaves import MASK
from ...core.seats import SeatActions, own_leaves
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..contract import breach, check_returned, note_undeclared
from ..making import import_for
from ..masks import MaskReader
from ..spaces import describe_spaces
from .common_spec import common_spec
from .teams import GONE, LEFT, NOT_YET, PLAYING, TERMINATED, TRUNCATED, Game, blanks

_EXTRA = "Install the extra qtroupe[multiplayer]."
_RESET = ("observations", "infos")
_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


class _Seat:
    """One agent's part of a game's arrays, and how its masks and actions get there and back."""

    def __init__(self, game: Game, index: int, reader: MaskReader) -> None:
        spec = game.player_spec
        self.index, self.reader, self.actions = index, reader, SeatActions(spec, index)
        columns = dict(zip(spec.leaves, game.leaves, strict=True))
        self.leaves = [
            (own.read, columns[leaf][(index, *map(slice, own.shape), ...)])
            for leaf, own in own_leaves(spec, index).items()
        ]

    def move(self, actions: Tree) -> Any:
        """What the game takes, from a run's `[player, ...]` actions."""
        return self.actions.for_env(actions, self.index)


class ZooGame(Game):
    """What PettingZoo's two interfaces share: a seat for each agent, and one spec for all."""

    def __init__(self, config: EnvConfig, env: Any) -> None:
        self._id, self._agents = config.id, list(getattr(env, "possible_agents", ()))
        if not self._agents:
            raise ConfigError(f"env.id: {self._id} has no possible_agents. Set them in `__init__`.")
        if not all(map(callable, (env.observation_space, env.action_space))):
            raise breach(self._id, "its spaces are attributes", "Make each a method of the agent.")
        seats: list[EnvSpec] = []
        for agent in self._agents:
            spaces = env.observation_space(agent), env.action_space(agent)
            own = describe_spaces(self._id, *spaces, config.mask, sets=config.sets)
            # A game always has a place for masks, so one in `info` is read whenever it comes.
            source = own.mask_source or ("info" if config.mask and own.action_space.flags else None)
            seats.append(replace(own, mask_source=source))
        super().__init__(spec := common_spec(seats, self.takes_turns))
        # Only then is the mask that we obey surely the one that PettingZoo's wrapper checks.
        obeyed = all((one.mask_source, one.mask_key) == ("observation", (MASK,)) for one in seats)
        self.env = env = _without_checks(env, legal=obeyed and self.takes_turns)
        self._seats = {
            agent: _Seat(self, index, MaskReader(env, own, agent))
            for index, (agent, own) in enumerate(zip(self._agents, seats, strict=True))
        }
        self.names, self.metadata = list(map(str, self._agents)), dict(getattr(env, "metadata", {}))
        self._playing: dict[Any, _Seat] = {}
        self._observed: dict[Any, Any] = {}
        self._cast: object = None  # who was shown, and who ended, at the last step
        self._resting = self.masks.copy()  # the masks of those who do not move
        self._blanks = list(zip(self.leaves, blanks(spec).values(), strict=True))
        for column, blank in self._blanks:
            column[:] = blank

    def after_play(self, spec: EnvSpec) -> EnvSpec:
        for agent, observation in list(self._observed.items())[:1]:
            note_undeclared(self._id, self.env.observation_space(agent), observation)
        readers = [seat.reader for seat in self._seats.values()]
        seats = [reader.spec for reader in readers]
        if spec.team and spec.team.own_spaces:
            sources = [None if one.searching else one.spec.mask_source for one in readers]
            places = zip(spec.team.own_spaces, sources, seats, strict=True)
            own = [replace(one, mask_source=at, mask_key=seat.mask_key) for one, at, seat in places]
            return replace(spec, team=replace(spec.team, own_spaces=tuple(own)))
        found = [one for one in seats if one.mask_key != (MASK,) or one.mask_source == "method"]
        place = found[0] if found else spec
        return replace(spec, mask_source=place.mask_source, mask_key=place.mask_key)

    def seat_spaces(self) -> list[object]:
        specs = [seat.reader.spec for seat in self._seats.values()]
        return [(one.leaves, one.action_space) for one in specs]

    def own_observation(self, seat: int) -> Any:
        return copy.deepcopy(self._observed[self._agents[seat]])

    def own_state(self) -> Any:
        return self.env

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _forget_cast(self) -> None:
        self.status.fill(NOT_YET)
        self._playing, self._cast = {}, None

    def _write_cast(self, shown: list[Any], ended: dict[Any, int]) -> None:
        """Fills `status`, and clears the leaves and masks of those who are not shown.

        shown: the agents that go on, or have just been truncated.
        ended: the status of each agent that has just been terminated or truncated.
        """
        if (shown, ended) == self._cast:
            return
        self._cast, status = (shown, ended), self.status.data
        self._playing = {
            one: seat for one, seat in self._seats.items() if one in shown and one not in ended
        }
        for agent, seat in self._seats.items():
            index = seat.index
            if agent in shown:
                status[index], self._resting[index] = (
                    ended.get(agent, PLAYING),
                    seat.actions.passing,
                )
                continue
            if status[index] == PLAYING:
                status[index] = {None: LEFT, TERMINATED: TERMINATED}.get(ended.get(agent), GONE)
            elif status[index] == TRUNCATED:
                status[index] = GONE
            self._resting[index] = False
            for column, blank in self._blanks:
                column[index] = blank

    def _write_observations(self, observations: dict[Any, Any], infos: Any, moving: Any) -> None:
        """Fills these agents' `leaves`, and all `masks`. Only those `moving` do more than pass."""
        self._observed = observations or self._observed
        self.infos = dict(infos)  # a copy, since players who leave are taken out of it
        self.masks[:] = self._resting
        for agent, observation in observations.items():
            seat = self._seats[agent]
            for read, column in seat.leaves:
                column[...] = read(observation)
            if agent not in moving:
                continue
            final = agent not in self._playing
            mask = seat.reader.read(observation, infos.get(agent) or {}, final)
            self.masks[seat.index] = seat.actions.widen(mask)
            if not (final or mask is None or np.count_nonzero(mask)):
                raise BadValueError(
                    f"{MASK} allows {agent} no action, but it is still playing. "
                    "If players take turns, give the game's turn-based (AEC) form."
                )

    def _write_rewards(self, rewards: Any) -> None:
        for index, agent in enumerate(self._agents):  # one that is away can be paid too
            self.rewards[index : index + 1] = rewards.get(agent, 0)  # which may be an array of one


class ParallelGame(ZooGame):
    """A PettingZoo `ParallelEnv` as a `Game`: all players move at once."""

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        check_returned(self._id, returned := self.env.reset(seed=seed, options=options), _RESET)
        (observations, infos), agents = returned, list(self.env.agents)
        self._forget_cast()
        self._write_cast(agents, {})
        self._write_observations({one: observations[one] for one in agents}, infos, agents)

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        moves = {agent: seat.move(actions) for agent, seat in self._playing.items()}
        check_returned(self._id, returned := self.env.step(moves), _STEP)
        observations, rewards, terminated, truncated, infos = returned
        self._write_rewards(rewards)
        ended = _endings(self._agents, terminated, truncated)
        going = [one for one in self.env.agents if one not in ended]
        # A game may go on reporting one that it has truncated before.
        cut = [one for one in self._playing if ended.get(one) == TRUNCATED and one in observations]
        self._write_cast(shown := going + cut, ended)
        self._write_observations({one: observations[one] for one in shown}, infos, shown)
        return not shown, bool(cut and not going)


class TurnGame(ZooGame):
    """A PettingZoo `AECEnv` as a `Game`: one step is one player's turn, and the others pass."""

    takes_turns = True

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.env.reset(seed=seed, options=options)
        self._forget_cast()
        if any(self._advance_to_decision()):
            raise BadValueError("the game ended before anyone had moved")

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        env = self.env
        env.step(self._playing[env.agent_selection].move(actions))
        self._write_rewards(env.rewards)
        return self._advance_to_decision()

    def _advance_to_decision(self) -> tuple[bool, bool]:
        """Lets finished players leave until a live one is on turn, and writes the observations.

        Returns `(terminated, truncated)` for the whole game.
        """
        env, ended, finals = self.env, {}, {}
        while True:
            agents = env.agents
            ended |= _endings(agents, env.terminations, env.truncations)
            for one in agents if ended else ():  # now, since one that has left cannot be asked
                if ended.get(one) == TRUNCATED and one in self._playing and one not in finals:
                    finals[one] = copy.deepcopy(env.observe(one))
            if not (going := [one for one in agents if one not in ended]):
                break
            if (mover := env.agent_selection) not in ended:
                self._write_cast([*going, *finals], ended)
                watching = going if self.everyone_observes else (mover,)
                seen = {one: env.observe(one) for one in watching}
                self._write_observations(seen | finals, env.infos, (mover,))
                return False, False
            env.step(None)  # the turn with which a player leaves
        # Values bootstrap from the turn that was due, which `_deads_step_first` puts aside.
        due = getattr(env.unwrapped, "_skip_agent_selection", None)
        self._write_cast(list(finals), ended)
        self._write_observations(finals, env.infos, (env.agent_selection if due is None else due,))
        for _ in range(len(env.agents)):  # as in any loop over it, so that it ends cleanly
            env.step(None)
        return not finals, bool(finals)


def _endings(agents: Any, terminated: Any, truncated: Any) -> dict[Any, int]:
    """The status of each of these agents that has a flag. Termination comes first."""
    return {
        one: TERMINATED if terminated.get(one) else TRUNCATED
        for one in agents
        if terminated.get(one) or truncated.get(one)
    }


def _without_checks(env: Any, legal: bool) -> Any:
    """The game within PettingZoo's outermost checks, which forward every attribute slowly.

    We move in order, within the action space, and if `legal` says so within the checked mask.
    """
    from pettingzoo.utils import conversions, wrappers

    if type(env) is conversions.aec_to_parallel_wrapper:
        env.aec_env = _without_checks(env.aec_env, legal)
        return env
    needless: list[type] = [wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper]
    needless += [wrappers.TerminateIllegalWrapper] * legal
    # One stays if the game's author has set an attribute on it.
    while type(env) in needless and all(name == "env" or name[0] == "_" for name in vars(env)):
        env = env.env
    return env


def open_zoo_game(config: EnvConfig) -> ZooGame:
    """Builds the configured PettingZoo game, in its parallel form where it has one."""
    zoo: Any = import_for(config.id, "pettingzoo", _EXTRA)
    from pettingzoo.env_registry.exceptions import FailedToImport
    from pettingzoo.utils import aec_to_parallel

    try:
        env = _find_maker(zoo, config.id)(**config.model_copy(deep=True).kwargs)
    except FailedToImport as error:
        raise ImportError(error.__cause__) from None
    if isinstance(env, zoo.AECEnv) and getattr(env, "metadata", {}).get("is_parallelizable"):
        env = aec_to_parallel(env)  # its turns are only the parts of a simultaneous move
    if isinstance(env, zoo.ParallelEnv):
        return ParallelGame(config, env)
    if isinstance(env, zoo.AECEnv):
        return TurnGame(config, env)
    raise ConfigError(
        f"env.id: {config.id} made a {type(env).__name__}, not a PettingZoo game. Subclass its "
        "ParallelEnv or AECEnv. A Gymnasium environment needs env.library=gymnasium."
    )


def _find_maker(zoo: Any, env_id: str) -> Callable[..., Any]:
    """The function that makes the game: a module's own, or that of a registered id."""
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    module, _, name = env_id.rpartition(":")
    if module and callable(maker := getattr(import_for(env_id, module), name, None)):
        return maker
    if name.startswith("mpe/"):
        import_for(env_id, "mpe2", _EXTRA)
    for kind in ("parallel", "aec"):
        with contextlib.suppress(PettingZooRegistryError):
            return functools.partial(zoo.make, kind, zoo.spec(kind, name))
    raise ConfigError(
        f"env.id: PettingZoo has no game {env_id}.{suggest(name, zoo.aec_registry)} "
        "For your own, name a function or class that makes it: my_module:parallel_env."
    )
