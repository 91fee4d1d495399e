"""What a little random play shows about a game: whose rewards oppose, and whose moves are seen."""

import math
import time
from collections import Counter

import numpy as np

from ...core.leaves import check_finite
from ...core.seats import SeatActions, board_of
from ...core.trees import Tree
from .teams import NOT_YET, PLAYING, Game, on_turn, rewards_are_equal

_STEPS = 1000
_SECONDS = 0.5
_SECONDS_FOR_A_REWARD = 5.0
_EPISODES_FOR_A_CONSTANT_SUM = 10
_MOSTLY, _FEW = 10, 40  # a plane is a seat's if that puts so many times more pieces there, and more
_SEEDS = 12  # under which a game is tried for chance
_TURNS = 12  # whose moves are tried for being public
# The search for rivals.
_EPISODE_STEPS = 200
_RIVAL_STEPS, _RIVAL_CPU_SECONDS, _RIVAL_SECONDS = 10_000, 2.5, 6.0  # whichever comes first
_LONGER = 5  # times as long, while some pair looks opposed and may be so by chance
# Rivals' differences have at most this correlation, and for one of the two, at most this slope: its
# gain of 1 costs the other 0.4. The other may have large rewards of its own beside that.
_CORRELATION, _SLOPE = -0.2, -0.4
_ENOUGH = 30  # seeds that show a link, after which a pair that does not look opposed is cleared
_USUAL = 0.2  # the share of steps that have a player's usual reward, such as a cost of time


class RandomPlay:
    """Up to 1,000 steps or half a second of random play, or longer until a reward comes."""

    def __init__(self, game: Game, seed: int) -> None:
        self.has_returners = False  # who left, and then came back or were paid
        self.forbids_actions = False  # of a player whose turn it was
        rng, started, spec = np.random.default_rng(seed), time.monotonic(), game.player_spec
        rewards, playing, returns, begun, limit = [], [], [], 0, _SECONDS_FOR_A_REWARD
        seats = [SeatActions(spec, seat) for seat in range(spec.players)]
        free = np.array([one.widen(None) for one in seats])
        game.reset(seed=seed)
        while not rewards or (len(rewards) < _STEPS and time.monotonic() < started + limit):
            before = game.status.copy()
            moving = (before == PLAYING) & on_turn(game.masks, game.takes_turns)
            self.forbids_actions |= bool((game.masks != free)[moving].any())
            ended = _step_at_random(game, rng)
            paid, absent = game.rewards != 0, (before != PLAYING) & (before != NOT_YET)
            self.has_returners |= bool((absent & (paid | (game.status == PLAYING))).any())
            playing.append((before == PLAYING) | paid)
            rewards.append(game.rewards.copy())
            limit = _SECONDS if game.rewards.any() else limit
            if ended:
                returns.append(np.sum(rewards[begun:], 0))
                begun = len(rewards)
                game.reset()
        self.rewards, self.playing = np.array(rewards), np.array(playing)  # [step, player]
        self.returns = np.array(returns)  # [ended episode, player]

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


def has_rivals(game: Game, seed: int, sample: RandomPlay) -> bool:
    """Whether some two players' rewards are opposed, as those of predator and prey are.

    It plays each seed twice with other random moves. Whatever the seed alone decides cancels out,
    and two players are rivals if the moves that are better for one are, in the same step, worse for
    the other. Rewards that are merely individual show no such link.
    """
    players = game.player_spec.players
    if players < 2:
        return False
    rng, steps, seeds = np.random.default_rng(seed), 0, 0
    began, cpu = time.monotonic(), time.process_time()
    others = ~np.eye(players, dtype=bool)
    # Each is `[player, player]`, and a sum over the seeds.
    products, squares, own, linked = sums = np.zeros((4, players, players))
    # A t-statistic that chance gives to any of the pairs about once in a thousand games.
    sure = math.sqrt(9 + 2 * math.log(players * (players - 1) / 2))
    usual = None
    while True:
        twins = [_play(game, seed + seeds, rng) for _ in range(2)]
        steps, seeds = steps + sum(map(len, twins)), seeds + 1
        usual = _usual_rewards(np.concatenate([sample.rewards, *twins])) if usual is None else usual
        first, second = rewards = np.zeros((2, max(map(len, twins)), players))
        for padded, twin in zip(rewards, twins, strict=True):
            padded[: len(twin)] = twin - usual
        # Only steps that concern both players at once. A prize that goes to either links nobody.
        touched = rewards != 0
        both = (touched[..., None] & touched[..., None, :]).any(0)
        change = (first - second)[..., None] * both  # [step, player, other player]
        product = (change * change.swapaxes(1, 2)).sum(0)
        sums += product, product**2, (change**2).sum(0), product != 0

        size = np.sqrt(own * own.T)
        opposed = others & (products < _CORRELATION * size)
        opposed &= products < _SLOPE * np.minimum(own, own.T)
        if (opposed & (products < -sure * np.sqrt(squares))).any():
            return True
        spent = max(
            steps / _RIVAL_STEPS,
            (time.process_time() - cpu) / _RIVAL_CPU_SECONDS,
            (time.monotonic() - began) / _RIVAL_SECONDS,
        )
        leaning = products < np.minimum(_CORRELATION / 2 * size, -np.sqrt(squares))
        suspected = (opposed | (others & leaning)).any()
        if spent > _LONGER or not (suspected or (spent < 1 and linked[others].min() < _ENOUGH)):
            return False


