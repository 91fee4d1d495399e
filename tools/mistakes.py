"""From a config and some random play to the mistakes that most often keep a run from learning."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..configs.schema import Config
from ..core.errors import suggest
from ..core.figures import Figures
from ..core.spec import EnvSpec
from ..envs.batched import Step

_LARGE_INPUT = 100
_LARGE_RETURN = 1000
_SMALL_RETURN = 0.05
_FAINT = 0.01  # of a reward, after discounting
_LACKS = {
    "last": "had a number for {} in its last info",
    "mean": "had a number for {} in its info",
    "sum": "had numbers for {} in its info that add up to more or less than 0",
}


class RandomPlayStats:
    """What random play has shown."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self.steps = 0  # of all copies together
        self.longest = 0  # the most steps of one episode, ended or not
        self.repeats = True
        self.time_limit: int | None = None
        self.ranges = {leaf.name: (math.inf, -math.inf) for leaf in spec.leaves}
        self.varied: set[str] = set()
        self.rewards = (math.inf, -math.inf)  # the task's own
        self.learned_rewards = (math.inf, -math.inf)  # after any wrapper has scaled them
        self.returns: list[float] = []
        self.figures: list[Figures] = []  # of the episodes that ended
        self.waits: list[int] = []  # steps from an episode's start or a reward to the next reward
        self._first: dict[str, np.ndarray] = {}
        self._totals: Counter[int] = Counter()
        self._waited: Counter[int] = Counter()
        self._lengths: Counter[int] = Counter()

    def add(self, step: Step) -> None:
        for name, seen in self.ranges.items():
            values = step.observation[name]
            self.ranges[name] = _widened(seen, values)
            if (values != self._first.setdefault(name, values[0])).any():
                self.varied.add(name)
        moved = step.select(~step.first)
        self.steps += len(moved.envs)
        self.rewards = _widened(self.rewards, moved.score)
        self.learned_rewards = _widened(self.learned_rewards, moved.learned_reward)
        columns = moved.envs, moved.score, moved.learned_reward, moved.last
        for env, score, reward, last in zip(*(one.tolist() for one in columns), strict=True):
            self._totals[env] += score
            self._waited[env] += 1
            self._lengths[env] += 1
            self.longest = max(self.longest, self._lengths[env])
            if reward:
                self.waits.append(self._waited.pop(env))
            if last and not step.goes_on:
                self.returns.append(self._totals.pop(env))
                self._waited[env] = self._lengths[env] = 0


def _widened(seen: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    if not values.size:
        return seen
    return min(seen[0], float(values.min())), max(seen[1], float(values.max()))


def likely_mistakes(config: Config, seen: RandomPlayStats, has_values: bool) -> Iterator[str]:
    """A warning for each. `has_values` says whether the network's outputs have a scale.

    Each states what was seen, and makes any conclusion depend on what only the user can know.
    """
    yield from _in_observations(config, seen)
    yield from _in_rewards(config, seen, has_values)
    if not seen.returns and not seen.time_limit:
        yield (
            f"An episode was still going after {seen.longest:,} random steps, and no time limit is "
            "declared. If episodes can go on for ever, set env.max_episode_steps, or an agent "
            "that is stuck stays stuck."
        )
    if not seen.repeats:
        yield (
            "Two resets with one seed differ. Draw only from self.np_random, and use no wrapper "
            "that keeps running statistics."
        )
    yield from _in_figures(config, seen)
    stop = config.stop
    if stop.env_steps and stop.env_steps <= config.replay.warmup:
        yield "stop.env_steps is within replay.warmup, so nothing will be learned."
    if not (stop.env_steps or stop.seconds or {stop.eval_return, stop.eval_metric} != {None}):
        yield "There is no stop rule, so the run goes on until Ctrl-C."


def _in_figures(config: Config, seen: RandomPlayStats) -> Iterator[str]:
    given = {name for figures in seen.figures for name in figures}
    summed = {name for name, rule in config.env.metrics.items() if rule == "sum"}
    given -= {name for name in summed if not any(one.get(name) for one in seen.figures)}
    keys = dict.fromkeys(config.env.metrics, "env.metrics")
    own = config.evaluation.env.keys() & {"id", "kwargs", "wrappers", "metrics"}
    if config.evaluation.metric and not own:  # else it comes from another environment
        keys[config.evaluation.metric] = "evaluation.metric"
    for name, key in keys.items() if seen.figures else ():
        if name not in given:
            lack = _LACKS[config.env.metrics.get(name, "last")].format(name)
            yield f"{key}: no episode of random play {lack}.{suggest(name, given)}"


def _in_observations(config: Config, seen: RandomPlayStats) -> Iterator[str]:
    for leaf in seen.spec.game_leaves:
        largest = max(map(abs, seen.ranges[leaf.name]))
        scaled = leaf.sizes or (leaf.height_axis is not None and leaf.dtype == "uint8")
        network = config.agent.network
        if leaf.name not in seen.varied:
            yield (
                f"{leaf.name} never changed in {seen.steps:,} random steps. If it is a constant, "
                "the agent can learn nothing from it."
            )
        elif largest > _LARGE_INPUT and not (scaled or network.normalize_inputs or network.encoder):
            yield (
                f"{leaf.name} reaches {largest:.4g}, and the network takes it unscaled. Set "
                "agent.network.normalize_inputs=true."
            )


def _in_rewards(config: Config, seen: RandomPlayStats, has_values: bool) -> Iterator[str]:
    agent = config.agent
    if not seen.waits:
        yield (
            f"No reward came in {seen.steps:,} random steps. If exploration finds none either, "
            "there is nothing to learn from."
        )
        return
    largest = min(max(map(abs, seen.learned_rewards)), agent.reward_clip or math.inf)
    rewarded = len(seen.waits) / seen.steps
    horizon = min(1 / max(1 - agent.gamma, 1e-9), seen.steps / max(1, len(seen.returns)))
    value = largest * max(1, rewarded * horizon)
    scale = agent.network.output_scale if has_values else None
    if scale and value > _LARGE_RETURN * scale and not agent.value_rescaling:
        yield f"Q-values may reach {value:.3g}. Set agent.value_rescaling=true."
    if scale and value < _SMALL_RETURN * scale:
        yield f"Q-values may stay below {value:.2g}. Set agent.network.output_scale to about that."
    if agent.gamma ** ((wait := min(seen.waits)) - 1) < _FAINT:
        yield (
            f"In random play, rewards came at least {wait} steps apart. Over that many, "
            "agent.gamma leaves under 1% of a reward, so raise it if actions count for so long."
        )
