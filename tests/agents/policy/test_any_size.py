"""A policy with sets plays instances of any size: alone, in batches, served and as ONNX."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from market import Market
from support.markets import as_an_actor, market_policy, per_action, play
from support.policies import save

from qtroupe.actors import EpisodeCollector, EpsilonGreedy, InferenceClient, InferenceServer
from qtroupe.agents import Policy, load_policy
from qtroupe.agents.policy.export import export_onnx
from qtroupe.core.errors import ConfigError

CASES = [
    ("apex", {"form": "table"}),
    ("r2d2", {"form": "flagged", "further": 2, "mask": "observation"}),
    ("recurrent_ppo", {"form": "dicts", "further": 1, "rivals": 3}),
    ("r2d2", {"form": "stacked", "mask": "info"}),
    ("ppo", {"form": "tuple", "mask": "observation", "further": 1}),
]
ROOMS = 5, 1, 12
each_case = pytest.mark.parametrize(
    ("algorithm", "kwargs"), CASES, ids=[kwargs["form"] for _, kwargs in CASES]
)


def close(values):
    return pytest.approx(values, rel=1e-4, abs=1e-4)


def offers(*prices):
    table = np.float32([[price, 2 * bool(price)] for price in prices]).reshape(-1, 2)
    return {"cash": np.float32([0.5]), "offers": table}


@each_case
def test_a_policy_plays_any_size_as_an_actor_of_that_size_would(algorithm, kwargs):
    policy, _ = market_policy(algorithm, **kwargs)
    for room in ROOMS:
        wanted = as_an_actor(policy, room, room=room, **kwargs)
        played = play(policy, room, room=room, **kwargs)
        for (env, *_, decision), (action, values) in zip(played, wanted, strict=True):
            shown = per_action(decision.outputs)
            assert decision.action == action and shown.shape == (env.action_space.n,)
            assert {index: shown[index] for index in values} == close(values)
            assert "ppo" not in algorithm or shown.sum() == close(1)


@each_case
def test_batches_and_a_server_play_a_vector_of_another_size(algorithm, kwargs):
    policy, _ = market_policy(algorithm, **kwargs)
    kwargs, seeds = kwargs | {"room": 9}, [3, 4, 5]
    alone = [[step[-1] for step in play(policy, seed, **kwargs)] for seed in seeds]
    envs = gym.vector.SyncVectorEnv([lambda: Market(**kwargs)] * 3)
    observation, info = envs.reset(seed=seeds)
    state = served = action = reward = None
    with InferenceServer(policy) as server, InferenceClient(server.address) as client:
        for wanted in zip(*alone, strict=True):
            mask = info.get("action_mask", np.ones((3, 10)) if "rivals" in kwargs else None)
            decision = policy.step_batch(observation, state, reward, mask)
            answer = client.step(observation, served, action, reward, mask)
            action, state, served = decision.action, decision.state, answer.state
            assert action.tolist() == answer.action.tolist() == [one.action for one in wanted]
            values = np.array([per_action(one.outputs) for one in wanted])
            assert per_action(decision.outputs) == close(values)
            assert (
                answer.q_values is None if "ppo" in algorithm else answer.q_values == close(values)
            )
            observation, reward, *_, info = envs.step(action)


@pytest.mark.parametrize(("algorithm", "kwargs"), CASES[1:4], ids=["flagged", "dicts", "stacked"])
def test_a_collector_gives_the_memory_its_last_action(algorithm, kwargs):
    policy, _ = market_policy(algorithm, **kwargs)
    kwargs = kwargs | {"room": 9}
    wanted = [per_action(step[-1].outputs) for step in play(policy, 3, **kwargs)]
    with EpisodeCollector([Market(**kwargs)], EpsilonGreedy(policy)) as collector:
        assert per_action(collector.collect(seeds=[3]).outputs)[:, 0] == close(np.array(wanted))


def test_the_size_may_change_within_an_episode_and_the_memory_stays():
    policy, _ = market_policy("r2d2", further=1)
    steps = [(3, 5), (), (4,), (2, 7, 8, 1), (), (6, 6.5)]
    padded = [policy.step(offers(*one, *[0] * (5 - len(one))), 1) for one in steps]
    policy.reset()
    state = action = None
    with InferenceServer(policy) as server, InferenceClient(server.address) as client:
        for prices, wanted in zip(steps, padded, strict=True):
            decision, values = policy.step(offers(*prices), 1), wanted.q_values
            assert decision.action == min(wanted.action, len(prices))
            assert decision.q_values == close([*values[: len(prices)], values[5]])
            batch = {name: one[None] for name, one in offers(*prices).items()}
            action, values, state, _ = client.step(batch, state, action, int(state is not None))
            assert values[0] == close(decision.q_values)
    policy.reset()
    assert policy.step(offers(*steps[-1])).q_values != close(decision.q_values)


def test_a_sequence_gives_the_length_and_may_exceed_its_room():
    policy, _ = market_policy(form="stacked", rivals=2)
    prices = np.random.default_rng(0).uniform(1, 9, 1500)
    many = offers(*prices) | {"rivals": (1, 2, 3) * 500}
    decision = policy.step(many)
    assert decision.q_values.shape == (1500,) and decision.action == decision.q_values.argmax()
    backwards = policy.step(many | offers(*prices[::-1]))
    assert backwards.q_values[::-1] == close(decision.q_values)
    assert policy.step(offers(4, 5) | {"rivals": ()}).q_values.shape == (2,)
    assert policy.step(offers() | {"rivals": ()}).action == 0


def test_a_further_action_after_a_sequence_needs_the_number_of_actions(tmp_path):
    policy, plan = market_policy(form="stacked", further=1)
    save(file := tmp_path / "policy.safetensors", plan)
    with pytest.raises(ValueError, match=r"Give actions=env\.action_space\.n"):
        policy.step(offers())
    assert policy.step(offers(), action_mask=np.ones(51)).action == 50
    larger = load_policy(file, actions=np.int64(51))
    assert larger.step(offers()).action == 50
    assert larger.step(offers(*range(1, 9))).q_values.shape == (51,)
    with InferenceServer(policy) as server, InferenceClient(server.address, actions=9) as client:
        assert client.step({"cash": [[0.5]], "offers": (offers()["offers"],)}).action == [8]
    with pytest.raises(ValueError, match="actions is 3, and needs one for each of the 3 rows"):
        load_policy(file, actions=3).step(offers(1, 2, 3))
    with pytest.raises(ConfigError, match=r"should be env\.action_space\.n, not Discrete"):
        load_policy(file, actions=gym.spaces.Discrete(3))
    with pytest.raises(ValueError, match="has 3 flags, and needs one for each of the 3 rows"):
        policy.step(offers(1, 2, 3), action_mask=[1, 1, 1])


def test_a_policy_for_a_table_takes_the_number_of_actions_for_its_sequence():
    policy, _ = market_policy(further=1)
    assert Policy(policy.runner, actions=9).step(offers()).action == 8


def test_malformed_sets_are_named():
    table, _ = market_policy(form="flagged")
    with pytest.raises(ValueError, match=r"'there'\] has shape \(2,\)"):
        table.step(offers(1, 2, 3) | {"there": [1, 1]})
    with pytest.raises(ValueError, match=r"'offers'\] has shape \(3, 4\)"):
        table.step(offers() | {"offers": np.ones((3, 4)), "there": [1, 1, 1]})
    sequence, _ = market_policy(form="dicts")
    with pytest.raises(ValueError, match=r"'offers'\] is not the Sequence of its space"):
        sequence.step(offers() | {"offers": ({"price": [1, 2]},)})


@pytest.mark.parametrize("form", ["stacked", "tuple"])
def test_a_policy_for_a_table_plays_its_sequence(form):
    policy, _ = market_policy("r2d2", mask="info")
    table, sequence = (
        [step[-1].q_values for step in play(policy, 0, room=8, mask="info", form=one)]
        for one in ("table", form)
    )
    assert np.array(sequence) == close(np.array(table))


def test_a_stochastic_policy_draws_each_index_as_often_as_it_says():
    policy, _ = market_policy({"id": "ppo", "kwargs": {"stochastic": True}}, further=1)
    policy.reset(seed=0)
    batch = {name: np.stack([one] * 4000) for name, one in offers(0, 3, 0, 0, 0, 0, 4, 5).items()}
    decision = policy.step_batch(batch)
    odds = decision.outputs["probabilities"][0]
    assert odds.nonzero()[0].tolist() == [1, 6, 7, 8] and odds.max() < 0.9
    assert np.bincount(decision.action, minlength=9) / 4000 == pytest.approx(odds, abs=0.03)


class Graph:
    """A policy's ONNX graph, for one observation at a time."""

    def __init__(self, policy, folder):
        self.inputs = export_onnx(policy.runner, folder / "policy.onnx")["inputs"]
        self.session = onnxruntime.InferenceSession(folder / "policy.onnx")
        shapes = {one.name: one.shape for one in self.session.get_inputs()}
        self.start = {"previous_action": np.int64(-1), "reward": np.float32(0)}
        self.start["state"] = np.zeros(shapes.get("state", [1])[1:], np.float32)

    def __call__(self, feed):
        values = self.session.run(
            None, {name: np.asarray(feed[name])[None] for name in self.inputs}
        )
        return {
            one.name: got[0] for one, got in zip(self.session.get_outputs(), values, strict=True)
        }


