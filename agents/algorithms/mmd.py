"""Magnetic mirror descent (Sokota et al. 2023)."""

from .ppo import PPO


class MMD(PPO):
    cuda_graphs = True
