"""A network for each role: a row reaches only its own role's weights and input statistics."""

import contextlib
import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from secret_games import Hunt
from support.opponents import SMALL, game_plan
from support.rig import weights_of
from support.thread_group import ThreadGroup

from qtroupe.agents.policy.file import read_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.tensors import CPU, to_tensors
from qtroupe.core.teams import SEAT
from qtroupe.envs.opening import open_envs
from qtroupe.launch import train
from qtroupe.launch.preflight.trial import collect_batch, collect_rollouts
from qtroupe.learner.rollouts import RolloutTrainer
from qtroupe.learner.trainer import Trainer

ROLES = [0, 1, 0]  # of the seats
MEMORY = {"agent.network.core": "gru", "agent.sequence_length": 2}
CONTINUOUS = {"env.kwargs.continuous": True}
ALGORITHMS = {
    "ppo": MEMORY | {"algorithm.kwargs.epochs": 1},
    "mmd": {"algorithm.kwargs.epochs": 1},
    "apex": {},
    "r2d2": MEMORY | {"agent.burn_in": 2},
    "dpg": CONTINUOUS,
    "rdpg": CONTINUOUS | MEMORY | {"agent.burn_in": 2},
}
TIERS = {"ppo": (), "dpg": (), "r2d2": pytest.mark.slow}
every_algorithm = pytest.mark.parametrize(
    "algorithm", [pytest.param(one, marks=TIERS.get(one, pytest.mark.long)) for one in ALGORITHMS]
)


@functools.cache
def plan_and_batch(algorithm, tapes=True):
    settings = {"algorithm.id": algorithm, "learner.batch_size": 11, "learner.cuda_graphs": tapes}
    settings |= {"agent.network.normalize_inputs": True, "actors.envs": 6, "learner.lr": 0.01}
    plan = game_plan("Hunt", settings | ALGORITHMS[algorithm])
    assert list(plan.spec.sides.networks) == ROLES
    with contextlib.closing(open_envs(plan.config.env, plan.spec, 6)) as envs:
        acting = PolicyRunner(plan.agent), plan.facts.algorithm, envs
        batch = collect_rollouts(*acting, 6) if plan.has_rollouts else collect_batch(*acting, 9)[0]
    return plan, batch


def rows_of(batch):
    return getattr(batch, "rows", batch)


def all_in(seat, batch):
    batch = copy.deepcopy(batch)
    rows_of(batch)[SEAT.name][:] = seat
    return batch


def trained(plan, batches):
    """A trainer after these batches, and its first weights."""
    trainer = (RolloutTrainer if plan.has_rollouts else Trainer)(plan.agent)
    first = weights_of(trainer)
    torch.manual_seed(0)
    for batch in batches:
        list(trainer.train(batch)) if plan.has_rollouts else trainer.update(batch)
    return trainer, first


@every_algorithm
def test_a_row_gets_the_outputs_of_its_own_roles_network(algorithm):
    plan, batch = plan_and_batch(algorithm)
    runner = PolicyRunner(plan.agent, taped=True)
    runner.load(weights_of(trained(plan, [batch])[0]))
    rng, shape = np.random.default_rng(0), runner.state_shape
    for _ in range(35):
        rows = {name: one[0] for name, one in rows_of(batch).items() if name != "state"}
        seats = rng.permutation(np.arange(len(rows[SEAT.name]), dtype=SEAT.dtype) % 3)[:, None]
        rows[SEAT.name] = seats
        state = shape and rng.random((*seats.shape, *shape), np.float32)
        joint = runner.forward(rows, state, False)
    assert runner.tapes.replays
    given = to_tensors({name: one[None] for name, one in rows.items()}, CPU)
    for role, network in enumerate(runner.network.each):
        own = np.take(ROLES, seats) == role
        with torch.no_grad():
            outputs, after = network(given, shape and torch.tensor(state))
        pairs = [(joint.outputs[name], one[0]) for name, one in outputs.items()]
        for got, wanted in pairs + [(joint.state, after)] * bool(shape):
            np.testing.assert_array_equal(got[own], wanted[own])
            assert (got[~own] != wanted[~own].numpy()).any()


