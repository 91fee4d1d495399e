"""Factories, wrappers, fields, encoders and learning rules of the user's own."""

import dataclasses
import json
import re
import subprocess  # noqa: F401  (for a policy file to reach through this module)
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from known_envs import Forever
from support.frozen import Frozen
from support.rig import plan_for
from torch import nn

from qtroupe.agents import R2D2, ApeX, load_policy
from qtroupe.agents.policy.file import write_policy
from qtroupe.configs.import_paths import ImportPath
from qtroupe.configs.loading import dump_config, load_config, parse_config
from qtroupe.core.experience import Version, Weights
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import ConfigError, resume, train
from qtroupe.tools.check import check

BRIEF = {"actors.envs": 4, "replay.warmup": 50, "learner.batch_size": 16, "stop.env_steps": 200}
BRIEF |= {"evaluation.episodes": 2, "env.max_episode_steps": 9}


def add(env, amount=1):
    return gym.wrappers.TransformReward(env, lambda reward: reward + amount)


def double(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def forgets_to_return(env):
    pass


def with_fields(env):
    parts = {"x": env.observation_space, "odd": gym.spaces.Sequence(gym.spaces.Discrete(2))}
    space = gym.spaces.Dict(parts | {"action_mask": gym.spaces.MultiBinary(2)})
    return gym.wrappers.TransformObservation(
        env, lambda x: {"x": x, "odd": (), "action_mask": np.int8([0, 1])}, space
    )


class Normed(nn.Module):
    """With all that could go wrong: a lazy layer, running statistics, and idle parameters."""

    def __init__(self, example, width=5):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout())
        self.frozen, self.unused = nn.Parameter(torch.ones(1), False), nn.Parameter(torch.ones(1))

    def forward(self, observation):
        return self.layers(observation) * self.frozen


class Taxi(Forever):
    """Gymnasium has one of this name."""


def needs(size):
    return Forever()


class Detached(ApeX):
    def td_loss(self, q, target):
        return (q - target).detach()


class Unbatched(nn.Identity):
    def forward(self, observation):
        return observation.flatten()


class Pessimist(ApeX):
    class Options(ApeX.Options):
        scale: float = 1

    def make_head(self, features):
        return nn.Linear(features, self.choices.count)

    def bootstrap_value(self, next_q, next_target_q, mask):
        return next_target_q.masked_fill(~mask, torch.inf).amin(-1)

    def td_loss(self, q, target):
        return self.options.scale * (q - target).abs()


class RecurrentPessimist(Pessimist, R2D2):
    pass


@dataclasses.dataclass
class Keeps:
    sizes: list


class Averages(ApeX):
    def td_loss(self, q, target):
        return (q - target).square().mean()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_wrappers_apply_in_order_and_fields_keep_the_mask(workers):
    wrappers = [{"id": add, "kwargs": {"amount": 2}}, double, "test_own_parts:with_fields"]
    config = load_config({"env": {"id": Forever, "wrappers": wrappers, "fields": ["x"]}})
    assert parse_config(dump_config(config)) == config
    spec = probe_env(config.env, 0)
    assert [leaf.path for leaf in spec.leaves] == [("action_mask",), ("x",)]
    envs = open_envs(config.env, spec, 1, workers=workers)
    step = envs.step(envs.reset(0).envs, np.ones((1, 1), np.int64))
    envs.close()
    assert step.reward.tolist() == [[6]] and step.observation["action_mask"].tolist() == [[[0, 1]]]


def test_a_factory_comes_before_a_registered_environment_of_its_name():
    assert probe_env(load_config({"env.id": Taxi}).env, 0).actions == 2


def test_each_use_of_a_part_gets_its_own_copy_of_the_arguments():
    part = load_config(
        {"env.id": "X", "agent.network.head": Keeps}, "agent.network.head.kwargs.sizes=[1]"
    ).agent.network.head
    part.bind("")().sizes.append(2)
    assert part.bind("")().sizes == [1]


@pytest.mark.parametrize("name", ["subprocess.run", "train"])
def test_what_an_allowed_module_has_only_imported_is_not_run(tmp_path, name):
    agent = plan_for("Forever").agent
    part = ImportPath(f"test_own_parts:{name}", {"args": ["touch", str(tmp_path / "ran")]})
    weights = Weights(Version("", 0), 0, {})
    config = agent.config.model_copy(update={"algorithm": part})
    write_policy(tmp_path / "policy", dataclasses.replace(agent, config=config), weights)
    with pytest.raises(ConfigError, match="would run"):
        load_policy(tmp_path / "policy", allow=["test_own_parts"])
    assert not (tmp_path / "ran").exists()


def test_wrappers_apply_where_there_is_a_native_vector():
    config = load_config({"env": {"id": "CartPole-v1", "wrappers": [double]}})
    envs = open_envs(config.env, probe_env(config.env, 0), 1)
    assert envs.step(envs.reset(0).envs, np.ones((1, 1), np.int64)).reward.tolist() == [[2]]
    assert envs.time_limit == 500


