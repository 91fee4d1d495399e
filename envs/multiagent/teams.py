"""A team's games behind the batched interface.

A `Game` joins all players' arrays into one Gymnasium environment, which a loop or a pool can step.
`TeamEnvs` takes them apart again, and adds what the team's methods need.
"""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from ...configs.env import EnvConfig
from ...core.action_space import ActionLeaf, ActionSpace
from ...core.errors import BadValueError
from ...core.experience import REWARD, Arrays, allocate, observation_columns
from ...core.leaves import MASK, Leaf
from ...core.sets import legal_picks
from ...core.spec import EnvSpec
from ...core.teams import AWAY, GREEDY_MOVE, ON_TURN, OWN_CARDS, SEAT
from ...core.trees import Tree, at_rows
from ...games import find_rules
from ...games.rules import OtherPlay
from ..batched import BatchedEnvs, Options, Step, blame_environment, check_step
from ..spaces import gymnasium_space

STATUS = "status"
# A player's status. One that has left was terminated, or is `LEFT` if the game gave no reason. One
# that is `TRUNCATED` has its final observation and mask in that step, and then is `GONE`.
PLAYING, NOT_YET, LEFT, TERMINATED, TRUNCATED, GONE = range(6)
UNEQUAL_REWARDS = (
    "the players' rewards differ, and vdn needs one for the whole team. Use "
    "team.method=independent, or team.average_rewards=true if all are on one side."
)


def joint_spec(spec: EnvSpec) -> EnvSpec:
    """The spec of a `Game` as one Gymnasium environment, given the spec of one player.

    Its observation is the bytes of a `joint_record`, so that a step costs one copy.
    """
    return EnvSpec.of(
        (Leaf((), (joint_record(spec).itemsize,), "uint8"),),
        ActionSpace(tuple(_for_all(leaf, spec.players) for leaf in spec.action_space.leaves)),
    )


def joint_record(spec: EnvSpec) -> np.dtype:
    """All players' leaves, masks, rewards and status, each with a player axis first."""
    fields = [(leaf.name, leaf.dtype, leaf.shape) for leaf in spec.game_leaves]
    fields += [(MASK, "bool", (spec.actions,)), (REWARD, "float64", ()), (STATUS, "uint8", ())]
    return np.dtype([(name, kind, (spec.players, *shape)) for name, kind, shape in fields], True)


def split_joint(step: Step, record: np.dtype) -> Arrays:
    """The `[batch, player, ...]` columns of a step of `Game`s, by the record's names."""
    (packed,) = step.observation.values()
    records = packed[:, 0].view(record)[:, 0]
    return {name: np.ascontiguousarray(records[name]) for name in record.names or ()}


def _for_all(leaf: ActionLeaf, players: int) -> ActionLeaf:
    """All players' actions as a run has them, so that nothing on the way converts them."""
    shape, count = (players, *leaf.shape), players * leaf.dimensions
    if leaf.sizes:
        values = {"kind": "MultiDiscrete", "starts": (0,) * count, "sizes": leaf.sizes * players}
    else:
        values = {"low": (-1.0,) * count, "high": (1.0,) * count}
    return dataclasses.replace(leaf, shape=shape, dtype=leaf.run_dtype, **values)


def blanks(spec: EnvSpec) -> dict[str, Any]:
    """For each of a game's leaves, the value that a player who is out has: its sets are empty."""
    values: dict[str, Any] = {leaf.name: leaf.blank for leaf in spec.game_leaves}
    for items in spec.sets:
        numbers = [one.name for one in spec.leaves_of(items) if not one.sizes]
        values |= dict.fromkeys(numbers, items.padding)
    return values


