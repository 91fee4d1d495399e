"""The tasks of `scripts/bench defaults`, and their scoring in a plain Gymnasium loop.

Peers import this module too, so it needs nothing of qtroupe.
"""

import importlib
import pkgutil
import sys
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

_HERE = Path(__file__).resolve().parent
MODULE_FOLDERS = [str(_HERE / "tasks"), str(_HERE.parents[1] / "examples")]
_REGISTERING_MODULES = {"ALE/": "ale_py", "popgym-": "popgym", "MiniGrid-": "minigrid"}

Act = Callable[[Any], Any]  # from an observation to an action, for one episode


@dataclass(frozen=True)
class Task:
    """One entry of `tasks/tasks.toml`, which explains the fields."""

    name: str
    env: str
    family: str
    part: str
    episodes: int
    random: float
    reference: float
    source: str
    algorithm: str | None = None
    rule: str | None = None
    planner: str | None = None
    epsilon: float = 0
    time_limit: int | None = None
    scoring_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """All that qtroupe is told for training, but for the stop rule."""
        settings: dict[str, Any] = {"env.id": self.env}
        settings |= {"env.sticky_actions": False} if self.family == "atari" else {}
        return settings | ({"algorithm": self.algorithm} if self.algorithm else {})

    @property
    def scoring_arguments(self) -> list[str]:
        """For `qtroupe eval`."""
        changes = [f"env.kwargs.{name}={value}" for name, value in self.scoring_kwargs.items()]
        changes += [f"env.max_episode_steps={self.time_limit}"] if self.time_limit else []
        return [*changes, f"--episodes={self.episodes}", f"--epsilon={self.epsilon}"]

    def normalised(self, score: float) -> float:
        """0 at the random score, and 1 at the reference score."""
        return (score - self.random) / (self.reference - self.random)


TASKS = {
    name: Task(name, **entry)
    for name, entry in tomllib.loads((_HERE / "tasks/tasks.toml").read_text("utf-8")).items()
}


def find(name: str) -> Any:
    """What `module:name` names, in one of `MODULE_FOLDERS`."""
    sys.path += [folder for folder in MODULE_FOLDERS if folder not in sys.path]
    return pkgutil.resolve_name(name)


def make_env(task: Task, scoring: bool = False, **kwargs: Any) -> gym.Env:
    kwargs |= task.scoring_kwargs if scoring else {}
    if ":" in task.env:
        return find(task.env)(**kwargs)
    for prefix, module in _REGISTERING_MODULES.items():
        if task.env.startswith(prefix):
            importlib.import_module(module)
    if task.family == "minatar" and task.env not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    kwargs |= {"repeat_action_probability": 0.0} if task.family == "atari" else {}
    return gym.make(task.env, task.time_limit if scoring else None, **kwargs)


def random_action(env: gym.Env) -> Any:
    """Uniform over the legal actions."""
    masks = getattr(env.unwrapped, "action_masks", None)
    return env.action_space.sample(masks and masks().astype(np.int8))


def score(task: Task, env: gym.Env, begin: Callable[[], Act]) -> float:
    """The mean return of the task's scoring episodes. `begin` is called after each reset."""
    total, rng = 0.0, np.random.default_rng(0)
    env.action_space.seed(0)
    for seed in range(task.episodes):
        (observation, _), act, over = env.reset(seed=seed), begin(), False
        while not over:
            explores = task.epsilon and rng.random() < task.epsilon
            action = random_action(env) if explores else act(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, over = total + float(reward), terminated or truncated
    return total / task.episodes


def random_score(task: Task) -> float:
    with make_env(task, scoring=True) as env:
        return score(task, env, lambda: lambda _: random_action(env))


def rule_score(task: Task) -> float | None:
    """The score of the task's rule or planner. None if its reference is not measured here."""
    if not (name := task.rule or task.planner):
        return None
    with make_env(task, scoring=True) as env:
        function = find(name)
        return score(task, env, lambda: function if task.rule else _following(function(env)))


def _following(plan: Iterator[Any]) -> Act:
    return lambda _: next(plan)
