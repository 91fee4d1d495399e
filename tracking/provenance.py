"""What each start of a run was made with: packages, the git commit and the command."""

import contextlib
import datetime
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..core.errors import ConfigError
from ..storage.files import append_whole, open_lines, state_folder
from .run_folder import RunFolder

_WRITING_SECONDS = 3  # from the time in a line, which is rounded down, until it is in the file
_HEADER = re.compile(r"^(Name|Version): *(.+)", re.MULTILINE)


class GitState(BaseModel, strict=True):
    commit: str
    changed: bool  # whether tracked files differ from the commit


class Start(BaseModel, strict=True):
    """What commands read from a line of `provenance.jsonl`."""

    command: list[str]
    started: str = ""
    git: GitState | None = None
    place: str | None = None  # which the earliest releases did not record


def installed_packages() -> dict[str, str]:
    """Their versions by name. Of several, the one that an import finds."""
    # Parsing all of their metadata would take several times as long.
    texts = [one.read_text("METADATA") or one.read_text("PKG-INFO") for one in distributions()]
    found = [dict(_HEADER.findall(text.partition("\n\n")[0])) for text in texts if text]
    versions = {one["Name"]: one.get("Version", "") for one in reversed(found) if "Name" in one}
    return dict(sorted(versions.items()))


def record_start(path: Path, origin: dict[str, Any], packages: dict[str, str]) -> None:
    """Appends a JSON line that describes this start or resume to the file at `path`."""
    start = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": sys.orig_argv,
        "directory": str(Path.cwd()),
        "git": _git_state(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "packages": packages,
    }
    start |= {"start": origin} if origin else {}
    with open_lines(path) as lines:
        append_whole(lines, json.dumps(start | {"place": _place_of(path)}).encode() + b"\n")


def was_started_here(folder: RunFolder, starts: list[Start]) -> bool:
    """Whether this user made the last of a run's `starts`, in these very files and not in a copy.

    Owning them does not show it, since a user also owns what they download. But only the kernel
    sets the time of a file's last change, which for a copy is the time of copying.
    """
    try:
        facts, start = folder.provenance.stat(), starts[-1]
        delay = facts.st_ctime - datetime.datetime.fromisoformat(start.started).timestamp()
        owners = {path.stat().st_uid for path in (folder.config, folder.marker) if path.exists()}
    except (OSError, LookupError, ValueError):
        return False
    # An early release renamed the file after writing it, which changed it once more.
    as_written = max(abs(facts.st_ctime - facts.st_mtime), delay) < _WRITING_SECONDS and delay > -1
    owned = owners | {facts.st_uid} == {os.geteuid()}
    return as_written and owned and start.place in (None, _place_of(folder.provenance))


def _place_of(path: Path) -> str:
    """A digest of which file this is, and of who uses it, where several share one account."""
    user = None
    with contextlib.suppress(ConfigError):
        user = state_folder()
    return hashlib.sha256(os.fsencode(f"{path.stat().st_ino} {user}")).hexdigest()[:16]


def _git_state() -> dict[str, Any] | None:
    """The working directory's `GitState`, or None outside a repository."""
    if not shutil.which("git"):
        return None
    command = shlex.split("git --no-optional-locks status --porcelain=v2 --branch -uno")
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    lines = result.stdout.decode(errors="replace").splitlines()
    if result.returncode:
        return None
    return {"commit": lines[0].split()[-1], "changed": not lines[-1].startswith("#")}
