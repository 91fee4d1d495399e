"""The private folder in which qtroupe keeps a user's own key and the record of their runs."""

import contextlib
import os
import stat
from pathlib import Path

from ..core.errors import ConfigError
from .files import user_path

_SHARED_BASE = Path("/tmp")  # not TMPDIR, which differs between one user's jobs


def state_folder() -> Path:
    """`$XDG_STATE_HOME/qtroupe`, or a folder in `/tmp` for a user who cannot have that.

    It is created if need be. A folder that belongs to someone else is never used.
    """
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    usual = (base if base.is_absolute() else user_path("~/.local/state")) / "qtroupe"
    for folder in (usual, _SHARED_BASE / f"qtroupe-user-{os.geteuid()}"):
        with contextlib.suppress(OSError):
            if folder.is_absolute():  # `~` stays as it is for a user with no home
                folder.mkdir(0o700, parents=True, exist_ok=True)
                found = folder.resolve() if folder is usual else folder  # /tmp's link is anyone's
                if found.lstat().st_uid == os.geteuid() and not is_private(found):
                    found.chmod(0o700)
                if is_private(found):
                    return folder
    raise ConfigError(f"{usual} should be a folder for you alone. Set XDG_STATE_HOME to move it.")


def is_private(folder: Path) -> bool:
    """Whether it is a folder of this user's, and no link, that nobody else can enter."""
    try:
        facts = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.geteuid() and not facts.st_mode & 0o77
