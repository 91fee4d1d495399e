"""Checks the CUDA path against the CPU, and times the published Atari presets on it.

It needs no network, and takes under 10 minutes. It exits with status 1 if a check fails.
`--device cpu` is a rehearsal, in which a CPU's tapes stand in for CUDA graphs.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bare_learner import eager_nature, eager_r2d2, ours, plan_of, random_batch
from commands import command, machine
from rounds import interleave, rate_of, show, show_ratios

from qtroupe.actors.role import acting_policy
from qtroupe.agents.tensors import export_weights
from qtroupe.learner.trainer import Trainer

UPDATES = 8  # three are eager, and one is recorded
# Large steps that Adam does not normalise, so that a wrong gradient shows in the weights.
PLAIN = "learner.batch_size=8", "learner.lr=0.02", "learner.adam_eps=1", "agent.network.lstm=32"
SHORT = "agent.burn_in=2", "agent.sequence_length=4", "agent.stride=2"
TIMED = {"atari-apex": eager_nature, "atari-r2d2": eager_r2d2}
RUN_SECONDS = 150  # at most, for one command

Check = Callable[[], dict[str, Any]]


def moved_weights(preset: str, *settings: str) -> dict[str, np.ndarray]:
    """By how much some updates, each on another batch, change each array of weights."""
    plan = plan_of(preset, *PLAIN, *SHORT, *settings)
    trainer = Trainer(plan.agent)

    def weights() -> dict[str, np.ndarray]:
        arrays = export_weights(trainer.algorithm.network)
        return {
            name: arrays[name].copy() for name, _ in trainer.algorithm.network.named_parameters()
        }

    trainer.update(random_batch(plan, 0))  # whose calibration also changes them
    before = weights()
    for seed in range(1, UPDATES):
        trainer.update(random_batch(plan, seed))
    return {name: after - before[name] for name, after in weights().items()}


@functools.cache
def on_the_cpu(preset: str) -> dict[str, np.ndarray]:
    plain = "learner.device=cpu", "learner.precision=float32", "learner.cuda_graphs=false"
    return moved_weights(preset, *plain)


def check_updates(preset: str, limit: float, *settings: str) -> dict[str, Any]:
    """The worst array counts, since the head's large steps would hide a fault in a convolution."""
    wanted, got = on_the_cpu(preset), moved_weights(preset, *settings)
    errors = {
        name: float(np.linalg.norm(got[name] - one) / (np.linalg.norm(one) + 1e-12))
        for name, one in wanted.items()
    }
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    found = {"relative_error": errors[worst], "of": worst, "limit": limit}
    return found | {"passed": errors[worst] <= limit}


def check_inference(device: str) -> dict[str, Any]:
    """A server's forward pass, in float32."""
    plan = plan_of("atari-r2d2", "learner.precision=float32")
    here, there = acting_policy(plan, "cpu"), acting_policy(plan, device)
    there.load(here.export())
    rows = {name: one[0] for name, one in random_batch(plan, 0).rows.items()}
    state = np.ones((plan.config.learner.batch_size, 1, *here.state_shape), np.float32)
    wanted, got = (one.forward(rows, state, False).outputs["q"] for one in (here, there))
    error = float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    return {"relative_error": error, "limit": 0.01, "passed": error <= 0.01}


def qtroupe(*arguments: object) -> None:
    subprocess.run(command(*arguments), check=True, stdout=sys.stderr, timeout=RUN_SECONDS)


def check_run(device: str) -> dict[str, Any]:
    """Remote inference and training on the device, then a resume on the CPU, and one back."""
    with tempfile.TemporaryDirectory() as folder:
        run, updates = Path(folder, "run"), []
        start = ["train", "cartpole", "--run-dir", run, "actors.inference=remote"]
        legs = [
            (start, device, 8000),
            (["resume", run], "cpu", 16_000),
            (["resume", run], device, 10**6),
        ]
        for arguments, place, steps in legs:
            places = [f"learner.device={place}", f"inference.device={place}"]
            qtroupe(*arguments, *places, f"stop.env_steps={steps}", "stop.eval_return=475")
            summary = json.loads((run / "summary.json").read_text())
            updates.append(summary["updates"])
    passed = 0 < updates[0] <= updates[1] <= updates[2] and summary["stop_reason"] == "eval_return"
    return {"updates": updates, "score": summary["eval_return"], "passed": passed}


