"""Updates per second of the learner alone, with its own choices and with fixed ones."""

import argparse
import functools
import json
import sys
import time

import torch
from bare_learner import Update, ours, plan_of
from rounds import interleave, rate_of, show, show_ratios

from processes import machine
from qtroupe.agents.devices import may_mix
from qtroupe.agents.networks.encoders import LAYOUTS
from qtroupe.agents.tuning import Tuning
from qtroupe.launch.plan import Plan
from qtroupe.learner.trainer import Trainer

ROUND_SECONDS = 0.6
AUTO = "auto"
PRESETS = ["cartpole", "r2d2", "minatar", "pong", "atari-apex"]


def fixed(plan: Plan, **choices: object) -> Update:
    return ours(plan, lambda trainer: trainer.use(Tuning(**choices)), timed=False)


def compile_network(trainer: Trainer) -> None:
    for network in (trainer.algorithm.network, trainer.algorithm.target.network):
        network.compile(dynamic=False)


def variants(preset: str, compiled: bool, bfloat16: bool) -> dict[str, Update]:
    plan = plan_of(preset, "learner.device=cpu")
    sequences = plan.facts.algorithm.defaults.sequences
    found = {AUTO: ours(plan), "float32": fixed(plan)}
    if may_mix(plan.config, plan.agent.network) and bfloat16:
        found["bfloat16"] = fixed(plan, precision="bfloat16")
    if not sequences:
        found["one pass"] = fixed(plan, one_pass=True)
    if plan.agent.network.convolves:
        found |= {layout: fixed(plan, layout=layout) for layout in LAYOUTS[1:]}
    eager = plan_of(preset, "learner.device=cpu", "learner.cuda_graphs=false")
    found["no graph"] = ours(eager)
    if compiled and not sequences:
        started = time.monotonic()
        found["compiled"] = ours(eager, compile_network, timed=False)
        print(f"{preset}: compiling took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench update", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--preset", action="append", help=f"default: {', '.join(PRESETS)}")
    parser.add_argument("--compile", action="store_true", help="try torch.compile, which needs g++")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--no-bfloat16", action="store_true", help="where emulating it takes minutes"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    results, ratios = {}, {}
    for preset in options.preset or PRESETS:
        sides = {
            name: functools.partial(rate_of, update, ROUND_SECONDS)
            for name, update in variants(preset, options.compile, not options.no_bfloat16).items()
        }
        results[preset] = interleave(sides, options.rounds)
        for name, rates in results[preset].items():
            print(f"{preset}, {name}: {show(rates)}", file=sys.stderr if options.json else None)
        medians = {name: rates["median"] for name, rates in results[preset].items()}
        ratios[f"{preset}_auto_vs_best_fixed"] = medians.pop(AUTO) / max(medians.values())
    if not options.json:
        show_ratios(ratios)
    else:
        report = {"machine": machine(), "updates_per_second": results, "ratios": ratios}
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
