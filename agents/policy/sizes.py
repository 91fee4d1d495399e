"""How a trained policy plays an instance of any size: it reads each set's size off what its user
gives, and answers in the environment's order.

The functions for memory take NumPy arrays or torch tensors, so that an ONNX graph shares them.
"""

from typing import Any

import numpy as np

from ...core.errors import BadValueError
from ...core.experience import PROBABILITIES, Q_VALUES, Arrays
from ...core.leaves import FLOAT32_MAX, MASK, Leaf
from ...core.mask_forms import as_numbers
from ...core.spec import OMITTED, EnvSpec
from ...core.trees import part_at
from ..actions import Array, concatenate

# The outputs with an entry for each action, and what an absent item has there.
ABSENT = {Q_VALUES: -FLOAT32_MAX, PROBABILITIES: 0.0}
_NO_CHOICE = -1  # in place of a step's room, where nothing was legal


def rows_in(leaf: Leaf, observation: Any, batch: tuple[int, ...]) -> int:
    """The rows of a set's table, or the items of its longest `Sequence`.

    A malformed observation counts as the leaf's own size, so that reading it names the fault.
    """
    try:
        if place := leaf.sequence:
            held = part_at(observation, place.path)
            each = held if batch else [held]
            return max(len(place.items(one) if place.stacked else one) for one in each)
        shape = np.shape(part_at(observation, leaf.path))
        return 0 if shape == (*batch, 0) else shape[-len(leaf.shape)]
    except (LookupError, TypeError, ValueError):
        return leaf.shape[0]


def mask_length(spec: EnvSpec, observation: Any, given: Any, batch: tuple[int, ...]) -> int | None:
    """The number of the environment's actions, if a mask shows it. A list of them does not."""
    if given is None or given is OMITTED:
        if spec.mask_source != "observation":
            return None
        try:
            given = part_at(observation, spec.mask_key)
        except (LookupError, TypeError):
            raise BadValueError(f"{spec.mask_name} is missing") from None
    flags = as_numbers(spec.mask_name, given)
    may_list = spec.lists_actions and not batch and (flags.dtype.kind in "iu" or not flags.size)
    if may_list and len(np.unique(flags)) == flags.size:
        return None
    return flags.size // (batch[0] if batch else 1)


def in_env_order(
    spec: EnvSpec, rows: Arrays, picks: np.ndarray, outputs: Arrays, actions: int
) -> Arrays:
    """`[batch, player, ...]` outputs, with those for each action as the environment counts them.

    `rows` and `picks` are a `PolicyInput`'s, and the environment has so many `actions`.
    """
    assert spec.picked
    further = spec.further_actions
    real = rows[MASK].copy()
    real[..., :further], real[..., further + 1 :] = True, rows[spec.picked.column]
    *leading, _ = own = real.nonzero()
    ordered = outputs.copy()
    for name in outputs.keys() & ABSENT.keys():
        ordered[name] = np.full((*real.shape[:-1], actions), ABSENT[name], outputs[name].dtype)
        ordered[name][(*leading, picks[own])] = outputs[name][own]
    return ordered


def shape_with_room(spec: EnvSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the state that a user keeps, from the network's own."""
    return (*shape[:-1], shape[-1] + 1) if spec.picked else shape


def state_with_room(state: Array, no_choice: Array, room: Array | int) -> Array:
    """The `[batch, ...]` state for a user who will say which action was taken.

    An index means an item or a further action only by the size of its own step. So the state's last
    axis gains an entry for that step's `room`. `no_choice` flags where nothing was legal.
    """
    note = no_choice * _NO_CHOICE + ~no_choice * room
    note = note.astype(np.float32) if isinstance(note, np.ndarray) else note.float()
    return concatenate([state, state[..., :1] * 0 + note[(..., *[None] * (state.ndim - 1))]])


def split_room(spec: EnvSpec, state: Array, previous: Array) -> tuple[Array, Array]:
    """From `state_with_room` and the indices that were then taken, the agent's own of both."""
    room = state[(slice(None), *[-1] * (state.ndim - 1))]
    room = room.astype(np.int64) if isinstance(room, np.ndarray) else room.long()
    return state[..., :-1], _own_pick(spec, previous, room)


def _own_pick(spec: EnvSpec, index: Array, room: Array) -> Array:
    """An environment's action as an agent remembers it, for whom all items are one action.

    −1, from before an episode, stays.
    """
    taken, chosen, further = index >= 0, room != _NO_CHOICE, spec.further_actions
    beyond = index >= room
    choice = beyond * (index - room) + ~beyond * (further + 1)
    return taken * (chosen * choice + ~chosen * further + 1) - 1
