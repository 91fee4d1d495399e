"""Magnetic mirror descent: which policy plays, what its average learns, and what it keeps."""

import contextlib
import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyspiel
import pytest
import torch
from support.flow import FILM, TEAM
from support.frozen import reconfigured
from support.played import spec_of
from support.policies import save
from support.rig import plan_of, weights_of
from support.thread_group import ThreadGroup

from qtroupe.agents import load_policy
from qtroupe.agents.algorithms import average_policy
from qtroupe.agents.algorithms.mmd import MMD
from qtroupe.agents.batch import ALONE
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import EXTRAS, PREVIOUS_ACTION, TERMINATED
from qtroupe.core.trees import unflatten
from qtroupe.envs.opening import open_envs
from qtroupe.launch import train
from qtroupe.launch.preflight.memory import process_bytes
from qtroupe.launch.preflight.origin import Origin
from qtroupe.launch.preflight.trial import collect_rollouts
from qtroupe.learner.rollouts import RolloutTrainer
from qtroupe.tracking.warm_start import load_new_config

SMALL = {
    "algorithm": {"id": "mmd", "kwargs": {"epochs": 1}},
    "agent.network": {"hidden": [8], "output_scale": 1},
    "actors.envs": 12,
    "learner": {"batch_size": 32, "lr": 0.03, "device": "cpu", "precision": "float32"},
    "learner.cuda_graphs": False,
}
DRAWS = {"algorithm.kwargs.stochastic": True}
MEMORY = {"agent.network.core": "gru", "agent.network.lstm": 8, "agent.sequence_length": 2}
MIXED = {"env.id": "action_envs:Checking-v0", "env.kwargs.mask": "info"}


def game(name):
    library = "openspiel" if name.isidentifier() else "pettingzoo"
    return {"env.library": library, "env.id": name, "env.sides": "auto"}


HIGHER, HUNT = game("secret_games:Higher"), game("secret_games:Hunt")
STONES = game("secret_games:Stones")
# Each with whether it has an average.
TASKS = {
    "one move": (HIGHER, True),
    "roles": (HUNT, True),
    "roles that take the likeliest": (HUNT | {"algorithm.kwargs.stochastic": False}, False),
    "roles with memory": (HUNT | MEMORY, False),
    "roles with stacks": (HUNT | {"env.frame_stack": 2}, True),
    "continuous roles": (HUNT | {"env.kwargs.continuous": True}, False),
    "unlike roles": (game("seated_games:RolesAtOnce"), True),
    "a board": (game("connect_four"), False),
    "a board, drawing": (game("connect_four") | DRAWS, True),
    "a board of uint16": (STONES | DRAWS | {"env.kwargs.dtype": "uint16"}, True),
    "mixed actions": (MIXED, False),
    "mixed actions, drawing": (MIXED | DRAWS, True),
    "mixed actions with memory": (MIXED | MEMORY | DRAWS, False),
    "no mask, drawing": ({"env.id": "CartPole-v1"} | DRAWS, True),
    "stacked images, drawing": (FILM | DRAWS | {"agent.network.conv": [[4, 3, 1]]}, True),
    "a team, drawing": (TEAM | DRAWS, True),
    "a subclass": (HIGHER | {"algorithm.id": "test_mmd:Subclass"}, True),
}
UNLIKE = "a board, drawing", "mixed actions with memory", "a team, drawing", "a subclass"
TIERS = {"roles": ()} | dict.fromkeys(UNLIKE, pytest.mark.slow)
every_task = pytest.mark.parametrize(
    "task", [pytest.param(one, marks=TIERS.get(one, pytest.mark.long)) for one in TASKS]
)


class Subclass(MMD):
    """A user's, whose plain attributes a checkpoint must be able to keep."""

    calls = 0

    def after_update(self):
        super().after_update()
        self.calls += 1


@functools.cache
def plan_for(task):
    config = load_config(SMALL, TASKS[task][0])
    return plan_of(config, spec_of(config))


def rollouts(plan, arrays=None, length=6):
    runner = PolicyRunner(plan.agent)
    runner.load(arrays or runner.export())
    with contextlib.closing(open_envs(plan.config.env, plan.spec, 12)) as envs:
        return collect_rollouts(runner, plan.facts.algorithm, envs, length)


