"""Curves of `ppo` in strict mode and of Stable-Baselines3's, for the same settings and steps."""

import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from beside_sb3 import sb3
from defaults_sides import Result
from episode_log import read_episodes
from scipy import stats
from timed_training import qtroupe

BINS, COPIES = 10, 16
# The same as `ppo_settings.MATCHED`, with Stable-Baselines3's defaults spelt out.
MATCHED = {
    "algorithm": {
        "id": "ppo",
        "kwargs": {"epochs": 4, "clip": 0.2, "trace": 0.95}
        | {"entropy_weight": 0.003, "value_weight": 0.5, "initial_std": 0.5},
    },
    "agent": {"rollout_mode": "strict", "rollout_length": 128, "gamma": 0.99, "gamma_warmup": 0}
    | {"network": {"hidden": [64, 64], "layer_norm": False, "normalize_inputs": True}},
    "actors": {"count": 1, "envs": COPIES},
    "learner": {"batch_size": 256, "lr": 1e-3, "lr_decay_updates": None, "threads": 1}
    | {"adam_eps": 1e-5, "max_grad_norm": 0.5},
    "evaluation": {"episodes": 1, "envs": 1, "cpu_share": 0.001, "env": {"wrappers": []}},
}

Curve = list[float | None]  # the mean return of the episodes that end in each bin, if any do


class Course(NamedTuple):
    name: str
    env: str
    steps: int


COURSES = [
    Course("cartpole-curve", "CartPole-v1", 51_200),
    Course("lunar-lander-curve", "LunarLander-v3", 204_800),
    Course("hopper-curve", "Hopper-v5", 204_800),
]


@dataclass
class Tracer:
    """A side whose result is a curve. It is the peer if its `overrides` are None."""

    label: str
    version: str
    overrides: list[str] | None
    at_once = 2  # since steps count here, and not the clock
    conditions = None  # the label says them all

    def run(self, course: Course, seed: int) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            if self.overrides is None:
                sb3(course.env, "PPO, matched", seed, 0, None, steps=course.steps, log=folder)
            else:
                log = {"id": "episode_log:EpisodeLog", "kwargs": {"folder": folder}}
                env = {"id": course.env, "native": False, "wrappers": [log]}
                own = {"env": env, "seed": seed, "stop": {"env_steps": course.steps}}
                (config := Path(folder, "config.yaml")).write_text(json.dumps(MATCHED | own))
                qtroupe("train", config, *self.overrides, "--run-dir", Path(folder, "run"))
            return {"curve": binned(read_episodes(folder), course.steps)}


def binned(episodes: list[tuple[int, float]], steps: int) -> Curve:
    """Each episode has the steps of its own copy, which the other copies have made too."""
    bins: list[list[float]] = [[] for _ in range(BINS)]
    for at, score in episodes:
        bins[min(BINS - 1, (at * COPIES - 1) * BINS // steps)].append(score)
    return [statistics.fmean(one) if one else None for one in bins]


def compare(course: Course, ours: list[Curve], theirs: list[Curve]) -> list[dict[str, Any]]:
    """Our mean and the 95% interval of the peer's, in each bin where the peer has two seeds."""
    rows = []
    for index in range(BINS):
        own, peer = ([c[index] for c in side if c[index] is not None] for side in (ours, theirs))
        if own and len(peer) > 1:
            mine, mean = statistics.fmean(own), statistics.fmean(peer)
            half = float(stats.t.ppf(0.975, len(peer) - 1) * stats.sem(peer))
            lies = "above" if mine > mean + half else "below" if mine < mean - half else "within"
            row = {"steps": course.steps * (index + 1) // BINS, "ours": mine, "peer": mean}
            rows.append(row | {"low": mean - half, "high": mean + half, "lies": lies})
    return rows


def describe(name: str, rows: list[dict[str, Any]]) -> str:
    if not rows:
        return f"{name}: needs one seed of ours, and two of the peer"
    within, above, below = (
        sum(row["lies"] == word for row in rows) for word in ("within", "above", "below")
    )
    head = (
        f"{name}: within the peer's interval in {within} bins, above in {above}, below in {below}"
    )
    line = "  to {steps:>7,} steps: {ours:.1f} against {peer:.1f} [{low:.1f}, {high:.1f}], {lies}"
    return "\n".join([head, *(line.format(**row) for row in rows)])
