"""When an update is replayed as a CUDA graph, with stand-ins for CUDA's streams and capture."""

import contextlib
import dataclasses
import logging
from unittest import mock

import numpy as np
import pytest
import torch
from support.rig import plan_for

from qtroupe.agents.devices import CudaBackend
from qtroupe.agents.graphs.recorded import CudaGraph
from qtroupe.agents.tensors import CPU, to_tensors
from qtroupe.core.experience import Batch, allocate
from qtroupe.learner import updater
from qtroupe.learner.trainer import Trainer

META, CUDA = torch.device("meta"), torch.device("cuda", 0)


class Graph:
    """A replay repeats the calls that `Cuda.update` noted during the capture."""

    def __init__(self):
        self.calls, self.replays = [], 0

    def replay(self):
        self.replays += 1
        for call in self.calls:
            call()


class Cuda:
    """Stands in for `torch.cuda`. As there, a failed capture does not restore the stream."""

    def __init__(self, monkeypatch):
        self.graphs, self.capturing, self.fails = [], None, False
        self.main = self.current = self.warmed = mock.Mock()
        self.generator = mock.Mock()
        for name, stand_in in {
            "set_device": mock.Mock(),
            "Stream": lambda _: mock.Mock(),
            "CUDAGraph": Graph,
            "graph_pool_handle": mock.Mock(),
            "default_generators": {0: self.generator},
            "current_stream": lambda _: self.current,
            "stream": self.stream,
            "graph": self.capture,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=0, _=torch.empty, **k: _(*a, **k))

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        self.warmed = self.warmed if stream is self.main else stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def capture(self, graph, pool, stream, **__):
        assert stream is self.warmed  # or autograd warns of its nodes from the warm-up
        self.graphs.append(graph)
        before, self.current, self.capturing = self.current, mock.Mock(), graph
        yield
        self.capturing = None
        if self.fails:
            raise RuntimeError("CUDA error: operation failed during capture\nMore.")
        self.current = before

    def update(self, tensors):
        """Each tensor's checksum."""
        output = torch.zeros(len(tensors))

        def compute():
            for place, one in enumerate(tensors.values()):
                output[place] = (one.flatten() * torch.arange(one.numel())).sum()

        self.capturing.calls.append(compute) if self.capturing else compute()
        return output


