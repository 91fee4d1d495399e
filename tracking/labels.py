"""`labels.json`: the names that the user gave to the task and the variant of a sweep's run."""

import hashlib
import json
import re
from typing import NamedTuple

from pydantic import TypeAdapter

from ..core.errors import ConfigError
from ..storage.files import read_bytes
from ..storage.upgrade import LABELS
from .run_folder import RunFolder

FILE = "labels.json"
_LONGEST_IN_PATH = 40


class Labels(NamedTuple):
    """Each is empty where the sweep has no list of that kind."""

    task: str = ""
    variant: str = ""

    def in_name(self) -> list[str]:
        """The start of the run folder's name, as `key=value`. It is safe in paths and scripts."""
        return [f"{kind}={_in_path(label)}" for kind, label in self._asdict().items() if label]

    def dump(self) -> str:
        return json.dumps({"format": LABELS.number} | self._asdict()) + "\n"


def read_labels(folder: RunFolder) -> Labels:
    """A run's labels. If their file is lost or damaged, they are spelt as in the folder's name."""
    path = folder.path / FILE
    try:
        stored = LABELS.read(path, json.loads(read_bytes(path)))
        return TypeAdapter(Labels).validate_python([stored[kind] for kind in Labels._fields])
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, KeyError):
        named = re.match(r"(?:task=([^,]+),)?(?:variant=([^,]+),)?(.*,)?seed=\d", folder.path.name)
        return Labels(named[1] or "", named[2] or "") if named else Labels()


def _in_path(label: str) -> str:
    """A digest keeps apart the labels that differ only where they had to be changed."""
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", label)[:_LONGEST_IN_PATH]
    return plain if plain == label else f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"
