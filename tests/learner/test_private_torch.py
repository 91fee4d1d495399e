"""Where a private part of torch has changed, training gives the plain path's results."""

import functools
import logging
import sys

import numpy as np
import pytest
import torch
from support.rig import plan_for

from qtroupe.agents import optimizers
from qtroupe.agents.graphs import dispatch
from qtroupe.agents.graphs.recorded import Tapes
from qtroupe.core.experience import Batch, allocate
from qtroupe.learner.trainer import Trainer

SMALL = {"agent__network__hidden": [256], "learner__batch_size": 32, "learner__device": "cpu"}
SMALL |= {"learner__lr_decay_updates": 5, "learner__max_grad_norm": 0.1, "learner__adam_eps": 1e-3}


@functools.cache
def plan(graphs):
    return plan_for("Spell", learner__cuda_graphs=graphs, **SMALL)


def trained(graphs):
    trainer, layout = Trainer(plan(graphs).agent), plan(graphs).layout
    rng, ones = np.random.default_rng(0), np.ones(32, int)
    for _ in range(7):
        rows, records = allocate(layout.rows, 2, 32), allocate(layout.records, 32)
        for column in (rows | records).values():
            column[:] = rng.integers(2, size=column.shape)
        trainer.update(Batch(np.arange(32), np.float32(ones), 0 * ones, ones, rows, records))
    return np.concatenate([one.ravel() for one in trainer.export_state().arrays.values()])


def fails(*_, **__):
    raise TypeError("it takes other arguments now")


def ignoring(name, kernel=torch._fused_adam_):
    return lambda *args, **kwargs: kernel(*args, **kwargs | {name: None})


@pytest.mark.parametrize("kernel", [fails, ignoring("grad_scale"), ignoring("found_inf")])
def test_a_changed_adam_kernel_gives_way_to_plain_adam(monkeypatch, caplog, kernel):
    caplog.set_level(logging.INFO)
    wanted = trained(graphs=True)
    assert "plain Adam" not in caplog.text
    monkeypatch.setattr(torch, "_fused_adam_", kernel)
    monkeypatch.setattr(optimizers, "_kernel_is_right", optimizers._kernel_is_right.__wrapped__)
    assert trained(graphs=True) == pytest.approx(wanted, abs=1e-6)
    assert "plain Adam" in caplog.text


def test_plain_adam_skips_a_bad_update_too():
    weights, one = torch.ones(3), torch.ones(())
    adam = optimizers.FusedAdam([weights], plan(True).config.learner, fused=False)
    adam.step([weights / 2], None, 0 * one)
    before = [tensor.clone() for tensor in (weights, *adam.state().values())]
    adam.step([weights * torch.inf], one * torch.nan, one)
    assert all(map(torch.equal, before, (weights, *adam.state().values()))) and weights[0] < 1


def swapping_by(stand_in):
    return pytest.param(
        lambda patch: patch.setattr(torch.UntypedStorage, "_swap_data_ptr_", stand_in),
        marks=pytest.mark.skipif(not dispatch._CAN_SWAP, reason="this torch only copies"),
    )


@pytest.mark.parametrize(
    "change",
    [
        swapping_by(lambda *_: None),
        swapping_by(fails),
        lambda patch: patch.setattr(torch.ops.aten.mm.default, "_schema", None),
        lambda patch: patch.setitem(sys.modules, "qtroupe.agents.graphs.dispatch", None),
    ],
    ids=["wrong replay", "failing replay", "failing record", "failing import"],
)
def test_a_changed_torch_gives_the_weights_of_eager_updates(monkeypatch, caplog, change):
    caplog.set_level(logging.DEBUG)
    wanted, _ = trained(graphs=False), plan(True)
    change(monkeypatch)
    assert (trained(graphs=True) == wanted).all() and caplog.text.count("without a graph") == 1


def test_code_that_a_tape_would_freeze_runs_as_it_is():
    rng, holder = np.random.default_rng(0), {"mean": torch.zeros(())}

    def assigns(tensors):
        holder["mean"] = holder["mean"] + tensors["x"]
        return holder["mean"]

    draws = Tapes(lambda tensors: tensors["x"] * rng.random())
    assigning = Tapes(assigns, state=lambda: [holder["mean"]])
    one = {"x": torch.ones(())}
    assert [draws(one).item() for _ in range(6)] == pytest.approx(
        np.random.default_rng(0).random(6)
    )
    assert [assigning(one).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
