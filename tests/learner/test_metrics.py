"""The gradient's norm and an algorithm's histograms, from a loss to TensorBoard."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import torch
from support.frozen import Frozen, reconfigured
from support.small_runs import TEN_STEPS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qtroupe.agents import ApeX, Histogram, Loss
from qtroupe.agents.batch import ALONE
from qtroupe.agents.optimizers import Optimizers
from qtroupe.agents.tensors import CPU, to_arrays
from qtroupe.configs.roles import LearnerConfig
from qtroupe.core.errors import ConfigError
from qtroupe.launch import train
from qtroupe.learner.metrics import MAX_HISTOGRAMS, MAX_METRICS, Metrics
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.messages import Heartbeat


class Watched(ApeX):
    cuda_graphs = True

    def loss(self, batch):
        loss, ramp = super().loss(batch), torch.arange(60, device=batch.returns.device)
        own = {
            "errors": Histogram(loss.errors, batch.valid),
            "half": 0.5,
            "a/ramp": Histogram(ramp),
        }
        return Loss(loss.total, loss.errors, own)


def counters_of(**given):
    metrics = Metrics("Mine")
    metrics.add(to_arrays(metrics.as_tensors(given, CPU)))
    return metrics.counters


def test_the_norm_on_literal_numbers_is_of_all_optimisers_before_clipping():
    a, b = torch.zeros(2, requires_grad=True), torch.zeros(1, requires_grad=True)
    named = {"a": torch.optim.SGD([a], 1), "b": torch.optim.SGD([b], 1)}
    optimizers = Optimizers(named, LearnerConfig(max_grad_norm=1), "Mine")
    _, norm = optimizers.step({"a": 3 * a[0] + 4 * a[1], "b": 12 * b[0]}, 1, ALONE)
    assert norm == 13 and [*a.tolist(), *b.tolist()] == pytest.approx([-0.6, -0.8, -1])


def test_the_norm_of_eager_and_replayed_updates_is_that_of_plain_autograd(transport):
    frozen = Frozen(transport, learner__max_grad_norm=1e-3)
    trainer = Trainer(reconfigured(frozen.plan.agent, batch_size=len(frozen.batch.keys)))
    for update in range(6):
        batch = dataclasses.replace(frozen.batch, weights=frozen.batch.weights / (1 + update))
        plain, before = copy.deepcopy(trainer.algorithm), trainer.grad_norm_sum
        plain.loss(trainer.view(trainer.stage(batch).delivery.tensors)).total.backward()
        wanted = sum(one.grad.square().sum().item() for one in plain.network.parameters()) ** 0.5
        trainer.update(batch)
        assert trainer.grad_norm_sum - before == pytest.approx(wanted, rel=1e-5) and wanted > 1e-2
    assert trainer.graph.replays == 3


def test_a_histogram_counts_as_numpy_does_and_only_what_is_valid_and_finite():
    values = torch.randn(5, 40, 3, generator=torch.Generator().manual_seed(0))
    values[0, 0], where = torch.tensor([torch.nan, torch.inf, -torch.inf]), values[..., 1] > -0.5
    where[0, 0] = True
    kept = values[where].numpy()[1:]
    low, high, *counts = counters_of(x=Histogram(values, where)).values()
    assert (low, high, counts) == (kept.min(), kept.max(), np.histogram(kept, 30)[0].tolist())
    assert [*counters_of(x=Histogram(torch.ones(7))).values()][:3] == [1, 1, 7]
    assert counters_of(x=Histogram(torch.ones(0)), y=Histogram(values, where & False)) == {}


def test_the_most_metrics_fit_into_a_heartbeat_and_more_are_refused():
    most = {f"h{i}": Histogram(torch.arange(10**4)) for i in range(MAX_HISTOGRAMS)}
    most |= {f"s{i}": 1.0 for i in range(MAX_METRICS)}
    counters = counters_of(**most) | {f"own{i}": 0 for i in range(50)}
    assert Heartbeat(incarnation="a", ready=True, addresses={}, counters=counters).counters
    with pytest.raises(ConfigError, match="may give 16 histograms, and more is one more"):
        counters_of(**most, more=most["h0"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Histogram([1, 2]), "the histogram x should be of a tensor"),
        (Histogram(torch.ones(2, 3), torch.ones(3) > 0), "should have the first axes"),
        (torch.ones(2), "the metric x should be a scalar"),
    ],
)
def test_a_wrong_metric_is_named(value, message):
    with pytest.raises(ConfigError, match=f"Mine.loss: .*{message}"):
        counters_of(x=value)


def test_replayed_histograms_equal_eager_ones(transport):
    frozen = Frozen(transport, algorithm=Watched, learner__lr=0.1)
    taped = Trainer(reconfigured(frozen.plan.agent, batch_size=len(frozen.batch.keys)))
    for _ in range(6):
        assert (taped.update(frozen.batch) == frozen.trainer.update(frozen.batch)).all()
        assert taped.metrics.counters == frozen.trainer.metrics.counters
    assert taped.graph.replays == 3 and taped.metrics.means() == {"half": 0.5}


def test_both_reach_tensorboard_and_histograms_nothing_else(tmp_path):
    settings = {"algorithm": Watched, "stop.env_steps": 1000}
    train(TEN_STEPS, settings, run_dir=tmp_path, inline=True, quiet=True)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    last = [row for row in rows if "loss" in row][-1]
    assert last["grad_norm"] > 0 and [key for key in last if "/" in key] == ["algorithm/half"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("progress/grad_norm")[-1].value == pytest.approx(last["grad_norm"])
    assert events.Histograms("progress/algorithm/errors")[-1].histogram_value.num == 64
    ramp = events.Histograms("progress/algorithm/a/ramp")[-1].histogram_value
    assert (ramp.min, ramp.max, ramp.bucket_limit[-1], ramp.bucket) == (0, 59, 59, [2] * 30)
