"""Replay against Reverb and cpprb: items per second through sample and update, and memory."""

import argparse
import contextlib
import functools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peers
from commands import machine
from replay_ours import Ours
from rounds import interleave, show, show_ratios

from qtroupe.configs.loading import load_config

ROUND_SECONDS = 2.0
RECORDED = 50_000  # steps
LARGE = 1_000_000
BATCH, SEQUENCE_BATCH = 512, 64

TRANSITIONS = {"agent.n_step": 3, "learner.batch_size": BATCH}
# Reverb's item has all four rows of a transition, and an action and a reward in each.
FOUR_ROWS = {
    "algorithm": "r2d2",
    "agent": {"burn_in": 0, "sequence_length": 3, "n_step": 1, "stride": 1, "network.lstm": 1},
    "learner.batch_size": BATCH,
}
# 120 frames: three for the first stack, 37 of burn-in, 79 trained and one to bootstrap from.
SEQUENCES = {
    "algorithm": "r2d2",
    "agent": {"burn_in": 37, "sequence_length": 79, "n_step": 1, "stride": 40, "network.lstm": 1},
    "learner.batch_size": SEQUENCE_BATCH,
}


def recording(kind: str) -> Path:
    """Random floats, or random play of Ms. Pac-Man."""
    path = peers.FOLDER / f"{kind}-{RECORDED}.npy"
    if not path.exists():
        rng = np.random.default_rng(0)
        if kind == "vector":
            data = rng.normal(size=(RECORDED, 64)).astype("f")
        else:
            from ale_py import AtariVectorEnv

            env = AtariVectorEnv("ms_pacman", 1, stack_num=1, num_threads=1)
            env.reset(seed=0)
            actions = rng.integers(env.single_action_space.n, size=(RECORDED, 1))
            data = np.stack([env.step(action)[0][0, 0].copy() for action in actions])
        path.parent.mkdir(exist_ok=True)
        np.save(path.with_suffix(".tmp.npy"), data)
        path.with_suffix(".tmp.npy").replace(path)
    return path


def blocks_of(preset: str) -> dict[str, Any]:
    replay = load_config(preset).replay
    return {"replay.block_length": replay.block_length, "replay.compression": replay.compression}


def contenders(part: str, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    path = recording("vector" if part == "vector" else "frames")
    data = np.load(path)

    def ours(settings: dict[str, Any], steps: int = RECORDED, gpu: bool = True) -> Ours:
        side = Ours(data, steps, 1 if part == "vector" else 4, settings, gpu)
        return cleanup.enter_context(contextlib.closing(side))

    def peer(name: str, *arguments: object) -> peers.Peer:
        side = peers.Peer(name, *arguments, isolated=name == "reverb")
        return cleanup.enter_context(contextlib.closing(side))

    if part == "vector":
        return {
            "ours, four rows": ours(FOUR_ROWS),
            "reverb": peer("reverb", path, 4, 1, 4, BATCH),
            "ours, 100k": ours(TRANSITIONS, LARGE // 10),
            "ours, 1M": ours(TRANSITIONS, LARGE),
            "cpprb": peer("cpprb", LARGE, BATCH),
        }
    if part == "frames":
        return {
            "ours": ours(TRANSITIONS | blocks_of("atari-apex")),
            "ours, one thread": ours(TRANSITIONS | blocks_of("atari-apex"), gpu=False),
            "reverb": peer("reverb", path, 7, 1, 7, BATCH),
        }
    return {
        "ours": ours(SEQUENCES | blocks_of("atari-r2d2")),
        "ours, one thread": ours(SEQUENCES | blocks_of("atari-r2d2"), gpu=False),
        "reverb": peer("reverb", path, 120, 40, 40, SEQUENCE_BATCH),
    }


def measure(part: str, rounds: int) -> dict[str, dict[str, Any]]:
    with contextlib.ExitStack() as cleanup:
        sides = contenders(part, cleanup)
        timed = {name: functools.partial(one.measure, ROUND_SECONDS) for name, one in sides.items()}
        if part == "sequences":  # a transition's two stacks are whole as they are decoded
            timed["ours, stacked"] = functools.partial(timed["ours"], stacking=True)
        return {
            name: {"items_per_second": rates} | (sides[name].facts if name in sides else {})
            for name, rates in interleave(timed, rounds).items()
        }


def ratios_of(part: str, sides: dict[str, dict[str, Any]]) -> dict[str, float]:
    rate = {name: side["items_per_second"]["median"] for name, side in sides.items()}
    size = {name: side.get("bytes_per_step", 0) for name, side in sides.items()}
    if part == "vector":
        return {
            "vector_vs_reverb": rate["ours, four rows"] / rate["reverb"],
            "vector_vs_cpprb": rate["ours, 1M"] / rate["cpprb"],
            "vector_1m_vs_100k": rate["ours, 1M"] / rate["ours, 100k"],
            "vector_memory_1m_vs_100k": size["ours, 100k"] / size["ours, 1M"],
        }
    return {
        f"{part}_vs_reverb": rate["ours"] / rate["reverb"],
        f"{part}_memory_vs_reverb": size["reverb"] / size["ours"],
    }


def main() -> None:
    parts = ["vector", "frames", "sequences"]
    parser = argparse.ArgumentParser("scripts/bench replay", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    results, ratios = {}, {}
    for part in options.part or parts:
        results[part] = measure(part, options.rounds)
        ratios |= ratios_of(part, results[part])
        for name, side in results[part].items():
            facts = [f"{value:,.0f} {key}" for key, value in list(side.items())[1:]]
            line = ", ".join([f"{part}: {name}: {show(side['items_per_second'])} items/s", *facts])
            print(line.replace("_", " "), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({"machine": machine(), "parts": results, "ratios": ratios}, indent=2))
    else:
        show_ratios(ratios)


if __name__ == "__main__":
    main()
