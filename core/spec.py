"""What an environment shows and accepts, with its observation tree flattened into leaves."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from .action_space import ActionLeaf, ActionSpace
from .errors import BadValueError, ConfigError
from .mask_forms import read_compound_mask, read_flags, read_listed
from .reward_origin import RewardOrigin
from .trees import Path, part_at, place_name

MASK = "action_mask"
MASK_CHOICES = r"auto|later|(info|observation|env)\..+"  # of `env.mask`
WAY_OUT = "Correct it, or name the right mask in env.mask, or train with none: env.mask=null."
OWN_CARDS = "own_cards"  # the labels of the auxiliary task
FLOAT32_MAX = float(np.finfo(np.float32).max)
IMAGE_MIN_SIDE = 5
MaskSource = Literal["observation", "info", "method"]
OMITTED: Any = ...  # the default of an argument for which None has a meaning of its own


def check_finite(name: str, values: np.ndarray) -> None:
    """Refuses NaN, and values beyond float32, in which networks compute."""
    narrow = np.asarray(values).itemsize <= 4  # then this is the same, and far quicker
    fits = np.isfinite(values) if narrow else np.abs(values) <= np.float64(FLOAT32_MAX)
    if not fits.all():
        bad = np.asarray(values)[~fits].flat[0]
        raise BadValueError(f"{name} is {'NaN' if np.isnan(bad) else bad}, not a finite float32")


@dataclass(frozen=True)
class Timestamp:
    """Where a leaf holds the time since 1970."""

    index: int  # among its elements, in C order
    per_second: int  # 1 for seconds, and 1000 for milliseconds


@dataclass(frozen=True)
class InSequence:
    """Where a leaf's values are in a `Sequence`, from which it is read as a padded table."""

    path: Path  # of the `Sequence`
    inner: Path  # within an item
    stacked: bool
    counts: bool = False  # so that the leaf has only a flag for each row that holds an item
    beside: tuple[Path, ...] = ()  # for flags, the item's other arrays

    def items(self, held: Any) -> Any:
        """The values in one `Sequence`, with an entry for each item."""
        if not self.stacked:
            return [part_at(item, self.inner) for item in held]
        values = part_at(held, self.inner)
        for other in self.beside:
            if (count := len(part_at(held, other))) != len(values):
                raise BadValueError(f"its arrays have {len(values)} and {count} items")
        return values


