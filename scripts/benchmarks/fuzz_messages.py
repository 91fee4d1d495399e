"""The fuzz target for messages: decoding, and replay's checks of chunks and priorities.

An input is one byte that picks a run's layout, then frames that each start with their length.
"""

import dataclasses
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fuzz_values import Scramble, mutated
from pydantic import TypeAdapter

from qtroupe.core.experience import Layout, Packed
from qtroupe.protocol import codec, packing
from qtroupe.protocol.messages import Enqueue, Insert, Message, Sample
from qtroupe.replay.queue import check_rollouts
from qtroupe.replay.server import check_chunk, check_new_priorities

ENVS = 2
LAYOUTS = TypeAdapter(list[Layout])


def join_frames(run: int, frames: Iterable[Any]) -> bytes:
    parts = [bytes(frame) for frame in frames]
    return bytes([run]) + b"".join(len(part).to_bytes(3, "little") + part for part in parts)


def split_frames(data: bytes) -> list[bytes]:
    frames, start = [], 1
    while start < len(data):
        end = start + 3 + int.from_bytes(data[start : start + 3], "little")
        frames.append(data[start + 3 : end])
        start = end
    return frames


class Target:
    def __init__(self, folder: Path) -> None:
        self._layouts = LAYOUTS.validate_python(json.loads((folder / "layouts.json").read_text()))

    def run(self, data: bytes) -> str:
        """Takes a message as far as its receiver would, and says where it ended."""
        try:
            message = codec.decode(split_frames(data))
        except codec.ProtocolError:
            return "refused by the decoder"
        layout = self._layouts[data[0] % len(self._layouts)]
        try:
            if isinstance(message, Insert):
                check_chunk(message.chunk, layout, ENVS, "an actor")
                return "a valid chunk"
            if isinstance(message, Enqueue):
                check_rollouts(message.chunk, layout, ENVS, "an actor")
                return "valid rollouts"
            if isinstance(message, Sample) and message.priorities:
                check_new_priorities(message.priorities.keys, message.priorities.values)
        except codec.ProtocolError:
            return "refused by replay"
        return "decoded"

    def mutate(self, data: bytes, rng: random.Random, scramble: Scramble) -> bytes | None:
        """Changes one field, and encodes the message again with true fingerprints and checksums."""
        try:
            message = codec.decode(split_frames(data))
            fields = mutated(_plain(message), rng, scramble)
            if isinstance(message, Insert):
                columns = (Packed(**one) for one in fields["chunk"]["packed"].values())
                fields["chunk"]["checksum"] = packing.checksum(columns)
            changed = type(message).model_construct(**fields)
            return join_frames(data[0], codec.encode(changed, 1))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            return None  # it was no message, or cannot be written as one


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        value = value.__dict__
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value