@every_algorithm
@pytest.mark.parametrize("seat", [1, 2])
def test_one_roles_rows_change_nothing_of_the_other(algorithm, seat):
    plan, batch = plan_and_batch(algorithm)
    trainer, first = trained(plan, [all_in(seat, batch)] * (2 if plan.has_rollouts else 6))
    assert trainer.graph.replays
    networks, last = trainer.algorithm.network.each, weights_of(trainer)
    assert networks[0].output_scale == networks[1].output_scale != 1
    changed = {name for name, one in last.items() if (one != first[name]).any()}
    own, other = (f"each.{role}." for role in (ROLES[seat], 1 - ROLES[seat]))
    learned = {own + name for name, _ in networks[0].named_parameters() if "weight" in name}
    assert changed >= learned
    # The roles have one unit of value, and the last layers make up for a change in it.
    head = networks[0].head
    layers = [head.value] if hasattr(head, "value") else [head]
    layers = [critic.last for critic in head.critics] if hasattr(head, "critics") else layers
    shared = [name for name, one in networks[0].named_modules() if one in layers] + ["unit"]
    assert not [
        name
        for name in changed
        if name.startswith(other) and name.removeprefix(other).rpartition(".")[0] not in shared
    ]


@every_algorithm
def test_each_role_has_the_statistics_of_its_own_inputs_with_or_without_tapes(algorithm):
    results = []
    for tapes in (True, False):
        plan, batch = plan_and_batch(algorithm, tapes)[0], plan_and_batch(algorithm)[1]
        networks = trained(plan, [batch])[0].algorithm.network.each
        for network, centre in zip(networks, Hunt.CENTRES.values(), strict=True):
            for one in filter(None, [network.encoders[0].standardizer, network.rewards]):
                assert one.batches and abs(one.moments[[0, 2, 3]] - centre).max() <= 1
        batches = [all_in(1, batch), batch, all_in(0, batch)] * 2
        results.append(weights_of(trained(plan, batches)[0]))
    np.testing.assert_equal(*results)


def test_learners_keep_the_same_statistics_if_only_one_has_a_roles_rows():
    (plan, batch), shared = plan_and_batch("dpg"), ([None, None], threading.Barrier(2, timeout=20))
    trainers = [Trainer(plan.agent) for _ in range(2)]

    def calibrate(rank):
        trainer, group, counts = trainers[rank], ThreadGroup(rank, *shared), []
        for own in (all_in(0, batch) if rank else batch, batch):
            rows = to_tensors(own.rows, CPU)
            trainer._calibrator.add(own, rows, trainer.stage(own).returns, group)
            networks = trainer.algorithm.network.each
            counts.append([int(one.encoders[0].standardizer.batches) for one in networks])
        return counts

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(calibrate, range(2))) == [[[1, 0], [2, 1]]] * 2
    np.testing.assert_equal(*map(weights_of, trainers))


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(SMALL | {"env.id": "secret_games:Hunt"}, id="roles", marks=pytest.mark.slow),
        pytest.param("self-play", id="the preset on a board", marks=pytest.mark.long),
    ],
)
def test_a_warm_start_takes_the_weights_of_a_self_play_run(tmp_path, source):
    brief = {"stop.env_steps": 200, "actors.envs": 12, "agent.rollout_length": 4}
    brief |= {"evaluation.episodes": 2, "algorithm.kwargs.epochs": 1}
    train(source, brief, run_dir=tmp_path / "a", inline=True, quiet=True)
    again = {"start.weights": str(tmp_path / "a/last.safetensors"), "learner.lr": 1e-30, "seed": 1}
    again |= {"learner.lr_decay_updates": None}
    train(source, brief | again, run_dir=tmp_path / "b", inline=True, quiet=True)
    first, second = (read_policy(tmp_path / name / "last.safetensors") for name in "ab")
    names = [name for name in first.arrays if name.endswith("policy.weight")]
    assert second.updates and len(names) == 1 + max(first.agent.env.sides.networks)
    for name in names:
        assert first.arrays[name].any()
        np.testing.assert_allclose(second.arrays[name], first.arrays[name], atol=1e-20)
