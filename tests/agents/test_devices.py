"""The choice of a device, with stand-ins for the GPUs that a test machine lacks."""

from unittest import mock

import numpy as np
import pytest
import torch
from support.frozen import SHIPPED, Frozen, algorithms
from support.rig import weights_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qtroupe.agents import devices, optimizers, tensors
from qtroupe.agents.devices import Backend, choose_device
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.learner.trainer import Trainer
from qtroupe.roles.gpus import FIRST_GPU, gpu_place

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives this process GPUs, by name. torch has no code for a V100."""

    def install(*gpus, built=True, driver_error=None):
        def init():
            raise RuntimeError(driver_error or "No CUDA GPUs are available")

        def run(device):
            if gpus[device.index] == "V100":
                raise RuntimeError("CUDA error: no kernel image is available for execution\nMore.")

        for number in range(len(gpus)):
            (tmp_path / str(number)).mkdir()
            (tmp_path / str(number) / "vendor").write_text("0x10de\n")
            (tmp_path / str(number) / "class").write_text("0x030200\n")
        found = len(gpus) if built and not driver_error else 0
        for name, stand_in in {
            "init": init,
            "is_available": lambda: found > 0,
            "device_count": lambda: found,
            "get_device_name": lambda device: gpus[device.index],
            "get_device_capability": lambda device: (7, 0),
            "get_arch_list": lambda: ["sm_75", "sm_80"],
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(devices, "_run_a_kernel", run)
        monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)

    return install


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ("A100", {"built": False}, "built without CUDA"),
        ("A100", {"driver_error": OLD_DRIVER}, "driver on your system is too old"),
        ("V100", {}, "is sm_70, and torch .* only for sm_75, sm_80"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(machine, caplog, gpu, options, reason):
    machine(gpu, **options)
    assert choose_device("learner.device", "auto").type == "cpu"
    with pytest.raises(ConfigError, match=reason) as refusal:
        choose_device("learner.device", "cuda")
    assert str(refusal.value).partition(" but ")[2] in caplog.messages[0]


def test_a_machine_without_a_gpu_gets_no_warning(machine, caplog):
    machine()
    assert choose_device("learner.device", "auto").type == "cpu" and not caplog.messages


def test_every_role_on_a_gpu_computes_without_tf32(machine, monkeypatch):
    machine("A100")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert choose_device("inference.device", "auto").type == "cuda"
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_a_gpu_that_does_not_work_is_passed_over_for_the_next(machine, caplog):
    machine("A100", "V100", "A100")
    assert [choose_device("key", "auto", place).index for place in range(4)] == [0, 2, 2, 0]
    assert len(caplog.messages) == 1 and "cuda:1 (V100)" in caplog.messages[0]


@pytest.mark.parametrize(
    ("settings", "first", "places"),
    [
        ({"learner.count": 2}, 0, [0, 2, 3]),
        ({"learner.device": "cpu"}, 0, [0, 0, 1]),
        ({"learner.device": "cuda:1"}, 0, [0, 2, 3]),
        ({}, 3, [3, 4, 5]),
    ],
)
def test_learners_and_inference_servers_take_the_gpus_in_turn(monkeypatch, settings, first, places):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv(FIRST_GPU, str(first))
    config = load_config("cartpole", settings)
    processes = [("learner", 0), ("inference", 0), ("inference", 1)]
    assert [gpu_place(config, *process) for process in processes] == places


def test_mps_is_a_device_where_torch_finds_one(machine):
    machine()
    name = load_config("cartpole", ["learner.device=mps"]).learner.device
    with pytest.raises(ConfigError, match="no Apple GPU"):
        choose_device("learner.device", name)


def without_scaling(kernel):
    return lambda *args, grad_scale, found_inf, **kwargs: kernel(*args, **kwargs)


class WithoutFloat64(TorchDispatchMode):
    """A CPU with the limits of Apple's GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = {k: v for k, v in (kwargs or {}).items() if k not in ("grad_scale", "found_inf")}
        result = operation(*args, **kwargs)
        assert all(getattr(one, "dtype", None) != torch.float64 for one in tree_leaves(result))
        return result


@algorithms
def test_updates_are_the_same_within_the_limits_of_mps(transport, monkeypatch, algorithm):
    settings = {"learner__max_grad_norm": 0.01, "learner__adam_eps": 1e-2, "learner__lr": 0.1}
    frozen = Frozen(transport, algorithm=algorithm, **SHIPPED | settings | {"calibrated": False})
    wanted = [frozen.trainer.update(frozen.batch) for _ in range(3)]
    for module in (devices, tensors):
        monkeypatch.setattr(module, "has_float64", lambda _: False)
    monkeypatch.setattr(optimizers, "_kernel_is_right", optimizers._kernel_is_right.__wrapped__)
    with mock.patch.object(torch, "_fused_adam_", without_scaling(torch._fused_adam_)):
        narrow = Trainer(frozen.plan.agent)
    narrow._backend, narrow.graph = Backend(torch.device("cpu", 0)), None  # which is not `CPU`
    with WithoutFloat64():
        got = [narrow.update(frozen.batch) for _ in range(3)]
    assert np.array(got) == pytest.approx(np.array(wanted), rel=1e-3)
    for name, weights in weights_of(frozen.trainer).items():
        assert weights_of(narrow)[name] == pytest.approx(weights, rel=1e-4, abs=1e-5)


def test_repeatable_kernels_leave_the_callers_settings_as_they_were(monkeypatch):
    def settings():
        return torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with devices.repeatable_kernels():
        assert settings() == (False, True)
    assert settings() == (True, False)
