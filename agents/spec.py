"""All that is needed to build a run's agent, as data that needs no torch."""

from dataclasses import dataclass

import numpy as np

from ..configs.import_paths import ImportPath
from ..configs.schema import Config
from ..core.spec import EnvSpec
from .networks.plan import NetworkSpec


@dataclass(frozen=True)
class AgentSpec:
    """The settings, and the network that was chosen for them. A policy file holds one."""

    config: Config
    network: NetworkSpec

    @property
    def env(self) -> EnvSpec:
        return self.network.env

    @property
    def input_reward_clip(self) -> float | None:
        """The limit of the reward that the network reads. It is 0 for one that reads none."""
        return 0.0 if self.env.reward_input == "none" else self.config.agent.reward_clip

    @property
    def policy_parts(self) -> list[ImportPath]:
        """The user's classes that playing this agent runs."""
        agent, network = self.config.agent, self.network
        named = [one for one in (self.config.algorithm, network.core) if not one.built_in]
        return named + [one for one in (network.custom_encoder, agent.network.head) if one]

    def has_network_of(self, other: "AgentSpec") -> bool:
        """Whether the other's weights would mean the same here."""
        ours, theirs = (
            (one.network, one.policy_parts, one.input_reward_clip, one._head_settings)
            for one in (self, other)
        )
        return ours == theirs

    @property
    def _head_settings(self) -> tuple[object, ...]:
        """What shapes a built-in head for actions that are not one `Discrete`."""
        if not self.env.action_tree:
            return ()
        agent, algorithm = self.config.agent, self.config.algorithm
        sizes = [algorithm.kwargs.get(name) for name in ("width", "critics")]
        return algorithm.id, agent.bins, agent.joint_limit, *sizes


def clip_rewards(rewards: np.ndarray, limit: float | None) -> np.ndarray:
    """Rewards as the agent sees and learns them: float32, within `agent.reward_clip`."""
    return (rewards if limit is None else rewards.clip(-limit, limit)).astype(np.float32)
