"""Rollouts on their way from the environments to the loss, against what the actors saw and did."""

import collections
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from support.flow import (
    ENVS,
    FILM,
    GAMMA,
    IMPALA,
    LENGTH,
    MEMORY,
    SHIFT,
    SPELL,
    TEAM,
    TRACE,
    Clock,
    Flow,
    LosingLives,
    rollout_plan,
)
from support.reference import Episode
from support.rig import OBSERVATION, plan_of

from qtroupe.actors import shipping
from qtroupe.actors.inference import Batcher, RemoteInference
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.rollouts import Rollouts
from qtroupe.core.experience import ACTION, EXTRAS
from qtroupe.core.leaves import MASK
from qtroupe.core.reward_origin import RewardOrigin
from qtroupe.core.rollouts import ACTED
from qtroupe.core.trees import flatten
from qtroupe.learner import rounds
from qtroupe.learner.rollouts import join_rollouts
from qtroupe.protocol.sockets import Server
from qtroupe.protocol.weights import WeightsReader

TREE = {"env.id": "action_envs:Checking-v0", "env.kwargs": {"space": "tree", "mask": "info"}}
SEATS = {"env.library": "pettingzoo", "env.id": "secret_games:Nim", "actors.envs": 4}
CASES = {
    "plain": SPELL,
    "memory": SPELL | MEMORY,
    "lives": FILM | {"replay.compression": "lz4"},
    "lives and memory": FILM | MEMORY | {"replay.compression": "zstd"},
    "leaver": TEAM,
    "leaver and memory": TEAM | MEMORY,
    "truncated player": SHIFT | MEMORY,
    "mixed actions": TREE | MEMORY,
}


def is_playing(row):
    return row.inputs[MASK].any(-1)


def walk(flow, batches):
    """Each rollout's steps: where they are, and their rows and next rows in the actor's stream."""
    done = collections.Counter()
    for rollouts in batches:
        acted = rollouts.valid.any(-1).numpy()
        for column, (key, stream) in enumerate(sorted(flow.streams.items())):
            wanted = [i for i, row in enumerate(stream) if not row.last][done[key] :]
            times = np.flatnonzero(acted[:, column])
            done[key] += len(times)
            steps = [(t, stream[i], stream[i + 1]) for t, i in zip(times, wanted, strict=False)]
            assert len(steps) == len(times)
            yield rollouts, column, steps


def check_steps(flow, batches):
    for rollouts, column, steps in walk(flow, batches):
        outputs, next_outputs = rollouts.current_and_next(flow.trainer.algorithm.network)
        taken = flatten(ACTION, rollouts.action) | flatten(EXTRAS, rollouts.extras)
        for time, row, after in steps:
            here = time, column
            for later, one, values in [(0, row, outputs), (1, after, next_outputs)]:
                for name, shown in one.inputs.items():
                    got = rollouts._rows[name][time + later, column].numpy()
                    assert got.tobytes() == shown.tobytes(), name
                assert np.allclose(values["value"][here], one.outputs["value"], atol=1e-4)
            for name, wanted in (row.action | row.extras).items():
                assert taken[name][here].tolist() == wanted.tolist(), name
            assert rollouts.valid[here].tolist() == is_playing(row).tolist()
            assert np.allclose(rollouts.returns[here], after.reward)
            assert rollouts.discounts[here] == (0 if after.terminated else np.float32(GAMMA))


def slow_advantages(steps):
    """Sums of TD errors, up to the end of the episode, the player's part in it, or the rollout."""
    for start in range(len(steps)):
        total, weight = 0, 1
        for _, row, after in steps[start:]:
            following = after.outputs["value"] * is_playing(after) * (not after.terminated)
            total = total + weight * (after.reward + GAMMA * following - row.outputs["value"])
            weight = weight * GAMMA * TRACE * is_playing(after) * (not after.last)
        yield total


def check_advantages(flow, batches):
    for rollouts, column, steps in walk(flow, batches):
        with mock.patch.object(Rollouts, "in_steps", return_value=()) as asked:
            list(flow.trainer._minibatches(rollouts))
        targets = asked.call_args.kwargs["target"][:, column].numpy()
        for (time, row, _), advantage in zip(steps, slow_advantages(steps), strict=True):
            wanted, playing = row.outputs["value"] + advantage, is_playing(row)
            assert np.allclose(targets[time][playing], wanted[playing], atol=1e-3)


