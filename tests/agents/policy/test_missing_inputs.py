"""A deployed policy refuses to act without an input that it was trained with."""

import numpy as np
import pytest
from support.rig import plan_of

from qtroupe.actors import InferenceClient, InferenceServer
from qtroupe.agents.policy.policy import Policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config

POLE = np.zeros((2, 4), np.float32)


def policy_for(env, **settings):
    return Policy(PolicyRunner(plan_of(load_config({"env": env} | settings)).agent))


def missing(name):
    return pytest.raises(ValueError, match=f"^{name} is missing")


def test_a_mask_cannot_be_left_out(address):
    policy = policy_for({"id": "Taxi-v4"})
    with missing("action_mask"):
        policy.step(0)
    with missing("action_mask"):
        policy.step_batch([0, 1])
    with (
        InferenceServer(policy, address),
        InferenceClient(address) as client,
        missing("action_mask"),
    ):
        client.step([0, 1])
    # As `info.get("action_mask")` is at a step that has none.
    decision = policy.step(0, action_mask=None)
    assert decision.action == decision.q_values.argmax()


def test_memory_needs_the_reward_after_an_episodes_first_step():
    policy = policy_for({"id": "CartPole-v1"}, algorithm="r2d2")
    first = policy.step(POLE[0])
    with missing("reward"):
        policy.step(POLE[0])
    batch = policy.step_batch(POLE)
    with missing("reward"):
        policy.step_batch(POLE, batch.state, first=[True, False])
    with missing("state"):
        policy.step_batch(POLE, reward=1.0)
    assert batch.q_values[0] == pytest.approx(first.q_values, abs=1e-5)
    second = policy.step_batch(POLE, batch.state, 1.0).q_values[0]
    assert policy.step(POLE[0], 1.0).q_values == pytest.approx(second, abs=1e-5)


def test_a_client_needs_all_that_the_memory_reads(address):
    policy = policy_for({"id": "CartPole-v1"}, algorithm="r2d2")
    with InferenceServer(policy, address), InferenceClient(address) as client:
        answer = client.step(POLE + 1)
        given = {"state": answer.state, "previous_action": answer.action, "reward": 1.0}
        for name in given:
            with missing(name):
                client.step(POLE, **{key: one for key, one in given.items() if key != name})
        with pytest.raises(ValueError, match="this policy's own, with 2 rows"):
            client.step(POLE, **given | {"state": answer.state[:1]})


def test_a_player_needs_its_seat_and_any_mask_that_its_game_has():
    policy = policy_for({"library": "openspiel", "id": "trade_comm"})
    seen = np.zeros(policy.runner.agent.env.leaves[0].shape)
    with missing("seat"):
        policy.watch(seen)
    policy.reset(seat=0)
    with missing("action_mask"):
        policy.step(seen)
    free = policy_for({"library": "pettingzoo", "id": "known_games:Matrix"})
    free.reset(seat=0)
    assert free.step([0]).action in (0, 1)
