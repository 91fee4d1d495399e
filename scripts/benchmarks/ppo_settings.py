"""The settings with which the PPO of Stable-Baselines3 and SBX runs. Only peers import this."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

Settings = dict[str, Any]  # PPO's arguments, with `copies` and `normalised` for its environment


def _mujoco(*values: float, network: Settings) -> Settings:
    names = "batch_size gamma learning_rate ent_coef clip_range n_epochs gae_lambda max_grad_norm"
    found = dict(zip([*names.split(), "vf_coef"], values, strict=True))
    return found | {"copies": 1, "n_steps": 512, "policy_kwargs": network}


_WIDE = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": {"pi": [256, 256], "vf": [256, 256]},
}
# RL Zoo's. It has none for MinAtar, whose settings are like those in common use with gymnax.
TUNED: dict[str, Settings] = {
    "Acrobot-v1": {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4},
    "LunarLander-v3": {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4}
    | {"ent_coef": 0.01, "normalised": False},
    "MinAtar/Breakout-v0": {"n_steps": 128, "batch_size": 1024, "learning_rate": 2.5e-3}
    | {"n_epochs": 4, "ent_coef": 0.01, "copies": 64, "normalised": False},
    "HalfCheetah-v5": _mujoco(
        64, 0.98, 2.0633e-5, 4.01762e-4, 0.1, 20, 0.92, 0.8, 0.58096, network=_WIDE
    ),
    "Hopper-v5": _mujoco(
        32, 0.999, 9.80828e-5, 2.29519e-3, 0.2, 5, 0.99, 0.7, 0.835671, network=_WIDE
    ),
    "Walker2d-v5": _mujoco(
        32, 0.99, 5.05041e-5, 5.85045e-4, 0.1, 20, 0.95, 1, 0.871923, network={}
    ),
}
# For any task. They make far more steps in a second than RL Zoo's.
QUICK: Settings = {"n_steps": 256, "batch_size": 256, "n_epochs": 5, "learning_rate": 1e-3}
# The same as `on_policy_curves.MATCHED`.
MATCHED = QUICK | {"n_steps": 128, "n_epochs": 4, "ent_coef": 0.003}
MATCHED["policy_kwargs"] = {"log_std_init": math.log(0.5), "activation_fn": torch.nn.ReLU}


def make_ppo(kind: Any, env: str | Callable[[], gym.Env], settings: Settings, **common: Any) -> Any:
    settings = dict(settings)
    envs = make_vec_env(env, settings.pop("copies", 16))
    if settings.pop("normalised", True):
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    return kind("MlpPolicy", envs, **settings, **common)