class Game(gym.Env):
    """Base class of a game for several players, presented as one Gymnasium environment.

    `step` takes a run's `[player, ...]` actions. Subclasses fill `leaves` (each `[player, ...]`),
    `masks` (`[player, action]`) `rewards` and `status` (`[player]`) in place. These make up the
    observation, and Gymnasium's own reward is always 0.
    """

    observation_space = gym.spaces.Dict()  # unused: whoever steps a game goes by `joint_spec`
    takes_turns = False
    is_constant_sum = is_cooperative = False  # as far as the game itself says so
    everyone_observes = True
    """If not, a player who is not on turn has stale leaves."""

    def __init__(self, player_spec: EnvSpec) -> None:
        self.player_spec = player_spec
        """What one player sees and may do."""
        self.names = [f"player {seat}" for seat in range(player_spec.players)]
        self.infos: dict[Any, Any] = {}
        """Each player's `info` after the last move, if the game has any."""
        record = np.zeros(1, joint_record(player_spec))
        self._observation = record.view(np.uint8)
        columns = (record[name][0] for name in record.dtype.names or ())
        *self.leaves, self.masks, self.rewards, self.status = columns
        self.action_space = gymnasium_space(joint_spec(player_spec).action_space)

    def legal_actions(self) -> np.ndarray:
        """`masks`, without the picks of items that are not there."""
        if not (spec := self.player_spec).picked:
            return self.masks
        columns = {one.name: column for one, column in zip(spec.leaves, self.leaves, strict=True)}
        return legal_picks(spec, columns | {MASK: self.masks})

    def for_sides(self) -> "Game":
        """The same game, with the observations that opposed sides get."""
        return self

    def after_play(self, spec: EnvSpec) -> EnvSpec:
        """The spec with the place of the masks that play has shown. It logs undeclared keys."""
        return spec

    def seat_spaces(self) -> list[object]:
        """For each seat, a value that is equal for seats with the same spaces."""
        return [None] * len(self.names)

    def own_observation(self, seat: int) -> Any:
        """A copy of what the game itself shows to a player who is about to move."""
        raise NotImplementedError

    def own_state(self) -> Any:
        """The library's own object for the game as it stands, with all that is hidden."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.rewards.fill(0)
        self._start_episode(seed, options)
        return self._observation, {}

    def step(self, action: Tree) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        terminated, truncated = self._play(action)
        return self._observation, 0.0, terminated, truncated, self.infos

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> None:
        """Starts a new game, and fills `leaves` and `masks`."""
        raise NotImplementedError

    def _play(self, actions: Tree) -> tuple[bool, bool]:
        """Applies the actions and fills the arrays. Returns `(terminated, truncated)`."""
        raise NotImplementedError


def on_turn(masks: np.ndarray, takes_turns: bool) -> np.ndarray:
    """`[...]`: whether each of a game's `[..., action]` masks allows more than the pass."""
    return masks.any(-1) & ~(masks[..., -1] & takes_turns)


def rewards_are_equal(rewards: np.ndarray, playing: np.ndarray) -> bool:
    """Whether all who were playing got the same reward at each step. Both are `[step, player]`."""
    first = np.take_along_axis(rewards, playing.argmax(1)[:, None], 1)
    return not (playing & (abs(rewards - first) > 1e-6 * abs(first) + 1e-12)).any()


class TeamEnvs(BatchedEnvs):
    """Games for several players as `BatchedEnvs`, with a real player axis.

    `games` steps `Game`s, whose joint observations are split here into `[batch, player, ...]`
    columns. It adds what the team's methods need: the seat, SAD's greedy move, shared rewards, and
    the game's own labels and symmetry. For `scoring`, no symmetry is applied.
    """

    def __init__(self, config: EnvConfig, games: BatchedEnvs, spec: EnvSpec, scoring: bool) -> None:
        assert spec.team is not None
        self.count, self.time_limit = games.count, config.max_episode_steps
        self._id, self._games, self.spec, self._team = config.id, games, spec, spec.team
        self.figures, self.set_progress, self.close = games.figures, games.set_progress, games.close
        self.rendered = getattr(games, "rendered", None)
        self._record = joint_record(spec)
        self._shows_seat, self._shows_move = spec.has(SEAT), spec.has(GREEDY_MOVE)
        self._shows_turn = spec.has(ON_TURN)
        _, self._rules = find_rules(config)
        relabels = spec.team.other_play and not scoring
        self.symmetry = OtherPlay(self._rules.symmetries(), spec, self.count) if relabels else None
        self._masks = np.zeros((self.count, spec.players, spec.actions), bool)
        self._pass = spec.actions - 1  # which is also shown before the first move
        self._shown_moves = np.full(self.count, self._pass, GREEDY_MOVE.dtype)
        self._playing = np.zeros((self.count, spec.players), bool)
        # Only there can players come and go.
        self._absences = Absences(spec, self.count) if config.library == "pettingzoo" else None
        self._splits = not (scoring or spec.vdn)
        self._next_step: Step | None = None

    @property
    def cpu_seconds(self) -> float:
        return getattr(self._games, "cpu_seconds", 0)

    def reset(self, seed: Any, options: Options = None) -> Step:
        first, self._next_step = seed if np.ndim(seed) == 0 else seed[0], None
        if self.symmetry and first is not None:
            self.symmetry.seed(int(first))
        return self._for_players(self._games.reset(seed, options))

    def step(self, envs: np.ndarray, actions: Tree, greedy: np.ndarray | None = None) -> Step:
        """Steps the games with `[batch, player, ...]` actions.

        With SAD (Hu and Foerster 2019), players are shown the `greedy` move, of the same shape, or
        the one that was played if it is None.
        """
        if self._next_step:
            step, self._next_step = self._next_step, None
            return step
        if self._absences:
            self._absences.note_actions(envs, actions)
        if self._shows_move:
            shown = actions if greedy is None else greedy
            shown = self.symmetry.to_game(envs, shown) if self.symmetry else shown
            moved = on_turn(self._masks[envs], self._team.takes_turns)
            self._shown_moves[envs] = np.where(moved, shown, self._pass).min(1)
        actions = self.symmetry.to_game(envs, actions) if self.symmetry else actions
        return self._for_players(self._games.step(envs, at_rows(actions, np.s_[:, None])))

    def _labels(self, observation: Arrays) -> np.ndarray:
        with blame_environment(self._id):
            labels, team = self._rules.labels(observation), self._team
            shape = (*observation[MASK].shape[:2], team.guessed_cards)
            if labels.shape != shape or labels.min() < 0 or labels.max() > team.guessed_kinds:
                raise BadValueError(f"its labels should be {shape} from 0 to {team.guessed_kinds}")
        return labels.astype(np.int8)

    def _for_players(self, step: Step) -> Step:
        """Turns a step of joint observations into one with a row for each player."""
        envs, team, players = step.envs, self._team, self.spec.players
        observation = split_joint(step, self._record)
        masks, rewards, status = observation[MASK], observation.pop(REWARD), observation.pop(STATUS)
        playing = self._playing[envs] | step.first[:, None] | (rewards != 0)
        self._masks[envs], self._playing[envs] = masks, status == PLAYING
        team_reward = rewards.sum(1) / playing.sum(1)

        if self._shows_seat:
            observation[SEAT.name] = np.tile(np.arange(players, dtype=SEAT.dtype), (len(envs), 1))
        if self._shows_move:
            moves = np.where(step.first, self._pass, self._shown_moves[envs])
            observation[GREEDY_MOVE.name] = moves[:, None].repeat(players, 1)
        if self._shows_turn:
            observation[ON_TURN.name] = on_turn(masks, self._team.takes_turns)
        if team.guessed_cards:
            observation[OWN_CARDS] = self._labels(observation)
        if self.symmetry:
            self.symmetry.draw(envs[step.first])
            self.symmetry.show(envs, observation)

        with blame_environment(self._id):
            if team.vdn and not team.averages_rewards and not rewards_are_equal(rewards, playing):
                raise BadValueError(UNEQUAL_REWARDS)
            if team.vdn or team.averages_rewards:
                # A team's return goes on after a player has left, and the player's own does not.
                away = self._absences.away(envs) if self._absences else False
                rewards = team_reward[:, None] * (playing | away | team.vdn)
            ends = (step.first, step.last, step.terminated)
            step = Step(envs, observation, rewards, *ends, team_reward=team_reward)
            if self._absences:
                self._absences.hold(step, status)
            check_step(step, self.spec)
        if self._absences:
            step, self._next_step = self._absences.end_truncated(step, status, self._splits)
        return step


