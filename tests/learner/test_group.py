"""Which backend carries several learners' gradients."""

import datetime
import socket
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from qtroupe.learner import group


@pytest.mark.parametrize(
    ("other", "backend"),
    [
        ({"uuid": "b", "pci_bus_id": 2}, "nccl"),
        ({"uuid": "b", "pci_domain_id": 1}, "nccl"),
        ({"uuid": "b", "host": "b", "machine": "b"}, "nccl"),
        ({}, "gloo"),
        ({"host": "b"}, "gloo"),  # two containers
        ({"host": "b", "machine": "b"}, "gloo"),  # two sandboxes, which hide the machine
        ({"uuid": "b"}, "gloo"),  # two MIG slices
    ],
)
def test_nccl_is_chosen_only_for_gpus_of_their_own(monkeypatch, other, backend):
    first = {"uuid": "a", "host": "a", "machine": "a"}
    first |= {"pci_domain_id": 0, "pci_bus_id": 1, "pci_device_id": 0}
    gpu, chosen = SimpleNamespace(**first | other), ["gloo"]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(socket, "gethostname", lambda: gpu.host)
    monkeypatch.setattr(group, "machine_identity", lambda: gpu.machine, raising=False)
    monkeypatch.setattr(distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(distributed, "new_group", lambda backend, **_: chosen.append(backend))

    # The second learner comes first here, and finds a like GPU in place of the missing one.
    stored = {}
    store = SimpleNamespace(set=stored.__setitem__, timeout=datetime.timedelta(seconds=1))
    store.get = lambda key: stored.get(key, stored["gpu-1"])
    group.Group(store, 1, 2, torch.device("cuda"))
    vars(gpu).update(first)
    group.Group(store, 0, 2, torch.device("cuda"))
    assert chosen[-1] == backend
