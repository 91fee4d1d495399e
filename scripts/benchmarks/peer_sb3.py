"""Stable-Baselines3 or SBX under our evaluation rule. Takes a job as JSON, and prints JSON.

It is evaluated now and then on fixed seeds, and stops at its goal once fresh episodes confirm that.
The best weights are then scored on unseen episodes, off the clock. A job with `steps` only trains
for that many, and records its episodes in the folder `log`.
"""

import copy
import importlib
import json
import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from episode_log import EpisodeLog
from ppo_settings import MATCHED, QUICK, TUNED, make_ppo
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

JOB = json.loads(sys.argv[1])
EPISODES, CONFIRMATION_EPISODES = JOB.get("episodes", (32, 100))
UNSEEN_EPISODES = CONFIRMATION_EPISODES
MAX_STEPS = 10_000  # where there is no time limit
EVALUATION_SHARE = 0.1  # of its time, besides confirmations
LEAST_INTERVAL = 1.0  # seconds between evaluations


class Masked(gym.Wrapper):
    """Offers the mask in `info`, which we use too, as MaskablePPO wants it."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, self._info = self.env.reset(**options)
        return observation, self._info

    def step(self, action: int) -> tuple[Any, ...]:
        *rest, self._info = self.env.step(action)
        return *rest, self._info

    def action_masks(self) -> np.ndarray:
        return self._info["action_mask"].astype(bool)


def make_env() -> gym.Env:
    if JOB["env"].startswith("MinAtar/"):
        env = importlib.import_module("minatar.gym").BaseEnv(JOB["env"][8:-3].lower())
        box = gym.spaces.Box(0, 1, (math.prod(env.observation_space.shape),), np.float32)
        env = gym.wrappers.TimeLimit(env, MAX_STEPS)
        return gym.wrappers.TransformObservation(env, lambda grid: grid.ravel().astype("f"), box)
    family = JOB["env"].partition("-")[0].lower()
    env = gym.make(f"{family}:{JOB['env']}" if family in ("popgym", "minigrid") else JOB["env"])
    if family == "minigrid":  # SB3 takes no text, and its CNN no 7×7 image
        env = gym.wrappers.FilterObservation(env, ["image", "direction"])
        env = gym.wrappers.FlattenObservation(env)
        box = gym.spaces.Box(0, 255, env.observation_space.shape, np.float32)
        env = gym.wrappers.TransformObservation(env, np.float32, box)
    env = EpisodeLog(env, JOB["log"]) if "log" in JOB else env
    return Masked(env) if JOB["model"] == "MaskablePPO" else env


def make_model() -> BaseAlgorithm:
    # It seeds its copies consecutively, so neighbouring seeds would share most of their episodes.
    common = {"seed": 10**7 + 1000 * JOB["seed"], "device": "cpu"}
    library = "sbx" if JOB["model"].startswith("SBX") else "stable_baselines3"
    if JOB["model"].removeprefix("SBX ").startswith("PPO, "):
        choices = {"tuned": TUNED.get(JOB["env"]), "quick": QUICK, "matched": MATCHED}
        settings = choices[JOB["model"].split()[-1]]
        return make_ppo(importlib.import_module(library).PPO, make_env, settings, **common)
    dqn = importlib.import_module(library).DQN
    if "DQN, ratio" in JOB["model"]:  # like our presets: many environments, and n-step returns
        return dqn(
            "MlpPolicy",
            make_vec_env(make_env, 16),
            learning_rate=1e-3,
            buffer_size=200_000,
            learning_starts=2000,
            batch_size=128,
            n_steps=5,
            target_update_interval=2000,
            train_freq=8,
            gradient_steps=int(JOB["model"].split()[-1]),
            exploration_fraction=0.0002,
            exploration_final_eps=0.1,
            policy_kwargs={"net_arch": [128, 128]},
            **common,
        )
    if JOB["model"].endswith("DQN, RL Zoo"):  # its CartPole settings, which explore for 8,000 steps
        return dqn(
            "MlpPolicy",
            make_env(),
            learning_rate=2.3e-3,
            buffer_size=100_000,
            learning_starts=1000,
            batch_size=64,
            target_update_interval=10,
            train_freq=256,
            gradient_steps=128,
            exploration_fraction=0.00008,
            exploration_final_eps=0.04,
            policy_kwargs={"net_arch": [256, 256]},
            **common,
        )
    if JOB["model"].startswith("RecurrentPPO, γ"):
        return RecurrentPPO(
            "MlpLstmPolicy",
            make_vec_env(make_env, 16),
            learning_rate=1e-3,
            n_steps=64,
            batch_size=256,
            n_epochs=4,
            gamma=float(JOB["model"].split()[-1]),
            policy_kwargs={"lstm_hidden_size": 64},
            **common,
        )
    kind = {one.__name__: one for one in (DQN, PPO, MaskablePPO, RecurrentPPO)}[JOB["model"]]
    model = kind("MlpLstmPolicy" if kind is RecurrentPPO else "MlpPolicy", make_env(), **common)
    begun = elapsed()

    def follow_the_clock(*_: int) -> None:
        """DQN's exploration falls over a share of the run, whose length is given in seconds."""
        model._current_progress_remaining = 1 - (elapsed() - begun) / (JOB["seconds"] - begun)

    model._update_current_progress_remaining = follow_the_clock
    return model


