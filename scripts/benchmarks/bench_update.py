"""Updates per second of the learner alone, on a batch in memory, on each device that there is."""

import argparse
import json
import statistics
import time

import numpy as np
import torch

from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Batch, allocate
from qtroupe.core.spec import EnvSpec, Leaf
from qtroupe.launch.plan import make_plan
from qtroupe.learner.trainer import Trainer

ROUNDS = 5
ROUND_SECONDS = 1.0
PIXELS = Leaf((), (4, 84, 84), "uint8")
WORKLOADS = {
    "cartpole": ("cartpole", Leaf((), (4,), "float32"), []),
    "position-only-cartpole": ("position-only-cartpole", Leaf((), (2,), "float32"), []),
    "minatar": ("minatar", Leaf((), (10, 10, 4), "bool"), []),
    "nature": ("minatar", PIXELS, ["agent.network.hidden=[512]", "learner.batch_size=128"]),
}


def measure(preset: str, leaf: Leaf, overrides: list[str], device: str) -> list[float]:
    config = load_config(preset, [*overrides, f"learner.device={device}"])
    plan = make_plan(config, EnvSpec((leaf,), actions=4))
    layout, size, rng = plan.layout, config.learner.batch_size, np.random.default_rng(0)
    rows, records = allocate(layout.rows, len(layout.offsets), size), allocate(layout.records, size)
    for column in (*rows.values(), *records.values()):
        column[:] = rng.integers(2, size=column.shape)
    before, after = np.full(size, layout.max_before), np.full(size, layout.max_after)
    batch = Batch(np.arange(size), np.ones(size, np.float32), before, after, rows, records)
    trainer, rates = Trainer(config, plan.blueprint), []
    for _ in range(1 + ROUNDS):
        started, first = time.perf_counter(), trainer.updates
        while time.perf_counter() - started < ROUND_SECONDS:
            trainer.update(batch)  # it returns priorities, so the device has finished
        rates.append((trainer.updates - first) / (time.perf_counter() - started))
    return rates[1:]  # the first round warms up


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench update", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, dict[str, float]] = {}
    for name, workload in WORKLOADS.items():
        for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
            rates = measure(*workload, device)
            middle = statistics.median(rates)
            results[f"{name}/{device}"] = {"median": middle, "min": min(rates), "max": max(rates)}
            if not options.json:
                print(f"{name} on {device}: {middle:.1f}/s ({min(rates):.1f} to {max(rates):.1f})")
    if options.json:
        print(json.dumps({"updates_per_second": results, "ratios": {}}, indent=2))


if __name__ == "__main__":
    main()
