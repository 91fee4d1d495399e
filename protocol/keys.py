"""The one CURVE key pair that all roles of a run share: a cluster's, or else the user's own."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ..core.errors import ConfigError
from ..storage.drafts import drafts
from ..storage.files import is_private, state_folder

_LABEL = "qtroupe-curve-secret-1"


class Keys(NamedTuple):
    """A CURVE key pair, in Z85 text. Servers and clients use the same one."""

    public: bytes
    secret: bytes

    def __repr__(self) -> str:
        return "Keys(…)"  # so that no log or traceback can show them

    def callback(self, domain: str, key: bytes) -> bool:
        """Tells ZeroMQ's authenticator whether to admit a client with this public key.

        A client must prove that it has the secret, so knowing the public key is not enough to get
        in.
        """
        return key == self.public


def write_keys(path: Path) -> None:
    """Writes a new key file that only its owner can read, and never over an existing file."""
    with drafts(path, new=[path]) as (draft,):
        draft.touch(0o600)
        draft.write_text(_new_key())


def hide_from_git(path: Path) -> None:
    """Adds a file to the `info/exclude` of its repository, if it is in one and is not ignored."""

    def git(*arguments: str) -> bytes:
        command = ["git", "-C", str(path.parent), *arguments]
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    with contextlib.suppress(OSError, subprocess.CalledProcessError):  # no git, or no repository
        untracked = ["ls-files", "-z", "--others", "--exclude-standard", "--full-name"]
        if name := git("--literal-pathspecs", *untracked, "--", path.name).rstrip(b"\0"):
            found = git("rev-parse", "--git-path", "info/exclude").removesuffix(b"\n")
            exclude = path.parent / os.fsdecode(found)
            exclude.parent.mkdir(exist_ok=True)
            pattern = re.sub(rb"([*?\[\\ ])", rb"\\\1", name).replace(b"\n", b"?")
            with exclude.open("ab") as file:
                file.write(b"\n/" + pattern + b"\n")


def own_key_file() -> Path:
    """The file with this user's own keys, which is made when it is first needed."""
    path = state_folder() / "user.key"
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(_new_key(), end="", file=draft, flush=True)
                with contextlib.suppress(FileExistsError):  # of roles that start together, one wins
                    os.link(draft.name, path)
    except OSError as error:
        raise ConfigError(
            f"cannot write your own key to {path}: {error.strerror}. Set XDG_STATE_HOME to move it."
        ) from None
    return path


def own_keys_for(address: str) -> Keys | None:
    """The keys that keep a host's other users from an address, unless they cannot reach it."""
    scheme, _, place = address.partition("://")
    in_folder = scheme == "ipc" and not place.startswith("@")  # which is Linux's, and in none
    if scheme == "inproc" or (in_folder and is_private(Path(place).parent)):
        return None
    return read_keys(own_key_file())


def _new_key() -> str:
    return f"{_LABEL} {zmq.curve_keypair()[1].decode()}\n"


def read_keys(path: Path) -> Keys:
    """Reads a file that `write_keys` made. No error message shows any of its contents."""
    try:
        label, secret = path.read_text("utf-8-sig").split()
        if label != _LABEL or len(z85.decode(secret.encode())) != 32:
            raise ValueError
        return Keys(zmq.curve_public(secret.encode()), secret.encode())
    except OSError as error:
        raise ConfigError(f"cluster.key_file: cannot read {path}: {error.strerror}") from None
    except Exception:  # whatever it is, its text could show part of a key
        raise ConfigError(f"cluster.key_file: {path} was not made by `qtroupe keygen`") from None
