"""PettingZoo's parallel and turn-based environments."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...configs.schema import EnvConfig
from ...core.action_space import ActionLeaf, ActionSpace
from ...core.errors import BadValueError, ConfigError, suggest
from ...core.seats import SeatActions
from ...core.spec import MASK, EnvSpec, Leaf, Team, check_finite
from ...core.trees import Tree
from ..contract import breach, check_returned, note_undeclared
from ..making import import_for
from ..masks import MaskReader
from ..spaces import describe_spaces
from .teams import GONE, LEFT, NOT_YET, PLAYING, TERMINATED, TRUNCATED, Game

_EXTRA = "Install the extra qtroupe[multiplayer]."
_UNSEEN = object()  # in place of the observation of a player who needs none
_RESET = ("observations", "infos")
_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


class ZooGame(Game):
    """What PettingZoo's two interfaces share: a seat for each agent, and padding to one spec."""

    def __init__(self, config: EnvConfig, env: Any) -> None:
        self._id, self.env, self._agents = config.id, env, list(getattr(env, "possible_agents", ()))
        if not all(map(callable, (env.observation_space, env.action_space))):
            raise breach(self._id, "its spaces are attributes", "Make each a method of the agent.")
        self._readers: list[MaskReader] = []  # each with the spec of its own seat
        for agent in self._agents:
            spaces = env.observation_space(agent), env.action_space(agent)
            own = describe_spaces(self._id, *spaces, config.mask)
            # A game always has a place for masks, so one in `info` is read whenever it comes.
            source = own.mask_source or ("info" if config.mask and own.action_space.flags else None)
            self._readers.append(MaskReader(env, replace(own, mask_source=source), agent))
        seats = [reader.spec for reader in self._readers]
        super().__init__(_common_spec(self._id, seats, self.takes_turns))
        self._actions = [SeatActions(self.player_spec, seat) for seat in range(len(seats))]
        self.names, self.metadata = list(map(str, self._agents)), dict(getattr(env, "metadata", {}))
        self._playing: dict[Any, int] = {}  # each one's seat
        self._observed: dict[Any, Any] = {}

    def after_play(self, spec: EnvSpec) -> EnvSpec:
        for agent, observation in list(self._observed.items())[:1]:
            note_undeclared(self._id, self.env.observation_space(agent), observation)
        seats = [reader.spec for reader in self._readers]
        found = [one for one in seats if one.mask_key != (MASK,) or one.mask_source == "method"]
        place = found[0] if found else spec
        return replace(spec, mask_source=place.mask_source, mask_key=place.mask_key)

    def seat_spaces(self) -> list[object]:
        return [(reader.spec.leaves, reader.spec.action_space) for reader in self._readers]

    def own_observation(self, seat: int) -> Any:
        return copy.deepcopy(self._observed[self._agents[seat]])

    def own_state(self) -> Any:
        return self.env

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _write_observations(
        self, observations: dict[Any, Any], infos: Any, moving: Any, ended: dict[Any, int]
    ) -> None:
        """Fills `leaves`, `masks` and `status`.

        observations: of the agents that go on, or have just been truncated. Others see zeros.
        moving: those of them that may do more than pass.
        ended: the status of each agent that has just been terminated or truncated.
        """
        seen = {agent: one for agent, one in observations.items() if one is not _UNSEEN}
        self._observed = seen or self._observed
        shown = {one: seat for seat, one in enumerate(self._agents) if one in observations}
        for seat, agent in enumerate(self._agents):
            if agent in shown:
                self.status[seat] = ended.get(agent, PLAYING)
            elif self.status[seat] == PLAYING:
                self.status[seat] = {None: LEFT, TERMINATED: TERMINATED}.get(ended.get(agent), GONE)
            elif self.status[seat] == TRUNCATED:
                self.status[seat] = GONE
        self._playing = {one: seat for one, seat in shown.items() if one not in ended}
        self.infos = dict(infos)  # a copy, since players who leave are taken out of it
        self.masks.fill(False)
        for leaf, column in zip(self.player_spec.leaves, self.leaves, strict=True):
            column[:] = leaf.blank
        for agent, seat in shown.items():
            reader, actions = self._readers[seat], self._actions[seat]
            if agent in seen:
                for leaf, column in zip(reader.spec.leaves, self.leaves, strict=True):
                    column[(seat, *map(slice, leaf.shape))] = leaf.read(seen[agent])
            if agent not in moving:
                self.masks[seat] = actions.passing
                continue
            mask = reader.read(observations[agent], infos.get(agent) or {}, agent in ended)
            self.masks[seat] = actions.widen(mask)
            if agent not in ended and not self.masks[seat].any():
                raise BadValueError(
                    f"{MASK} allows {agent} no action, but it is still playing. "
                    "If players take turns, give the game's turn-based (AEC) form."
                )

    def _write_rewards(self, rewards: Any) -> None:
        for seat, agent in enumerate(self._agents):  # one that is away can be paid too
            self.rewards[seat : seat + 1] = rewards.get(agent, 0)
        check_finite("reward", self.rewards)


