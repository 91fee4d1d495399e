"""The check that an exported graph plays as its policy does."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

from qtroupe.agents.policy.export import export_onnx, named_leaves
from qtroupe.agents.policy.policy import load_policy
from qtroupe.agents.policy.runner import PolicyRunner
from support.policies import save
from support.rig import SCALED, plan_for

SPELL = {"episodes": [(9, True), (14, False)], "masked": True, "start": 5}
RECURRENT = SCALED | {"algorithm": "r2d2"}


def exported(plan, path):
    torch.manual_seed(0)
    runner = PolicyRunner(plan.agent)
    for parameter in runner.network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    for statistic in runner.network.statistics():
        statistic.uniform_(0.01, 0.1)
    export_onnx(runner, path)
    return runner, onnxruntime.InferenceSession(path)


def check_onnx_episodes(tmp_path, env, kwargs, allow=(), **settings):
    plan = plan_for(env, kwargs, **settings)
    runner, session = exported(plan, tmp_path / "policy.onnx")
    save(tmp_path / "policy.safetensors", plan, runner.export())
    policy = load_policy(tmp_path / "policy.safetensors", allow=allow)
    env, spec = gym.make(f"{env}-v0", **kwargs), plan.spec
    wanted = {one.name for one in session.get_inputs()}
    observation, info = env.reset(seed=0)
    for _ in range(4):
        policy.reset()
        state = np.zeros((1, *(runner.state_shape or ())), np.float32)
        action, reward, ends = spec.action_start - 1, 0, ()
        stacks = {leaf: np.zeros((leaf.stack, *leaf.shape), leaf.dtype) for leaf in spec.leaves}
        while not any(ends):
            feed = {
                "state": state,
                "previous_action": np.int64([action]),
                "reward": np.float32([reward]),
            }
            feed["action_mask"] = np.array([info.get("action_mask")], bool)
            for name, leaf in named_leaves("observation", spec.leaves).items():
                stack = stacks[leaf]
                stack[:] = [*stack[1:], leaf.read(observation)]
                feed[name] = stack.reshape(1, *leaf.seen_shape)
            (action,), (values,), *after = session.run(None, {name: feed[name] for name in wanted})
            decision = policy.step(observation, reward, info.get("action_mask"))
            assert action == decision.action
            assert values == pytest.approx(decision.q_values, rel=1e-4, abs=1e-4)
            state = after[0] if after else state
            observation, reward, *ends, info = env.step(action)
        observation, info = env.reset()