def live_rate(preset: str, seconds: float, *settings: str) -> float:
    """Updates per second through real processes, over the second half of a run."""
    with tempfile.TemporaryDirectory() as folder:
        quick = ["replay.warmup=1500", "replay.capacity=1e5", "replay.ratio=null", "actors.count=2"]
        quick += ["actors.envs=4", "evaluation={every: 1e9, episodes: 1, time_limit: 10}"]
        quick += ["checkpoint.replay=false", f"stop.seconds={seconds}"]
        qtroupe("train", preset, *quick, *settings, "--run-dir", Path(folder, "run"))
        lines = map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())
    rows = [row for row in lines if row["kind"] == "progress" and row["updates"]][:-1]
    first, last = rows[len(rows) // 2], rows[-1]
    return (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])


def time_preset(preset: str, device: str, seconds: float) -> dict[str, Any]:
    # A CPU would take minutes over the published batches.
    settings = [f"learner.device={device}", *["learner.batch_size=2"] * (device == "cpu")]
    plan = plan_of(preset, *settings)
    updates = {"bare": ours(plan), "eager": TIMED[preset](plan, torch.device(device))}
    for _ in range(UPDATES if device != "cpu" else 0):
        updates["bare"]()
    sides = {name: functools.partial(rate_of, one, seconds / 20) for name, one in updates.items()}
    rates = interleave(sides, 3)
    del updates, sides
    torch.cuda.empty_cache()
    live = live_rate(preset, seconds, *settings, f"inference.device={device}")
    print(
        f"{preset}: live {live:.2f}, bare {show(rates['bare'])}, eager {show(rates['eager'])}",
        file=sys.stderr,
    )
    return rates | {"live": live, "passed": live > 0}


def attempt(name: str, check: Check) -> dict[str, Any]:
    """A GPU is scarce, so one failure must not hide the other results."""
    try:
        result = check()
    except Exception as error:
        traceback.print_exc()
        result = {"passed": False, "error": repr(error)}
    print(f"{name}: {'ok' if result['passed'] else 'FAILED'} {result}", file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench gpu", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--device", default="cuda", help="`cpu` for a rehearsal")
    parser.add_argument("--seconds", type=float, default=40, help="of each live run")
    options = parser.parse_args()
    device = options.device
    if device != "cpu" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. `--device cpu` rehearses.")
    torch.set_num_threads(1)
    here, exact = f"learner.device={device}", "learner.precision=float32"
    ways = {
        "eager": (0.01, here, exact, "learner.cuda_graphs=false"),
        "graph": (0.01, here, exact),
        "bfloat16": (0.2, here, "learner.precision=bfloat16"),
    }
    checks: dict[str, Check] = {
        f"{preset}, {way}": functools.partial(check_updates, preset, *settings)
        for preset in TIMED
        for way, settings in ways.items()
    }
    checks["inference"] = functools.partial(check_inference, device)
    checks["remote inference and resume"] = functools.partial(check_run, device)
    checks |= {one: functools.partial(time_preset, one, device, options.seconds) for one in TIMED}
    results, ratios = {name: attempt(name, check) for name, check in checks.items()}, {}
    for preset in [one for one in TIMED if results[one]["passed"]]:
        bare, eager = (results[preset][side]["median"] for side in ("bare", "eager"))
        ratios[f"{preset}_bare_vs_eager"] = bare / eager
        ratios[f"{preset}_live_vs_bare"] = results[preset]["live"] / bare
    if options.json:
        facts = machine() | {"gpu": None if device == "cpu" else torch.cuda.get_device_name(device)}
        print(json.dumps({"machine": facts, "results": results, "ratios": ratios}, indent=2))
    else:
        show_ratios(ratios)
    sys.exit(0 if all(one["passed"] for one in results.values()) else 1)


if __name__ == "__main__":
    main()
