"""A policy with sets plays a seat of a game of any size."""

import numpy as np
import onnxruntime
import pytest
import set_games
from set_games import OFFERS, STEPS
from support.policies import save
from support.rig import plan_of

from qtroupe.agents.policy.export import export_onnx
from qtroupe.agents.policy.policy import Policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import PolicyStep
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

SIDES = pytest.mark.parametrize("sides", [None, [[0], [1]]], ids=["team", "sides"])


def planned(name, form, sides, **kwargs):
    source = set_games.settings(name, form, pay="shared", **kwargs)
    return plan_of(load_config(source, {"env.sides": sides, "agent.network.hidden": [8]}))


def by_worth(inputs):
    """In place of a network: each offer's Q-value is its worth, and any other action's is 0."""
    mask, worths = inputs.rows["action_mask"], inputs.rows[OFFERS][..., 0]
    q = np.pad(worths, [(0, 0), (0, 0), (mask.shape[-1] - worths.shape[-1], 0)])
    action = np.where(mask, q, -1).argmax(-1)
    return PolicyStep(action, None, {}, {"action": action, "q_values": q}, {}, {})


def turns(runner, **kwargs):
    """Yields each turn's seat, stall and decision, before the move is made."""
    game, policies = set_games.InTurn(**kwargs), [Policy(runner), Policy(runner)]
    game.reset(seed=0)
    for seat, policy in enumerate(policies):
        policy.reset(seat)
    for time in range(2 * STEPS):
        stall, other = (game.stalls[f"player_{(time + turn) % 2}"] for turn in range(2))
        policies[1 - time % 2].watch(other.observation())
        mask = stall.info().get("action_mask")
        decision = policies[time % 2].step(stall.observation(), action_mask=mask)
        yield time % 2, stall, decision
        game.step(decision.action)


@SIDES
@pytest.mark.parametrize(("form", "mask"), [("table", "observation"), ("sequence", "info")])
def test_each_seat_picks_its_own_best_row(form, mask, sides):
    options = {"mask": mask, "second": {"width": 3}}
    runner = PolicyRunner(planned("InTurn", form, sides, room=4, **options).agent)
    runner.step = by_worth
    for room in (4, 1, 11):
        for _, stall, decision in turns(runner, form=form, room=room, **options):
            assert decision.action == stall.best and len(decision.q_values) == room + 1
            assert (decision.q_values[stall.rows] == stall.table[stall.rows, 0]).all()


@SIDES
def test_a_file_is_scored_in_a_larger_game_without_its_sets(sides, tmp_path):
    save(file := tmp_path / "policy.safetensors", planned("InTurn", "table", sides, room=4))
    source = set_games.settings("InTurn", pay="shared", room=9)
    source["env"] |= {"sides": sides}
    stated = evaluate_run(PlayRequest(file, 4, source=source))
    del source["env"]["sets"]
    assert evaluate_run(PlayRequest(file, 4, source=source)) == stated


@SIDES
@pytest.mark.long
def test_a_graph_plays_a_seat_in_a_larger_game(sides, tmp_path):
    runner = PolicyRunner(planned("InTurn", "table", sides, room=4, mask="observation").agent)
    names = export_onnx(runner, tmp_path / "policy.onnx")["inputs"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for seat, stall, decision in turns(runner, room=9, mask="observation"):
        feed = {f"observation.{name}": one for name, one in stall.observation().items()}
        feed["action_mask"] = stall.mask if sides else np.append(stall.mask, False)
        feed["observation.qtroupe.seat"] = np.int16(seat)
        action, values = session.run(None, {name: feed[name][None] for name in names})
        assert action == decision.action
        assert values[0, :10] == pytest.approx(decision.q_values, abs=1e-4)
