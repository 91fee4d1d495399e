"""Elo ratings and seatings, against known answers."""

import numpy as np
import pytest

from qtroupe.evaluation.lineups import rotation
from qtroupe.evaluation.ratings import fit_elo, points_of


def test_elo_recovers_the_ratings_that_made_a_table():
    ratings, games = np.array([300.0, 100, -400]), 1e6 * (1 - np.eye(3))
    points = games / (1 + 10 ** ((ratings - ratings[:, None]) / 400))
    assert fit_elo(points, games, np.full(3, np.nan)) == pytest.approx(ratings, abs=0.1)
    anchored = fit_elo(points, games, np.array([np.nan, np.nan, 0]))
    assert anchored == pytest.approx(ratings + 400, abs=0.1)


def test_a_perfect_score_counts_as_one_with_a_further_draw():
    points, games = np.array([[0, 49.0], [0, 0]]), 49 * (1 - np.eye(2))
    one, other = fit_elo(points, games, np.full(2, np.nan))
    assert one == pytest.approx(-other) == pytest.approx(200 * np.log10(99))


@pytest.mark.parametrize(
    ("margins", "points"),
    [
        ([2, 2, 0, -2], 2.5),
        ([0, 0, 0, 0], 2),
        ([1] * 6 + [-9] * 2, 2),  # it wins most hands, and a quarter of the chips
        ([10, -10, 30, -30], 2),  # the first side always earns more
    ],
)
def test_points_are_the_share_of_the_stakes(margins, points):
    assert points_of(np.array(margins, float), np.arange(len(margins)) % 2).sum() == pytest.approx(
        points
    )


@pytest.mark.parametrize(
    ("sides", "others", "seating"),
    [
        ((0, 1), 2, [[0, 1], [1, 0], [0, 2], [2, 0]]),
        ((0, 0, 1), 1, [[0, 0, 1], [1, 1, 0]] * 2),
        ((0, 1), 0, [[0, 0]] * 4),
        ((0, 0), 1, [[0, 1]] * 4),
        ((0, 0, 0), 1, [[0, 1, 1], [1, 0, 1], [1, 1, 0], [0, 1, 1]]),
    ],
)
def test_the_first_player_takes_each_place_in_turn(sides, others, seating):
    assert rotation(np.arange(4), sides, others).tolist() == seating
