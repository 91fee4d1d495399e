"""The examples sac and hindsight, against known answers."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.rig import LISTING, Rig, plan_of, weights_of
from torch import distributions

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, train
from qtroupe.learner.trainer import Trainer
from qtroupe.tools.check import check

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def played(transport, name, settings):
    """The learner's algorithm, and a batch of all that its actor did in 400 steps."""
    listing = {key.replace("__", "."): value for key, value in LISTING.items()}
    plan = plan_of(load_config(EXAMPLES / f"{name}.yaml", listing | settings))
    trainer = Trainer(plan.agent)
    rig = Rig(plan, transport, arrays=weights_of(trainer))
    rig.act(rig.actor(PolicyRunner), 400)
    assert len(rig.replay.table), "the actor has shipped nothing yet"
    return trainer.algorithm, trainer.view(trainer.stage(rig.everything()).delivery.tensors)


def squashed(outputs):
    normal = distributions.Normal(outputs["mean"], outputs["log_std"].exp())
    tanh = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    return distributions.Independent(tanh, 1)


def test_sacs_log_probabilities_are_those_of_a_squashed_gaussian():
    from sac import sample

    torch.manual_seed(0)
    mean, log_std = torch.rand(2, 200, 3, dtype=torch.float64) * 2 - 1.5
    outputs = {"mean": mean, "log_std": log_std}
    action, log_prob = sample(outputs)
    assert torch.allclose(log_prob, squashed(outputs).log_prob(action))
    action, log_prob = sample({"mean": torch.tensor([50.0, -50]), "log_std": torch.zeros(2)})
    assert action.tolist() == [1, -1] and log_prob.isfinite()


class Ledge(gym.Env):
    """Shows its step and whether it fell. A push to the right terminates, and step 3 truncates."""

    observation_space, action_space = gym.spaces.Box(0, 3, (2,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps, fell = self.steps + 1, bool(action[0] > 0.5)
        return np.float32([self.steps, fell]), float(self.steps), fell, self.steps == 3, {}


def test_sacs_soft_targets_bootstrap_after_truncation_and_not_after_termination(transport):
    sac, batch = played(transport, "sac", {"env.id": Ledge, "agent.gamma": 0.9})
    steps, fell = batch.next_rows["observation"].unbind(-1)
    assert fell.any() and ((steps == 3) & (fell == 0)).any()
    for parameter in sac.critics.parameters():  # so that only the target's give the answer
        torch.nn.init.zeros_(parameter)
    policy = squashed(sac.network(batch.next_rows)[0])
    torch.manual_seed(0)
    action = policy.rsample()
    first, second = sac.target(batch.next_rows, action)
    value = torch.minimum(first, second) - 0.2 * policy.log_prob(action)
    torch.manual_seed(0)
    assert torch.allclose(sac.soft_target(batch), steps + 0.9 * (1 - fell) * value, atol=1e-2)


@pytest.mark.parametrize("share", [0, 0.8, 1])
def test_relabelled_steps_are_those_that_the_environment_would_have_given(transport, share):
    from hindsight import GOAL, STATE, BitFlip, future_goals

    hindsight, batch = played(transport, "hindsight", {"env.kwargs.bits": 5, "actors.envs": 4})
    torch.manual_seed(0)
    goals = future_goals(batch, share)
    relabelled, env, changed, ahead = hindsight.relabel(batch, goals), BitFlip(5), [], set()
    assert not batch.valid.all()
    for step in map(tuple, batch.valid.nonzero().tolist()):
        time, episode, _ = step
        env.reset()
        env.state, env.goal = batch.rows[STATE][step].numpy().copy(), goals[step].numpy()
        _, reward, terminated, _, _ = env.step(int(batch.action[step]))
        assert relabelled.returns[step] == reward
        assert relabelled.discounts[step] == pytest.approx(0 if terminated else 0.9)
        changed.append(not goals[step].equal(batch.rows[GOAL][step]))
        if changed[-1]:
            future = batch.next_rows[STATE][time:, episode][batch.valid[time:, episode]]
            ahead.add(future.tolist().index(goals[step].tolist()))
    assert np.mean(changed) == pytest.approx(share, abs=0.1)
    assert ahead == (set(range(5)) if share else set())


def test_hindsight_refuses_n_step_returns():
    with pytest.raises(ConfigError, match=r"agent\.n_step"):
        check(EXAMPLES / "hindsight.yaml", "agent.n_step=3")


@pytest.mark.long
@pytest.mark.parametrize("name", ["sac", "hindsight"])
def test_check_finds_no_mistake(name):
    assert check(EXAMPLES / f"{name}.yaml", {})["warnings"] == []


def learn(name, folder, *settings):
    return train(EXAMPLES / f"{name}.yaml", settings, run_dir=folder, inline=True, quiet=True)


@pytest.mark.long
@pytest.mark.timeout(300)
def test_sac_solves_pendulum(tmp_path):
    summary = learn("sac", tmp_path, "stop.env_steps=20000")
    assert summary.stop_reason == "eval_return" and summary.eval_return > -200


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("share", "success"), [(0.8, 1), (0, 0)])
def test_16_bits_are_learned_only_with_hindsight(tmp_path, share, success):
    settings = "stop.env_steps=40000", f"algorithm.kwargs.share={share}"
    assert learn("hindsight", tmp_path, *settings).eval_metric == pytest.approx(success, abs=0.1)
