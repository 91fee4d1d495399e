"""Stable-Baselines3 on a task of `scripts/bench defaults`. Takes a job as JSON, and prints JSON.

It is set up as a practised user would for a task of that kind. All of its CPU time, counted from
the process's start, goes into training on one thread. The final weights are scored off the clock.
"""

import functools
import json
import math
import sys
import time
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from defaults_tasks import TASKS, Act, make_env, score
from gymnasium import spaces, wrappers
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

JOB = json.loads(sys.argv[1])
TASK, ON_POLICY = TASKS[JOB["task"]], JOB["model"] == "ppo"
COMMON = {"seed": 2**29 + 1000 * JOB["seed"], "device": "cpu"}  # far from the seeds that score


class MinAtarNetwork(BaseFeaturesExtractor):
    """The convolution of MinAtar's paper."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space, 1024)
        self.conv = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, grids: torch.Tensor) -> torch.Tensor:
        return self.conv(grids.permute(0, 3, 1, 2)).relu().flatten(1)


class Deadline(BaseCallback):
    def _on_step(self) -> bool:
        return time.process_time() < JOB["seconds"]


def wrapped(scoring: bool = False) -> gym.Env:
    if TASK.family == "atari":
        game = make_env(TASK, scoring, frameskip=1)
        game = AtariWrapper(game, terminal_on_life_loss=not scoring, clip_reward=not scoring)
        return wrappers.ReshapeObservation(wrappers.FrameStackObservation(game, 4), (4, 84, 84))
    env = make_env(TASK, scoring)
    if TASK.env.startswith("MiniGrid"):  # SB3 takes no text, and its CNN no 7×7 image
        env = wrappers.FilterObservation(env, ["image", "direction"])
    if TASK.family == "memory" and not ON_POLICY:  # DQN and SAC have no recurrent form
        env = wrappers.FrameStackObservation(wrappers.FlattenObservation(env), 4)
    if TASK.family != "minatar" or ON_POLICY:
        env = wrappers.FlattenObservation(env)
    kind = np.result_type(env.observation_space.dtype, np.float32)  # a timestamp keeps its digits
    floats = spaces.Box(-np.inf, np.inf, env.observation_space.shape, kind)
    env = wrappers.TransformObservation(env, lambda one: one.astype(kind), floats)
    if isinstance(env.action_space, spaces.Box):
        return wrappers.RescaleAction(env, -1, 1)
    return env if ON_POLICY else with_dqn_actions(env)


def with_dqn_actions(env: gym.Env) -> gym.Env:
    """DQN has only one discrete action, and no masks. An illegal action becomes a legal one."""
    if isinstance(env.action_space, spaces.MultiDiscrete):
        sizes = env.action_space.nvec
        joint = spaces.Discrete(math.prod(sizes))
        return wrappers.TransformAction(env, lambda one: np.unravel_index(one, sizes), joint)
    if masks := getattr(env.unwrapped, "action_masks", None):
        return wrappers.TransformAction(
            env, lambda one: one if masks()[one] else masks().argmax(), None
        )
    return env


def copies(count: int, normalised: bool = False) -> VecEnv:
    envs = DummyVecEnv([wrapped] * count)
    return VecNormalize(envs) if normalised else envs


def make_ppo(env: gym.Env) -> BaseAlgorithm:
    if TASK.family == "atari":  # RL Zoo's settings
        zoo = {"n_epochs": 4, "clip_range": 0.1, "ent_coef": 0.01}
        return PPO("CnnPolicy", copies(8), 2.5e-4, 128, 256, **zoo, **COMMON)
    envs = copies(16, normalised=True)
    if TASK.family == "memory":
        network = {"lstm_hidden_size": 64}
        return RecurrentPPO(
            "MlpLstmPolicy", envs, 1e-3, 64, 256, 4, policy_kwargs=network, **COMMON
        )
    kind = MaskablePPO if hasattr(env.unwrapped, "action_masks") else PPO
    return kind("MlpPolicy", envs, 1e-3, 256, 256, 5, **COMMON)


def make_off_policy(env: gym.Env) -> BaseAlgorithm:
    """With one update for a step of several environments, which gets further in a short time."""
    natural_units = TASK.family == "applied"
    if isinstance(env.action_space, spaces.Box):
        envs, entropy = copies(8, natural_units), "auto_0.1"
        return SAC("MlpPolicy", envs, 1e-3, learning_starts=5000, ent_coef=entropy, **COMMON)
    settings = {"learning_starts": 2000, "train_freq": 1, "n_steps": 3} | COMMON
    settings |= {"exploration_fraction": 0.2, "target_update_interval": 2000}
    if TASK.family == "atari":
        return DQN("CnnPolicy", copies(4), 1e-4, 50_000, batch_size=32, **settings)
    network: dict[str, Any] = {"net_arch": [128, 128]}
    if TASK.family == "minatar":
        network = {"net_arch": [128], "features_extractor_class": MinAtarNetwork}
    envs = copies(16, natural_units)
    return DQN("MlpPolicy", envs, 1e-3, 200_000, batch_size=128, policy_kwargs=network, **settings)


def greedy(model: Any, env: gym.Env) -> Act:
    scaler, state = model.get_vec_normalize_env(), None

    def act(observation: np.ndarray) -> np.ndarray:
        nonlocal state
        masked = isinstance(model, MaskablePPO)
        masks = {"action_masks": env.unwrapped.action_masks()} if masked else {}
        seen = scaler.normalize_obs(observation) if scaler else observation
        action, state = model.predict(seen, state, deterministic=True, **masks)
        return action[()]

    return act


def run() -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    env = wrapped(scoring=True)
    model, begun = (make_ppo if ON_POLICY else make_off_policy)(env), time.process_time()

    def follow_the_clock(*_: int) -> None:
        """DQN's exploration falls over a share of the run, whose length is given in seconds."""
        spent = (time.process_time() - begun) / (JOB["seconds"] - begun)
        model._current_progress_remaining = 1 - spent

    model._update_current_progress_remaining = follow_the_clock
    model.learn(10**9, Deadline())
    result = {"env_steps": model.num_timesteps, "seconds": round(time.process_time(), 1)}
    return result | {"final": score(TASK, env, functools.partial(greedy, model, env))}


if __name__ == "__main__":
    print(json.dumps(run()))
