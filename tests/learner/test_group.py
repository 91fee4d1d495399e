"""Several learners behave as one, over the backend that fits their devices."""

import datetime
import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from qtroupe.learner import group

pytestmark = pytest.mark.xdist_group("two learners")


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


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each of two learners reports."""
    store = tmp_path_factory.mktemp("learners") / "store"
    command = [sys.executable, "-m", "support.half_batches", f"file://{store}"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    try:
        return [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_learners_on_half_a_batch_each_make_the_update_of_one(results):
    assert results[0]["weights"] == results[1]["weights"]
    assert results[0]["scaled"] == results[1]["scaled"] and results[0]["scaled_moved"] > 1
    for result in results:
        assert result["moved"] > 1e-3 and result["difference"] < 2e-6


def test_two_learners_have_the_means_variances_and_ranges_of_their_whole_batch(results):
    for result in results:
        assert result["moments"] == pytest.approx(result["moments_alone"], rel=1e-9)


@pytest.mark.parametrize("case", ["adamw", "restored_adamw"])
def test_two_learners_equal_one_with_an_optimiser_of_torchs(results, case):
    """Where the first has restored its optimiser's state, the second's has none yet."""
    first, second = (result[case] for result in results)
    assert first["weights"] == second["weights"] != results[0]["weights"]
    for result in (first, second):
        assert result["moved"] > 1e-3 and result["difference"] < 2e-6


def test_learners_that_stop_at_any_moment_make_the_same_updates_and_destroy_their_group(results):
    first, second = (result["races"] for result in results)
    assert first == second and sum(ended for _, ended, _ in first) > 0
    assert all(begun == ended and not left_over for begun, ended, left_over in first)


def test_a_learner_without_a_batch_hears_that_another_leaves(results):
    assert [result["starved"] for result in results] == [[0, 0, False]] * 2