@pytest.fixture
def cuda(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    return Cuda(monkeypatch)


def graphed(update):
    """Runs it as a trainer on a GPU does, and gives its output on the host."""
    graph = CudaGraph(lambda tensors: {"loss": torch.zeros(()), "x": update(tensors)}, list, CUDA)
    return lambda tensors: CudaBackend(CUDA).download(graph(tensors)).tensors["x"]


def notices(caplog):
    return [one.getMessage() for one in caplog.records if getattr(one, "notice", False)]


def misaligned(array):
    """As it arrives behind a header of another length."""
    frame = bytearray(b"\0" + array.tobytes())
    return np.frombuffer(frame, array.dtype, offset=1).reshape(array.shape)


def batches_that_lose_their_alignment(plan):
    layout, rng = plan.layout, np.random.default_rng(0)
    for update in range(9):
        rows, records = allocate(layout.rows, len(layout.offsets), 8), allocate(layout.records, 8)
        for column in (rows | records).values():
            column[:] = rng.integers(2, size=column.shape)
        ones = np.ones(8, int)
        batch = Batch(np.arange(8), np.ones(8, np.float32), 0 * ones, ones, rows, records)
        if update >= 5:
            rows, records = ({k: misaligned(v) for k, v in one.items()} for one in (rows, records))
        yield dataclasses.replace(batch, rows=rows, records=records)


def test_a_graph_and_a_tape_stay_in_use_when_batches_lose_their_alignment(cuda):
    plan = plan_for("Spell", learner__batch_size=8, learner__device="cpu")
    trainer, run = Trainer(plan.agent), graphed(cuda.update)
    for batch in batches_that_lose_their_alignment(plan):
        tensors = trainer.stage(batch).delivery.tensors
        assert torch.equal(run(tensors), cuda.update(tensors))
        trainer.update(batch)
    assert cuda.graphs[0].replays == trainer.graph.replays == 6


def test_a_graph_takes_any_strides_and_says_once_that_a_shape_does_not_fit(cuda, caplog):
    rng, run = np.random.default_rng(0), graphed(cuda.update)
    arrays = [rng.random((3, 3), np.float32) for _ in range(9)]
    for array in [*arrays[:4], arrays[4].T, arrays[5][:2], arrays[6][:1], arrays[7].T, arrays[8]]:
        tensors = to_tensors({"x": array}, CPU)
        assert torch.equal(run(tensors), cuda.update(tensors))
    assert cuda.graphs[0].replays == 4
    assert len(notices(caplog)) == 1 and "another shape" in notices(caplog)[0]


def test_a_failed_capture_falls_back(cuda, caplog):
    cuda.fails, run = True, graphed(cuda.update)
    for update in range(6):
        tensors = {"x": torch.tensor([0.0, update])}
        assert run(tensors).item() == update
        assert cuda.current is cuda.main
    assert [graph.replays for graph in cuda.graphs] == [0]
    cuda.generator.graphsafe_set_state.assert_called_once_with(cuda.generator.clone_state())
    assert notices(caplog) == [
        "computing without a graph, which affects only the speed: its capture failed: CUDA error: "
        "operation failed during capture"
    ]


@pytest.mark.parametrize(
    ("code", "obstacle"),
    [
        (lambda x: x * torch.tensor([1.0, 2.0]).to(x.device), "from Python's values"),
        (lambda x: x + torch.ones(2).to(x.device), "between the host and the device"),
        (lambda x: x[torch.arange(1)], "between the host and the device"),
        (lambda x: x * x.sum().item(), "reads a tensor's values"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda x: x[x > 0], "reads a tensor's values"),
        (lambda x: x.where(x > 0, 1.0) * torch.ones(()), None),
    ],
)
def test_the_trial_vetoes_an_exchange_with_the_host(cuda, caplog, code, obstacle):
    class WithValues(torch.utils._python_dispatch.TorchDispatchMode):
        """Answers the reads that a meta tensor cannot."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._local_scalar_dense.default:
                return True if args[0].dtype == torch.bool else 1.0
            indexes = operator is torch.ops.aten.index.Tensor
            return args[0].clone() if indexes else operator(*args, **(kwargs or {}))

    def update(tensors):
        code(tensors["x"])
        return torch.zeros(1)

    run = graphed(update)
    with WithValues():
        for _ in range(5):
            run({"x": torch.ones(2, device=META)})
    assert len(cuda.graphs) == (obstacle is None)
    assert [obstacle in one for one in notices(caplog)] == [True] * bool(obstacle)


@pytest.mark.parametrize("algorithm", ["apex", "novelty"])
def test_the_trial_lets_the_built_in_updates_through(cuda, monkeypatch, caplog, algorithm):
    small = {"agent__sequence_length": 2, "agent__burn_in": 0, "learner__batch_size": 8}
    # Its tables of joint actions go to the device in the first update.
    env = {"env__id": "action_envs:Checking-v0", "kwargs": {"space": "multi"}}
    plan = plan_for("Spell", algorithm=algorithm, **small | env)
    monkeypatch.setattr(updater, "choose_device", lambda *_: META)
    trainer = Trainer(plan.agent)
    graph = CudaGraph(trainer.gradient_step, trainer._tensors, CUDA)
    delivery = trainer.stage(next(batches_that_lose_their_alignment(plan))).delivery
    tensors = trainer._backend.receive(delivery)
    for _ in range(4):
        graph(tensors)
    assert graph.replays == 1 and not notices(caplog)


def test_a_trainer_on_a_gpu_takes_a_graph_unless_it_says_quietly_why_not(cuda, caplog):
    plans = [
        plan_for("Spell", learner__optimizer=name, learner__device="cpu")
        for name in ("adam", "sgd")
    ]
    trainers = [Trainer(plan.agent) for plan in plans]
    assert trainers[0].graph and not trainers[1].graph
    (record,) = [one for one in caplog.records if "without a graph" in one.getMessage()]
    assert record.levelno == logging.DEBUG and not notices(caplog)
    for trainer in trainers:
        trainer.device = CUDA
    assert [type(one._make_graph()) for one in trainers] == [CudaGraph, type(None)]
    assert [one.endswith("allowed for the optimiser") for one in notices(caplog)] == [True]
