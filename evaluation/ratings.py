"""Elo ratings from the results of games."""

import numpy as np

_PER_LOGIT = 400 / np.log(10)
_ROUNDS = 200


def points_of(margins: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """1 for each game won, ½ for a draw and 0 for a loss, from one player's margins and sides.

    Where a game pays more than win, draw or loss, each game counts by its stake, so that many
    small wins do not hide a few large losses. One side may then always earn more, as a predator
    does. So a margin counts from what its side makes against the same opponent.
    """
    if len(np.unique(abs(margins[margins != 0]))) > 1:
        own = np.unique(sides, return_inverse=True)[1]
        means = np.bincount(own, margins) / np.bincount(own)
        margins = margins - (means - means.mean())[own]
    stake = abs(margins[margins != 0]).mean() if margins.any() else 1
    return (margins / stake + 1) / 2


def fit_elo(points: np.ndarray, games: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The most likely ratings, given `[player, opponent]` sums of points and numbers of games.

    `known` ratings stay, and the others are NaN there. With none, the mean is 0. Each pair that
    has met gets one more game, a draw, so that a perfect score has a finite rating.
    """
    met, free = games > 0, np.isnan(known)
    points, games = points + met / 2, games + met
    ratings = np.where(free, known[~free].mean() if (~free).any() else 0, known) / _PER_LOGIT
    for _ in range(_ROUNDS):
        expected = 1 / (1 + np.exp(ratings - ratings[:, None]))
        slope = (games * expected * (1 - expected)).sum(1)
        # Half of Newton's step for each, since all move at once.
        step = (points - games * expected).sum(1) / (2 * slope + 1e-12)
        ratings += step.clip(-1, 1) * free
    return (ratings - ratings.mean() * free.all()) * _PER_LOGIT
