"""Scores with continuous and compound actions, alone and beside Stable-Baselines3 and SBX."""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from beside_sb3 import logged
from commands import machine
from peers import python_with
from timed_training import Task, describe, measure, measure_seeds, use_examples

from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.evaluation.rounds import finish
from qtroupe.evaluation.scoring import Dealer
from qtroupe.tools.baseline import Baseline

SECONDS, EPISODES = 300, 20
RATIOS = (8, 32, 128)
PEERS = ["SB3 PPO", *(f"{name} SAC:{ratio}" for name in ("SB3", "SBX") for ratio in RATIOS)]
RACES = ("half-cheetah", "hopper")
# The −100 for a fall would otherwise teach it to stand still.
BIPEDAL = (
    *("agent.reward_clip=1", "agent.gamma=0.99", "replay.alpha=0.6"),
    "algorithm.kwargs.noise=0.6",
    "algorithm.kwargs.least_noise=0.2",
)
_TRIAL_SECONDS = 20


def mujoco(
    env: str, mark: float, seeds: int = 1, seconds: float = SECONDS, more: tuple[str, ...] = ()
) -> Task:
    settings = f"env.id={env}", "stop.env_steps=null", *more
    return Task("mujoco", mark, seconds, seeds, settings, episodes=EPISODES)


TASKS = {
    "half-cheetah": mujoco("HalfCheetah-v5", 6500, 3),
    "hopper": mujoco("Hopper-v5", 2300, 3),
    "walker": mujoco("Walker2d-v5", 2500),
    "ant": mujoco("Ant-v5", 2500),
    "half-cheetah-long": mujoco("HalfCheetah-v5", 9500, seconds=900),
    "bipedal-walker": mujoco("BipedalWalker-v3", 280, seconds=600, more=BIPEDAL),
    "pendulum": Task({"env.id": "Pendulum-v1"}, -170, 20, 1, margin=11),
    "lunar-lander": Task({"env.id": "LunarLanderContinuous-v3"}, 200, 120, 1),
    "inventory": Task({"env.id": "inventory:Inventory"}, 0, 120, 1, margin=12),
}


def prepared(name: str, seed: int, stop_at_mark: bool, mark: float | None) -> Task:
    task = TASKS[name] if mark is None else replace(TASKS[name], mark=mark)
    if name == "inventory":  # within 5% of the rule, on the seeds that score the first run
        config = load_config(task.config)
        spec = probe_env(config.env, 0)
        with contextlib.closing(open_envs(config.env, spec, 1)) as envs:
            seat = functools.partial(Baseline("inventory:base_stock").seat, spec)
            dealer = Dealer(envs, seat, config.evaluation.max_steps)
            rule = finish(dealer.score(task.episodes, 1000 * seed)).mean_return
        task = replace(task, mark=round(1.05 * rule, 1))
    return stopping_at(task, task.mark) if stop_at_mark else task


def stopping_at(task: Task, mark: float) -> Task:
    """The task, ended by a score a little above the mark, as scores are noisy."""
    goal = f"stop.eval_return={mark + 0.05 * abs(mark)}"
    return replace(task, mark=mark, overrides=(*task.overrides, goal))


def run_peer(task: Task, peer: str, seed: int, seconds: float, threads: int) -> dict[str, Any]:
    model, _, ratio = peer.partition(":")
    env = task.overrides[0].removeprefix("env.id=")
    command = [python_with("sb3"), Path(__file__).with_name("peer_control.py")]
    job = {"env": env, "model": model, "ratio": int(ratio or 0), "seed": seed, "threads": threads}
    job |= {"seconds": seconds, "episodes": EPISODES * (seconds > _TRIAL_SECONDS)}
    given = json.dumps(job | {"started": time.monotonic()})
    output = subprocess.check_output([*command, given], text=True)
    return logged(job | json.loads(output.splitlines()[-1]))


def best_threads(task: Task, peer: str) -> int:
    """One or two, whichever gets further in a short trial. JAX chooses its own."""
    if peer.startswith("SBX"):
        return 1
    return max(
        (1, 2), key=lambda count: run_peer(task, peer, 0, _TRIAL_SECONDS, count)["env_steps"]
    )


def race(task: Task, peers: list[str], seeds: range, threads: int | None) -> dict[str, Any]:
    """Each peer gets the first seed, and the best gets the others. Then we go for its median."""
    chosen = {peer: threads or best_threads(task, peer) for peer in peers}
    first = {peer: run_peer(task, peer, seeds[0], SECONDS, chosen[peer]) for peer in peers}
    best = max(first, key=lambda peer: first[peer]["score"])
    runs = [first[best], *(run_peer(task, best, seed, SECONDS, chosen[best]) for seed in seeds[1:])]
    score = statistics.median(run["score"] for run in runs)
    ours = [measure(stopping_at(task, score), seed) for seed in seeds]
    seconds = statistics.median(run["seconds"] if run["reached"] else float("inf") for run in ours)
    return {"peers": first, "best": best, "score": score, "ours": ours, "ratio": SECONDS / seconds}


def describe_race(name: str, result: dict[str, Any]) -> str:
    peers = ", ".join(f"{peer} {run['score']:.0f}" for peer, run in result["peers"].items())
    ours = ", ".join(f"{run['score']:.0f} in {run['seconds']:.0f} s" for run in result["ours"])
    return (
        f"{name}, peers after {SECONDS} s: {peers}\n"
        f"  to {result['score']:.0f} of {result['best']}: {ours}; ratio {result['ratio']:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench control", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", choices=["scores", "peers"], help="default: both, in 3 hours")
    parser.add_argument("--task", action="append", choices=TASKS, help="default: all")
    parser.add_argument("--peer", action="append", choices=PEERS, help="with its replay ratio")
    parser.add_argument("--peer-threads", type=int, help="default: the faster of 1 and 2")
    parser.add_argument("--seeds", type=int, help="default: each task's own number")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--stop-at-mark", action="store_true", help="and not at the time limit")
    parser.add_argument(
        "--mark", type=float, help="in place of each task's, such as a peer's score"
    )
    options = parser.parse_args()
    use_examples()

    scores, races, lines = {}, {}, []
    for name in options.task or TASKS:
        first = options.first_seed
        seeds = range(first, first + (options.seeds or TASKS[name].seeds))
        if options.part != "peers":
            scores[name] = measure_seeds(
                name, prepared(name, first, options.stop_at_mark, options.mark), seeds
            )
            lines.append(describe(name, scores[name]))
        if options.part != "scores" and name in RACES:
            races[name] = race(TASKS[name], options.peer or PEERS, seeds, options.peer_threads)
            lines.append(describe_race(name, races[name]))
    report = {"machine": machine(), "scores": scores, "races": races}
    print(json.dumps(report, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