def trained(trainer, batches, learners=ALONE):
    for batch in batches:
        list(trainer.train(batch, learners))
    return trainer


def saying_1(arrays, **odds):
    """Weights for `Higher` whose `current` and `average` policies say 1 with these odds."""
    for name, one in odds.items():
        layer = {"current": "head.policy", "average": "average.head"}[name]
        arrays[f"{layer}.weight"][:], arrays[f"{layer}.bias"][:] = 0, np.log([1 - one, one])
    return arrays


def deployed(folder, plan, arrays):
    """The probability with which each seat of a policy file says 1."""
    save(folder / "policy.safetensors", plan, arrays)
    policy, odds = load_policy(folder / "policy.safetensors"), []
    for seat in range(2):
        policy.reset(seat=seat)
        odds.append(policy.step(np.float32([1])).outputs["probabilities"][1])
    return odds


@pytest.fixture
def small_reservoir(monkeypatch):
    """So that a few batches overflow it."""
    monkeypatch.setattr(average_policy, "_MOST_ROWS", 50)


def test_the_average_is_deployed_and_actors_play_the_current_policy(tmp_path):
    plan = plan_for("one move")
    arrays = saying_1(PolicyRunner(plan.agent).export(), current=0.9, average=0.2)
    assert deployed(tmp_path, plan, arrays) == pytest.approx([0.2, 0.2])
    batch = rollouts(plan, arrays, length=40)
    ended = batch[TERMINATED][1:]
    actions, log_probs = batch[PREVIOUS_ACTION][1:], unflatten(EXTRAS, batch)["log_prob"][:-1]
    assert actions[ended].mean() == pytest.approx(0.9, abs=0.07)
    assert np.exp(log_probs[ended]) == pytest.approx(np.where(actions[ended], 0.9, 0.1), abs=1e-5)


def test_the_average_learns_the_mean_of_the_policies_that_have_played(tmp_path):
    plan = plan_for("one move")
    trainer, batch = RolloutTrainer(plan.agent), rollouts(plan, length=10)
    for turn in range(30):
        trainer.progress = turn / 30
        trainer.load_weights(saying_1(weights_of(trainer), current=[0.95, 0.95, 0.2][turn % 3]))
        trained(trainer, [batch])
    assert deployed(tmp_path, plan, weights_of(trainer)) == pytest.approx([0.7, 0.7], abs=0.05)


@pytest.mark.parametrize(
    ("start", "kept"), [("warm", True), ("lost checkpoint", True), ("new", False)]
)
def test_an_average_from_a_policy_file_outlasts_the_first_batches(tmp_path, start, kept):
    plan = plan_for("one move")
    config = plan.agent.config.replacing({"start.weights": "earlier"} if start == "warm" else {})
    trainer = RolloutTrainer(dataclasses.replace(plan.agent, config=config))
    trainer.algorithm.updates = 100 * (start == "lost checkpoint")
    trainer.load_weights(arrays := saying_1(weights_of(trainer), current=0.9, average=0.1))
    for name, one in trainer.algorithm.magnet.network.state_dict().items():
        assert (one.numpy() == arrays[name]).all()
    trained(trainer, [rollouts(plan, arrays, length=10)] * 8)
    odds = deployed(tmp_path, plan, weights_of(trainer))
    assert odds == pytest.approx([0.1, 0.1], abs=0.05) if kept else min(odds) > 0.5


@pytest.mark.slow
def test_a_warm_start_takes_over_whether_there_is_an_average(tmp_path):
    plan = plan_for("roles that take the likeliest")
    arrays = save(path := tmp_path / "policy.safetensors", plan)
    config = load_new_config("self-play", HUNT | {"start.weights": str(path), "actors.envs": 12})
    assert Origin(plan_of(config, plan.spec)).archives["weights"].arrays.keys() == arrays.keys()


@pytest.mark.parametrize(("task", "ends", "depth"), [("one move", 1, 0.1), ("roles", 0, 1)])
def test_the_bonuses_fade_with_the_stop_rule_and_are_weak_with_one_move(task, ends, depth):
    trainer, batch = RolloutTrainer(plan_for(task).agent), rollouts(plan_for(task))
    batch[TERMINATED] &= bool(ends)
    for trainer.progress in (0.5, 1):
        algorithm = trained(trainer, [batch]).algorithm
        wanted = depth * algorithm.options.fade**trainer.progress
        assert float(algorithm.strength) == pytest.approx(wanted)


