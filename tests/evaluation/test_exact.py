"""The exact NashConv, against known answers and against OpenSpiel's own in Python."""

import functools

import numpy as np
import pyspiel
import pytest
import torch
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability
from support.rig import plan_of

from qtroupe.agents.policy.policy import Policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.env import EnvConfig
from qtroupe.configs.loading import load_config
from qtroupe.envs.multiagent.game_tree import unfold
from qtroupe.envs.multiagent.spiel import SpielGame
from qtroupe.evaluation.exact import NashConv, nash_conv
from qtroupe.evaluation.rounds import finish

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def tree_of(name):
    return unfold(SpielGame(EnvConfig(library="openspiel", id=name), for_sides=True))


@pytest.mark.parametrize(
    ("name", "expected"), [("kuhn_poker", 11 / 12), ("leduc_poker", 4.747222222)]
)
def test_uniform_play_has_its_published_nash_conv(name, expected):
    tree = tree_of(name)
    assert nash_conv(tree, tree.situations.masks) == pytest.approx(expected)


def test_kuhns_equilibrium_cannot_be_exploited():
    tree = tree_of("kuhn_poker")
    bets = {"1pb": 1 / 3, "2pb": 1, "0p": 1 / 3, "1b": 1 / 3, "2p": 1, "2b": 1}
    policy = np.zeros((12, 2))
    for name, situation in tree.situation_of.items():
        policy[situation] = 1 - bets.get(name, 0), bets.get(name, 0)
    assert nash_conv(tree, policy) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([1 / 16, 10 / 16, 5 / 16], [1 / 16, 10 / 16, 5 / 16], 0),
        ([1, 0, 0], [1, 0, 0], 25 + 25),  # paper beats rock
        ([1, 0, 0], [0, 0, 1], 25 + 50),  # and rock beats scissors
        ([1 / 3] * 3, [1 / 3] * 3, 2 * (50 - 25) / 3),  # by rock
    ],
)
def test_rock_paper_scissors_with_unequal_stakes(first, second, expected):
    tree = tree_of("matrix_brps")
    policy = np.array([first, second])[tree.situations.seats]
    assert nash_conv(tree, policy) == pytest.approx(expected, abs=1e-9)


@functools.cache
def move_values(board, mark):
    """Each cell's minimax value for the player who is to put down this mark."""
    values = [-2] * 9
    for cell in (cell for cell in range(9) if not board[cell]):
        after = (*board[:cell], mark, *board[cell + 1 :])
        if any(all(after[one] == mark for one in line) for line in LINES):
            values[cell] = 1
        else:
            values[cell] = 0 if all(after) else -max(move_values(after, 3 - mark))
    return values


def test_minimax_cannot_be_beaten_at_tic_tac_toe_but_one_flaw_can():
    tree = tree_of("tic_tac_toe")
    seats, observations, _ = tree.situations
    assert len(seats) == 4520
    boards = observations.argmax(1).reshape(-1, 9).tolist()  # 1 is a nought, and 2 a cross
    values = np.array([move_values(tuple(b), 2 - s) for b, s in zip(boards, seats, strict=True)])
    policy = 1.0 * (values == values.max(1, keepdims=True))
    assert nash_conv(tree, policy) == pytest.approx(0, abs=1e-12)

    # An edge loses against the centre. The first player opens there one time in nine, so a best
    # response gains the other eight, and the second player gains the ninth by not blundering.
    policy[boards.index([0, 0, 0, 0, 2, 0, 0, 0, 0])] = np.arange(9) == 1
    assert nash_conv(tree, policy) == pytest.approx(8 / 9 + 1 / 9)
    policy[boards.index([0] * 9)] = np.arange(9) == 1  # an opening after which it draws
    policy[boards.index([0, 0, 0, 0, 2, 0, 0, 0, 0])] = np.arange(9) < 2  # half of the time
    assert nash_conv(tree, policy) == pytest.approx(1 / 2)


class StepByStep(spiel_policy.Policy):
    """Asks a user's `Policy` at each state of a game that has been given turns."""

    def __init__(self, game, runner):
        self.plain, self.policy = game, Policy(runner)
        self.moves_at_once = game.get_type().dynamics.name == "SIMULTANEOUS"
        in_turns = pyspiel.convert_to_turn_based(game) if self.moves_at_once else game
        super().__init__(in_turns, range(game.num_players()))

    def action_probabilities(self, state, player_id=None):
        return self.answer(tuple(state.history()), state.current_player())

    @functools.cache  # noqa: B019
    def answer(self, history, seat):
        state, players = self.plain.new_initial_state(), self.plain.num_players()
        while len(history) >= (count := players if state.is_simultaneous_node() else 1):
            state.apply_actions(history[:count]) if count > 1 else state.apply_action(history[0])
            history = history[count:]
        perfect = self.plain.get_type().information.name == "PERFECT_INFORMATION"
        seen = state.observation_tensor(seat) if perfect else state.information_state_tensor(seat)
        self.policy.reset(seat=seat)
        decision = self.policy.step(seen, action_mask=state.legal_actions_mask(seat))
        if not self.policy.runner.algorithm.stochastic:
            return {one: float(one == decision.action) for one in state.legal_actions(seat)}
        return {one: decision.outputs["probabilities"][one] for one in state.legal_actions(seat)}


def randomize(runner, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weights in runner.network.parameters():
            spread = 1.5 / weights[0].numel() ** 0.5 if weights.dim() > 1 else 0.1
            weights += spread * torch.randn(weights.shape, generator=generator)


DRAWING = {"id": "ppo", "kwargs": {"stochastic": True}}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "kwargs", "algorithm"),
    [
        ("kuhn_poker", {}, "ppo"),
        ("nim", {"pile_sizes": "2;3"}, "apex"),
        pytest.param("oshi_zumo", {"coins": 4, "size": 1, "min_bid": 1}, "ppo", marks=SLOW),
        pytest.param("kuhn_poker", {"players": 3}, "apex", marks=SLOW),
        pytest.param("goofspiel", {"num_cards": 3, "imp_info": True}, "ppo", marks=SLOW),
        pytest.param("goofspiel", {"num_cards": 3}, "ppo", marks=pytest.mark.long),
        pytest.param("mnk", {"m": 3, "n": 2, "k": 3}, DRAWING, marks=SLOW),
        pytest.param("nim", {"pile_sizes": "1;2;3"}, "ppo", marks=pytest.mark.long),
        pytest.param("matrix_pd", {}, "ppo", marks=SLOW),
        pytest.param("goofspiel", {"num_cards": 3, "players": 3}, "ppo", marks=pytest.mark.long),
        pytest.param("leduc_poker", {}, "ppo", marks=pytest.mark.long),
    ],
)
def test_it_is_that_of_the_policy_which_a_user_gets(name, kwargs, algorithm):
    env = {"library": "openspiel", "id": name, "kwargs": kwargs, "sides": "auto"}
    config = load_config({"algorithm": algorithm, "env": env})
    runner = PolicyRunner(plan_of(config).agent)
    assert runner.agent.env.sides.solvable
    game = SpielGame(config.env, for_sides=True)
    score = NashConv(game, runner)
    finish(score())
    randomize(runner, seed=0)  # which the next call must follow

    reference = StepByStep(game.game, runner)
    expected = exploitability.nash_conv(reference.game, reference)
    assert expected > 0.01
    assert finish(score()) == pytest.approx(expected, abs=1e-4)