class ParallelGame(ZooGame):
    """A PettingZoo `ParallelEnv` as a `Game`: all players move at once."""

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        check_returned(self._id, returned := self.env.reset(seed=seed, options=options), _RESET)
        (observations, infos), agents = returned, self.env.agents
        self.status[:] = NOT_YET
        self._write_observations({one: observations[one] for one in agents}, infos, agents, {})

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        seats = self._playing.items()
        moves = {agent: self._actions[seat].for_env(actions, seat) for agent, seat in seats}
        check_returned(self._id, returned := self.env.step(moves), _STEP)
        observations, rewards, terminated, truncated, infos = returned
        self._write_rewards(rewards)
        ended = _endings(self._agents, terminated, truncated)
        going = [one for one in self.env.agents if one not in ended]
        cut = [one for one in observations if ended.get(one) == TRUNCATED]
        # A game may go on reporting one that it has truncated before.
        shown = going + [one for one in cut if one in self._playing]
        self._write_observations({one: observations[one] for one in shown}, infos, shown, ended)
        cut = shown[len(going) :]
        return not (going or cut), bool(cut and not going)


class TurnGame(ZooGame):
    """A PettingZoo `AECEnv` as a `Game`: one step is one player's turn, and the others pass."""

    takes_turns = True

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.env.reset(seed=seed, options=options)
        self.status[:], self._playing = NOT_YET, {}
        if any(self._advance_to_decision()):
            raise BadValueError("the game ended before anyone had moved")

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        env, seat = self.env, self._playing[self.env.agent_selection]
        env.step(self._actions[seat].for_env(actions, seat))
        self._write_rewards(env.rewards)
        return self._advance_to_decision()

    def _advance_to_decision(self) -> tuple[bool, bool]:
        """Lets finished players leave until a live one is on turn, and writes the observations.

        Returns `(terminated, truncated)` for the whole game.
        """
        env, ended, finals = self.env, {}, {}
        while True:
            ended |= _endings(env.agents, env.terminations, env.truncations)
            cut = [one for one in env.agents if ended.get(one) == TRUNCATED]
            # Now, since one that has left cannot be asked.
            due = [one for one in cut if one in self._playing and one not in finals]
            finals |= {one: copy.deepcopy(env.observe(one)) for one in due}
            if not (going := [one for one in env.agents if one not in ended]):
                break
            if env.agent_selection not in ended:
                watching = going if self.everyone_observes else [env.agent_selection]
                seen = dict.fromkeys(going, _UNSEEN) | {one: env.observe(one) for one in watching}
                self._write_observations(seen | finals, env.infos, [env.agent_selection], ended)
                return False, False
            env.step(None)  # the turn with which a player leaves
        # Values bootstrap from the turn that was due, which `_deads_step_first` puts aside.
        due = getattr(env.unwrapped, "_skip_agent_selection", None)
        moving = [env.agent_selection if due is None else due]
        self._write_observations(finals, env.infos, moving, ended)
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


def _common_spec(env_id: str, seats: list[EnvSpec], takes_turns: bool) -> EnvSpec:
    """One spec for the network that plays every seat, with short vectors and actions padded."""
    if not seats:
        raise ConfigError(f"env.id: {env_id} has no possible_agents. Set them in `__init__`.")
    if len({(seat.action_start, seat.mask_source or "info", seat.mask_key) for seat in seats}) > 1:
        raise ConfigError(
            f"env.id: the players of {env_id} should share one first action and one kind of mask"
        )
    versions = itertools.zip_longest(*(one.leaves for one in seats))
    leaves = tuple(_widest(env_id, alike) for alike in versions)
    widths = tuple(tuple(int(np.prod(leaf.shape)) for leaf in seat.leaves) for seat in seats)
    trees = tuple(seat.action_tree for seat in seats)
    common = EnvSpec.of(leaves, _widest_actions(env_id, seats))
    team = Team(
        tuple(seat.actions for seat in seats),
        takes_turns,
        widths if len(set(widths)) > 1 else (),
        seat_trees=trees if len(set(trees)) > 1 else (),
    )
    return replace(
        seats[0],
        leaves=leaves,
        actions=common.actions + takes_turns,
        action_tree=common.action_tree,
        mask_source=seats[0].mask_source or "info",
        players=len(seats),
        team=team,
    )


def _widest(env_id: str, alike: tuple[Leaf | None, ...]) -> Leaf:
    """The longest of the seats' versions of one leaf. Only vectors may differ, in length."""
    first = alike[0]
    if first and len(set(alike)) == 1:
        return first
    vectors = [one for one in alike if one and len(one.shape) == 1 and not one.sizes]
    kinds = {replace(one, shape=()) for one in vectors}
    if len(vectors) < len(alike) or len(kinds) > 1:
        raise ConfigError(
            f"env.id: the players of {env_id} share one network, so their observation spaces "
            "may differ only in the lengths of Box vectors. Give them one space in a wrapper."
        )
    return max(vectors, key=lambda one: one.shape)


def _widest_actions(env_id: str, seats: list[EnvSpec]) -> ActionSpace:
    """The longest of the seats' versions of each array, with the most choices in each dimension."""

    def form(leaf: ActionLeaf) -> tuple[Any, ...]:
        return leaf.path, leaf.kind, bool(leaf.sizes), len(leaf.shape) == 1 or leaf.shape

    spaces = [seat.action_space.leaves for seat in seats]
    if len({tuple(map(form, leaves)) for leaves in spaces}) > 1:
        raise ConfigError(
            f"env.id: the players of {env_id} share one network, so their action spaces may differ "
            "only in their sizes, their bounds and the lengths of vectors. Give them one space in "
            "a wrapper."
        )
    leaves = []
    for alike in zip(*spaces, strict=True):
        sizes = map(max, itertools.zip_longest(*(one.sizes for one in alike), fillvalue=1))
        longest = max(alike, key=lambda one: one.shape)
        leaves.append(replace(longest, sizes=tuple(sizes)))
    return ActionSpace(tuple(leaves))