@pytest.mark.parametrize("decisions", [3000, 60_000])
def test_later_decisions_count_more_in_a_reservoir_with_room_as_in_a_full_one(
    monkeypatch, decisions
):
    monkeypatch.setattr(average_policy, "_MOST_ROWS", 2000)
    reservoir = average_policy.Reservoir(plan_for("one move").spec)
    for times in torch.linspace(1, 2, decisions).view(100, 1, -1, 1, 1):
        rows = {
            name: times.flatten().expand(*column.shape[:0:-1], -1).movedim(-1, 0).to(column.dtype)
            for name, column in zip(reservoir._names, reservoir.buffers(), strict=True)
        }
        valid = np.ones(times.shape[:3], bool)
        reservoir.add({name: one[None, :, None] for name, one in rows.items()}, valid)
    drawn = reservoir.sample(torch.Size([20_000]))[average_policy.TARGET] - 1
    assert drawn.min() >= 0  # which a place that was never written is not
    assert float(drawn.mean()) == pytest.approx(3 / 4, abs=0.025)  # of weights that grow as t²


def test_the_expected_memory_of_the_learner_has_the_reservoir(monkeypatch):
    config, sizes = load_config(SMALL, HIGHER), []
    for limit in (2**10, 2**22):
        monkeypatch.setattr(average_policy, "_MOST_BYTES", limit)
        sizes.append(process_bytes(plan_of(config, spec_of(config)))["learner"])
    assert sizes[1] - sizes[0] > 2**22


@every_task
def test_it_goes_on_from_a_checkpoint_as_if_it_had_never_stopped(task, small_reservoir):
    plan = plan_for(task)
    batches = [rollouts(plan, length=length) for length in (6, 7, 8)]
    first, second = trained(RolloutTrainer(plan.agent), batches[:2]), RolloutTrainer(plan.agent)
    second.import_state(first.export_state())
    states = [trained(one, batches[2:]).export_state().arrays for one in (first, second)]
    np.testing.assert_equal(*states)
    assert (states[0].get("modules/reservoir.seen", 0) > 50) == TASKS[task][1]
    assert getattr(second.algorithm, "calls", second.updates) == first.updates
    assert not plan.facts.algorithm.warnings


@pytest.mark.slow
@every_task
def test_tapes_and_several_learners_change_no_update(task, small_reservoir):
    # Steps in proportion to the gradients, or rounding would decide them, and SOAP's bases.
    agent = reconfigured((plan := plan_for(task)).agent, adam_eps=10, lr=3)
    batches, shared = [rollouts(plan)] * 4, ([None, None], threading.Barrier(2, timeout=30))
    trainers = [RolloutTrainer(agent) for _ in range(2)]
    groups = [ThreadGroup(rank, *shared) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trained, trainers, [batches] * 2, groups))
    taped = trained(RolloutTrainer(reconfigured(agent, cuda_graphs=True)), batches)
    assert bool(taped.graph and taped.graph.replays) == plan.config.algorithm.built_in
    first, second, alone = (one.export_state().arrays for one in (*trainers, taped))
    np.testing.assert_equal(first, second)
    for name, _ in taped.algorithm.named_parameters():
        np.testing.assert_allclose(first[f"modules/{name}"], alone[f"modules/{name}"], atol=1e-3)


@pytest.mark.slow
def test_a_run_comes_near_the_equilibrium_of_rock_paper_scissors_with_unequal_stakes(tmp_path):
    """Uniform play is 0.29 from it."""
    settings = {"env.id": "matrix_brps", "stop": {"env_steps": 150_000, "seconds": None}}
    train("self-play", settings, run_dir=tmp_path / "run", quiet=True)
    policy = load_policy(tmp_path / "run/last.safetensors")
    state = pyspiel.load_game("matrix_brps").new_initial_state()
    for seat in range(2):
        policy.reset(seat=seat)
        seen = state.information_state_tensor(seat)
        odds = policy.step(seen, action_mask=np.ones(3, bool)).outputs["probabilities"]
        assert odds == pytest.approx(np.array([1, 10, 5]) / 16, abs=0.08)
