"""The check that an exported graph plays as its policy does."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

from qtroupe.agents.policy.export import export_onnx, named_leaves
from qtroupe.agents.policy.policy import load_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.trees import at_rows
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


def play_onnx(policy, folder, env, steps):
    """Exports the policy, and lets its graph play a `Checking` from seed 0."""
    export_onnx(policy.runner, folder / "policy.onnx")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    spec, (observation, info) = policy.runner.agent.env, env.reset(seed=0)
    space = spec.action_space
    previous = named_leaves("previous_action", space.leaves)
    feed = {name: leaf.none((1,)) for name, leaf in previous.items()}
    feed |= {"reward": np.float32([0])}
    feed |= {"state": np.zeros((1, *(policy.runner.state_shape or ())), np.float32)}
    for _ in range(steps):
        feed["observation.spell"] = observation["spell"][None]
        feed["action_mask"] = spec.read_mask(info.get("action_mask"))[None]
        values = session.run(None, {one.name: feed[one.name] for one in session.get_inputs()})
        outputs = dict(zip((one.name for one in session.get_outputs()), values, strict=True))
        own = {leaf: outputs[name] for name, leaf in named_leaves("action", space.leaves).items()}
        action = at_rows(space.build_for_env(own.get), (0, ...))
        observation, reward, *_, info = env.step(action)
        feed |= {name: own[leaf].astype(feed[name].dtype) for name, leaf in previous.items()}
        feed |= {"reward": np.float32([reward]), "state": outputs.get("next_state")}
