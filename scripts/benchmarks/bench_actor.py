"""A whole actor against a bare loop, and local against remote inference for 8 actors."""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from bare_learner import plan_of
from commands import command, end, machine, proportional_mib, wait_for_seconds, workload
from rounds import interleave, rate_of, show, show_ratios, spread
from shard_process import ShardProcess

from qtroupe.actors.actor import Actor, Interaction
from qtroupe.actors.inference import LocalInference
from qtroupe.actors.role import acting_policy, make_shipper
from qtroupe.core.experience import Version, Weights
from qtroupe.envs.atari import plays_atari
from qtroupe.envs.opening import open_envs
from qtroupe.protocol.clients import ReplayWriter
from qtroupe.protocol.messages import Done, GetWeights, NewWeights
from qtroupe.protocol.sockets import Server, Transport
from qtroupe.protocol.weights import WeightsReader
from qtroupe.roles.place import Plan
from qtroupe.tools.status import fetch_status

ROUND_SECONDS = 1.5
FLEET_SECONDS = 6
ACTORS = 8
VERSIONS_PER_SECOND = 10  # of the weights


def bare_loop(plan: Plan) -> Callable[[], int]:
    """The same network, on environments with nothing of ours around them."""
    count, policy = plan.config.actors.envs, acting_policy(plan, "cpu")

    def choose(observations: np.ndarray) -> np.ndarray:
        forward = policy.forward({"observation": observations}, None, decides=False)
        return forward.outputs["q"][:, 0].argmax(-1)

    if plays_atari(plan.config.env):
        from ale_py import AtariVectorEnv

        games = AtariVectorEnv("pong", count, num_threads=1)
        screens = games.reset(seed=0)[0]

        def play() -> int:
            nonlocal screens
            screens = games.step(choose(screens[:, None]))[0]
            return count

        return play

    envs = [gym.make(plan.config.env.id, disable_env_checker=True) for _ in range(count)]
    batch = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])[:, None]

    def act() -> int:
        for row, (env, action) in enumerate(zip(envs, choose(batch).tolist(), strict=True)):
            observation, _, terminated, truncated, _ = env.step(action)
            batch[row] = env.reset()[0] if terminated or truncated else observation
        return count

    return act


def whole_actor(plan: Plan, cleanup: contextlib.ExitStack) -> Callable[[], float]:
    """It ships to a real replay process over TCP, and asks for weights after each chunk."""
    shard = cleanup.enter_context(contextlib.closing(ShardProcess(plan, None)))
    transport = cleanup.enter_context(Transport())
    policy, learner = acting_policy(plan, "cpu"), Server(transport, "tcp://127.0.0.1:*")
    arrays = policy.export()
    envs = open_envs(plan.config.env, plan.spec, plan.config.actors.envs)
    inference = LocalInference(policy, WeightsReader(transport, learner.address))
    interaction = Interaction(plan.agent, plan.facts.algorithm, envs, slot=0, lease=0)
    shipper = make_shipper(plan, inference, ReplayWriter(transport, shard.address, 0, "a"))
    actor = Actor(interaction, inference, shipper)

    def give(request: GetWeights, _: object) -> Done | NewWeights:
        version = Version("learner", int(time.monotonic() * VERSIONS_PER_SECOND))
        return (
            Done() if request.have == version else NewWeights(weights=Weights(version, 0, arrays))
        )

    def act() -> float:
        before = actor.counters()["env_steps"]
        for _ in range(plan.layout.block_length):
            actor.step(0.02)
        learner.serve(give, 0)
        return actor.counters()["env_steps"] - before

    return act


def against_bare(preset: str, rounds: int) -> dict[str, Any]:
    plan = plan_of(preset, "replay.ratio=null")
    with contextlib.ExitStack() as cleanup:
        loops = {"actor": whole_actor(plan, cleanup), "bare": bare_loop(plan)}
        sides = {
            name: functools.partial(rate_of, loop, ROUND_SECONDS) for name, loop in loops.items()
        }
        return interleave(sides, rounds)


def fleet(inference: str) -> tuple[float, float]:
    """Steps per second, and MiB of the actors and servers. The warm-up keeps the learner idle."""
    settings = [f"actors.count={ACTORS}", f"actors.inference={inference}", "evaluation.every=1e9"]
    settings += ["replay.warmup=2e6", "replay.capacity=2e6", "checkpoint.replay=false"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = command("train", workload("minatar"), *settings, "--run-dir", folder)
        run = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        try:
            first = wait_for_seconds(run, folder, 2)
            time.sleep(FLEET_SECONDS)
            last = fetch_status(folder, None)
            acting = [row["pid"] for row in last["roles"] if row["role"] in ("actor", "inference")]
            memory = sum(map(proportional_mib, acting))
        finally:
            end(run, 15)
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"]), memory


def local_against_remote(rounds: int) -> dict[str, Any]:
    runs = [{mode: fleet(mode) for mode in ("local", "remote")} for _ in range(rounds)]
    return {
        f"{mode}{unit}": spread([one[mode][index] for one in runs])
        for mode in runs[0]
        for index, unit in enumerate(("", ", MiB"))
    }


def main() -> None:
    parts = ["minatar", "pong", "inference"]
    parser = argparse.ArgumentParser("scripts/bench actor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)

    results, ratios = {}, {}
    for part in options.part or parts:
        if part == "inference":
            results[part] = sides = local_against_remote(min(options.rounds, 3))
            ratios["remote_vs_local"] = sides["remote"]["median"] / sides["local"]["median"]
            ratios["local_memory_vs_remote"] = (
                sides["local, MiB"]["median"] / sides["remote, MiB"]["median"]
            )
        else:
            results[part] = sides = against_bare(part, options.rounds)
            ratios[f"{part}_vs_bare"] = sides["actor"]["median"] / sides["bare"]["median"]
        for name, rates in sides.items():
            print(f"{part}, {name}: {show(rates)}", file=sys.stderr if options.json else None)
    if options.json:
        print(json.dumps({"machine": machine(), "parts": results, "ratios": ratios}, indent=2))
    else:
        show_ratios(ratios)


if __name__ == "__main__":
    main()
