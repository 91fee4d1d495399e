"""A sum tree that updates and searches a whole batch at once."""

import numpy as np

FANOUT = 32  # few levels, because each costs several NumPy calls


class SumTree:
    """Non-negative masses in `size` slots, for sampling a slot in proportion to its mass."""

    def __init__(self, size: int) -> None:
        # Each level is [node, child]; the first holds the leaves and the last has one node.
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // FANOUT)
            self._levels.append(np.zeros((size, FANOUT)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def get(self, slots: np.ndarray) -> np.ndarray:
        return self._levels[0].reshape(-1)[slots]

    def set(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        """Sets the masses of some slots, and updates the sums above them.

        Parents are summed afresh, never adjusted by a difference, so no error builds up.
        """
        self._levels[0].reshape(-1)[slots] = values
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            slots = slots // FANOUT
            if len(children) <= len(slots):
                parents.reshape(-1)[: len(children)] = children.sum(1)
            else:
                parents.reshape(-1)[slots] = children.take(slots, 0).sum(1)

    def find(self, targets: np.ndarray) -> np.ndarray:
        """For each target, the slot whose share of `[0, total)` holds it. Never an empty slot."""
        # The upper levels are one binary search, from the lowest that is cheap to sum up whole.
        top = next(
            i for i, level in enumerate(self._levels) if len(level) <= max(1, len(targets) // 2)
        )
        ends = self._levels[top].cumsum()
        targets = np.minimum(targets, np.nextafter(ends[-1], 0))
        nodes = ends.searchsorted(targets, "right")
        targets = targets - np.where(nodes > 0, ends[nodes - 1], 0)
        each = np.arange(len(targets))
        for level in reversed(self._levels[:top]):
            ends = level.take(nodes, 0).cumsum(1)
            # Rounding can carry a target to the node's very end, past its last filled child.
            targets = np.minimum(targets, np.nextafter(ends[:, -1], 0))
            child = (ends > targets[:, None]).argmax(1)
            targets = targets - np.where(child > 0, ends[each, child - 1], 0)
            nodes = nodes * FANOUT + child
        return nodes
