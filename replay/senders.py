"""What replay remembers of the actor in each slot."""

from collections import deque
from dataclasses import dataclass, field

from ..protocol.codec import SupersededError
from .blocks import BlockStore, Streams


@dataclass
class Sender:
    """The actor process that now holds a slot, with the incarnations that held it before."""

    incarnation: str
    streams: Streams
    stored: int = -1  # the number of its newest stored chunk
    predecessors: deque[str] = field(default_factory=lambda: deque(maxlen=16))


class Senders:
    """The `Sender` of each actor slot, with which to detect resent chunks and replaced actors."""

    def __init__(self, blocks: BlockStore, envs: int) -> None:
        self.by_slot: dict[int, Sender] = {}
        self._blocks, self._envs = blocks, envs

    def find(self, slot: int, incarnation: str) -> Sender:
        """Returns a process's `Sender`. An incarnation that has not been seen takes the slot over.

        One that has been replaced gets a SupersededError.
        """
        former = self.by_slot.get(slot)
        if former and former.incarnation == incarnation:
            return former
        sender = Sender(incarnation, Streams(self._envs, self._blocks.depth))
        if former:
            if incarnation in former.predecessors:
                raise SupersededError(f"actor slot {slot} has gone to a newer process")
            sender.predecessors.extend([*former.predecessors, former.incarnation])
            self._blocks.drop(former.streams.recent)
        self.by_slot[slot] = sender
        return sender

    def forget_from(self, first_slot: int) -> None:
        """Frees the blocks of actors that a resumed run no longer has."""
        for slot in [slot for slot in self.by_slot if slot >= first_slot]:
            self._blocks.drop(self.by_slot.pop(slot).streams.recent)
