"""The algorithms in examples/algorithms: against known answers, and through a whole run's life."""

import ast
import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import known_envs  # noqa: F401
import numpy as np
import onnxruntime
import pytest
import torch
from support.commands import until, wait_until_whole
from support.rig import LISTING, Rig, plan_for, weights_of

from qtroupe.agents import (
    Acted,
    Algorithm,
    ExplorationContext,
    Loss,
    Network,
    at_action,
    greedy,
    load_policy,
    mask_logits,
)
from qtroupe.agents.policy.export import export_onnx
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.launch import resume, train
from qtroupe.learner.trainer import Trainer
from qtroupe.tools.check import check

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
NAMES = ["qr_dqn", "boltzmann", "rnd"]
OWN_METRIC = {"qr_dqn": "quantile_spread", "rnd": "intrinsic_reward"}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(one, marks=pytest.mark.slow) for one in NAMES[1:])]
)
def test_it_imports_only_public_names_and_check_finds_no_mistake(name):
    tree = ast.parse((EXAMPLES / f"{name}.py").read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {one for one in modules if "qtroupe" in one} <= {"qtroupe.agents", "qtroupe.launch"}
    assert check(EXAMPLES / f"{name}.yaml", {})["warnings"] == []


@pytest.mark.timeout(500)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "rnd" else pytest.mark.long)
        for name in NAMES
    ],
)
def test_it_survives_a_killed_learner_resumes_and_exports_onnx(commands, name, capsys):
    shutil.copytree(EXAMPLES, commands.folder, dirs_exist_ok=True)
    run, spread = commands.run_dir, ["actors.inference=remote", "learner.count=2"]
    arguments = [f"{name}.yaml", *spread, "checkpoint.every=0.3", "stop=null", "--run-dir", "run"]
    process = commands.fork("train", *arguments, heavy=False)
    wait_until_whole(run, 6)
    until(lambda: len(list(run.glob("checkpoints/learner/checkpoint-*"))) == 2)
    pids = commands.pids()
    for role in ("coordinator", "replay", "actor"):
        assert "libtorch" not in Path(f"/proc/{pids[role, 0]}/maps").read_text(), role
    os.kill(pids["learner", 0], signal.SIGKILL)
    wait_until_whole(run, 6, without=[pids["learner", 0], pids["learner", 1]])
    assert "restored the checkpoint" in (run / "logs/learner-0.log").read_text()
    process.terminate()
    assert process.wait(60) == 130

    before = commands.read("summary.json")
    alone = {"actors.inference": "local", "learner.count": 1, "checkpoint.every": 60}
    summary = resume(run, alone | {"stop.env_steps": before["env_steps"] + 5000}, inline=True)
    assert summary.stop_reason == "env_steps" and summary.updates > before["updates"]
    assert "items, which hold" in capsys.readouterr().out  # replay was restored
    if name in OWN_METRIC:
        assert any(f"algorithm/{OWN_METRIC[name]}" in row for row in commands.metrics("progress"))

    policy = load_policy(run, name)
    export_onnx(policy.runner, run / "policy.onnx")
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    env, over = gym.make("CartPole-v1"), False
    observation, names = env.reset(seed=0)[0], [one.name for one in session.get_outputs()]
    while not over:
        decision = policy.step(observation)
        graph = dict(zip(names, session.run(None, {"observation": observation[None]}), strict=True))
        assert graph.pop("action") == [decision.action] and graph.keys() == decision.outputs.keys()
        for key, values in graph.items():
            assert values[0] == pytest.approx(decision.outputs[key], rel=1e-3, abs=1e-3)
        observation, _, *ends, _ = env.step(decision.action)
        over = any(ends)
    assert decision.q_values is not None