def check_minibatches(flow, rollouts):
    """Either way to cut them gives each step once, with all that belongs to it."""
    valid, network = rollouts.valid, flow.trainer.algorithm.network
    places = torch.arange(valid.numel()).view(valid.shape)
    outputs, next_outputs = rollouts.current_and_next(network)
    for cut in (rollouts.in_steps, rollouts.in_sequences):
        seen = []
        for minibatch in cut(place=places):
            batch = flow.trainer.view(minibatch.tensors)
            seen += (own := batch.extras["place"][batch.valid]).tolist()
            pairs = [(batch.current(network)["value"], outputs["value"])]
            pairs += [
                (batch.returns, rollouts.returns),
                (batch.extras["log_prob"], rollouts.extras["log_prob"]),
                (batch.discounts.expand_as(batch.returns), rollouts.discounts.expand_as(valid)),
            ]
            if cut == rollouts.in_sequences:
                pairs.append((batch.next(network)["value"], next_outputs["value"]))
            for ours, whole in pairs:
                assert torch.allclose(ours[batch.valid], whole.flatten()[own], atol=1e-4)
            assert minibatch.steps == batch.valid.any(-1).sum() > 0
            assert batch.mean(batch.returns).item() == pytest.approx(
                batch.returns[batch.valid].mean().item(), abs=1e-5
            )
        assert sorted(seen) == places[valid].tolist() != seen


@pytest.mark.parametrize("case", CASES)
def test_steps_advantages_and_minibatches_equal_a_slow_reference(transport, case):
    wrap = LosingLives if "lives" in case else lambda envs: envs
    flow = Flow(transport, rollout_plan(CASES[case]), wrap).disturb()
    *batches, _ = (flow.rollouts() for _ in range(3))  # the last answers the final row before it
    check_steps(flow, batches)
    check_advantages(flow, batches)
    check_minibatches(flow, batches[1])
    has_extra_rows = "lives" in case or "truncated" in case
    assert (len(batches[1].valid) > LENGTH) == has_extra_rows
    assert all(2 * one.valid.any(-1).sum() > ENVS * LENGTH for one in batches)


def test_a_slow_actors_rollouts_end_early_and_lose_no_step(transport, monkeypatch):
    clock = Clock(monkeypatch, shipping, rounds)
    flow = Flow(transport, rollout_plan(FILM | MEMORY | {"actors.count": 2}), timed=True).disturb()
    quick, slow = flow.actors

    def turn():
        clock.now += 1 / 64
        quick.step(0)
        if clock.now * 64 % 6 == 0:
            slow.step(0)

    flow.turn = turn
    *batches, _ = (flow.chunks() for _ in range(4))
    lengths = [[len(chunk.rows[ACTED]) - 1 for chunk in chunks] for chunks in batches]
    assert lengths == [[LENGTH, LENGTH], [LENGTH, 4], [LENGTH, 4]]  # the first round has no limit
    joined = [join_rollouts(chunks, flow.plan.layout) for chunks in batches]
    batches = [flow.trainer.view_rollouts(arrays)[0] for arrays in joined]
    check_steps(flow, batches)
    check_advantages(flow, batches)
    check_minibatches(flow, batches[1])
    assert not flow.source.late_steps


def spelled(batch):
    return [tuple(map(int, one)) for one in batch.rows[OBSERVATION][batch.valid].tolist()]


@pytest.mark.parametrize(
    ("autoreset", "settings", "uses"),
    [
        ("NextStep", {"algorithm.kwargs.epochs": 3}, 3),
        ("SameStep", {"algorithm.kwargs.epochs": 2, "agent.rollout_mode": "overlapped"}, 2),
        ("Disabled", MEMORY | {"algorithm.kwargs.epochs": 2}, 2),
        ("SameStep", IMPALA | {"learner.batch_size": 2 * ENVS * LENGTH}, 1),
    ],
)
def test_each_step_of_the_game_is_trained_on_once_in_each_epoch(
    transport, autoreset, settings, uses
):
    env = {"env.id": f"known_envs:Spell{autoreset}-v0", "env.native": True, "actors.count": 2}
    flow, trained = Flow(transport, rollout_plan(SPELL | env | settings)), collections.Counter()

    def look(batch):
        trained.update(spelled(batch))
        columns = batch.action, batch.returns, batch.discounts
        columns = [one[batch.valid].tolist() for one in columns]
        for (name, number, t), action, reward, discount in zip(
            spelled(batch), *columns, strict=True
        ):
            episode = Episode(flow.plan.config, name, number)
            assert (action, reward) == (episode.actions[t], episode.reward(t))
            assert (discount == 0) == (episode.terminates and t + 1 == episode.length)

    flow.watch_updates(look)
    for _ in range(3):
        flow.train()
    wanted = []
    for stream in flow.streams.values():
        # With same-step autoreset, a final observation comes beside the rollout's steps.
        rows = [row for row in stream if not (row.last and autoreset == "SameStep")][: 3 * LENGTH]
        wanted += [tuple(map(int, row.inputs[OBSERVATION][0])) for row in rows if not row.last]
    assert len(wanted) > 140 and trained == dict.fromkeys(wanted, uses)
    assert flow.learner.counters()["trained_steps"] == uses * len(wanted)


