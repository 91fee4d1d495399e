"""The keys under `env`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from ..core.errors import suggest
from ..core.figures import MAX_NAMES
from ..core.spec import MASK_CHOICES
from .fields import Count, FigureName, ImportPathField, Positive, Section, explain, or_words
from .sets import WHOLE, Sets

_EVALUATION_KEYS = (  # of `env`, that may differ for evaluation
    *("id", "kwargs", "wrappers", "fields", "sets", "mask", "max_episode_steps"),
    *("native", "metrics", "sticky_actions"),
)
_Sides = tuple[tuple[Annotated[Count, Field(ge=0)] | str, ...], ...]


class EnvConfig(Section):
    id: Annotated[str, Field(min_length=1)]
    """The environment's id in its library. `my_module:MyEnv-v0` imports `my_module` first, and
    `my_module:make_env` may name a function or class that makes it."""
    library: Literal["gymnasium", "pettingzoo", "openspiel"] = "gymnasium"
    """Where the environment comes from: `gymnasium`, or for [a team of players](teams.md) or
    [a game with sides](self-play.md), `pettingzoo` or `openspiel`."""
    sides: Annotated[_Sides | Literal["auto"] | None, or_words(_Sides, "auto")] = None
    """[Who plays with whom](self-play.md#sides), as lists of seats or of their names. `auto` finds
    them. So does `null`, but only in a competitive game, and any other is played by one team."""
    kwargs: dict[str, Any] = Field(default={})
    """Arguments for the environment's constructor."""
    wrappers: tuple[ImportPathField, ...] = ()
    """[Classes or functions](environments.md#wrappers) that wrap the environment, innermost
    first."""
    fields: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The keys of a `Dict` observation that the agent sees. `null` is all."""
    sets: Sets = Field(default={})
    """[Fields whose rows are items](sets.md), as in `{jobs: {pick: true}}`. A `Sequence` is a set
    in any case. A bare observation is called `observation`."""
    mask: Annotated[str, Field(pattern=f"^({MASK_CHOICES})$")] | None = "auto"
    """Where [the legal actions](environments.md#masks) are: `auto`, `later`, `info.KEY`,
    `observation.KEY` or `env.METHOD`. With `:flags` after it, a key of `info` or a method never
    lists the actions. `null` uses no mask."""
    max_episode_steps: Positive | None = None
    """Truncates episodes at this length. `null` keeps the environment's own limit."""
    native: bool = True
    """Use the environment's own vector implementation where it has one. For Atari, it also
    preprocesses the frames."""
    frame_stack: Annotated[Positive, Field(le=64)] | None = None
    """Frames of each image that the network sees at once, or whole observations if there is no
    image. `null` is 4 for Atari, and else 1."""
    metrics: Annotated[
        dict[FigureName, Literal["last", "sum", "mean"]], Field(max_length=MAX_NAMES // 2)
    ] = Field(default={})
    """How [a number in `info`](metrics.md#figures-from-info) becomes an episode's figure: `sum` or
    `mean` over the steps. All others count with their `last` value."""
    sticky_actions: bool | None = None
    """Whether each frame repeats the action before with probability 0.25 (Atari). `null`
    follows the id: `ALE/…-v5` has them."""
    life_loss: Literal["ignore", "terminal"] = "ignore"
    """With `terminal`, a lost life ends the episode that is learned from (Atari). The game goes on,
    and scores are whole games either way."""
    on_error: Literal["stop", "restart"] = "stop"
    """When an environment raises or gives a bad value: `stop` the run, or `restart` its process."""
    single_copy: bool = False
    """Set it for [a simulator of which only one copy can exist](environments.md#only-one-copy). The
    one actor also evaluates, and `actors.envs` and `evaluation.envs` become 1."""
    index_kwarg: Annotated[str, Field(min_length=1)] | None = None
    """An argument, such as `port`, in which each copy gets [an index of its
    own](environments.md#a-port-for-each-copy), added to any value that it has in `env.kwargs`."""

    @property
    def limits_copies(self) -> bool:
        """Whether copies cannot be opened at will."""
        return self.single_copy or self.index_kwarg is not None

    def for_evaluation(self, own: dict[str, Any]) -> "EnvConfig":
        """A copy with evaluation's `own` keys. A `ValueError` names any that is wrong."""
        for name in [name for name in own if name not in _EVALUATION_KEYS]:
            raise ValueError(
                f"evaluation.env.{name}: is no key that may differ for evaluation."
                f"{suggest(name, _EVALUATION_KEYS)} Those are {', '.join(_EVALUATION_KEYS)}."
            )
        settings = _merged(self.model_dump(), own)
        try:  # a mask's `null` is not its default
            return self.model_validate({"mask": None} | settings)
        except ValidationError as error:
            raise ValueError(explain(error, "evaluation.env.")) from None

    @model_validator(mode="after")
    def _sets_are_among_fields(self) -> Self:
        for name, one in self.sets.items() if self.fields else ():
            for part in (name, *one.fields):
                if {part, part.partition("/")[0]}.isdisjoint((*(self.fields or ()), WHOLE)):
                    raise ValueError(f"env.fields: leaves out {part}, which env.sets names")
        return self

    @model_validator(mode="after")
    def _index_can_be_added(self) -> Self:
        name = self.index_kwarg
        if name and type(first := self.kwargs.get(name, 0)) is not int:
            raise ValueError(
                f"env.kwargs.{name}: should be a whole number, to which env.index_kwarg adds each "
                f"copy's index (got {first!r})"
            )
        return self


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merges by key at every depth. A `null` above takes its key out."""
    merged = dict(below)
    for key, value in above.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = _merged(below[key], value)
        else:
            merged[key] = value
    return merged