@dataclass(frozen=True)
class Leaf:
    """One array of an observation. Categorical leaves have a start and a size for each element."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    stack: int = 1  # frames that the network sees at once
    timestamp: Timestamp | None = field(default=None, compare=False)
    in_set: bool = False  # with a row for each item. Its starts and sizes are then those of a row.
    sequence: InSequence | None = field(default=None, compare=False)

    @cached_property
    def item(self) -> "Leaf":
        """One row of a set's table."""
        return replace(self, shape=self.shape[1:], in_set=False, sequence=None)

    @property
    def seen_shape(self) -> tuple[int, ...]:
        """The shape in which the network gets it. A stack has its oldest frame first."""
        return self.shape if self.stack == 1 else (self.stack, *self.shape)

    @cached_property
    def height_axis(self) -> int | None:
        """Where an image's height is, with its width next. None if the leaf is no image."""
        shape = self.shape
        if self.sizes or self.in_set:
            return None
        if len(shape) == 2 and self.dtype in ("uint8", "bool"):
            axis = 0
        elif len(shape) in (3, 4):
            # The squarest pair of neighbours, and the larger of two equally square ones.
            pairs = [(shape[axis], shape[axis + 1]) for axis in range(len(shape) - 1)]
            axis = pairs.index(
                max(pairs, key=lambda p: (min(p) >= IMAGE_MIN_SIDE, min(p) / max(p), min(p)))
            )
        else:
            return None
        return axis if min(shape[axis : axis + 2]) >= IMAGE_MIN_SIDE else None

    @property
    def shorter_side(self) -> int:
        """Of an image."""
        return min(self.shape[self.height_axis :][:2])

    @cached_property
    def name(self) -> str:
        return place_name("observation", self.path)

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @cached_property
    def blank(self) -> np.ndarray:
        """A valid value for where there is none: zeros, or each category's first."""
        if not self.starts:
            return np.zeros((), self.dtype)
        return np.reshape(self.starts, self.shape[self.in_set :])

    def example(self, count: int) -> np.ndarray:
        """`[count, *seen_shape]` blank values."""
        return np.full((count, *self.seen_shape), self.blank, self.dtype)

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """This leaf of an observation, in its declared shape and dtype. May share its memory."""
        if self.sequence:
            return self._read_sequence(self.sequence, observation, batch)
        plain = type(observation) is np.ndarray and not (batch or self.path)
        if plain and observation.shape == self.shape and observation.dtype is self.numpy_dtype:
            return observation  # the usual case, once for every step
        try:
            for key in self.path:
                observation = observation[key]
            value = np.asarray(observation)
        except (LookupError, TypeError, ValueError) as error:
            raise BadValueError(f"{self.name} is missing or is no array: {error!r}") from None
        return self._fit(value, batch + self.shape)

    def _fit(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if value.shape != shape:
            if value.squeeze().shape != tuple(side for side in shape if side != 1):
                raise BadValueError(f"{self.name} has shape {value.shape}; its space says {shape}")
            value = value.reshape(shape)
        return value if value.dtype == self.numpy_dtype else self._cast(value)

    def _read_sequence(
        self, place: InSequence, observation: Any, batch: tuple[int, ...]
    ) -> np.ndarray:
        """A vector environment has a tuple in place of the `Sequence`, with one for each copy."""
        name = place_name("observation", place.path)
        table = np.zeros(batch + self.shape, self.dtype)
        try:
            held = part_at(observation, place.path)
            each = [np.asarray(place.items(one)) for one in (held if batch else [held])]
            tables = list(zip(table if batch else [table], each, map(len, each), strict=True))
        except (LookupError, TypeError, ValueError) as error:
            raise BadValueError(f"{name} is not the Sequence of its space: {error!r}") from None
        if self.starts:
            table[...] = self.blank
        for rows, values, count in tables:
            if count > len(rows):
                raise BadValueError(
                    f"{name} has {count:,} items, and there is room for {len(rows):,}. Raise its "
                    "max_items in env.sets, or if it is picked from, the number of actions."
                )
            if count:
                rows[:count] = True if place.counts else self._fit(values, rows[:count].shape)
        return table

    def read_stack(self, observation: Any, batch: tuple[int, ...]) -> np.ndarray | None:
        """The leaf's frames, if the observation comes with them stacked already."""
        try:
            stack = self.read(observation, (*batch, self.stack)) if self.stack > 1 else None
        except BadValueError:
            return None
        if stack is not None:
            self.check(stack)
        return stack

    def _cast(self, value: np.ndarray) -> np.ndarray:
        if value.dtype.kind not in "biuf":
            raise BadValueError(f"{self.name} holds {value.dtype} values, not numbers")
        check_finite(self.name, value)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = value.astype(self.numpy_dtype)
        if cast.dtype.kind != "f" and (cast != value).any():
            raise BadValueError(f"{self.name} holds values that do not fit its dtype, {self.dtype}")
        return cast

    def check(self, values: np.ndarray) -> None:
        """Checks `[..., *shape]` values for what would poison or crash a network."""
        if self.sizes:
            outside = (values < self.blank) | (values >= self._ends)
            if outside.any():
                raise BadValueError(f"{self.name} is {values[outside].flat[0]}, outside its space")
        elif values.dtype.kind == "f":
            check_finite(self.name, values)

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.blank + np.reshape(self.sizes, self.blank.shape)


@dataclass(frozen=True)
class ItemSet:
    """Leaves whose rows are items, in no order and in a number that varies."""

    name: str  # as in `env.sets`
    paths: tuple[Path, ...]  # of its leaves
    flags: Path | None = None  # of a leaf that says which rows hold an item
    padding: float = 0.0  # without flags, a row of nothing but this value holds none
    pick: bool = False  # whether the first actions are its rows
    # Whether the environment's mask has forbidden the rows without an item. If it then allows one,
    # the defaults have misjudged that row.
    masked: bool = field(default=False, compare=False)

    @property
    def column(self) -> str:
        """The name of the flags that say which of the agent's rows hold an item."""
        return f"present[{self.name!r}]"


@dataclass(frozen=True)
class MemoryHints:
    """What a little random play says about the memory that a run will need."""

    compression: float | None = None  # packed ÷ raw bytes of its images and items
    items: dict[str, int] = field(default_factory=dict)  # the most to expect in each set
    episode_steps: float | None = None  # None if no episode ended
    library_bytes: int = 0  # that the environment took to load
    atari: bool = False  # whether ale-py's vector steps it, in threads and with no workers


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
