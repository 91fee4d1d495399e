"""Acting: the actor role, its items, whole episodes, evaluation and batched inference."""

from ..evaluation.collector import EpisodeCollector
from ..evaluation.episodes import Choice, Episodes, Turn
from ..evaluation.greedy import EpsilonGreedy
from .inference.serving import Answer, InferenceClient, InferenceServer

__all__ = [
    "Answer",
    "Choice",
    "EpisodeCollector",
    "Episodes",
    "EpsilonGreedy",
    "InferenceClient",
    "InferenceServer",
    "Turn",
]
