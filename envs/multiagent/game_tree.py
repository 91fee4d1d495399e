"""The size of an OpenSpiel game's tree."""

from .spiel import SpielGame


def is_solvable(game: SpielGame) -> bool:
    """Whether a policy's exact NashConv takes only seconds."""
    return False
