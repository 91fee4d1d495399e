"""Updates on rollouts: their first ratios, their gradients, their tapes, and several learners."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.flow import GAMMA, IMPALA, MEMORY, SPELL, TEAM, TRACE, Flow, rollout_plan
from support.frozen import reconfigured
from support.rig import OBSERVATION, weights_of
from support.thread_group import ThreadGroup

from qtroupe.agents.batch import ALONE
from qtroupe.learner.drift import DriftCheck
from qtroupe.learner.rollouts import RolloutTrainer

WINDOWED = {"window": 5, "heads": 2}
CORES = {
    "none": None,
    **{name: name for name in ("lstm", "gru", "linear")},
    "attention": {"id": "attention", "kwargs": WINDOWED},
    "hybrid": {"id": "hybrid", "kwargs": WINDOWED | {"changes": True}},
    "own": {"id": "known_parts:Leaky", "kwargs": {"shape": [2, 3]}},
}
EPOCHS = {"algorithm.kwargs.epochs": 2}
ALGORITHMS = {
    "ppo": EPOCHS,
    "recurrent_ppo": MEMORY | EPOCHS | {"agent.network.core": CORES["hybrid"]},
    "impala": IMPALA,
}
WEIGHTS = {"algorithm.kwargs.value_weight": 0.7, "algorithm.kwargs.entropy_weight": 0.2}


def log_ratios(algorithm, batch):
    outputs = batch.current(algorithm.network)
    log_prob, _ = algorithm.distribution.log_prob_and_entropy(outputs, batch)
    return (log_prob - batch.extras["log_prob"])[batch.valid]


@pytest.mark.parametrize("core", CORES)
def test_a_strict_rounds_first_ratios_are_1_and_episodes_are_apart(transport, core):
    settings = MEMORY | {"agent.network.core": CORES[core], "algorithm.kwargs.epochs": 1}
    flow, gaps = Flow(transport, rollout_plan(SPELL | settings)), []
    algorithm = flow.trainer.algorithm
    flow.train()
    flow.disturb().watch_updates(
        lambda batch: gaps.append(log_ratios(algorithm, batch).abs().max())
    )
    for _ in range(2):
        gaps.clear()
        flow.train()
        assert gaps[0] < 1e-5 and gaps[-1] > 1e-3

    def values(arrays):
        rollouts = flow.trainer.view_rollouts(arrays)[0]
        both = [one["value"] for one in rollouts.current_and_next(algorithm.network)]
        return torch.cat(both, -1).numpy(), rollouts.valid[..., 0].numpy()

    arrays = flow.batch()
    odd = arrays[OBSERVATION][..., 1:2] % 2  # episodes
    before, valid = values(arrays)
    after, _ = values(arrays | {OBSERVATION: arrays[OBSERVATION] + odd})
    changed = (before != after).any(-1)
    assert (changed == odd[:-1, :, 0, 0])[valid].all()
    assert ((changed & valid).any(0) & (~changed & valid).any(0)).any()


def check_gradients(algorithm, batch, textbook):
    parameters = list(algorithm.network.parameters())
    ours = torch.autograd.grad(algorithm.loss(batch).total, parameters)
    for one, wanted in zip(ours, torch.autograd.grad(textbook, parameters), strict=True):
        assert torch.allclose(one, wanted, atol=1e-5, rtol=1e-3)


def policy_and_value(algorithm, batch):
    outputs = batch.current(algorithm.network)
    policy = torch.distributions.Categorical(logits=outputs["logits"].where(batch.mask, -1e30))
    return policy.log_prob(batch.action.clamp(min=0)), policy.entropy(), outputs["value"]


def test_the_gradient_of_ppo_is_that_of_the_clipped_objective(transport):
    settings = WEIGHTS | {"algorithm.kwargs.clip": 0.1, "learner.batch_size": 90}
    settings |= {"agent.rollout_length": 30, "agent.network.output_scale": 1}
    flow = Flow(transport, rollout_plan(SPELL | settings))
    algorithm = flow.trainer.algorithm
    batch = flow.trainer.view(next(flow.trainer._minibatches(flow.rollouts())).tensors)
    flow.disturb()
    log_prob, entropy, value = (one[batch.valid] for one in policy_and_value(algorithm, batch))
    extras = {name: one[batch.valid] for name, one in batch.extras.items()}
    ratio, advantage = (log_prob - extras["log_prob"]).exp(), extras["advantage"]
    objective = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
    losses = 0.7 * (value - extras["target"]).square() - objective - 0.2 * entropy
    check_gradients(algorithm, batch, losses.mean())
    sides = (ratio > 1.1).int() - (ratio < 0.9).int()
    assert len(set(zip(sides.tolist(), (advantage > 0).tolist(), strict=True))) == 6
    assert [advantage.mean(), advantage.std(correction=0)] == pytest.approx([0, 1], abs=1e-4)


def test_the_gradient_of_impala_is_that_of_its_paper(transport):
    settings = IMPALA | WEIGHTS | {"agent.sequence_length": 10, "learner.batch_size": 30}
    flow = Flow(transport, rollout_plan(SPELL | settings | {"agent.network.output_scale": 1}))
    algorithm = flow.trainer.algorithm
    (minibatch,) = flow.trainer._minibatches(flow.rollouts())
    batch = flow.disturb().trainer.view(minibatch.tensors)
    log_prob, entropy, value = policy_and_value(algorithm, batch)
    ratio, valid = (log_prob - batch.extras["log_prob"]).exp().detach(), batch.valid
    rho, next_value = ratio.clamp(max=1), batch.next(algorithm.network)["value"]
    targets, advantages = torch.zeros(2, *valid.shape)
    for t in reversed(range(len(valid))):
        following = next_value[t]
        if t + 1 < len(valid):
            following = targets[t + 1].where(valid[t + 1], following)
        now, discount = value[t].detach(), GAMMA * (batch.discounts[t] > 0)
        error = batch.returns[t] + discount * next_value[t] - now
        targets[t] = now + rho[t] * (error + discount * TRACE * (following - next_value[t]))
        advantages[t] = rho[t] * (batch.returns[t] + discount * following - now)
    advantages -= advantages[valid].mean()
    algorithm.power.fill_(advantages[valid].square().mean())
    advantages /= advantages[valid].square().mean().sqrt()
    losses = 0.7 * (value - targets).square() - advantages * log_prob - 0.2 * entropy
    check_gradients(algorithm, batch, losses[valid].mean())
    assert ratio[valid].min() < 0.9 and ratio[valid].max() > 1.1 and not valid.all()


def trained(trainer, batches, learners=ALONE):
    drift = DriftCheck(trainer, learners)
    for arrays in batches:
        for _ in trainer.train(arrays, learners):
            drift.before_update()
    return trainer


def flat(trainer):
    return np.concatenate([one.ravel() for one in weights_of(trainer).values()])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_tapes_are_replayed_and_change_no_update(transport, algorithm):
    flow = Flow(transport, rollout_plan(SPELL | ALGORITHMS[algorithm]))
    batches = [flow.batch() for _ in range(4)]
    eager = trained(flow.trainer, batches)
    taped = trained(RolloutTrainer(reconfigured(flow.plan.agent, cuda_graphs=True)), batches)
    shapes = len(taped.graph._sightings)  # with memory, they follow the episodes' lengths
    assert shapes <= (2 if algorithm == "recurrent_ppo" else 1)
    assert eager.graph is None and taped.graph.replays == taped.updates - 3 * shapes > 4
    assert np.allclose(flat(taped), flat(eager), atol=1e-5)
    assert taped.metrics.means() == pytest.approx(eager.metrics.means(), abs=1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_parts_of_two_learners_add_up_to_the_update_of_one(transport, algorithm):
    settings = {"learner.count": 2, "learner.adam_eps": 0.1, "learner.lr": 0.03}
    flow = Flow(transport, rollout_plan(TEAM | ALGORITHMS[algorithm] | settings))
    agent, batches = flow.plan.agent, [flow.batch() for _ in range(2)]
    given, barrier = [None, None], threading.Barrier(2, timeout=30)
    groups = [ThreadGroup(rank, given, barrier) for rank in range(2)]
    trainers = [RolloutTrainer(agent) for _ in range(3)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(trained, trainers, [batches] * 2, groups)
    alone = trained(trainers[2], batches)
    assert (flat(first) == flat(second)).all()
    assert np.allclose(flat(first), flat(alone), atol=1e-4)
    pairs = (one.algorithm.network.parameters() for one in (alone, flow.trainer))
    assert max((one - start).abs().max() for one, start in zip(*pairs, strict=True)) > 0.01
