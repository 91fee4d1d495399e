"""How often an episode has had an observation, and each action in it."""

import functools
from collections.abc import Sequence

import numpy as np

from ....core.spec import Leaf
from ...exploration import ExplorationContext

_SLOT_BITS = 12
_COUNT_BITS = 8


class EpisodeCounts:
    """One step's view of a hash table that each player carries through its episode.

    Observations count as the same only if they are equal. A slot has a fingerprint and a count. A
    newcomer takes its slot over, so a long episode forgets, and does not take new things for old.
    """

    def __init__(self, context: ExplorationContext, leaves: Sequence[Leaf], choices: int) -> None:
        self._table = context.carry("counts", (2**_SLOT_BITS,), np.int32)
        leading = self._table.shape[:2]
        parts = [np.ascontiguousarray(context.rows[leaf.name]) for leaf in leaves]
        parts = [part.reshape(*leading, -1).view(np.uint8) for part in parts]
        padding = np.zeros((*leading, -sum(part.shape[-1] for part in parts) % 4), np.uint8)
        words = np.concatenate([*parts, padding], -1).view(np.uint32)
        # A random linear function, whose high bits are uniform. The last key is the observation's.
        factors = _random_words(words.shape[-1] + choices + 1)
        keys = (words @ factors[choices + 1 :])[..., None] + factors[: choices + 1]
        self._slots = (keys >> (64 - _SLOT_BITS)).astype(np.int64)
        self._prints = ((keys >> 28) % 2 ** (31 - _COUNT_BITS)).astype(np.int32)
        prints, counts = np.divmod(np.take_along_axis(self._table, self._slots, -1), 2**_COUNT_BITS)
        self._counts = counts * (prints == self._prints)

    @property
    def visits(self) -> np.ndarray:
        """`[batch, player]` earlier visits to the observation, up to 255."""
        return self._counts[..., -1]

    @property
    def tries(self) -> np.ndarray:
        """`[batch, player, choice]`: how often each choice was made in those."""
        return self._counts[..., :-1]

    def add(self, made: np.ndarray) -> None:
        """Counts this visit, and the `[batch, player, n]` choices that it made."""
        which = np.concatenate([made, np.full_like(made[..., :1], -1)], -1)
        slots, prints, counts = (
            np.take_along_axis(one, which, -1) for one in (self._slots, self._prints, self._counts)
        )
        entries = prints << _COUNT_BITS | np.minimum(counts + 1, 2**_COUNT_BITS - 1)
        np.put_along_axis(self._table, slots, entries, -1)


@functools.cache
def _random_words(count: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(count)
