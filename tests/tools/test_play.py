"""`qtroupe play`, with moves from a pipe."""

import io
import re

import numpy as np
import pyspiel
import pytest
from support.sides import as_arguments, bids, untrained

from qtroupe.launch import ConfigError
from qtroupe.tools.entrants import Entrants
from qtroupe.tools.play import _as_text, play

pytestmark = pytest.mark.usefixtures("brief_probes")


@pytest.fixture
def typing(tmp_path, monkeypatch, capsys):
    """Returns what a game prints."""

    def run(settings, lines, seat="0", seed=0):
        if not (file := tmp_path / "policy.safetensors").exists():
            untrained(tmp_path, settings)
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        play(Entrants([file], 1, seed, overrides=as_arguments(settings)), seat)
        return capsys.readouterr().out

    return run


def test_a_game_takes_numbers_and_names_and_ends_with_its_true_result(typing):
    game = {"env.id": "tic_tac_toe"}
    text = typing(game, ["9", "", "X(1,1)", "4", *range(9)])
    assert "...\n...\n...\nLegal moves: 0: x(0,0), 1: x(0,1)" in text
    assert all(f"{typed!r} is no legal move" in text for typed in ("9", "", "4"))
    state = pyspiel.load_game("tic_tac_toe").new_initial_state()
    state.apply_action(4)
    for name, number in re.findall(r"player 1 plays (.*)|Your move: (\d)\n(?!')", text):
        state.apply_action(state.string_to_action(name) if name else int(number))
    verdict = {1: "You won", 0: "It is a draw", -1: "You lost"}[state.returns()[0]]
    assert state.is_terminal() and f"{state}\n\n{verdict}. Returns: you" in text
    for lines in ([], ["q"]):
        text = typing(game, lines, seat="1")
        assert "player 0 plays x" in text and text.endswith("You left the game.\n")


def test_a_hidden_card_is_never_shown(typing):
    cards = set()
    for seed in range(3):
        text = typing({"env.id": "kuhn_poker"}, ["bet"], seed=seed)
        _, before, _, _, after, _, _ = filter(None, text.splitlines())
        assert re.fullmatch(f"{before}b[pb]", after) and before in ("0", "1", "2")
        cards.add(before)
    assert len(cards) > 1


def test_simultaneous_moves_show_only_the_own_observation(typing):
    text = typing(bids(players=3, zero_sum=False, render_mode="ansi"), ["2"], seat="east")
    assert "[71.]\nLegal moves: 0, 1, 2\n" in text
    assert not re.search("70|72|secret|plays", text)
    assert re.search(r"The game is over. Returns: you 2, north \d, south \d\.", text)
    with pytest.raises(ConfigError, match="no player 'west'"):
        typing(bids(players=3), [], seat="west")


def test_continuous_moves_are_refused(typing):
    with pytest.raises(ConfigError, match=r"a move of north is a Box.*cannot be typed"):
        typing(bids(continuous=True), [])


def test_a_board_of_two_planes_is_drawn():
    board = np.zeros((2, 3, 2), np.int8)
    board[1, 0, 0] = board[0, 2, 1] = 1
    text = _as_text({"observation": board, "action_mask": np.ones(3)})
    assert text.startswith("0 1 2\n. . O\nX . .\n")
