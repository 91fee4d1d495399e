"""What a little random play shows about a game: whose rewards oppose, and whose moves are seen."""

import time
from typing import NamedTuple

import numpy as np

from ...core.seats import SeatActions
from ...core.trees import Tree
from .game import NOT_YET, PLAYING, Game
from .teams import rewards_are_equal

_STEPS = 1000
_SECONDS = 0.5
_SECONDS_FOR_A_REWARD = 5.0
_EPISODES_FOR_A_CONSTANT_SUM = 10
_TURNS = 12  # whose moves are tried for being public


class RewardSample(NamedTuple):
    """The rewards of some random play, and who was in the game at each step."""

    rewards: np.ndarray  # [step, player]
    playing: np.ndarray  # [step, player], or paid
    returns: np.ndarray  # [ended episode, player]
    has_returners: bool  # who left, and then came back or were paid
    forbids_actions: bool  # of a player whose turn it was

    @property
    def is_shared(self) -> bool:
        """Whether all got the same reward. A constant one may hide rare events, and is not."""
        varies = np.ptp(self.rewards[self.playing]) > 0 or not self.rewards.any()
        return bool(varies) and rewards_are_equal(self.rewards, self.playing)

    @property
    def is_competitive(self) -> bool:
        """Whether rewards sum to zero at every step, or varying returns to a constant."""
        earned, returns = np.abs(self.rewards).sum(1), self.returns
        if earned.any() and (abs(self.rewards.sum(1)) <= 1e-6 * earned).all():
            return True
        if len(returns) < _EPISODES_FOR_A_CONSTANT_SUM:
            return False
        return bool(np.ptp(returns.sum(1)) < 1e-6 * np.ptp(returns, axis=0).max())


def sample_rewards(game: Game, seed: int) -> RewardSample:
    """Plays at random for up to 1,000 steps or half a second, or longer until a reward comes."""
    rng, started = np.random.default_rng(seed), time.monotonic()
    rewards, playing, returns, begun, limit = [], [], [], 0, _SECONDS_FOR_A_REWARD
    seats = [SeatActions(game.player_spec, seat) for seat in range(game.player_spec.players)]
    free, passing = np.array([(one.widen(None), one.passing) for one in seats]).swapaxes(0, 1)
    takes_turns = bool(game.player_spec.team and game.player_spec.team.takes_turns)
    returners = forbids = False
    game.reset(seed=seed)
    while not rewards or (len(rewards) < _STEPS and time.monotonic() < started + limit):
        before = game.status.copy()
        moving = (before == PLAYING) & ~((game.masks == passing).all(1) & takes_turns)
        forbids |= bool((game.masks != free)[moving].any())
        ended = any(game.step(random_actions(game, rng))[2:4])
        paid, absent = game.rewards != 0, (before != PLAYING) & (before != NOT_YET)
        returners |= bool((absent & (paid | (game.status == PLAYING))).any())
        playing.append((before == PLAYING) | paid)
        rewards.append(game.rewards.copy())
        limit = _SECONDS if game.rewards.any() else limit
        if ended:
            returns.append(np.sum(rewards[begun:], 0))
            begun = len(rewards)
            game.reset()
    return RewardSample(np.array(rewards), np.array(playing), np.array(returns), returners, forbids)


def why_moves_are_hidden(game: Game, seed: int) -> str | None:
    """The reason why a game's moves are not public, or None if they seem to be.

    SAD shows a player's move to its partners, which must not tell them what the game hides. So this
    replays a seeded game with different moves, and checks that partners can tell them apart.
    """
    if not (game.player_spec.team and game.player_spec.team.takes_turns):
        return "has its players move at once"
    if game.player_spec.action_tree:
        return "has moves that are not one Discrete"
    rng, played = np.random.default_rng(seed), []

    def views_after(moves: list[list[int]]) -> dict[int, bytes]:
        """Replays the moves, and returns what each player still in the game sees, by seat."""
        game.reset(seed=seed)
        if any(any(game.step(actions)[2:4]) for actions in moves):
            return {}
        seats = np.flatnonzero(game.masks.any(1)).tolist()
        columns = (*game.leaves, game.masks)
        return {seat: b"".join(one[seat].tobytes() for one in columns) for seat in seats}

    for _ in range(_TURNS):
        if not (views := views_after(played)):
            seed, played = seed + 1, []
            views = views_after(played)
        if views != views_after(played):
            return "does not repeat a game from its seed, so its moves cannot be checked"
        mover = int(game.masks[:, :-1].any(1).argmax())
        actions, seen = random_actions(game, rng).tolist(), []
        for move in rng.permutation(np.flatnonzero(game.masks[mover]))[:4].tolist():
            after = views_after([*played, [*actions[:mover], move, *actions[mover + 1 :]]])
            seen += [(seat, view) for seat, view in after.items() if seat != mover]
        if len(set(seen)) < len(seen):
            return "has moves that look the same to a partner"
        played.append(actions)
    return None


def random_actions(game: Game, rng: np.random.Generator) -> Tree:
    """A uniformly random legal action for each player."""
    return game.player_spec.action_space.random(game.masks, game.masks.shape[:1], rng)
