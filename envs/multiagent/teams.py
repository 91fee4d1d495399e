"""Games behind the batched interface, with what the team's methods add to each observation."""

import numpy as np

from ...configs.schema import EnvConfig
from ...core.errors import BadValueError
from ...core.experience import Arrays
from ...core.figures import Figures
from ...core.spec import GREEDY_MOVE, MASK, ON_TURN, OWN_CARDS, SEAT, EnvSpec
from ...core.trees import Tree, at_rows
from ...games import find_rules
from ...games.rules import OtherPlay
from ..batched import (
    BatchedEnvs,
    Options,
    Seeds,
    Step,
    blame_environment,
    check_step,
    per_env_seeds,
)
from .absences import Absences
from .game import PLAYING, joint_spec

UNEQUAL_REWARDS = (
    "the players' rewards differ, and vdn needs one for the whole team. Use "
    "team.method=independent, or team.average_rewards=true if all are on one side."
)


def rewards_are_equal(rewards: np.ndarray, playing: np.ndarray) -> bool:
    """Whether all who were playing got the same reward at each step.

    Both arguments are `[step, player]`.
    """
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
        self._id, self._games, self._spec, self._team = config.id, games, spec, spec.team
        self.rendered = getattr(games, "rendered", None)
        self._joint_names = [leaf.name for leaf in joint_spec(spec).leaves]
        self._names = [leaf.name for leaf in spec.game_leaves]
        self._shows_seat, self._shows_move = spec.has(SEAT), spec.has(GREEDY_MOVE)
        self._shows_turn = spec.has(ON_TURN)
        _, self._rules = find_rules(config)
        relabels = spec.team.other_play and not scoring
        self.symmetry = OtherPlay(self._rules.symmetries(), spec, self.count) if relabels else None
        self._masks = np.zeros((self.count, spec.players, spec.actions), bool)
        self._pass = spec.actions - 1  # which is also shown before the first move
        self._shown_moves = np.full(self.count, self._pass)
        self._playing = np.zeros((self.count, spec.players), bool)
        # Only there can players come and go.
        self._absences = Absences(spec, self.count) if config.library == "pettingzoo" else None
        self._splits = not (scoring or spec.vdn)
        self._next_step: Step | None = None

    @property
    def cpu_seconds(self) -> float:
        return getattr(self._games, "cpu_seconds", 0)

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        first, self._next_step = per_env_seeds(seed, options, self.count)[0][0], None
        if self.symmetry and first is not None:
            self.symmetry.seed(first)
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
            on_turn = self._masks[envs, :, : self._pass].any(-1)
            self._shown_moves[envs] = np.where(on_turn, shown, self._pass).min(1)
        actions = self.symmetry.to_game(envs, actions) if self.symmetry else actions
        return self._for_players(self._games.step(envs, at_rows(actions, np.s_[:, None])))

    def figures(self, envs: list[int]) -> list[Figures]:
        return self._games.figures(envs)

    def set_progress(self, env_steps: int) -> None:
        self._games.set_progress(env_steps)

    def close(self) -> None:
        self._games.close()

    def _labels(self, observation: Arrays) -> np.ndarray:
        with blame_environment(self._id):
            labels, team = self._rules.labels(observation), self._team
            shape = (*observation[MASK].shape[:2], team.guessed_cards)
            if labels.shape != shape or labels.min() < 0 or labels.max() > team.guessed_kinds:
                raise BadValueError(f"its labels should be {shape} from 0 to {team.guessed_kinds}")
        return labels.astype(np.int8)

    def _for_players(self, step: Step) -> Step:
        """Turns a step of joint observations into one with a row for each player."""
        envs, team, players = step.envs, self._team, self._spec.players
        *leaves, masks, outcomes = (step.observation[name][:, 0] for name in self._joint_names)
        rewards, status = outcomes[..., 0], outcomes[..., 1]
        playing = self._playing[envs] | step.first[:, None] | (rewards != 0)
        self._masks[envs], self._playing[envs] = masks, status == PLAYING
        team_reward = rewards.sum(1) / playing.sum(1)

        observation = dict(zip(self._names, leaves, strict=True)) | {MASK: masks}
        if self._shows_seat:
            observation[SEAT.name] = np.tile(np.arange(players, dtype=SEAT.dtype), (len(envs), 1))
        if self._shows_move:
            moves = np.where(step.first, self._pass, self._shown_moves[envs])
            observation[GREEDY_MOVE.name] = moves.astype(GREEDY_MOVE.dtype)[:, None].repeat(
                players, 1
            )
        if self._shows_turn:
            observation[ON_TURN.name] = masks.any(-1) & ~masks[..., self._pass]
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
            check_step(step, self._spec)
        if self._absences:
            step, self._next_step = self._absences.end_truncated(step, status, self._splits)
        return step
