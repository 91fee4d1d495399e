"""Both seats of a board game see their own pieces on the same planes."""

import functools

import numpy as np
import onnxruntime
import pyspiel
import pytest
import torch

from qtroupe.agents.loading import complete_config
from qtroupe.agents.networks.network import Network
from qtroupe.agents.policy.export import export_onnx
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.spec import AgentSpec, choose_network
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import MASK
from qtroupe.core.teams import SEAT
from qtroupe.envs.opening import probe_env

BOARD, STONES = "observation", "secret_games:Stones"
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def brief_probes(monkeypatch):
    monkeypatch.setattr("qtroupe.envs.multiagent.random_play._STEPS", 30)


@functools.cache
def agent_for(game, frames=1, **kwargs):
    env = {"library": "pettingzoo" if ":" in game else "openspiel", "id": game, "kwargs": kwargs}
    settings = {"env": env | {"sides": "auto", "frame_stack": frames}, "algorithm": "mmd"}
    config = load_config(settings, {"algorithm.kwargs.stochastic": True})
    spec = probe_env(config.env, 0, config.team)
    config = complete_config(config, spec)
    return AgentSpec(config, choose_network(config, spec, True))


def board_features(network, boards, seats):
    """What the board's encoder makes of them."""
    found = []
    with network.encoders[0].register_forward_hook(lambda *given: found.append(given[-1])):
        network.encode({BOARD: boards, SEAT.name: torch.tensor(seats, dtype=torch.int16)})
    return found[0]


def test_connect_four_shows_both_seats_the_same_for_mirrored_colours():
    def board(seat, moves):
        state = pyspiel.load_game("connect_four").new_initial_state()
        for move in moves:
            state.apply_action(move)
        return torch.tensor(state.observation_tensor(seat)).view(3, 6, 7)

    boards = torch.stack([board(0, [3, 4, 0, 6]), board(1, [4, 3, 6, 0]), board(1, [3, 4, 0, 6])])
    assert not boards[0].equal(boards[1]) and boards[0].equal(boards[2])
    first, mirrored, other = board_features(
        Network(agent_for("connect_four").network), boards, [0, 1, 1]
    )
    assert torch.allclose(first, mirrored, atol=1e-6) and not torch.allclose(first, other)


@pytest.mark.parametrize(
    ("game", "kwargs", "planes"),
    [
        ("connect_four", {"egocentric_obs_tensor": True}, None),
        (STONES, {}, (-1, (1, 0))),
        (STONES, {"side": 5, "egocentric": True}, None),
        pytest.param(STONES, {"side": 5}, (-1, (1, 0)), marks=SLOW),
        pytest.param("tic_tac_toe", {}, (-3, (0, 2, 1)), marks=SLOW),
        pytest.param("go", {"board_size": 9}, (-3, (1, 0, 2, 3)), marks=SLOW),
        pytest.param("othello", {}, None, marks=SLOW),
    ],
)
def test_only_planes_of_a_shared_board_are_swapped_and_no_rows(game, kwargs, planes):
    agent = agent_for(game, **kwargs)
    assert agent.env.sides.perfect_information and agent.env.sides.swapped_planes == planes
    assert (Network(agent.network).viewpoint is None) == (planes is None)


def test_a_stone_where_only_the_second_seat_plays_is_not_standardised_away():
    network = Network(agent_for(STONES).network)
    boards = torch.zeros(4, 3, 3, 2, dtype=torch.int8)
    boards[2:, 2, 0, 1] = 1
    seats = torch.tensor([0, 1, 0, 1], dtype=torch.int16)
    network.observe({BOARD: boards, SEAT.name: seats}, None, lambda one: one[None])
    without, with_stone = board_features(network, boards[1::2], [1, 1])
    assert (without != with_stone).sum() == 1


def test_each_frame_of_a_stack_is_swapped():
    network = Network(agent_for(STONES, frames=2).network)
    boards = torch.randint(2, (1, 2, 3, 3, 2), generator=torch.Generator().manual_seed(0))
    first, second = board_features(network, torch.cat([boards, boards.flip(-1)]).char(), [0, 1])
    assert first.equal(second)


@SLOW
@pytest.mark.parametrize("dtype", ["bool", pytest.param("float32", marks=pytest.mark.long)])
def test_the_onnx_graph_swaps_the_planes_too_and_gives_the_average_policy(tmp_path, dtype):
    runner, generator = PolicyRunner(agent_for(STONES, dtype=dtype)), torch.Generator()
    for parameter in runner.network.parameters():
        torch.nn.init.normal_(parameter, std=0.2, generator=generator.manual_seed(len(parameter)))
    export_onnx(runner, tmp_path / "policy.onnx")
    boards = np.random.default_rng(0).integers(2, size=(6, 3, 3, 2)).astype(dtype)
    seats, mask = np.arange(6, dtype=SEAT.dtype) % 2, np.ones((6, 9), bool)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feed = {BOARD: boards, "observation.qtroupe.seat": seats, MASK: mask}
    (shown,) = session.run(["probabilities"], feed)
    runner.network.average.viewpoint = None
    boards[1::2] = boards[1::2, ..., ::-1]
    logits = runner.network.average_logits(
        {BOARD: torch.tensor(boards), SEAT.name: torch.tensor(seats)}
    )
    assert shown == pytest.approx(logits.softmax(-1).numpy(force=True), abs=1e-5)