def _play(game: Game, seed: int, rng: np.random.Generator) -> np.ndarray:
    """The `[step, player]` rewards of one episode of random play, or of its beginning."""
    game.reset(seed=seed)
    rewards, ended, deadline = [], False, time.monotonic() + _RIVAL_SECONDS / 2
    while not ended and len(rewards) < _EPISODE_STEPS:
        ended = _step_at_random(game, rng)
        rewards.append(game.rewards.copy())
        ended |= time.monotonic() > deadline
    return np.array(rewards)


def _usual_rewards(rewards: np.ndarray) -> np.ndarray:
    """Each player's reward for a step in which nothing happens to it, or 0 if it has none."""
    # Of equally frequent rewards the earliest counts, so that all players' are of one kind of step.
    modes = [Counter(column).most_common(1)[0] for column in rewards.T.tolist()]
    return np.array([value * (count >= max(3, _USUAL * len(rewards))) for value, count in modes])


def why_moves_are_hidden(game: Game, seed: int) -> str | None:
    """The reason why a game's moves are not public, or None if they seem to be.

    SAD shows a player's move to its partners, which must not tell them what the game hides. So this
    replays a seeded game with different moves, and checks that partners can tell them apart.
    """
    if not game.takes_turns:
        return "has its players move at once"
    if game.player_spec.action_tree:
        return "has moves that are not one Discrete"
    rng, played = np.random.default_rng(seed), []

    def views_after(moves: list[list[int]]) -> dict[int, bytes]:
        """Replays the moves, and returns what each player still in the game sees, by seat."""
        game.reset(seed=seed)
        if any(any(game.step(np.array(actions))[2:4]) for actions in moves):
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
        mover = int(on_turn(game.masks, game.takes_turns).argmax())
        actions, seen = _random_actions(game, rng).tolist(), []
        for move in rng.permutation(np.flatnonzero(game.legal_actions()[mover]))[:4].tolist():
            after = views_after([*played, [*actions[:mover], move, *actions[mover + 1 :]]])
            seen += [(seat, view) for seat, view in after.items() if seat != mover]
        if len(set(seen)) < len(seen):
            return "has moves that look the same to a partner"
        played.append(actions)
    return None


def swapped_planes(game: Game) -> tuple[int, tuple[int, ...]] | None:
    """`Sides.swapped_planes` for two players who take turns, from where their moves put pieces.

    It plays the same moves in every run, since a warm start's weights depend on the answer.
    """
    if not (leaf := board_of(game.player_spec)):
        return None
    board = game.leaves[game.player_spec.leaves.index(leaf)]
    game.everyone_observes = True
    rng, placed = np.random.default_rng(0), np.zeros(board.shape)
    game.reset(seed=0)
    for _ in range(_EPISODE_STEPS):
        mover, before = on_turn(game.masks, True).argmax(), board.copy()
        if _step_at_random(game, rng):
            game.reset()
        else:
            placed[mover] += board[mover] > before[mover]
    # Rows may be one player's too. An image's shape tells them from planes, unless it is a cube.
    axes, found, most = (-1, -3), None, _FEW
    if leaf.height_axis is not None and len(set(leaf.shape)) > 1:
        axes = (axes[leaf.height_axis],)
    for axis in axes:
        planes = np.moveaxis(placed, axis, 1)
        # One that changes only as a whole has no pieces. It may say whose turn it is.
        first, second = planes.sum((2, 3)) * (np.ptp(planes, (2, 3)) > 0)
        own = np.flatnonzero(first > _MOSTLY * second), np.flatnonzero(second > _MOSTLY * first)
        pieces = min(first[own[0]].sum(), second[own[1]].sum())
        if len(own[0]) == len(own[1]) and pieces > most:
            order = np.arange(len(first))
            order[own[0]], order[own[1]] = own[1], own[0]
            found, most = (axis, tuple(order.tolist())), pieces
    return found


def has_chance(game: Game, seed: int) -> bool:
    """Whether the same moves show the players something else under another seed."""

    def views(own_seed: int) -> list[bytes]:
        rng, seen, ended = np.random.default_rng(seed), [], False
        game.reset(seed=own_seed)
        while not ended and len(seen) < _EPISODE_STEPS:
            seen.append(b"".join(one.tobytes() for one in (*game.leaves, game.masks)))
            ended = _step_at_random(game, rng)
        return [*seen, game.rewards.tobytes()]

    first = views(seed)
    return any(views(seed + other) != first for other in range(1, _SEEDS))


def _step_at_random(game: Game, rng: np.random.Generator) -> bool:
    """Makes a random move, and returns whether the episode has ended."""
    ended = any(game.step(_random_actions(game, rng))[2:4])
    check_finite("reward", game.rewards)
    return ended


def _random_actions(game: Game, rng: np.random.Generator) -> Tree:
    """A uniformly random legal action for each player."""
    return game.player_spec.action_space.random(game.legal_actions(), game.masks.shape[:1], rng)
