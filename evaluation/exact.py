"""A policy's exact NashConv."""

from typing import TYPE_CHECKING

from ..envs.multiagent.spiel import SpielGame
from .rounds import Stepwise

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner


class NashConv:
    def __init__(self, game: SpielGame, runner: "PolicyRunner") -> None:
        raise NotImplementedError

    def __call__(self) -> Stepwise[float]:
        raise NotImplementedError