def act_remotely(flow, runner):
    """Makes the flow's `actors` an inference server, followed by the actors that ask it."""
    config, transport = flow.plan.config, flow.transport
    options = config.inference.model_copy(update={"max_wait": 0})
    weights = WeightsReader(transport, "inproc://learner")
    batcher = Batcher(runner, Server(transport, "inproc://inference"), options, weights)
    links = [RemoteInference(transport, "inproc://inference") for _ in flow.actors]
    flow.actors = [batcher, *(flow.actor(i, i, link) for i, link in enumerate(links))]


@pytest.mark.parametrize("task", [SPELL, SEATS], ids=["one player", "seats"])
def test_no_row_is_explored_twice_if_the_time_is_up_while_a_server_has_it(
    transport, monkeypatch, task
):
    clock = Clock(monkeypatch, shipping, rounds)
    flow = Flow(transport, plan := rollout_plan(task | {"actors.count": 2}), timed=True)
    act_remotely(flow, runner := PolicyRunner(plan.agent))
    runner.choose = choose = mock.Mock(wraps=runner.choose)
    server, *actors = flow.actors
    whole = flow.chunks()  # which takes no time, so that the next round has little

    def turn():
        for _ in range(3):  # to ask, and then to wait in vain
            for actor in actors:
                actor.step(0)
            clock.now += 0.01
        server.step(0)
        for actor in actors:
            actor.step(0)

    flow.turn = turn
    cut, following = flow.chunks(), flow.chunks()
    assert all(2 * one.steps < whole[0].steps for one in cut) and len(cut) == len(following) == 2
    explored = sum(len(call.args[0].exploring.envs) for call in choose.call_args_list)
    assert explored == sum(map(len, flow.streams.values())) and not flow.source.late_steps


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("mode", "lag"), [("strict", 0), ("overlapped", 1)])
def test_a_rounds_rollouts_come_from_one_version(transport, mode, lag, remote):
    settings = {"agent.rollout_mode": mode, "actors.count": 2, "algorithm.kwargs.epochs": 1}
    flow = Flow(transport, plan := rollout_plan(SPELL | settings))
    if remote:
        act_remotely(flow, PolicyRunner(plan.agent))
    updates = [0] * (1 + lag)
    for _ in range(4):
        flow.train()
        updates.append(flow.trainer.updates)
    wanted = np.repeat(updates[:4], LENGTH).tolist()
    assert [[row.updates for row in one[: 4 * LENGTH]] for one in flow.streams.values()] == [
        wanted
    ] * (2 * ENVS)


def test_rewards_are_learned_without_their_origin_and_read_with_it(transport):
    plan = rollout_plan(SPELL | MEMORY)
    origin = RewardOrigin(level=2, horizon=23)
    flow = Flow(
        transport, plan_of(plan.config, dataclasses.replace(plan.spec, reward_origin=origin))
    )
    *batches, _ = (flow.rollouts() for _ in range(4))
    for rollouts, column, steps in walk(flow, batches):
        for time, _, after in steps:
            age = int(after.inputs[OBSERVATION][0, 2])
            forgone = sum(GAMMA**k for k in range(1, 24 - age)) * after.terminated
            wanted = after.reward[0] - 2 * (1 + forgone)
            assert rollouts.returns[time, column].item() == pytest.approx(wanted, abs=1e-4)
            assert rollouts._rows["reward"][time + 1, column].item() == after.reward[0]
