"""Times to a score, and a minute of defaults, beside Stable-Baselines3, SBX and Sample Factory."""

import dataclasses
import functools
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from peers import ISOLATED, python_with
from timed_training import Task, measure

Run = dict[str, Any]
_RACE_SECONDS = 300
_TRIAL_SECONDS = 12
_DEFAULTS_SECONDS = 60
_START_AND_EXIT_SECONDS = 7
_FINAL_SCORING_SECONDS = 2  # and the exit, which are on our clock and not on the peer's
_ERRORS = 2  # standard errors that make a difference


class Race(NamedTuple):
    preset: str
    env: str
    models: tuple[str, ...]
    mark: float
    seeds: int
    epsilon: float = 0  # at which both sides are scored


class Chore(NamedTuple):
    env: str
    held_out: bool
    models: tuple[str, ...] = ("PPO", "DQN")
    ceiling: float | None = None  # ends either side's run, since no policy can score more


_MEMORY = ("RecurrentPPO",)
_DISCOUNTS = ("RecurrentPPO, γ 0.2", "RecurrentPPO, γ 0.5")
_SBX = ("SBX DQN, ratio 4", "SBX DQN, ratio 1")
_APPO = ("Sample Factory, serial", "Sample Factory, processes")
_BREAKOUT = "minatar", "MinAtar/Breakout-v0"
RACES = {
    "cartpole_vs_dqn": Race("cartpole", "CartPole-v1", ("DQN, RL Zoo",), 475, 5),
    "cartpole_vs_sbx": Race("cartpole", "CartPole-v1", ("SBX DQN, RL Zoo", _SBX[0]), 475, 3),
    "cartpole_vs_sample_factory": Race("cartpole", "CartPole-v1", _APPO, 475, 3),
    "breakout_vs_sbx": Race(*_BREAKOUT, _SBX, 10, 3, 0.1),
    "breakout_vs_sample_factory": Race(*_BREAKOUT, _APPO, 10, 3, 0.1),
    "repeat_previous_vs_recurrent_ppo": Race(
        "repeat-previous", "popgym-RepeatPreviousEasy-v0", _DISCOUNTS, 0.95, 3
    ),
}
CHORES = [
    Chore("CartPole-v1", False, ceiling=500),
    Chore("Acrobot-v1", False),
    Chore("MountainCar-v0", False),
    Chore("Taxi-v4", False, ("MaskablePPO", "DQN")),
    Chore("MiniGrid-DoorKey-5x5-v0", False),
    Chore("popgym-RepeatPreviousEasy-v0", False, _MEMORY, 0.9999),
    Chore("LunarLander-v3", True),
    Chore("CliffWalking-v1", True, ceiling=-13),
    Chore("MiniGrid-Empty-8x8-v0", True, ceiling=0.9613),
    Chore("popgym-RepeatFirstEasy-v0", True, _MEMORY, 0.9999),
]


def sb3(
    env: str,
    model: str,
    seed: int,
    seconds: float,
    goal: float | None,
    threads: int = 1,
    scored: bool = True,
    epsilon: float = 0,
    **more: Any,
) -> Run:
    peer = "sample_factory" if model.startswith("Sample Factory") else "sb3"
    command = [python_with(peer), Path(__file__).with_name(f"peer_{peer}.py")]
    command = [*ISOLATED, *command] if peer == "sample_factory" else command
    job = {"env": env, "model": model, "seed": seed, "threads": threads, "epsilon": epsilon}
    clock = {"seconds": seconds, "goal": goal, "scored": scored, "started": time.monotonic()}
    output = subprocess.check_output([*command, json.dumps(job | more | clock)], text=True)
    return logged(job | json.loads(output.splitlines()[-1]))


def ours(name: str, task: Task, seed: int) -> Run:
    run = measure(task, seed)
    return logged({"task": name} | {key: run[key] for key in run.keys() - {"curve"}})


def logged(run: Run) -> Run:
    print(json.dumps(run, sort_keys=True), file=sys.stderr, flush=True)
    return run


