"""Rollouts as they travel from actors through replay's queue to the learner.

A rollout is a stretch of one environment's [rows](experience.py) that runs on across episode ends.
Its last row is there only to bootstrap from, and is the first row of the next rollout.
"""

from dataclasses import dataclass

import numpy as np

from .experience import TERMINATED, Arrays, Column, Layout, Packed, Version

# Columns of a rollout's rows, beside those of its layout.
ACTED = "acted"  # False for a final observation, for the rollout's last row, and for padding
STATE_INDEX = "state_index"  # into `states`, where a sequence starts. Elsewhere it is NO_STATE.
FRAME_INDEX = "frame_index"  # into each of `frames`, for each place of the row's stack
NO_STATE = -1


def rollout_columns(layout: Layout) -> dict[str, Column]:
    """The columns of a `RolloutChunk`'s rows."""
    columns = layout.plain_rows | dict.fromkeys((ACTED, TERMINATED), Column((), "bool"))
    if layout.records:
        columns[STATE_INDEX] = Column((), "int32")
    if layout.packed:
        columns[FRAME_INDEX] = Column((layout.stack,), "int32")
    return columns


@dataclass(frozen=True)
class RolloutChunk:
    """One shipment of an actor: a rollout of each of its environments."""

    version: Version  # of the weights with which it began
    seconds: float  # that a whole rollout takes at this actor's pace, or 0 if it has no steps
    rows: Arrays  # [time, env, ...]
    states: np.ndarray | None  # [sequence, player, ...] recurrent, from before each first row
    frames: dict[str, Packed]  # the layout's packed columns, each as one block of frames

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.rows[ACTED]))

    @property
    def frame_count(self) -> int:
        return int(self.rows[FRAME_INDEX].max()) + 1
