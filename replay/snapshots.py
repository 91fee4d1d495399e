"""Incremental snapshots of a shard.

Blocks and records never change, so each is written once, in a *piece*. A snapshot is a small
archive that names its pieces and holds what does change: priorities, the limiter and the senders.

The server's thread copies one piece at a time, and another thread writes it. So serving goes on,
and memory grows by one piece at most.
"""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ..core.errors import ConfigError
from ..storage.archive import Archive, ArchiveSeries, DamagedError, add_prefix, strip_prefix
from ..storage.files import UnreadableError
from .blocks import SERIAL
from .shard import Shard

PIECE_BYTES = 2**24
_SLOW_SECONDS = 60.0
_log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """The name of one piece's file, and which blocks and records it holds.

    Blocks and records are numbered in the order of their arrival. The ranges are half-open.
    """

    name: str
    first_block: int
    end_block: int
    first_record: int
    end_record: int

    def is_needed(self, live_blocks: np.ndarray, evicted_records: int) -> bool:
        """Whether it still holds a live block, or a record that has not been evicted."""
        first, end = np.searchsorted(live_blocks, [self.first_block, self.end_block])
        return bool(end > first) or self.end_record > max(self.first_record, evicted_records)


class Snapshots:
    """Writes a snapshot of a shard `every` so many seconds, and restores the newest one."""

    def __init__(self, series: ArchiveSeries, every: float) -> None:
        self.written = 0
        self._series, self._every = series, every
        self._due_at = time.monotonic() + every
        self._pieces: list[Piece] = []
        self._warned_of_delay = self._failing = False
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None  # which has the state to itself until it is done

    def restore(self, make_shard: Callable[[], Shard]) -> Shard:
        """The shard of the newest whole snapshot, or an empty one if there is none."""
        try:
            shard = self._series.newest(lambda saved: self._load(saved, make_shard()))
            return shard or make_shard()
        except DamagedError as error:
            _log.warning("%s. No snapshot is whole, so replay fills anew.", error)
            return make_shard()
        except ConfigError:
            raise
        except (ValueError, LookupError) as error:  # older runs cannot tell an edited config
            raise ConfigError(
                f"the snapshot in {self._series.folder} was made with other settings ({error}). "
                "Restore the run's config.yaml, or remove that folder for replay to fill anew."
            ) from None

    def step(self, shard: Shard) -> None:
        """Moves a snapshot that is due one piece on. Never waits for the disk."""
        if self._writing and not self._writing.done():
            return
        self._finish_write()
        late = time.monotonic() - self._due_at
        if late > max(self._every, _SLOW_SECONDS) and not self._warned_of_delay:
            self._warned_of_delay = True
            _log.warning("a snapshot has taken %.0f s so far: the disk may be too slow", late)
        if late >= 0:
            self._writing = self._writer.submit(self._next_write(shard))

    def save(self, shard: Shard) -> None:
        """Writes a snapshot of this very moment, and waits for it."""
        self._finish_write()
        folder = self._series.folder
        if not all((folder / piece.name).exists() for piece in self._pieces):  # deleted meanwhile
            self._pieces = []
        folder.mkdir(parents=True, exist_ok=True)
        before = self.written
        while self.written == before:
            self._next_write(shard)()

    def close(self) -> None:
        self._writer.shutdown()
        self._series.close()

    def _next_write(self, shard: Shard) -> Callable[[], None]:
        """Copies the next piece, and the snapshot if that is the last, for any thread to write."""
        table, live = shard.table, shard.table.blocks.serials()
        self._pieces = [old for old in self._pieces if old.is_needed(live, table.evicted)]
        first_block = max((old.end_block for old in self._pieces), default=0)
        first_record = max([table.evicted, *(old.end_record for old in self._pieces)])
        unsaved = live[np.searchsorted(live, first_block) :]
        blocks = table.blocks.export(unsaved, PIECE_BYTES // 2)
        records = table.export(first_record, PIECE_BYTES // 2)
        serials, end_record = blocks[SERIAL], first_record + len(records["#steps"])
        end_block = int(serials[-1]) + 1 if len(serials) else first_block
        name = f"piece-{uuid.uuid4().hex}.npz"
        piece = Piece(name, first_block, end_block, first_record, end_record)
        new = [piece] if piece.is_needed(live, table.evicted) else []
        caught_up = len(serials) == len(unsaved) and end_record == table.added
        snapshot = _describe(shard, self._pieces + new, live) if caught_up else None
        arrays = add_prefix("blocks", blocks) | add_prefix("records", records)

        def write() -> None:
            try:
                if new:
                    self._series.write(self._series.folder / name, Archive({}, arrays))
                    self._pieces.append(piece)
                if snapshot:
                    self._series.add(snapshot)
                    self._due_at, self._failing = time.monotonic() + self._every, False
                    self.written += 1
            finally:  # also on a full disk, or pieces of a snapshot that never ends would pile up
                with contextlib.suppress(UnreadableError):  # then any piece may still be needed
                    self._remove_unused()

        return write

    def _finish_write(self) -> None:
        """Waits for the write under way, if any. After one that failed, the snapshot is put off."""
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except (OSError, UnreadableError) as error:
            if not self._failing:
                _log.warning("could not write a snapshot; the earlier ones stand: %s", error)
            self._due_at, self._failing = time.monotonic() + self._every, True

    def _remove_unused(self) -> None:
        """Deletes the piece files that neither the next snapshot nor a kept one needs."""
        used = {piece.name for piece in self._pieces}
        for path in self._series.paths():
            with contextlib.suppress(DamagedError):
                used |= {name for name, *_ in self._series.read(path, arrays=False).facts["pieces"]}
        for path in self._series.folder.glob("piece-*.npz"):
            if path.name not in used:
                path.unlink()

    def _load(self, snapshot: Archive, shard: Shard) -> Shard:
        """Fills an empty shard from a snapshot and its pieces."""
        (facts, arrays), table = snapshot, shard.table
        pieces = [Piece(*piece) for piece in facts["pieces"]]
        table.blocks.reserve(arrays["live_blocks"], facts["added_blocks"])
        table.reserve(facts["evicted_records"], arrays["masses"], facts["alpha"])
        for piece in pieces:
            stored = self._series.read(self._series.folder / piece.name).arrays
            table.blocks.restore(strip_prefix("blocks", stored))
            table.restore(piece.first_record, strip_prefix("records", stored))
        for slot, incarnation, stored_chunk in facts["senders"]:
            sender = shard.sender(slot, incarnation)
            if len(arrays[f"next_number/{slot}"]) > len(sender.streams.next_number):
                raise ValueError("actors.envs was larger")
            sender.stored = stored_chunk
            # After a resume with more actors.envs, a new sender takes the place of this one.
            sender.streams.next_number = arrays[f"next_number/{slot}"]
            sender.streams.recent = table.blocks.reserved_slots(arrays[f"recent/{slot}"])
            table.blocks.hold(sender.streams.recent)
        shard.limiter.restore(facts["collected"], facts["trained"], facts["ratio"])
        shard.rng.bit_generator.state = facts["rng"]
        self._pieces = pieces
        _log.info("restored %d items, which hold %d steps", len(table), table.steps)
        return shard


def _describe(shard: Shard, pieces: list[Piece], live_blocks: np.ndarray) -> Archive:
    """The snapshot's own archive: the list of its pieces, and all of the state that changes."""
    table, senders = shard.table, shard.senders
    facts = {
        "pieces": pieces,
        "added_blocks": table.blocks.added,
        "evicted_records": table.evicted,
        "senders": [[slot, sender.incarnation, sender.stored] for slot, sender in senders.items()],
        "collected": shard.limiter.collected,
        "trained": shard.limiter.trained,
        "ratio": shard.limiter.ratio,
        "alpha": table.alpha,
        "rng": shard.rng.bit_generator.state,
    }
    arrays = {"live_blocks": live_blocks, "masses": table.masses()}
    for slot, sender in senders.items():
        arrays[f"recent/{slot}"] = table.blocks.serials_of(sender.streams.recent)
        arrays[f"next_number/{slot}"] = sender.streams.next_number.copy()
    return Archive(facts, arrays)
