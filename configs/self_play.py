"""The section `self_play`, and the names of the players that an agent can meet."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .fields import Fraction, Positive, Section
from .import_paths import ImportPath, is_import_path

Kind = Literal["random", "mcts", "function", "policy"]


def kind_of(name: str) -> Kind:
    """What a player's name stands for. Raises ValueError for a search without a valid size."""
    if name.partition(":")[0] == "mcts":
        if not re.fullmatch(r"mcts:[1-9][0-9]{0,7}", name):
            raise ValueError("should be mcts:N, with from 1 to 99,999,999 simulations for a move")
        return "mcts"
    return "random" if name == "random" else "function" if is_import_path(name) else "policy"


def function_paths(names: Iterable[str]) -> list[ImportPath]:
    return [ImportPath(name) for name in names if kind_of(name) == "function"]


Contestant = Annotated[
    str, Field(min_length=1), AfterValidator(lambda name: kind_of(name) and name)
]


class Opponent(Section):
    player: Contestant
    share: Fraction


class SelfPlayConfig(Section):
    pool_share: Fraction = 0.0
    """The share of training games against [the pool](self-play.md#opponents) of earlier weights."""
    pool_size: Annotated[Positive, Field(ge=2, le=256)] = 16
    """The most weights in the pool."""
    opponents: Annotated[tuple[Opponent, ...], Field(max_length=16)] = ()
    """Fixed [players](self-play.md#players) to train against, each as `{player: NAME, share: S}`.
    In the games that are left, the newest weights play every side."""

    @property
    def fixed_share(self) -> float:
        return sum(one.share for one in self.opponents)

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if (total := self.pool_share + self.fixed_share) > 1 + 1e-9:
            raise ValueError(
                f"self_play.pool_share and the shares of self_play.opponents add up to {total:g}, "
                "which is above 1"
            )
        return self
