"""The JSON files of a run folder. Parsing what lacks their form raises ValueError or TypeError."""

import dataclasses
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from ..core.spec import EnvSpec
from ..storage.files import read_bytes
from ..storage.upgrade import RUN

_COUNTERS = ("seconds", "env_steps", "updates")
_LARGEST_COUNT = 2**63


@dataclass(frozen=True)
class Marker:
    """The contents of `run.json`. `config` is the text of the config with which it last trained."""

    id: str
    spec: EnvSpec | None
    config: str | None = None


class _Git(BaseModel):
    commit: str
    changed: bool


class _Start(BaseModel):
    command: list[str]
    git: _Git | None = None


class _Contact(BaseModel):
    address: str
    key_file: str | None


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def dump_marker(marker: Marker) -> bytes:
    fields = {"format": RUN.number} | dataclasses.asdict(marker)
    return json.dumps(fields, indent=2).encode() + b"\n"


def parse_marker(path: Path) -> Marker:
    """Raises ConfigError for the marker of a later release."""
    fields = json.loads(read_bytes(path))
    if not (isinstance(fields, dict) and "format" in fields):
        raise ValueError("it has no format")
    return TypeAdapter(Marker).validate_python(RUN.read(path, fields))


def parse_metrics(line: bytes) -> dict[str, Any]:
    row = json.loads(line)
    if not (isinstance(row, dict) and isinstance(row.get("kind"), str)):
        raise ValueError("it has no kind")
    numbers = all(isinstance(one, int | float) for name, one in row.items() if name != "kind")
    if not (numbers and all(0 <= row.get(name, -1) < _LARGEST_COUNT for name in _COUNTERS)):
        raise ValueError("it should have counters, and only numbers")
    return row


def parse_start(line: bytes) -> dict[str, Any]:
    start = json.loads(line)
    _Start.model_validate(start, strict=True)
    return start


def parse_contact(data: bytes) -> dict[str, Any]:
    return _Contact.model_validate(json.loads(data)).model_dump()
