"""An algorithm as plain data, for the roles that never import it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .experience import Column

Items = Literal["transitions", "sequences", "rollouts"]


@dataclass(frozen=True)
class AlgorithmDefaults:
    """What an algorithm's class adds to a config."""

    settings: dict[str, Any] = field(default_factory=dict)  # its defaults for config keys
    options: dict[str, Any] = field(default_factory=dict)  # those of `algorithm.kwargs`
    items: Items = "transitions"

    @property
    def sequences(self) -> bool:
        """Whether its items hold consecutive steps, so that its network can have memory."""
        return self.items != "transitions"


@dataclass(frozen=True)
class AlgorithmFacts:
    """What a trial of the algorithm showed. Columns have the shape `[player, ...]`."""

    defaults: AlgorithmDefaults
    state_shape: tuple[int, ...] | None  # of one player's recurrent state, if there is one
    outputs: dict[str, Column]  # the network's, if first priorities are computed from them
    extras: dict[str, Column]  # stored with each action
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)  # their shapes, for acting
    acting_parameters: int = 0
    trained_parameters: int = 0
    buffer_bytes: int = 0  # in the learner, such as a reservoir's
    activations: int = 0  # float32 values that an update holds for one row, with one item in a set
    item_activations: dict[str, int] = field(default_factory=dict)  # for each further one, by set
    warnings: tuple[str, ...] = ()
    rebuilt_state: int = 0  # values at the end of the state's last axis, that a burn-in gives

    @property
    def stored_state_shape(self) -> tuple[int, ...] | None:
        """Of what a sequence keeps of the state."""
        shape = self.state_shape
        size = shape[-1] - self.rebuilt_state if shape else 0
        return (*shape[:-1], size) if shape and size else None
