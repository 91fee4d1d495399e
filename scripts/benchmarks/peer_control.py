"""Stable-Baselines3's PPO, or its or SBX's SAC, on MuJoCo. Takes a job as JSON, and prints JSON.

All of its time goes into training. Its weights are copied now and then, and off the clock the best
copy is chosen on some fixed seeds, and scored on unseen ones.
"""

import copy
import importlib
import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ppo_settings import TUNED, make_ppo
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

JOB = json.loads(sys.argv[1])
COPIES, CHOOSING_EPISODES = 10, 5
SAC_BATCH = 256

Act = Callable[[np.ndarray], np.ndarray]


def make_model() -> Any:
    common = {"seed": JOB["seed"], "device": "cpu"}
    if JOB["model"] == "SB3 PPO":
        return make_ppo(PPO, JOB["env"], TUNED[JOB["env"]], **common)
    kind = importlib.import_module("sbx").SAC if JOB["model"] == "SBX SAC" else SAC
    # One update for each step of all environments, which is the cheapest way to a low ratio.
    env = make_vec_env(JOB["env"], SAC_BATCH // JOB["ratio"])
    return kind("MlpPolicy", env, learning_starts=10_000, batch_size=SAC_BATCH, **common)


def freeze(model: Any) -> Act:
    """A deterministic policy with the model's present weights."""
    policy = model.policy
    if JOB["model"] == "SBX SAC":
        state = policy.actor_state  # which is immutable

        def act(seen: np.ndarray) -> np.ndarray:
            policy.actor_state = state
            return policy.predict(seen, deterministic=True)[0]

        return act
    weights, scaler = copy.deepcopy(policy.state_dict()), model.get_vec_normalize_env()
    statistics = scaler and copy.deepcopy(scaler.obs_rms)
    loaded = object()

    def act(seen: np.ndarray) -> np.ndarray:
        if getattr(model, "loaded", None) is not loaded:
            policy.load_state_dict(weights)
            model.loaded = loaded
        if scaler:
            scaler.obs_rms = statistics
            seen = scaler.normalize_obs(seen)
        return policy.predict(seen, deterministic=True)[0]

    return act


def play(act: Act, episodes: int, seed: int) -> np.ndarray:
    envs = [gym.make(JOB["env"]) for _ in range(episodes)]
    seen = np.stack([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    returns, playing = np.zeros(episodes), list(range(episodes))
    while playing:
        actions = act(seen)
        for i in list(playing):
            seen[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            returns[i] += reward
            if terminated or truncated:
                playing.remove(i)
    return returns


class Copies(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.policies: list[Act] = []

    def _on_step(self) -> bool:
        elapsed = time.monotonic() - JOB["started"]  # one clock for all processes, on Linux
        if elapsed >= JOB["seconds"] * (len(self.policies) + 1) / COPIES:
            self.policies.append(freeze(self.model))
        return len(self.policies) < COPIES


def run() -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(JOB["threads"])
    model, copies = make_model(), Copies()
    model.learn(10**9, copies)
    if not JOB["episodes"]:
        return {"env_steps": model.num_timesteps}
    best = max(copies.policies, key=lambda act: play(act, CHOOSING_EPISODES, 10**6).mean())
    returns = play(best, JOB["episodes"], 1000 * JOB["seed"])
    return {"score": returns.mean(), "env_steps": model.num_timesteps}


if __name__ == "__main__":
    print(json.dumps(run()))
