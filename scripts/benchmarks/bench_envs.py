"""The pool against Gymnasium's vector environments and EnvPool, in steps per second."""

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import peers
from commands import machine
from env_workloads import ENVS, MAKERS, burn
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from rounds import interleave, rate_of, show, show_ratios

from qtroupe.envs import EnvPool

ROUND_SECONDS = 1.0
THINKING_SECONDS = 0.001  # of a policy, for each environment

Sides = dict[str, Callable[[], float]]


def stepping(envs: VectorEnv, thinking: float = 0) -> Callable[[], float]:
    envs.reset(seed=0)
    rng, choices = np.random.default_rng(0), envs.single_action_space.n

    def step() -> int:
        burn(thinking * ENVS)
        envs.step(rng.integers(choices, size=ENVS))
        return ENVS

    return functools.partial(rate_of, step, ROUND_SECONDS)


def alternating(pool: EnvPool, thinking: float = 0) -> Callable[[], float]:
    pool.reset(seed=0)
    rng, choices, half = np.random.default_rng(0), pool.single_action_space.n, ENVS // 2
    for buffer in (0, 1):
        pool.send(np.zeros(half, int), buffer)

    def step() -> int:
        for buffer in (0, 1):
            pool.recv(buffer)
            burn(thinking * half)
            pool.send(rng.integers(choices, size=half), buffer)
        return ENVS

    return functools.partial(rate_of, step, ROUND_SECONDS)


def contenders(part: str, with_peers: bool, cleanup: contextlib.ExitStack) -> Sides:
    def held(closable: Any) -> Any:
        return cleanup.enter_context(contextlib.closing(closable))

    makers = [MAKERS["slow" if part == "thinking" else part]] * ENVS
    if part == "thinking":
        sides = {}
        for workers in (1, 2):
            one, two = (held(EnvPool(makers, workers=workers, buffers=count)) for count in (1, 2))
            sides[f"one buffer, {workers} workers"] = stepping(one, THINKING_SECONDS)
            sides[f"two buffers, {workers} workers"] = alternating(two, THINKING_SECONDS)
        return sides
    sides = {
        "async": stepping(held(AsyncVectorEnv(makers))),  # first, as it forks
        "sync": stepping(held(SyncVectorEnv(makers))),
        "pool": stepping(held(EnvPool(makers))),
        "pool, two buffers": alternating(held(EnvPool(makers, buffers=2))),
    }
    if with_peers and part == "cartpole":  # EnvPool has only its own C++ environments
        sides["envpool"] = functools.partial(held(peers.Peer("envpool")).measure, ROUND_SECONDS)
    return sides


def main() -> None:
    parts = [*MAKERS, "thinking"]
    parser = argparse.ArgumentParser("scripts/bench envs", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--no-peers", action="store_true", help="without EnvPool")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    results, ratios = {}, {}
    for part in options.part or parts:
        with contextlib.ExitStack() as cleanup:
            sides = contenders(part, not options.no_peers, cleanup)
            results[part] = rates = interleave(sides, options.rounds)
        for name, rate in rates.items():
            print(f"{part}, {name}: {show(rate)}", file=sys.stderr if options.json else None)
        median = {name: rate["median"] for name, rate in rates.items()}
        if part == "thinking":
            one, two = (max(list(median.values())[first::2]) for first in (0, 1))
            ratios["two_buffers_vs_one"] = two / one
        else:
            others = [name for name in median if not name.startswith("pool")]
            ratios |= {f"{part}_vs_{name}": median["pool"] / median[name] for name in others}
    if options.json:
        print(
            json.dumps(
                {"machine": machine(), "steps_per_second": results, "ratios": ratios}, indent=2
            )
        )
    else:
        show_ratios(ratios)


if __name__ == "__main__":
    main()
