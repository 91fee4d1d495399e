"""A policy that draws its actions where an opponent could exploit a fixed one, and only there."""

import functools

import numpy as np
import onnxruntime
import pyspiel
import pytest
import torch
from support.opponents import SMALL
from support.policies import save
from support.rig import plan_of

from qtroupe.agents import load_policy
from qtroupe.agents.policy.export import export_onnx
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config

DRAWS = 600


@functools.cache
def plan_for(game):
    if ":" in game:
        return plan_of(load_config(SMALL, {"env.id": game, "env.kwargs.rival": 0}))
    return plan_of(load_config("self-play", {"env.id": game, "agent.network.hidden": [8]}))


def policy_for(game, folder):
    runner, generator = PolicyRunner(plan_for(game).agent), torch.Generator().manual_seed(0)
    for parameter in runner.network.parameters():
        torch.nn.init.normal_(parameter, std=0.5, generator=generator)
    save(folder / "policy.safetensors", plan_for(game), runner.export())
    return load_policy(folder / "policy.safetensors")


def position(game, *moves):
    """What OpenSpiel gives for the player on turn: its seat, and two flat lists."""
    state = pyspiel.load_game(game).new_initial_state()
    for move in moves:
        state.apply_action(move)
    seen = state.observation_tensor if game == "tic_tac_toe" else state.information_state_tensor
    return state.current_player(), seen(), state.legal_actions_mask()


def check_frequencies(actions, probabilities):
    counts, count = np.bincount(actions, minlength=len(probabilities)), len(actions)
    deviations = np.sqrt(count * probabilities * (1 - probabilities))
    assert (abs(counts - count * probabilities) <= 4 * deviations).all()


@pytest.mark.parametrize(
    ("moves", "legal"),
    [((0, 3), [0, 1, 1]), pytest.param((0, 3, 2), [1, 1, 1], marks=pytest.mark.slow)],
)
def test_it_draws_by_its_probabilities_and_repeats_from_a_seed(tmp_path, moves, legal):
    policy, (seat, seen, mask) = (
        policy_for("leduc_poker", tmp_path),
        position("leduc_poker", *moves),
    )

    def play(seed, count):
        policy.reset(seat=seat, seed=seed)
        return [policy.step(seen, action_mask=mask).action for _ in range(count)]

    actions = play(0, DRAWS)
    probabilities = policy.step(seen, action_mask=mask).outputs["probabilities"]
    assert (probabilities > 0).tolist() == mask == legal and probabilities.sum() == pytest.approx(1)
    assert np.ptp(probabilities[probabilities > 0]) > 0.1 and probabilities.max() < 0.95
    check_frequencies(actions, probabilities)
    assert play(0, 60) == actions[:60] != play(1, 60)
    assert play(None, 60) != play(None, 60)


def test_each_seat_gets_a_probability_for_each_of_its_own_actions(tmp_path):
    policy = policy_for("known_games:Matrix", tmp_path)
    for seat, seen in enumerate([[1], [1, 1]]):
        policy.reset(seat=seat, seed=0)
        decisions = [policy.step(np.float32(seen)) for _ in range(100)]
        probabilities = decisions[0].outputs["probabilities"]
        assert len(probabilities) == 2 + seat and probabilities.sum() == pytest.approx(1)
        check_frequencies([one.action for one in decisions], probabilities)


def test_with_perfect_information_it_always_takes_one_action(tmp_path):
    policy, (seat, seen, mask) = policy_for("tic_tac_toe", tmp_path), position("tic_tac_toe", 4)
    policy.reset(seat=seat)
    decisions = [
        policy.step(one, action_mask=mask) for one in (seen, np.reshape(seen, (3, 3, 3))) * 9
    ]
    (action,) = {one.action for one in decisions}
    assert mask[action] and (decisions[0].outputs["probabilities"] == np.eye(9)[action]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "moves",
    [("leduc_poker", 0, 3), pytest.param(("tic_tac_toe", 4), marks=pytest.mark.long)],
    ids=lambda one: one[0],
)
def test_the_onnx_graph_draws_by_the_same_probabilities(tmp_path, moves):
    policy, (seat, seen, mask) = policy_for(moves[0], tmp_path), position(*moves)
    policy.reset(seat=seat)
    probabilities = policy.step(seen, action_mask=mask).outputs["probabilities"]
    export_onnx(policy.runner, tmp_path / "policy.onnx")
    onnxruntime.set_seed(0)
    session, count = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), 5000
    leaves = policy.runner.agent.env.leaves
    given = np.asarray(seen, leaves[0].dtype).reshape(leaves[0].shape)
    given = given, np.array(seat, leaves[1].dtype), np.array(mask, bool)
    pairs = zip(session.get_inputs(), given, strict=True)
    feed = {one.name: np.stack([value] * count) for one, value in pairs}
    (actions, shown), (again, _) = (session.run(["action", "probabilities"], feed) for _ in "ab")
    assert shown[0] == pytest.approx(probabilities, abs=1e-5)
    check_frequencies(actions, probabilities)
    assert (actions != again).any() == (moves[0] == "leduc_poker")