class Absences:
    """Turns absences in a batch of games into rows from which any algorithm learns right values.

    With VDN it holds nobody, since the team's return goes on through the other players.
    """

    def __init__(self, spec: EnvSpec, games: int) -> None:
        self._spec = spec
        # Where players are known to come back, even one that was terminated may.
        self._waiting = [] if spec.vdn else [LEFT, TERMINATED] if spec.has(AWAY) else [LEFT]
        columns = observation_columns(spec)
        self._latest = allocate({one.name: columns[one.name] for one in spec.game_leaves}, games)
        self._actions = np.zeros((games, spec.players, len(spec.action_space.sizes)), np.int64)
        self._steps_away = np.zeros((games, spec.players), AWAY.dtype)

    def away(self, games: np.ndarray) -> np.ndarray:
        """`[batch, player]`: who was away in the last row."""
        return self._steps_away[games] > 0

    def note_actions(self, games: np.ndarray, actions: Tree) -> None:
        self._actions[games] = self._spec.action_space.indices(actions)

    def hold(self, step: Step, status: np.ndarray) -> None:
        """Keeps each player who is away at its last observation and action, in place.

        Values then flow back through the absence, to the action with which the player left.
        """
        games, observation = step.envs, step.observation
        away = np.isin(status, self._waiting)
        self._steps_away[games] = observation[AWAY.name] = (self._steps_away[games] + 1) * away
        for name, latest in self._latest.items():
            if away.any():
                observation[name][away] = latest[games][away]
            latest[games] = observation[name]
        if away.any():
            space, (rows, seats) = self._spec.action_space, np.nonzero(away)
            flags = space.offsets + self._actions[games[rows], seats] if space.flags else 0
            observation[MASK][rows[:, None], seats[:, None], flags] = True

    def end_truncated(
        self, step: Step, status: np.ndarray, splits: bool
    ) -> tuple[Step, Step | None]:
        """Takes out the players who were truncated while their games go on.

        An item bootstraps from one row for all its players. So with `splits`, the episode that is
        learned from is truncated for all, and a new one starts from the same row without those
        players. Returns the step to give now, and any to give next.
        """
        cut = (status == TRUNCATED) & ~step.last[:, None]
        games = cut.any(1)
        if not games.any():
            return step, None
        final = dataclasses.replace(step, last=games, goes_on=True, repeats=True).select(games)
        step.observation[MASK][cut] = False
        for name, blank in blanks(self._spec).items():
            step.observation[name][cut] = blank
        if not splits:
            return step, None
        team_reward = np.where(games, 0, step.learned_reward)  # the final rows have it
        changes = {"first": step.first | games, "resumed": games, "team_reward": team_reward}
        return final, dataclasses.replace(step, **changes)
