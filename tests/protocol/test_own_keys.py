"""With no key file, sockets admit only their own user. And keys stay out of git."""

import os
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.commands import free_address

from qtroupe.actors import InferenceClient, InferenceServer
from qtroupe.agents import load_policy
from qtroupe.cli.cluster import keygen
from qtroupe.configs.cluster import ClusterConfig
from qtroupe.launch import RunError
from qtroupe.protocol.messages import Done, GetStatus, Status
from qtroupe.protocol.sockets import Client, Server, Transport
from qtroupe.roles.addresses import open_transport
from qtroupe.tools.status import fetch_status

ROOT = Path(__file__).parents[2]


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Switches to the home of a user."""
    return lambda user: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))


def is_heard(server, transport, seconds=0.3):
    client, heard = Client(transport, server.address, "a server"), []
    client.send(GetStatus())
    server.serve(lambda message, _: heard.append(message) or Done(), seconds)
    return bool(heard)


@pytest.mark.parametrize("kind", ["loopback", "shared folder"])
def test_roles_that_are_started_by_hand_hear_only_their_own_user(become, address, kind):
    Path(address.removeprefix("ipc://")).parent.chmod(0o755)
    cluster = ClusterConfig(coordinator=free_address() if kind == "loopback" else address)
    become("owner")
    with open_transport(cluster) as serving, open_transport(cluster) as own, Transport() as plain:
        server = Server(serving, cluster.coordinator)
        become("other")
        with open_transport(cluster) as others:
            assert not is_heard(server, others) and not is_heard(server, plain)
        assert is_heard(server, own, 10)


def test_a_private_folder_needs_no_encryption(become, address):
    become("owner")
    with open_transport(ClusterConfig(coordinator=address)) as serving, Transport() as plain:
        server = Server(serving, address)
        assert is_heard(server, plain, 10)


@pytest.mark.parametrize("insecure", [False, True])
def test_status_reaches_a_run_with_own_keys_or_none(become, insecure):
    become("owner")
    cluster = ClusterConfig(coordinator=free_address(), insecure=insecure)
    with open_transport(cluster) as transport, ThreadPoolExecutor() as pool:
        server = Server(transport, cluster.coordinator)
        asked = pool.submit(fetch_status, cluster.coordinator, None)
        while not asked.done():
            server.serve(lambda *_: Status(report={"phase": "running"}), 0.05)
    assert asked.result()["phase"] == "running"


def test_an_inference_server_answers_only_its_own_user(become):
    become("owner")
    policy = load_policy(ROOT / "tests/stored/run-3-scales")
    with InferenceServer(policy) as server:
        with InferenceClient(server.address) as client:
            shape = policy.runner.agent.env.leaves[0].shape
            assert client.step(np.zeros((3, *shape), np.float32)).action.shape == (3,)
        become("other")
        with pytest.raises(RunError, match="another user's"):
            InferenceClient(server.address, timeout=0.5)


def test_roles_that_start_together_make_one_private_key(become):
    from qtroupe.protocol.keys import own_key_file, read_keys

    become("owner")
    ready = threading.Barrier(8)

    def start(_):
        ready.wait()
        return read_keys(own_key_file())

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(8)))) == 1
    path = own_key_file()
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_state_folder_of_someone_else_is_not_used(become, tmp_path, monkeypatch):
    from qtroupe.storage import files

    become("other")
    (tmp_path / "other/qtroupe").mkdir(parents=True)
    os.chown(tmp_path / "other/qtroupe", 12345, 12345)
    monkeypatch.setattr(files, "_SHARED_BASE", tmp_path)
    assert files.state_folder() == tmp_path / "qtroupe-user-0"


@pytest.mark.parametrize("name", ["qtroupe.key", "keys/a [secret]*"])
def test_git_ignores_what_keygen_writes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    keygen(Path(name))
    Path(f"{name}.md").touch()
    untracked = subprocess.check_output(["git", "ls-files", "-z", "--others", "--exclude-standard"])
    assert Path(name).exists() and untracked == f"{name}.md\0".encode()
