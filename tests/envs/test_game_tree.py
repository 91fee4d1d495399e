"""Which OpenSpiel games are small and regular enough for an exact NashConv."""

import pytest

from qtroupe.configs.env import EnvConfig
from qtroupe.core.errors import RunError
from qtroupe.envs.multiagent.game_tree import UnsolvableError, is_solvable, unfold
from qtroupe.envs.multiagent.spiel import SpielGame
from qtroupe.envs.opening import probe_env


def spiel_game(name, **kwargs):
    return SpielGame(EnvConfig(library="openspiel", id=name, kwargs=kwargs), for_sides=True)


@pytest.mark.parametrize(
    ("name", "kwargs", "situations"),
    [
        ("kuhn_poker", {}, 12),
        ("kuhn_poker", {"players": 3}, 48),
        ("leduc_poker", {}, 936),
        ("matrix_brps", {}, 2),
    ],
)
def test_a_small_game_has_its_known_number_of_situations(name, kwargs, situations):
    assert len(unfold(spiel_game(name, **kwargs)).situations.seats) == situations


def test_positions_with_unequal_time_left_are_kept_apart():
    assert is_solvable(spiel_game("pig", winscore=3, diceoutcomes=2, horizon=6))


def test_a_game_with_more_actions_than_it_declares_is_named_for_that():
    config = EnvConfig(library="openspiel", id="open_spiel.python.games.chat_game:chat_game")
    with pytest.raises(RunError, match=r"says that it has 2 actions, and offers player \d action"):
        probe_env(config, 0)


def test_a_trained_agents_game_is_not_unfolded_again(monkeypatch):
    stored = probe_env(config := EnvConfig(library="openspiel", id="kuhn_poker"), 0)
    monkeypatch.delattr("qtroupe.envs.multiagent.game_tree.unfold")
    assert probe_env(config, 0, stored=stored).sides.solvable


@pytest.mark.parametrize("name", ["connect_four", "go", "chess", "goofspiel", "dark_hex"])
def test_a_huge_game_is_refused_before_any_observation_is_made(name):
    game = spiel_game(name)
    game.observer = None
    assert not is_solvable(game)


@pytest.mark.parametrize(
    ("name", "kwargs", "reason"),
    [
        ("deep_sea", {}, "does not name its information states"),
        ("dark_hex_ir", {"board_size": 2}, "lacks what its player has seen"),
        ("go", {"board_size": 2, "max_game_length": 12}, "depends on the way to it"),
        pytest.param("connect_four", {"rows": 4, "columns": 4}, "large", marks=pytest.mark.slow),
    ],
)
def test_a_game_that_cannot_be_solved_is_refused(name, kwargs, reason):
    with pytest.raises(UnsolvableError, match=reason):
        unfold(spiel_game(name, **kwargs))
