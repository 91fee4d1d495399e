"""The players of a game: a team, its sides, and the leaves that it adds to an observation."""

from dataclasses import dataclass, field
from typing import Any

from .action_space import ActionLeaf
from .leaves import MASK, Leaf, MaskSource

OWN_CARDS = "own_cards"  # the labels of the auxiliary task
# Leaves that a team's players get beside their game's observation. Their paths clash with none.
SEAT = Leaf(("qtroupe", "seat"), (), "int16")
GREEDY_MOVE = Leaf(("qtroupe", "greedy move"), (), "int32")
# Where actions have several dimensions, none of them is a pass that would tell the turns apart.
ON_TURN = Leaf(("qtroupe", "on turn"), (), "bool")
# In a game whose players come back: for how many steps this one has been away.
AWAY = Leaf(("qtroupe", "away"), (), "float32")


@dataclass(frozen=True)
class Sides:
    """The seats of a game in which each player learns for itself, from its own moves alone.

    Such a game's spec is that of one seat: it has one player, and no pass.
    """

    of_seat: tuple[int, ...]  # each seat's side, from 0
    networks: tuple[int, ...]  # each seat's, from 0
    takes_turns: bool
    perfect_information: bool  # with turns, so that no policy gains from drawing its actions
    names: tuple[str, ...] = field(default=(), compare=False)  # of the seats
    solvable: bool = field(default=False, compare=False)  # small enough for an exact NashConv
    # Where two seats see one board alike, with planes for each one's pieces: the planes' axis from
    # the end, and the order in which the second seat's pieces take the place of the first's.
    swapped_planes: tuple[int, tuple[int, ...]] | None = None

    @property
    def count(self) -> int:
        return max(self.of_seat) + 1


@dataclass(frozen=True)
class OwnSpaces:
    """One seat's spaces, in a game with sides whose seats cannot be padded to one spec.

    In the game's spec, the seat's leaves have a key before their paths, unless the key is empty.
    The other seats' leaves are blank for it, and their actions are masked to the first choice.
    """

    leaves: tuple[Leaf, ...]
    actions: tuple[ActionLeaf, ...]
    observation_key: tuple[str, ...]
    action_key: tuple[str, ...]
    # As random play has found them.
    mask_source: MaskSource | None = field(default=None, compare=False)
    mask_key: tuple[str | int, ...] = field(default=(MASK,), compare=False)


@dataclass(frozen=True)
class Team:
    """The players of a game, and how they are trained. One with no legal action is out."""

    seat_actions: tuple[int, ...]  # `EnvSpec.actions` for each player's own space
    takes_turns: bool  # then a mask's last flag is a pass, which is all that the others may do
    seat_widths: tuple[tuple[int, ...], ...] = ()  # of each player's leaves, if some are padded
    game: str = ""  # its key in `games.RULES`, if its rules are known
    parameters: dict[str, Any] = field(default_factory=dict, hash=False)  # of those rules
    vdn: bool = False
    averages_rewards: bool = False
    other_play: bool = False
    guessed_cards: int = 0  # in the auxiliary task
    guessed_kinds: int = 3  # of each
    seat_trees: tuple[tuple[ActionLeaf, ...], ...] = ()  # each one's `action_tree`, if they differ
    forbids_actions: bool = field(default=False, compare=False)  # its masks did, in random play
    sides: Sides | None = None
    own_spaces: tuple[OwnSpaces, ...] = ()  # each seat's, if they cannot be padded to one
