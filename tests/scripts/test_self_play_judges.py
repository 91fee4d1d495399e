import importlib
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pettingzoo
import pyspiel
import pytest

BENCHMARKS = str(Path(__file__).parents[2] / "scripts/benchmarks")
with mock.patch.object(sys, "path", [BENCHMARKS, *sys.path]):
    judges = importlib.import_module("self_play_judges")
    bench = importlib.import_module("bench_self_play")


class Uniform:
    def reset(self, seat, seed=None):
        pass

    def step(self, obs, action_mask):
        return SimpleNamespace(outputs={"probabilities": action_mask / action_mask.sum()})


class Leftmost(Uniform):
    def step(self, obs, action_mask=None):
        mask = obs["action_mask"] if action_mask is None else action_mask
        return SimpleNamespace(action=int(np.argmax(mask)), outputs={})


def test_uniform_play_has_its_known_scores():
    assert judges.nash_conv("kuhn_poker", Uniform()) == pytest.approx(11 / 12)
    assert judges.best_response_value(Uniform(), seat=1) == pytest.approx(191 / 192)


def test_a_policy_without_probabilities_is_judged_by_its_action():
    assert [judges.best_response_value(Leftmost(), seat) for seat in range(2)] == [1, 1]


def test_the_rule_wins_else_blocks_else_takes_the_centre():
    game, rng, kinds = pyspiel.load_game("connect_four"), random.Random(0), set()
    for _ in range(50):
        state = game.new_initial_state()
        while not state.is_terminal():
            legal, move = state.legal_actions(), judges.win_block_or_centre(state)
            wins = {one for one in legal if any(state.child(one).returns())}
            threats = {
                reply
                for one in {*legal} - wins
                for reply in state.child(one).legal_actions()
                if reply != one and any(state.child(one).child(reply).returns())
            }
            nearest = {min(legal, key=lambda one: abs(one - 3))}
            assert move in (wins or threats or nearest)
            kinds.add("win" if wins else "block" if threats else "centre")
            state.apply_action(rng.choice(legal))
    assert len(kinds) == 3


def test_connect_four_has_the_same_results_in_both_libraries():
    zoo = pettingzoo.make("aec", "classic/connect_four-v3")
    found = judges.play_connect_four(Leftmost(), judges.win_block_or_centre, 20)
    assert found == judges.play_connect_four(Leftmost(), judges.win_block_or_centre, 20, zoo)
    assert found["losses"] > 0.8
    assert found["distinct"] == 20


@pytest.mark.parametrize(
    ("peer", "seconds", "expected"),
    [(0.6, 120, (True, [60])), (0.3, 120, (False, [None])), (0.6, 121, (False, [61]))],
)
def test_a_peer_is_beaten_only_by_a_lower_nash_conv_in_time(peer, seconds, expected):
    run = {"nash_conv": 0.4, "seconds": seconds, "limit_seconds": 120, "training_seconds": 110}
    run["curve"] = [(20, 0.9), (50, 0.5), (110, 0.4)]
    found = bench.verdict([run], [{"nash_conv": peer}])
    assert (found["met"], found["curve_there_at"]) == expected