def elapsed() -> float:
    return time.monotonic() - JOB["started"]  # one clock for all processes, on Linux


def play(model: BaseAlgorithm, episodes: int, seed: int, max_steps: int) -> np.ndarray:
    envs = [make_env() for _ in range(episodes)]
    seen = np.stack([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    returns, playing, state = np.zeros(episodes), list(range(episodes)), None
    rng, scaler = np.random.default_rng(seed), model.get_vec_normalize_env()
    for _ in range(max_steps):
        masked = isinstance(model, MaskablePPO)
        masks = {"action_masks": np.stack([env.action_masks() for env in envs])} if masked else {}
        inputs = scaler.normalize_obs(seen) if scaler else seen
        actions, state = model.predict(inputs, state, np.zeros(episodes), True, **masks)
        if JOB.get("epsilon"):
            by_chance = rng.integers(envs[0].action_space.n, size=episodes)
            actions = np.where(rng.random(episodes) < JOB["epsilon"], by_chance, actions)
        for i in list(playing):
            seen[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            returns[i] += reward
            if terminated or truncated:
                playing.remove(i)
        if not playing:
            break
    return returns


def weights_of(model: Any) -> Callable[[], object]:
    """A function that gives the model its present weights and input statistics back."""
    policy, scaler = model.policy, model.get_vec_normalize_env()
    statistics = scaler and copy.deepcopy(scaler.obs_rms)
    # SBX's, which never change.
    states = {
        key: one for key in ("qf_state", "actor_state") if (one := getattr(policy, key, None))
    }
    weights = None if states else copy.deepcopy(policy.state_dict())

    def restore() -> None:
        if scaler:
            scaler.obs_rms = statistics
        if weights:
            policy.load_state_dict(weights)
        for key, state in states.items():
            setattr(policy, key, state)

    return restore


class Evaluations(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.best, self.weights = -math.inf, None
        self.seconds, self.reached = 0.0, False
        self._due, self._fresh_seed = 0.0, 2 * 10**6

    def _on_step(self) -> bool:
        if elapsed() >= JOB["seconds"]:
            return False
        if elapsed() >= self._due and self.model._n_updates:
            self.evaluate()
        return not self.reached

    def evaluate(self) -> None:
        start, goal = elapsed(), JOB["goal"]
        # Cut short, so that an episode without end does not eat its time.
        score = play(self.model, EPISODES, 10**6, MAX_STEPS // 10).mean()
        rest = max(LEAST_INTERVAL, (elapsed() - start) * (1 / EVALUATION_SHARE - 1))
        if goal is not None and score >= goal:
            self._fresh_seed += CONFIRMATION_EPISODES
            score = play(self.model, CONFIRMATION_EPISODES, self._fresh_seed, MAX_STEPS).mean()
            self.reached = bool(score >= goal)
        if score >= self.best or self.reached:
            self.best, self.weights = score, weights_of(self.model)
        self.seconds += elapsed() - start
        self._due = elapsed() + rest


def run() -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(JOB["threads"])
    model, evaluations = make_model(), Evaluations()
    if "steps" in JOB:
        return {"env_steps": model.learn(JOB["steps"]).num_timesteps}
    model.learn(10**8, evaluations)
    result = {"seconds": round(elapsed(), 1), "evaluating_seconds": round(evaluations.seconds, 1)}
    if JOB["scored"]:
        if not evaluations.reached:
            evaluations.evaluate()
        evaluations.weights()
        returns = play(model, UNSEEN_EPISODES, 1000 * JOB["seed"], MAX_STEPS)
        result |= {
            "score": returns.mean(),
            "standard_error": returns.std(ddof=1) / len(returns) ** 0.5,
        }
    return result | {"env_steps": model.num_timesteps, "reached": evaluations.reached}


if __name__ == "__main__":
    print(json.dumps(run()))