def median(runs: Sequence[Run], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def steps_in_a_trial(env: str, model: str, threads: int) -> int:
    return sb3(env, model, 0, _TRIAL_SECONDS, None, threads, scored=False)["env_steps"]


def race(one: Race, seeds: Sequence[int], peer_seconds: float) -> dict[str, Any]:
    """Both stop at the mark itself. Our time includes the exit, and the peer's does not.

    Each of the peer's settings gets the first seed, and the fastest gets the others. A run that
    misses the mark counts with `peer_seconds`, so the ratio is then a lower bound.
    """
    counts = () if one.models[0].startswith(("SBX", "Sample Factory")) else (1, 2)  # of torch's
    trials = {threads: steps_in_a_trial(one.env, one.models[0], threads) for threads in counts}
    threads = max(trials, key=lambda count: trials[count], default=1)
    goal = (f"stop.eval_return={one.mark}",)
    task = Task(one.preset, one.mark, _RACE_SECONDS, 0, goal, epsilon=one.epsilon)
    theirs = functools.partial(sb3, one.env, goal=one.mark, threads=threads, epsilon=one.epsilon)
    own, peer = [ours(one.preset, task, seeds[0])], []
    for model in one.models:
        limit = peer[0]["seconds"] if peer else peer_seconds
        run = theirs(model, seeds[0], limit)
        closer = peer and not peer[0]["reached"] and run["score"] > peer[0]["score"]
        peer = [run] if run["reached"] or closer or not peer else peer
    for seed in seeds[1:]:
        own.append(ours(one.preset, task, seed))
        peer.append(theirs(peer[0]["model"], seed, peer_seconds))
    training = statistics.median(run["seconds"] - run["evaluating_seconds"] for run in peer)
    return {
        "ratio": median(peer, "seconds") / median(own, "seconds"),
        "ratio_without_the_peers_evaluations": training / median(own, "seconds"),
        "trials": trials,
        "ours": own,
        "peer": peer,
    }


def both(work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """Two of the peer's runs at once, with one thread and one core each."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, jobs))


def peer_defaults(chores: Sequence[Chore], seeds: Sequence[int]) -> dict[str, list[Run]]:
    """Each of its algorithms gets the first seed, and the best one gets the others."""

    def run(job: tuple[Chore, str, int]) -> Run:
        chore, model, seed = job
        return sb3(chore.env, model, seed, _DEFAULTS_SECONDS, chore.ceiling)

    python_with("sb3")  # installs it once, and not in both threads
    first = both(run, [(one, model, seeds[0]) for one in chores for model in one.models])
    best = {
        one: max((r for r in first if r["env"] == one.env), key=lambda r: r["score"])
        for one in chores
    }
    rest = both(run, [(one, best[one]["model"], seed) for one in chores for seed in seeds[1:]])
    return {one.env: [best[one], *(r for r in rest if r["env"] == one.env)] for one in chores}


def own_defaults(chore: Chore, seeds: Sequence[int]) -> list[Run]:
    config = {"algorithm": "r2d2" if chore.models == _MEMORY else "apex", "env": {"id": chore.env}}
    goal = (f"stop.eval_return={json.dumps(chore.ceiling)}",)
    task = Task(config, 0, _DEFAULTS_SECONDS, 0, goal, margin=_START_AND_EXIT_SECONDS)
    first = dataclasses.replace(task, beside_random=True)
    return [ours(chore.env, task if seed != seeds[0] else first, seed) for seed in seeds]


def verdict(own: Sequence[Run], peer: Sequence[Run]) -> str:
    """Of the runs with the median score."""
    mine, theirs = (sorted(runs, key=lambda r: r["score"])[len(runs) // 2] for runs in (own, peer))
    chance, chance_error = own[0]["random_score"], own[0]["random_standard_error"]
    if median(own, "seconds") > _DEFAULTS_SECONDS + _FINAL_SCORING_SECONDS:
        return "over time"
    if mine["score"] - chance <= 2 * _ERRORS * math.hypot(mine["standard_error"], chance_error):
        return "not above random play"
    noise = _ERRORS * math.hypot(mine["standard_error"], theirs["standard_error"])
    gap = mine["score"] - theirs["score"]
    return "level" if abs(gap) <= noise + 1e-6 else "ahead" if gap > 0 else "behind"


def defaults(chores: Sequence[Chore], seeds: Sequence[int]) -> dict[str, Any]:
    own = {one.env: own_defaults(one, seeds) for one in chores}
    peer = peer_defaults(chores, seeds)
    return {
        one.env: {
            "held_out": one.held_out,
            "verdict": verdict(own[one.env], peer[one.env]),
            "ours": own[one.env],
            "peer": peer[one.env],
        }
        for one in chores
    }


def describe_race(name: str, result: dict[str, Any]) -> str:
    own, peer = (
        ", ".join(f"{run['score']:.4g} in {run['seconds']:.0f} s" for run in result[side])
        for side in ("ours", "peer")
    )
    return f"{name}: {result['ratio']:.2f} times as fast. {own} against {peer}"


def describe_chore(env: str, result: dict[str, Any]) -> str:
    own, peer = (", ".join(f"{run['score']:.4g}" for run in result[s]) for s in ("ours", "peer"))
    return (
        f"{env}{' (held out)' * result['held_out']}: {result['verdict']}. {own} against "
        f"{result['peer'][0]['model']}'s {peer}. Random: {result['ours'][0]['random_score']:.4g}"
    )