def graph_inputs(env, observation, mask):
    """A `Sequence` is padded with garbage, which its flags hide."""

    def padded(values, rows, garbage):
        return np.array([*values, *[garbage] * (rows - len(values))], np.asarray(garbage).dtype)

    feed = {f"observation.{name}": one for name, one in observation.items()}
    items, nan = observation["offers"], np.float32([np.nan, np.inf])
    if env.form == "dicts":
        feed["observation.offers.price"] = padded([one["price"] for one in items], env.room, nan)
        feed["observation.offers.kind"] = padded([one["kind"] for one in items], env.room, 999)
    elif env.form == "flagged":
        feed["observation.offers"] = np.where(observation["there"][:, None], items, nan)
    else:
        feed["observation.offers"] = padded(items, env.room, nan)
    rivals = observation.get("rivals", ())  # as they are, and so at times with no row
    return feed | {
        "observation.offers.present": np.arange(env.room) < len(items),
        "observation.rivals": np.int64(rivals),
        "observation.rivals.present": np.ones(len(rivals), bool),
        "action_mask": np.asarray(observation.get("action_mask", mask), bool),
    }


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [
        pytest.param(
            *case, id=form, marks=pytest.mark.slow if form == "dicts" else pytest.mark.long
        )
        for case in CASES
        for form in [case[1]["form"]]
    ],
)
def test_a_graph_equals_its_policy_at_any_size_and_in_any_order(algorithm, kwargs, tmp_path):
    policy, _ = market_policy(algorithm, **kwargs)
    graph, further, rng = (
        Graph(policy, tmp_path),
        kwargs.get("further", 0),
        np.random.default_rng(0),
    )
    by_row = [name for name, form in graph.inputs.items() if "offers_rows" in form]
    for room in ROOMS:
        memory = graph.start
        for env, observation, reward, mask, decision in play(policy, room, room=room, **kwargs):
            feed = graph_inputs(env, observation, mask) | memory | {"reward": np.float32(reward)}
            got = graph(feed)
            assert got["action"] == decision.action
            assert per_action(got) == close(per_action(decision.outputs))
            memory = {"previous_action": got["action"], "state": got.get("next_state")}
            order = np.append(rng.permutation(room), np.arange(room, room + further))
            moved = graph(feed | {name: feed[name][order[: len(feed[name])]] for name in by_row})
            if env.legal.any():
                assert per_action(moved) == close(per_action(got)[order])
                assert order[moved["action"]] == got["action"]
            if env.time == 3:  # no item, and then no row either
                none = graph(feed | {name: feed[name][room:] for name in by_row})
                assert per_action(none) == close(per_action(got)[room:])
                assert none["action"] == (got["action"] - room if further else 0)


@pytest.mark.long
def test_a_stochastic_graph_draws_only_items_that_are_there(tmp_path):
    policy, _ = market_policy({"id": "ppo", "kwargs": {"stochastic": True}}, further=1)
    observation = offers(0, 3, 0, 0, 0, 0, 4, 5)
    feed = {f"observation.{name}": np.stack([one] * 4000) for name, one in observation.items()}
    (action,) = Graph(policy, tmp_path).session.run(["action"], feed)
    odds = policy.step(observation).outputs["probabilities"]
    assert set(action) == {1, 6, 7, 8}
    assert np.bincount(action) / 4000 == pytest.approx(odds, abs=0.05)
