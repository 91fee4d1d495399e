"""The forms in which a user's code gets a `Sequence`, which a run reads as tables and flags.

Where observations are stacked, as in recorded episodes, a `Sequence` is *padded*: a dict of its
`items`, with a row for each that there is room for, and the flags `present`.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .leaves import InSequence, Leaf
from .spec import EnvSpec
from .trees import Path, Tree, at_rows, nest

ITEMS, PRESENT = "items", "present"


def padded(leaf: Leaf) -> Leaf:
    """The leaf as it lies in an observation whose `Sequence`s are padded."""
    if not (place := leaf.sequence):
        return leaf
    inner = (PRESENT,) if place.counts else (ITEMS, *place.inner)
    return replace(leaf, path=place.path + inner, sequence=None)


def unpadded(spec: EnvSpec, columns: Mapping[str, np.ndarray], batched: bool = False) -> Tree:
    """The observation as an environment gives it, or if it is `batched`, a vector environment."""
    parts: dict[Path, Tree] = {}
    for leaf in spec.leaves:
        if not (place := leaf.sequence):
            parts[leaf.path] = columns[leaf.name]
        elif place.counts:
            within = [(one.sequence, one.name) for one in spec.leaves]
            tables = nest({p.inner: columns[n] for p, n in within if p and _is_table(p, place)})
            flags, each = columns[leaf.name], []
            for row in range(len(flags)) if batched else [()]:
                items, count = at_rows(tables, row), int(flags[row].sum())
                singly = (at_rows(items, index) for index in range(count))
                each.append(at_rows(items, slice(count)) if place.stacked else tuple(singly))
            parts[place.path] = tuple(each) if batched else each[0]
    return nest(parts)


def _is_table(place: InSequence, flags: InSequence) -> bool:
    return place.path == flags.path and not place.counts
