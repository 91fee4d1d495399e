"""The races of `scripts/bench on-policy`: their tasks, their sides and their verdicts."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from beside_sb3 import sb3
from defaults_sides import Result
from timed_training import Task, measure

# Each peer's model in its script, and how many times as fast as it we aim to be.
PEERS = {
    "sb3-tuned": ("PPO, tuned", 3),
    "sb3-quick": ("PPO, quick", 3),
    "sbx-tuned": ("SBX PPO, tuned", 2),
    "sbx-quick": ("SBX PPO, quick", 2),
    "sf-serial": ("Sample Factory, serial", 2),
    "sf-processes": ("Sample Factory, processes", 2),
    "sf-far-sighted": ("Sample Factory, far-sighted", 2),
    **{f"recurrent-{gamma}": (f"RecurrentPPO, γ {gamma}", 5) for gamma in (0.2, 0.5, 0.99)},
}
_SB3, _FAST = ("sb3-quick", "sb3-tuned"), ("sbx-quick", "sbx-tuned", "sf-serial", "sf-processes")


@dataclass(frozen=True)
class Race:
    name: str
    env: str
    mark: float
    peers: tuple[str, ...]
    seconds: float  # our `stop.seconds`, over which the learning rate falls
    seeds: int = 1
    episodes: tuple[int, int] = 32, 100  # of either side's evaluations, and its confirmations
    epsilon: float = 0  # at which both sides are scored
    settings: dict[str, Any] = field(default_factory=dict)


RACES = [
    Race("acrobot", "Acrobot-v1", -73.5, _SB3, 60, 3),
    Race("lunar-lander", "LunarLander-v3", 242, (*_SB3, *_FAST, "sf-far-sighted"), 90, 3, (16, 50)),
    Race("half-cheetah", "HalfCheetah-v5", 5819, _SB3, 300, episodes=(5, 20)),
    Race("walker", "Walker2d-v5", 3479, _SB3, 300, episodes=(5, 20)),
    Race(
        *("breakout", "MinAtar/Breakout-v0", 10, _FAST, 180),
        epsilon=0.1,
        settings={"env.max_episode_steps": 10_000},
    ),
    Race(
        *("repeat-previous", "popgym-RepeatPreviousEasy-v0", 0.95),
        peers=tuple(name for name in PEERS if name.startswith("recurrent")),
        seconds=90,
        settings={"algorithm": "recurrent_ppo"},
    ),
    Race(
        *("pong", "ALE/Pong-v5", 18, (), 1170),  # 20 minutes, with the start and the exit
        episodes=(2, 10),
        settings={"algorithm": "impala", "env.sticky_actions": False}
        | {"actors.count": 2, "evaluation.time_limit": 3500},
    ),
]


@dataclass
class Ours:
    label: str
    version: str
    overrides: list[str]
    at_once = 1
    conditions = None  # the label says them all

    def run(self, race: Race, seed: int) -> Result:
        episodes, confirming = race.episodes
        scoring = {"episodes": episodes, "confirmation_episodes": confirming}
        scoring |= {"envs": min(confirming, 32), "epsilon": race.epsilon}
        config = {"algorithm": "ppo", "env.id": race.env, "stop.eval_return": race.mark}
        config |= {f"evaluation.{key}": value for key, value in scoring.items()} | race.settings
        given = dict(one.split("=", 1) for one in self.overrides)
        seconds = float(given.get("stop.seconds", race.seconds))
        options = {"episodes": confirming, "margin": 0, "epsilon": race.epsilon}
        run = measure(Task(config, race.mark, seconds, 1, tuple(self.overrides), **options), seed)
        return run | {"reached": run["stop_reason"] == "eval_return"}  # as for the peers


@dataclass
class Rival:
    name: str  # in `PEERS`
    threads: int
    seconds: float = 0  # at which it is stopped
    version = "its pinned version"
    at_once = 1
    conditions = None  # the label says them all

    @property
    def label(self) -> str:
        return self.name + f",threads={self.threads}" * (self.threads > 1)

    def run(self, race: Race, seed: int) -> Result:
        job = race.env, PEERS[self.name][0], seed, self.seconds, race.mark, self.threads
        return sb3(*job, epsilon=race.epsilon, episodes=race.episodes) | {"limit": self.seconds}


def time_to_mark(runs: list[Result]) -> float | None:
    """The median. None if there are no runs, or if too many of them missed the mark."""
    times = [run["seconds"] if run.get("reached") else float("inf") for run in runs]
    return median if times and (median := statistics.median(times)) < float("inf") else None


def verdict(own: list[Result], peer: list[Result], aim: float) -> dict[str, Any]:
    """How many times as fast we are. A peer that was stopped makes that a lower bound."""
    peer = [run for run in peer if "error" not in run]
    if not peer or (ours := time_to_mark(own)) is None:
        return {}
    theirs = statistics.median(run["seconds"] for run in peer)
    stopped, met = theirs != time_to_mark(peer), theirs >= aim * ours
    word = "met" if met else "open" if stopped else "missed"
    return {"ratio": theirs / ours, "lower_bound": stopped, "aim": aim, "aim_is": word}


def describe(race: Race, sides: dict[str, dict[str, Any]]) -> str:
    def text(run: Result) -> str:
        if "error" in run:
            return f"failed, {run['error']}"
        scoring = (
            f", {run['evaluating_seconds']} s of scoring" if "evaluating_seconds" in run else ""
        )
        took = f"{run['seconds']:.1f} s ({run['env_steps']:,} steps{scoring})"
        if run["reached"]:
            return f"reached in {took}, then scored {run['score']:.4g}"
        return f"not reached, best score {run['score']:.4g} in {took}"

    lines = [f"{race.name}, to {race.mark}:"]
    for label, side in sides.items():
        lines += [f"  {label}, seed {run['seed']}: {text(run)}" for run in side["runs"]]
        if "ratio" in side:
            ratio = "at least " * side["lower_bound"] + f"{side['ratio']:.2f} times"
            lines.append(f"  {ratio} as fast as {label}; aim of {side['aim']}: {side['aim_is']}")
    return "\n".join(lines)
