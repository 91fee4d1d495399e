"""What an environment shows and accepts, with its observation tree flattened into leaves."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from .action_space import ActionLeaf, ActionSpace
from .errors import BadValueError, ConfigError
from .leaves import MASK, ItemSet, Leaf, MaskSource
from .mask_forms import read_compound_mask, read_flags, read_listed
from .reward_origin import RewardOrigin
from .teams import AWAY, GREEDY_MOVE, ON_TURN, OWN_CARDS, SEAT, Sides, Team
from .trees import Path, part_at, place_name

MASK_CHOICES = r"auto|later|(info|observation|env)\..+"  # of `env.mask`
WAY_OUT = "Correct it, or name the right mask in env.mask, or train with none: env.mask=null."
OMITTED: Any = ...  # the default of an argument for which None has a meaning of its own


@dataclass(frozen=True)
class MemoryHints:
    """What a little random play says about the memory that a run will need."""

    compression: float | None = None  # packed ÷ raw bytes of its images and items
    items: dict[str, int] = field(default_factory=dict)  # the most to expect in each set
    episode_steps: float | None = None  # None if no episode ended
    library_bytes: int = 0  # that the environment took to load
    atari: bool = False  # whether ale-py's vector steps it, in threads and with no workers


@dataclass(frozen=True)
class EnvSpec:
    """What an environment shows and accepts.

    `actions` is the length of a mask. For a `Discrete` space that is the number of actions, which
    begin at `action_start`. Any other space is the `action_tree`, and continuous actions alone have
    one flag. `action_space` is either.
    """

    leaves: tuple[Leaf, ...]
    actions: int
    action_start: int = 0
    mask_source: MaskSource | None = None
    players: int = 1
    frames_per_step: int = 1  # of an emulator that repeats each action
    team: Team | None = None
    mask_key: tuple[str | int, ...] = (MASK,)  # its path in the observation, or its one name
    # Whether a mask counts wherever it turns up. Older runs keep to their `mask_source`.
    detects_masks: bool = field(default=False, compare=False)
    action_tree: tuple[ActionLeaf, ...] = ()
    mask_is_flags: bool = field(default=False, compare=False)  # even if its name allows a list
    # The reward that an agent with memory reads: the one that it learns from, or the one beneath
    # running statistics and `shaping_wrappers`, or none, where evaluation could not give the same.
    reward_input: Literal["learned", "unshaped", "none"] = field(default="learned", compare=False)
    shaping_wrappers: tuple[int, ...] = field(default=(), compare=False)  # in `env.wrappers`
    reward_origin: RewardOrigin | None = field(default=None, compare=False)
    # For an inline run, the settings with which its script had the ids registered.
    registered: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    sets: tuple[ItemSet, ...] = ()

    @classmethod
    def of(cls, leaves: tuple[Leaf, ...], space: ActionSpace) -> Self:
        if space.is_discrete:
            return cls(leaves, space.flags, space.leaves[0].starts[0])
        return cls(leaves, max(1, space.flags), action_tree=space.leaves)

    @cached_property
    def action_space(self) -> ActionSpace:
        """One player's actions."""
        if self.action_tree:
            return ActionSpace(self.action_tree)
        return ActionSpace.discrete(self.actions, self.action_start)

    @cached_property
    def labels(self) -> dict[str, Leaf]:
        """Columns that an environment gives for a loss alone. No policy sees them."""
        cards = self.team.guessed_cards if self.team else 0
        return {OWN_CARDS: Leaf((), (cards,), "int8")} if cards else {}

    @property
    def game_leaves(self) -> tuple[Leaf, ...]:
        """The leaves of the environment's own observation, without those that teams add."""
        added = SEAT.path, GREEDY_MOVE.path, ON_TURN.path, AWAY.path
        return tuple(one for one in self.leaves if one.path not in added)

    @cached_property
    def plain_leaves(self) -> tuple[Leaf, ...]:
        """The leaves that the network sees as they are: no set's, and no mask over its rows."""
        hidden = {items.flags for items in self.sets}
        hidden |= {self.mask_key} if self.picked and self.mask_source == "observation" else set()
        return tuple(one for one in self.leaves if not (one.in_set or one.path in hidden))

    def leaves_of(self, items: ItemSet) -> list[Leaf]:
        return [one for one in self.leaves if one.path in items.paths]

    def leaf_at(self, path: Path) -> Leaf:
        return next(one for one in self.leaves if one.path == path)

    @cached_property
    def picked(self) -> ItemSet | None:
        """The set from which the action picks an item."""
        return next((items for items in self.sets if items.pick), None)

    @cached_property
    def further_actions(self) -> int:
        """How many actions follow those that pick an item."""
        return self.actions - self.leaves_of(self.picked)[0].shape[0] if self.picked else 0

    @property
    def has_masks(self) -> bool:
        """Whether a step has a mask: the environment's own, or that of the items to pick from."""
        return bool(self.mask_source or self.picked)

    @property
    def vdn(self) -> bool:
        return self.team is not None and self.team.vdn

    @property
    def sides(self) -> Sides | None:
        return self.team and self.team.sides

    @property
    def seats(self) -> int:
        """The players in a game. With `sides`, that is more than a row's `players`."""
        return len(self.team.seat_actions) if self.team else 1

    def with_frame_stack(self, frames: int) -> Self:
        """The spec in which the network sees so many frames of each image, or else of all."""
        plain = [one for one in self.game_leaves if one in self.plain_leaves]
        if frames > 1 and not plain:
            raise ConfigError("env.frame_stack: sets cannot be stacked. Use r2d2 or recurrent_ppo.")
        stacked = [one for one in plain if one.height_axis is not None] or plain
        leaves = [replace(one, stack=frames) if one in stacked else one for one in self.leaves]
        return replace(self, leaves=tuple(leaves))

    def has(self, leaf: Leaf) -> bool:
        """Whether the observation has a leaf at this one's path."""
        return any(one.path == leaf.path for one in self.leaves)

    def require_one_player(self, user: str) -> None:
        if self.team:
            raise ConfigError(f"{user} is for Gymnasium environments, and this agent plays a game")

    @cached_property
    def mask_name(self) -> str:
        """The mask's place, as its environment's author would write it."""
        if self.mask_source == "method":
            return f"{self.mask_key[0]}()"
        return place_name(self.mask_source or "info", self.mask_key)

    def read_mask(self, mask: Any, batch: tuple[int, ...] = (), own: bool = False) -> np.ndarray:
        """The mask as `[*batch, action]` booleans. Without one, every action is legal.

        The environment's `own` mask may list the legal actions instead, if its name says so.
        """
        name, space, shape = self.mask_name, self.action_space, (*batch, self.actions)
        if mask is None:
            return np.ones(shape, bool)
        if not space.flags:
            return read_flags(f"{name}, for continuous actions,", mask, shape)
        if own and self.lists_actions and (listed := read_listed(name, space, mask)) is not None:
            mask = listed
        if self.action_tree:
            return read_compound_mask(name, space, mask, batch)
        return read_flags(name, mask, shape)

    def mask_for(
        self, observation: Any, given: Any, batch: tuple[int, ...] = (), finals: bool = False
    ) -> np.ndarray:
        """The mask under which a trained agent acts: what its user gives, or the observation's.

        With `finals`, a row may be an episode's final observation, and so allow no action.
        """
        missing = given is None or given is OMITTED
        if missing and self.mask_source == "observation":
            given = part_at(observation, self.mask_key)
        elif missing:
            self._require_mask(given)
            given = None
        mask = self.read_mask(given, batch, own=not batch)
        if not (finals or mask.any(-1).all()):
            raise BadValueError(f"{MASK} allows no action")
        return mask

    def _require_mask(self, given: Any) -> None:
        """Raises BadValueError if the agent needs a mask. None is what `info.get("action_mask")`
        gives at a step without one, so for a mask from there it means that all are legal."""
        usual = self.mask_source == "info" and self.mask_key == (MASK,)
        if not self.mask_source or (usual and given is None):
            return
        if usual and self.team and not (self.team.forbids_actions or self.team.game):
            return  # every game has a place for masks, and this one has shown none
        source = "its game's legal actions" if self.team and usual else self.mask_name
        raise BadValueError(
            f"{MASK} is missing: this agent was trained with {source}, and would choose illegal "
            f"actions. Pass that as {MASK}, or all ones where every action is legal."
        )

    @cached_property
    def lists_actions(self) -> bool:
        """Whether the mask's place may hold a list of the legal actions, in place of flags."""
        name = str(self.mask_key[-1])
        flags = self.mask_is_flags or "mask" in name or name == "avail_actions"
        return not (flags or self.mask_source == "observation")