class Gamble(gym.Env):
    """One step. Action 0 pays 10 with probability 1/4, and else 2. Action 1 always pays 3."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 3.0 if action else (2.0, 10.0)[self.np_random.random() < 0.25], True, False, {}


BRIEF = {
    "env.id": Gamble,
    "agent.network.hidden": [16],
    "actors": {"envs": 64},
    "replay": {"ratio": 4, "alpha": 0},
    "learner": {"batch_size": 128, "lr": 3e-3, "lr_decay_updates": 600, "lr_final": 1e-5},
    "evaluation": {"episodes": 16, "every": 10**9},
    "stop.env_steps": 20_000,
}


def learn(folder, algorithm, **settings):
    train(BRIEF | {"algorithm": algorithm}, settings, run_dir=folder, inline=True, quiet=True)
    return load_policy(folder / "last.safetensors", allow=NAMES)


@pytest.mark.slow
def test_qr_dqn_learns_the_quantiles_of_a_reward_with_two_outcomes(tmp_path):
    algorithm = {"id": "qr_dqn:QRDQN", "kwargs": {"quantiles": 4, "kappa": 0}}
    decision = learn(tmp_path, algorithm, **{"actors.epsilon": 1}).step(0)
    # At the levels 1/8, 3/8, 5/8 and 7/8.
    wanted = [[2, 2, 2, 10], [3, 3, 3, 3]]
    assert decision.outputs["quantiles"] == pytest.approx(np.array(wanted), rel=0.05)
    assert decision.q_values == pytest.approx([4, 3], rel=0.05) and decision.action == 0


def test_a_key_that_only_qr_dqns_inherited_acting_reads_is_reported():
    warnings = check(EXAMPLES / "qr_dqn.yaml", "agent.value_rescaling=true")["warnings"]
    assert warnings == ["qr_dqn:QRDQN ignores agent.value_rescaling."]


def test_the_quantile_loss_on_literal_numbers():
    from qr_dqn import quantile_loss

    quantiles, samples = torch.tensor([0.0, 1.0]), torch.tensor([0.5, 3.0])
    # Level 1/4 has the errors 0.5 and 3, and level 3/4 has −0.5 and 2.
    absolute = (0.25 * 0.5 + 0.25 * 3) / 2 + (0.25 * 0.5 + 0.75 * 2) / 2
    huber = (0.25 * 0.125 + 0.25 * 2.5) / 2 + (0.25 * 0.125 + 0.75 * 1.5) / 2
    assert quantile_loss(quantiles, samples, 0).item() == pytest.approx(absolute)
    assert quantile_loss(quantiles, samples, 1).item() == pytest.approx(huber)


def test_boltzmann_draws_legal_actions_from_the_softmax_at_each_temperature():
    own = {"id": "boltzmann:Boltzmann", "kwargs": {"hottest": 2, "coldest": 0.5}}
    algorithm = PolicyRunner(plan_for("Spell", algorithm=own).agent).algorithm
    count, rng = 20_000, np.random.default_rng(0)
    q, mask = np.tile([9.0, 0, 1], (count, 1, 1)), np.tile([False, True, True], (count, 1, 1))
    for env, temperature in enumerate([2, 1, 0.5]):
        envs, first = np.full(count, env), np.zeros(count, bool)
        context = ExplorationContext({"action_mask": mask}, first, envs, 3, 0, rng)
        shares = np.bincount(algorithm.explore({"q": q}, context).action.ravel()) / count
        better = 1 / (1 + np.exp(-1 / temperature))
        assert shares == pytest.approx([0, 1 - better, better], abs=0.01) and shares[0] == 0


@pytest.mark.slow
def test_rnds_bonus_is_learned_and_enters_no_score(tmp_path):
    # With one observation, every error is the usual one. The predictor must not get it to 0.
    algorithm = {"id": "rnd:RND", "kwargs": {"bonus": 5, "predictor_lr": 1e-9}}
    policy = learn(tmp_path, algorithm, **{"actors.epsilon": 1, "agent.loss": "squared"})
    assert policy.step(0).q_values == pytest.approx([4 + 5, 3 + 5], rel=0.05)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    training = [row["train_return"] for row in rows if "train_return" in row]
    assert np.median(training) == pytest.approx(3.5, abs=0.2)
    assert 2 <= json.loads((tmp_path / "summary.json").read_text())["final_eval_return"] < 7
    bonuses = [row.get("algorithm/intrinsic_reward") for row in rows]
    assert [one for one in bonuses if one][-1] == pytest.approx(5, rel=0.01)


def test_rnds_predictor_learns_and_its_random_network_stays(transport):
    plan = plan_for("Spell", algorithm="rnd:RND", **LISTING)
    trainer = Trainer(plan.agent)
    rig = Rig(plan, transport, arrays=weights_of(trainer))
    rig.act(rig.actor(PolicyRunner), 600)
    batch, fixed = rig.everything(), [one.clone() for one in trainer.algorithm.random.parameters()]
    trainer.update(batch)
    first = trainer.metrics.means()["predictor_error"]
    for _ in range(40):
        trainer.update(batch)
    assert trainer.metrics.means()["predictor_error"] < first / 2
    assert all(map(torch.equal, fixed, trainer.algorithm.random.parameters()))


class Softmax(Algorithm):
    """A policy on sequences from a table, with stored log-probabilities and no priorities."""

    items = "sequences"

    def make_network(self):
        return Network(self.network_spec, lambda n: torch.nn.Linear(n, self.spec.actions))

    def explore(self, outputs, context):
        logits = mask_logits(outputs["output"], context.mask)
        log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        action = greedy(log_probs + context.rng.gumbel(size=logits.shape), context.mask)
        return Acted(action, {"log_prob": at_action(log_probs, action)})

    def decide(self, outputs, mask):
        return {"action": greedy(outputs["output"], mask)}

    def log_prob(self, batch):
        logits = mask_logits(batch.current(self.network)["output"], batch.mask)
        return at_action(logits.log_softmax(-1), batch.action)

    def loss(self, batch):
        return Loss(batch.mean(-batch.returns * self.log_prob(batch)))


@pytest.mark.parametrize("core", [None, "lstm"])
def test_stored_log_probabilities_are_the_learners_for_the_same_weights(transport, core):
    kwargs = {"episodes": [(3, True), (23, False)], "masked": True}
    own = {"agent__n_step": 1, "agent__network__core": core, "agent__burn_in": 2}
    plan = plan_for("Spell", kwargs, algorithm=Softmax, **LISTING | own)
    trainer = Trainer(plan.agent)
    torch.nn.init.normal_(trainer.algorithm.network.head.weight)
    rig = Rig(plan, transport, arrays=weights_of(trainer))
    rig.act(rig.actor(PolicyRunner), 1500)
    batch = trainer.view(trainer.stage(rig.everything()).delivery.tensors)
    stored = batch.extras["log_prob"][batch.valid]
    assert stored.std() > 0.1 and not batch.valid.all()
    assert torch.allclose(trainer.algorithm.log_prob(batch)[batch.valid], stored, atol=1e-4)
    assert trainer.update(rig.everything()) is None
