"""`qtroupe match`, with players whose results are known."""

import json
import sys

import numpy as np
import pytest
from support.sides import as_arguments, bids, untrained

from qtroupe.evaluation.lineups import play_match
from qtroupe.evaluation.rounds import finish
from qtroupe.launch import ConfigError
from qtroupe.tools.crossplay import crossplay
from qtroupe.tools.entrants import Entrants
from qtroupe.tools.match import format_match, match

LOWEST, SECOND, HIGHEST = (f"known_players:{name}" for name in ("lowest", "second", "highest"))
NOUGHTS = ["env.id=tic_tac_toe"]

pytestmark = pytest.mark.usefixtures("brief_probes")


def played(players, episodes, overrides=(), opening=0, **options):
    report = match(Entrants(players, episodes, overrides=overrides, **options), opening)
    return json.loads(json.dumps(report, allow_nan=False))


def test_seats_rotate_and_the_same_games_serve_both_players():
    report = played([LOWEST, SECOND, HIGHEST], 10, as_arguments(bids(edge=0.5)))
    assert report["mean_return"] == [[0, -0.5, -1], [0.5, 0, -0.5], [1, 0.5, 0]]
    assert report["side_return"][2][0] == [1.25, 0.75]
    assert report["side_return"][0][2] == [-0.75, -1.25]
    assert (report["won_share"][2][0], report["lost_share"][0][2]) == (1, 1)
    assert report["games"] == (10 - 10 * np.eye(3)).tolist()
    low, middle, high = report["elo"]
    assert low == pytest.approx(-high) and middle == pytest.approx(0, abs=1e-6) and high > 200
    assert report["sides"] == [["north"], ["east"]]


def test_where_returns_do_not_cancel_each_has_its_own_and_also_plays_itself():
    report = played([SECOND, HIGHEST], 4, as_arguments(bids(edge=4, zero_sum=False)))
    assert report["mean_return"] == [[3, 3], [4, 4]] and report["games"] == [[4, 4]] * 2
    assert report["won_share"][1][0] == 0.5 and report["elo"][1] > 0  # the edge decides each game


def test_among_three_sides_one_player_meets_two_of_the_other():
    report = played([LOWEST, HIGHEST, HIGHEST], 6, as_arguments(bids(players=3)))
    expected = np.array([[0, -4, -4], [4, 0, 0], [4, 0, 0]]) / 3
    assert np.array(report["mean_return"]) == pytest.approx(expected)
    assert report["elo"][1] == pytest.approx(report["elo"][2]) and report["elo"][0] < -100
    assert "on all other sides" in format_match(report)


def test_one_player_alone_shows_what_each_side_earns():
    report = played([LOWEST], 4, NOUGHTS)  # the first to move completes a diagonal
    assert (report["mean_return"], report["side_return"]) == ([[0]], [[[1, -1]]])
    assert report["elo"] == [0] and f"{LOWEST} against {LOWEST}" in format_match(report)


def test_search_beats_chance():
    report = played(["mcts:200", "random"], 40, NOUGHTS)
    assert report["players"] == ["mcts:200", "random"] and report["won_share"][0][1] > 0.75
    assert report["mean_return"][0][1] == -report["mean_return"][1][0] > 0.7
    assert report["standard_error"][0][1] == report["standard_error"][1][0] < 0.1


def test_repeated_games_are_counted_and_an_opening_varies_them(monkeypatch):
    monkeypatch.setattr("qtroupe.tools.match._WIDTH", 5)
    repeated = played([LOWEST, HIGHEST], 20, NOUGHTS)  # in several rounds at the same tables
    assert repeated["distinct_episodes"][0][1] == 2
    assert "Only 2 of the 20 games" in (text := format_match(repeated)) and "--opening" in text
    varied = played([LOWEST, HIGHEST], 30, NOUGHTS, opening=3)
    assert varied["distinct_episodes"][0][1] > 25 and "--opening" not in format_match(varied)
    assert varied == played([LOWEST, HIGHEST], 30, NOUGHTS, opening=3)
    assert (
        varied["side_return"] != played([LOWEST, HIGHEST], 30, NOUGHTS, 3, seed=99)["side_return"]
    )


def test_games_that_are_equal_by_chance_are_still_a_sample():
    with Entrants(["random"] * 2, 20, overrides=["env.id=matrix_rps"]).seated(20) as (
        envs,
        entries,
    ):
        for seed in range(20):
            scores = finish(play_match(envs, (0, 1), entries, range(seed, seed + 20), (9, None)))
            assert scores.distinct == 3 and not scores.in_order
            assert scores.standard_error() == pytest.approx(scores.returns.std(ddof=1) / 20**0.5)


def test_a_copied_policy_names_its_own_game(tmp_path):
    file = str(untrained(tmp_path, {"env.id": "kuhn_poker"}))
    report = played([file, "random"], 20)
    assert report["game"] == "kuhn_poker" and report["games"][0][1] == 20
    assert "policy.safetensors against random" in format_match(report)
    with pytest.raises(ConfigError, match=r"in tic_tac_toe: the game does not fit this policy"):
        played([file, "random"], 2, NOUGHTS)
    with pytest.raises(ConfigError, match=r"opposed sides.*qtroupe match"):
        crossplay(Entrants([file, file], 2))


def test_a_copied_policy_cannot_have_its_game_imported(tmp_path, monkeypatch):
    file = str(untrained(tmp_path, bids()))
    monkeypatch.delitem(sys.modules, "known_players")
    with pytest.raises(ConfigError, match="may not run code"):
        played([file, "random"], 2)
    assert "known_players" not in sys.modules
    assert played([file, "random"], 2, as_arguments(bids()))["games"][0][1] == 2


@pytest.mark.parametrize(
    ("players", "overrides", "reason"),
    [
        (["random", "mcts:10"], [], "nothing says which game"),
        (["random", "randm"], NOUGHTS, "there is no randm. A player is"),
        (["random", "mcts:0"], NOUGHTS, "should be mcts:N"),
        (["random", "mcts:5"], ["env.id=kuhn_poker"], "perfect information"),
        (["random", SECOND], NOUGHTS, "no legal action"),
        (["random", "known_players:absent"], NOUGHTS, "no class or function absent"),
        (["random"], ["env.id=catch"], "has one player"),
    ],
)
def test_mistakes_are_named(players, overrides, reason):
    with pytest.raises(ConfigError, match=reason):
        played(players, 2, overrides)
