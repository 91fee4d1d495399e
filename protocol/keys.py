"""The one CURVE key pair that all roles of a cluster share."""

from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ..core.drafts import drafts
from ..core.errors import ConfigError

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
        draft.write_text(f"{_LABEL} {zmq.curve_keypair()[1].decode()}\n")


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
