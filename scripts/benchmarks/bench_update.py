"""Updates per second of the learner alone, with each of its choices turned the other way."""

import argparse
import functools
import json
import sys
import time

import torch
from bare_learner import Update, ours, plan_of
from processes import machine
from rounds import interleave, rate_of, show

from qtroupe.agents.networks import encoders
from qtroupe.learner.batches import Transitions
from qtroupe.learner.trainer import Trainer

ROUND_SECONDS = 0.6
PRESETS = ["cartpole", "r2d2", "minatar", "pong", "atari-apex"]


def unsliced(update: Update) -> Update:
    def whole() -> int:
        usual, encoders.SLICE_VALUES = encoders.SLICE_VALUES, 2**62
        try:
            return update()
        finally:
            encoders.SLICE_VALUES = usual

    return whole


def choose_passes(trainer: Trainer, one_pass: bool) -> None:
    assert isinstance(trainer._items, Transitions)  # or a renamed attribute would go unnoticed
    trainer._items = Transitions(one_pass)


def compile_network(trainer: Trainer) -> None:
    for network in (trainer.algorithm.network, trainer.algorithm.target.network):
        network.compile(dynamic=False)


def variants(preset: str, compiled: bool) -> dict[str, Update]:
    plan = plan_of(preset, "learner.device=cpu")
    sequences = plan.facts.algorithm.defaults.sequences
    found = {"as shipped": ours(plan)}
    for precision in ("float32", "bfloat16"):
        found[precision] = ours(
            plan_of(preset, "learner.device=cpu", f"learner.precision={precision}")
        )
    if not sequences:
        for name, one_pass in (("one pass", True), ("two passes", False)):
            found[name] = ours(plan, functools.partial(choose_passes, one_pass=one_pass))
    if plan.layout.packed:
        found["whole batch at once"] = unsliced(ours(plan))
    if compiled and not sequences:
        found["compiled"], started = ours(plan, compile_network), time.monotonic()
        found["compiled"]()
        print(f"{preset}: compiling took {time.monotonic() - started:.0f} s", file=sys.stderr)
    if torch.cuda.is_available():
        found["cuda"] = ours(plan_of(preset, "learner.device=cuda"))
        found["cuda, no graph"] = ours(plan_of(preset, "learner.cuda_graphs=false"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench update", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--preset", action="append", help=f"default: {', '.join(PRESETS)}")
    parser.add_argument("--compile", action="store_true", help="try torch.compile, which needs g++")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = {}
    for preset in options.preset or PRESETS:
        sides = {
            name: functools.partial(rate_of, update, ROUND_SECONDS)
            for name, update in variants(preset, options.compile).items()
        }
        results[preset] = interleave(sides, options.rounds)
        for name, rates in results[preset].items():
            print(f"{preset}, {name}: {show(rates)}", file=sys.stderr if options.json else None)
    if options.json:
        report = {"machine": machine(), "updates_per_second": results, "ratios": {}}
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
