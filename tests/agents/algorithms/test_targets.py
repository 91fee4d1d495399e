"""λ-returns and advantage learning, on literal numbers and against plain loops."""

import numpy as np
import pytest
import torch
from known_envs import spell_mask
from support.frozen import Frozen
from support.played import Played
from support.reference import h, h_inverse

from qtroupe.agents import lambda_returns
from qtroupe.agents.algorithms import td


def test_a_lambda_return_by_hand():
    # Rewards 1, 2 and 4 at γ 0.5, and next values of 10, 20 and 40.
    values = torch.tensor([10.0, 20, 40]).view(3, 1, 1)
    discounts, valid = torch.full((3, 1, 1), 0.5), torch.ones(3, 1, 1, dtype=torch.bool)
    targets = torch.tensor([1.0, 2, 4]).view(3, 1, 1) + discounts * values

    def returns(trace):
        return lambda_returns(targets, values, discounts, valid, trace, 1).flatten().tolist()

    assert returns(0) == [6, 12, 24]
    assert returns(1) == [1 + 2 / 2 + 4 / 4 + 40 / 8, 14, 24]
    assert returns(0.5) == [1 + (10 + 13) / 4, 2 + (20 + 24) / 4, 24]
    valid[2] = False
    assert returns(1)[:2] == [7, 12]


@pytest.mark.parametrize("n", [1, 2, 4])
@pytest.mark.parametrize("rescaling", [False, True])
def test_the_learners_traced_targets_equal_a_loop_over_the_episode(transport, n, rescaling):
    settings = {"agent__sequence_length": 7, "agent__stride": 4, "agent__n_step": n}
    frozen = Frozen(
        transport, algorithm="r2d2", agent__trace=0.7, agent__value_rescaling=rescaling, **settings
    )
    _, targets, _ = frozen.targets()
    gamma, (there, back) = (
        frozen.config.agent.gamma,
        (h, h_inverse) if rescaling else (float, float),
    )

    def traced(episode, t, end):
        later = min(t + n, episode.length)
        total = sum(gamma ** (k - t) * episode.reward(k) for k in range(t, later))
        if later == episode.length and episode.terminates:
            return total
        value = back(
            frozen.seen[tuple(episode.observation(later))][spell_mask(episode.number, later)].max()
        )
        if later < min(end, episode.length):
            value = 0.3 * value + 0.7 * traced(episode, later, end)
        return total + gamma ** (later - t) * value

    for time, item, episode, t in frozen.trained_steps():
        wanted = there(traced(episode, t, t - time + 7))
        assert targets[time, item, 0].item() == pytest.approx(wanted, rel=1e-4, abs=1e-4)


def test_a_vdn_team_traces_its_one_target():
    plain, traced = (
        Played("SpellInTurn", "r2d2", "vdn", **{"agent.n_step": 1, "agent.trace": trace})
        for trace in (0, 1)
    )
    (_, one_step, _), (_, targets, _) = plain.targets(), traced.targets()
    steps = {(time, item): step for time, item, step in traced.trained_steps()}
    assert steps == {(time, item): step for time, item, step in plain.trained_steps()}
    for (time, item), step in steps.items():
        wanted = one_step[time, item, 0]
        if (time + 1, item) in steps:
            wanted = traced.reward(*step, 0) + 0.9 * targets[time + 1, item, 0]
        assert targets[time, item, 0] == pytest.approx(wanted, abs=1e-4)


def test_the_advantage_is_over_legal_actions():
    q, action = np.array([[1.0, 9, 4]] * 3), np.array([0, 2, 0])
    mask = np.array([[1, 0, 1], [1, 0, 1], [0, 0, 0]], bool)
    assert td.advantage(q, action, mask).tolist() == [-3, 0, 0]
    assert td.advantage(q, action, None).tolist() == [-8, -5, -8]


@pytest.mark.parametrize(("algorithm", "limit"), [("apex", None), ("r2d2", None), ("apex", 1e-3)])
def test_advantage_learning_lowers_targets_by_the_gap_in_learner_and_actor(
    transport, algorithm, limit
):
    with type(transport)() as own:
        _, plain, _ = Frozen(own, algorithm=algorithm).targets()
    frozen = Frozen(
        transport, algorithm=algorithm, agent__action_gap=0.6, agent__action_gap_limit=limit
    )
    _, targets, _ = frozen.targets()
    for time, item, episode, t in frozen.trained_steps():
        q = frozen.seen[tuple(episode.observation(t))]
        gap = q[episode.actions[t]] - q[spell_mask(episode.number, t)].max()
        gap = max(gap, -limit) if limit else gap
        assert (targets - plain)[time, item, 0].item() == pytest.approx(0.6 * gap, abs=1e-5)
    assert (targets - plain).min() < -5e-4
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)
