"""Finds opposed sides in a game that is not zero-sum, such as predators and prey.

It plays each seed twice with other random moves. Whatever the seed alone decides cancels out, and
two players are rivals if the moves that are better for one are, in the same step, worse for the
other. Rewards that are merely individual show no such link.
"""

import math
import time

import numpy as np

from .game import Game
from .random_play import random_actions

_EPISODE_STEPS = 200
_STEPS, _CPU_SECONDS, _SECONDS = 10_000, 2.5, 6.0  # whichever comes first
_LONGER = 5  # times as long, while some pair looks opposed and may be so by chance
# Rivals' differences have at most this correlation, and for one of the two, at most this slope: its
# gain of 1 costs the other 0.4. The other may have large rewards of its own beside that.
_CORRELATION, _SLOPE = -0.2, -0.4
_ENOUGH = 30  # seeds that show a link, after which a pair that does not look opposed is cleared
_USUAL = 0.2  # the share of steps that have a player's usual reward, such as a cost of time


def find_rivals(game: Game, seed: int) -> tuple[str, str] | None:
    """The names of two players whose rewards oppose each other, if random play shows any."""
    players = game.player_spec.players
    if players < 2:
        return None
    rng, steps, seeds = np.random.default_rng(seed), 0, 0
    began, cpu = time.monotonic(), time.process_time()
    others = ~np.eye(players, dtype=bool)
    # Each is `[player, player]`, and a sum over the seeds.
    products, squares, own, linked = np.zeros((4, players, players))
    # A t-statistic that chance gives to any of the pairs about once in a thousand games.
    sure = math.sqrt(9 + 2 * math.log(players * (players - 1) / 2))
    usual = None
    while True:
        twins = [_play(game, seed + seeds, rng) for _ in range(2)]
        steps, seeds = steps + sum(map(len, twins)), seeds + 1
        usual = _usual_rewards(np.concatenate(twins)) if usual is None else usual
        first, second = rewards = np.zeros((2, max(map(len, twins)), players))
        for padded, twin in zip(rewards, twins, strict=True):
            padded[: len(twin)] = twin - usual
        # Only steps that concern both players at once. A prize that goes to either links nobody.
        touched = rewards != 0
        both = (touched[..., None] & touched[..., None, :]).any(0)
        change = (first - second)[..., None] * both  # [step, player, other player]
        product = (change * change.swapaxes(1, 2)).sum(0)
        products, squares, linked = (
            products + product,
            squares + product**2,
            linked + (product != 0),
        )
        own = own + (change**2).sum(0)

        size = np.sqrt(own * own.T)
        opposed = others & (products < _CORRELATION * size)
        opposed &= products < _SLOPE * np.minimum(own, own.T)
        if (found := opposed & (products < -sure * np.sqrt(squares))).any():
            one, other = np.argwhere(found)[0]
            return game.names[one], game.names[other]
        spent = max(
            steps / _STEPS,
            (time.process_time() - cpu) / _CPU_SECONDS,
            (time.monotonic() - began) / _SECONDS,
        )
        leaning = products < np.minimum(_CORRELATION / 2 * size, -np.sqrt(squares))
        suspected = (opposed | (others & leaning)).any()
        if spent > _LONGER or not (suspected or (spent < 1 and linked[others].min() < _ENOUGH)):
            return None


def _play(game: Game, seed: int, rng: np.random.Generator) -> np.ndarray:
    """The `[step, player]` rewards of one episode of random play, or of its beginning."""
    game.reset(seed=seed)
    rewards, ended, deadline = [], False, time.monotonic() + _SECONDS / 2
    while not ended and len(rewards) < _EPISODE_STEPS:
        ended = any(game.step(random_actions(game, rng))[2:4])
        rewards.append(game.rewards.copy())
        ended |= time.monotonic() > deadline
    return np.array(rewards)


def _usual_rewards(rewards: np.ndarray) -> np.ndarray:
    """Each player's reward for a step in which nothing happens to it, or 0 if it has none."""
    usual = []
    for column in rewards.T:
        values, counts = np.unique(column, return_counts=True)
        usual.append(values[counts.argmax()] if counts.max() >= max(3, _USUAL * len(column)) else 0)
    return np.array(usual)
