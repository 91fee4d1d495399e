"""Untrained policies for markets, and how an actor plays them."""

import contextlib

import numpy as np
import torch
from market import STEPS, Market

from qtroupe.agents.policy.acting import ActorState
from qtroupe.agents.policy.policy import Policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import open_envs, probe_env
from support.rig import plan_of

SMALL = {"hidden": [16], "item_hidden": [16, 16]}
MEMORY = {"lstm": 8, "core": "lstm"}


def market_config(algorithm="apex", **kwargs):
    offers = {"pick": True, "further_actions": kwargs.get("further", 0)}
    offers |= {"present": "there"} if kwargs.get("form") == "flagged" else {}
    env = {"id": "market:Market", "kwargs": kwargs, "sets": {"offers": offers}}
    network = SMALL | (MEMORY if algorithm in ("r2d2", "recurrent_ppo") else {})
    return {"env": env, "algorithm": algorithm, "agent.network": network}


def market_policy(algorithm="apex", **kwargs):
    """With weights so large that every input and the memory count."""
    plan = plan_of(load_config(market_config(algorithm, **kwargs)))
    torch.manual_seed(0)
    runner = PolicyRunner(plan.agent)
    for parameter in runner.network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return Policy(runner), plan


def as_an_actor(policy, seed, **kwargs):
    """Each step's action, and its outputs for the legal actions, by their index."""
    config, runner = load_config(market_config(**kwargs)).env, policy.runner
    spec, steps = probe_env(config, 0), []
    state = ActorState(spec, runner.state_shape, runner.agent.input_reward_clip, 1)
    with contextlib.closing(open_envs(config, spec, 1)) as envs:
        step = envs.reset(seed)
        for _ in range(STEPS):
            inputs = state.observe(step.envs, step.first, step.observation, step.input_reward)
            state.advance(step.envs, answer := runner.step(inputs))
            legal, action = inputs.rows["action_mask"], inputs.for_env(answer.action)
            values = zip(inputs.picks[legal].tolist(), per_action(answer.shown)[legal], strict=True)
            steps.append((action.item(), dict(values)))
            step = envs.step(step.envs, action)
    return steps


def per_action(outputs):
    return outputs.get("q_values", outputs.get("probabilities"))


def play(policy, seed, **kwargs):
    """Yields each step's environment, observation, reward, mask and decision."""
    env, reward = Market(**kwargs), 0.0
    observation, info = env.reset(seed=seed)
    policy.reset()
    for _ in range(STEPS):
        mask = info.get("action_mask")
        if env.further and not env.mask and env.form not in ("table", "flagged"):
            mask = np.ones(env.action_space.n)
        yield env, observation, reward, mask, (decision := policy.step(observation, reward, mask))
        observation, reward, *_, info = env.step(decision.action)