@pytest.mark.parametrize("algorithm", [Pessimist, RecurrentPessimist])
def test_a_variants_value_and_loss_make_the_update(transport, algorithm):
    own = {"id": algorithm, "kwargs": {"scale": 3}}
    frozen = Frozen(transport, algorithm=own, agent__burn_in=24)
    assert frozen.trainer.algorithm.network.head.out_features == 3
    q, goal, real = frozen.targets()
    for time, item, episode, t in frozen.trained_steps():
        total, end, discount = episode.n_step(t)
        legal = np.arange(3) != (episode.number + end) % 3
        worst = frozen.seen[tuple(episode.observation(end))][legal].min()
        assert goal[time, item, 0].item() == pytest.approx(total + discount * worst, abs=1e-4)
    frozen.trainer.update(frozen.batch)
    assert frozen.trainer.loss_sum == pytest.approx(3 * (q - goal).abs()[real].mean().item())


def test_a_state_without_legal_actions_is_worth_nothing_to_any_variant(transport):
    frozen = Frozen(transport, "Corridor", {}, algorithm=Pessimist)
    assert not frozen.batch.rows["action_mask"].any(-1).all()
    assert frozen.targets()[1].isfinite().all()


@pytest.mark.parametrize("algorithm", ["apex", pytest.param("r2d2", marks=pytest.mark.long)])
def test_an_encoder_trains_resumes_and_loads_only_when_allowed(tmp_path, monkeypatch, algorithm):
    tree = {"algorithm": algorithm, "env.id": "CartPole-v1", "agent.network.encoder": Normed}
    train(tree, BRIEF, run_dir=tmp_path, inline=True)
    assert resume(tmp_path, {"stop.env_steps": 400}, inline=True).env_steps >= 400
    policy, values = load_policy(tmp_path / "last.safetensors", allow="test_own_parts"), []
    for _ in range(2):
        policy.reset()
        values.append(policy.step([0, 0.1, 0, 0]).q_values.tolist())
    assert values[0] == values[1]  # with no dropout
    encoder = policy.runner.network.own_encoder.module
    assert encoder.layers[1].running_mean.any() and encoder.frozen == encoder.unused == 1

    monkeypatch.delitem(sys.modules, "test_own_parts")
    with pytest.raises(ValueError, match=re.escape("allow=['test_own_parts']).")):
        load_policy(tmp_path, allow=["test_own"])
    assert "test_own_parts" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env.id": "known_envs:Forevr"}, "no class or function Forevr. Did you mean Forever"),
        ({"env.id": lambda: Forever()}, "env.id: .* cannot be imported by name"),
        ({"env.kwargs.maker": Forever}, "should be text, a number or a list"),
        ({"env.wrappers": ["nowhere:Wrapper"]}, "env.wrappers: cannot import nowhere"),
        ({"env.wrappers": ["my/file.py"]}, "env.wrappers.0: should be my_module:name"),
        ({"env.wrappers": [{"id": add, "amount": 1}]}, "should be my_module:name"),
        (
            {"env.wrappers": [{"id": add, "kwargs": {"sum": 1}}]},
            "kwargs in env.wrappers do not suit",
        ),
        ({"env.wrappers": [forgets_to_return]}, "should return an environment"),
        ({"env.wrappers": [add], "env.id": "ALE/Pong-v5"}, "env.native=false"),
        ({"env.fields": ["x"]}, "is no Dict"),
        ({"env.fields": ["odds"], "env.wrappers": [with_fields]}, "Did you mean odd"),
        (
            {"agent.network.encoder": Unbatched},
            r"should give a tensor of shape \[2, 8\], not \[8\]",
        ),
        ({"agent.network.encoder": {"id": Normed, "kwargs": {"w": 1}}}, "could not be built"),
        ({"env.id": needs}, "env.kwargs do not suit .* missing 1 required"),
        ({"algorithm": Detached}, "gradient"),
        ({"algorithm": {"id": Pessimist, "kwargs": {"a": {1: 2}}}}, "only text as keys"),
        ({"algorithm": Forever}, "should be a subclass"),
        ({"algorithm": Averages}, "loss should give a tensor of shape"),
    ],
)
def test_a_mistake_in_a_part_is_named(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        check({"env.id": "CartPole-v1"}, settings)


def test_parts_of_a_script_work_inline_and_otherwise_say_so(commands):
    script = f"""
import gymnasium as gym
from qtroupe.launch import ConfigError, train

def make():
    return gym.make("CartPole-v1")

def tenfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 10 * reward)

config = {BRIEF} | {{"env.id": make, "env.wrappers": [tenfold], "actors.workers": 1}}
print(train(config, run_dir="run", inline=True, quiet=True).eval_return)
try:
    train(config)
except ConfigError as error:
    print(error)
"""
    score, error = commands.script(script).splitlines()
    assert 80 <= json.loads(score) <= 90 and "inline=True" in error
    result = commands.invoke("eval", "run")
    assert result.returncode == 2 and "defined in a script or notebook" in result.stderr
