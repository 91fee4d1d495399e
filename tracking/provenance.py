"""What each start of a run was made with: packages, the git commit and the command."""

import datetime
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from .lines import append_whole, open_lines


def installed_packages() -> dict[str, str]:
    """Their versions by name. Of several, the one that an import finds."""
    found = [one.metadata for one in importlib.metadata.distributions()]
    versions = {one["Name"]: one["Version"] for one in reversed(found) if one["Name"]}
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
        append_whole(lines, json.dumps(start).encode() + b"\n")


def _git_state() -> dict[str, Any] | None:
    """The working directory's commit, and whether tracked files differ.

    None outside a repository.
    """
    if not shutil.which("git"):
        return None
    command = [
        "git",
        "--no-optional-locks",
        "status",
        "--porcelain=v2",
        "--branch",
        "--untracked-files=no",
    ]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    lines = result.stdout.decode(errors="replace").splitlines()
    if result.returncode:
        return None
    return {"commit": lines[0].split()[-1], "changed": not lines[-1].startswith("#")}
