"""From a config and some random play to the mistakes that most often keep a run from learning."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..configs.schema import Config
from ..core.errors import suggest
from ..core.figures import NASH_CONV, RATING, Figures
from ..core.leaves import IMAGE_MIN_SIDE, Leaf
from ..core.sets import presence
from ..core.spec import EnvSpec
from ..envs.batched import BatchedEnvs, random_steps
from ..envs.timestamps import timestamp_sized
from ..evaluation.lineups import LOST, WON
from .set_advice import Sample, advise_on_sets

if TYPE_CHECKING:
    from ..agents.algorithm import Algorithm

_OF_REFEREE = NASH_CONV, RATING, WON, LOST, "return_against"
_LARGE_INPUT = 100
_LARGE_RETURN = 1000
_SMALL_RETURN = 0.05
_FAINT = 0.01  # of a reward, after discounting


class RandomPlay:
    """A record of random play. `episodes` has each step's `(score, learned reward)`."""

    def __init__(self, envs: BatchedEnvs, spec: EnvSpec) -> None:
        self.spec, self.time_limit = spec, envs.time_limit
        first, second = (envs.reset(0).observation for _ in range(2))
        self.repeats = all(np.array_equal(first[name], second[name]) for name in first)
        self.episodes: list[list[tuple[float, float]]] = []  # ended or not
        self.returns: list[float] = []
        self.seats: list[int] = []  # of those returns, in a game with sides
        self.figures: list[Figures] = []  # of the episodes that ended
        self.extremes: dict[str, np.ndarray] = {}  # each element's least and greatest value
        self.sample = Sample(spec)

    def record(
        self, envs: BatchedEnvs, seed: int, steps: int, seconds: float, until_end: bool = False
    ) -> None:
        under_way: dict[int, list[tuple[float, float]]] = {}
        for step in random_steps(envs, self.spec, seed, max(1, steps), seconds):
            for name, values in step.observation.items():
                rows = np.concatenate([values, self.extremes.get(name, values)])
                self.extremes[name] = np.stack([rows.min(0), rows.max(0)])
            self.sample.add(step)
            moved = step.select(~step.first)
            columns = moved.envs, moved.score, moved.learned_reward, moved.last
            for env, score, reward, last in zip(*(one.tolist() for one in columns), strict=True):
                if env not in under_way:
                    self.episodes.append(under_way.setdefault(env, []))
                under_way[env].append((score, reward))
                if last and not step.goes_on:
                    self.returns.append(sum(score for score, _ in under_way.pop(env)))
                    self.seats.append(env % self.spec.seats)
            self.figures += envs.figures(step.envs[step.last].tolist())
            if until_end and self.returns:
                return

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def score_range(self) -> tuple[float, float]:
        scores = np.concatenate(self.episodes)[:, 0].tolist()
        return min(scores), max(scores)

    def range_of(self, leaf: Leaf) -> tuple[float, float]:
        """For a set's leaf, that of its items."""
        values = self.extremes[leaf.name]
        for items in [one for one in self.spec.sets if leaf.path in one.paths]:
            seen = self.sample.columns()
            if (present := presence(self.spec, items, seen)).any():
                values = seen[leaf.name][present]
        return float(values.min()), float(values.max())


def likely_mistakes(algorithm: "Algorithm", config: Config, seen: RandomPlay) -> Iterator[str]:
    """A warning for each.

    Each states what was seen, and makes any conclusion depend on what only the user can know.
    """
    yield from _in_observations(config, seen)
    yield from _in_rewards(algorithm, config, seen)
    if not seen.returns and not seen.time_limit:
        longest = max(map(len, seen.episodes))
        yield (
            f"An episode was still going after {longest:,} random steps, and no time limit is "
            "declared. If episodes can go on for ever, set env.max_episode_steps, or an agent "
            "that is stuck stays stuck."
        )
    if not seen.repeats:
        yield (
            "Two resets with one seed differ. Draw only from self.np_random, and use no wrapper "
            "that keeps running statistics."
        )
    yield from _in_figures(config, seen)
    stop, steps = config.stop, config.stop.env_steps or math.inf
    first_rollouts = config.actors.count * config.actors.envs * config.agent.rollout_length
    if algorithm.items != "rollouts" and steps <= config.replay.warmup:
        yield "stop.env_steps is within replay.warmup, so nothing will be learned."
    if algorithm.items == "rollouts" and steps <= first_rollouts:
        yield (
            f"stop.env_steps is within the first rollouts, of up to {first_rollouts:,} steps, so "
            "little or nothing will be learned. Raise it, or lower agent.rollout_length."
        )
    if not (stop.env_steps or stop.seconds or {stop.eval_return, stop.eval_metric} != {None}):
        yield "There is no stop rule, so the run goes on until Ctrl-C."


def _in_figures(config: Config, seen: RandomPlay) -> Iterator[str]:
    given = {name for figures in seen.figures for name in figures}
    summed = {name for name, rule in config.env.metrics.items() if rule == "sum"}
    given -= {name for name in summed if not any(one.get(name) for one in seen.figures)}
    keys = dict.fromkeys(config.env.metrics, "env.metrics")
    own = config.evaluation.env.keys() & {"id", "kwargs", "wrappers", "metrics"}
    judged = seen.spec.sides and (config.evaluation.metric or "").partition("/")[0] in _OF_REFEREE
    if config.evaluation.metric and not (own or judged):  # else it does not come from this info
        keys[config.evaluation.metric] = "evaluation.metric"
    for name, key in keys.items() if seen.figures else ():
        if name not in given:
            figure = f"a sum of {name} other than 0" if name in summed else f"the figure {name}"
            yield f"{key}: no episode of random play gave {figure}.{suggest(name, given)}"


def _in_observations(config: Config, seen: RandomPlay) -> Iterator[str]:
    # As in rock, paper, scissors, where there is nothing to see.
    one_move = seen.spec.sides and max(map(len, seen.episodes)) == 1
    spec, network = seen.spec, config.agent.network
    advice = [*advise_on_sets(spec, config.env.sets, seen.sample.columns())]
    # A user's own encoder may treat tables in any way, and OpenSpiel's cannot be sets.
    if network.encoder or config.env.library == "openspiel":
        advice = [(leaves, text) for leaves, text in advice if not leaves]
    yield from (text for _, text in advice)
    tables = [leaf for leaves, _ in advice for leaf in leaves]
    flags = {items.flags for items in spec.sets}
    for leaf in [one for one in spec.game_leaves if one.path not in flags]:
        largest = max(map(abs, seen.range_of(leaf)))
        scaled = leaf.sizes or (leaf.height_axis is not None and leaf.dtype == "uint8")
        grid = len(leaf.shape) == 2 and min(leaf.shape) >= IMAGE_MIN_SIDE
        grid = grid and not (leaf.in_set or leaf in tables)
        if grid and leaf.height_axis is None and not (leaf.sizes or network.encoder):
            yield (
                f"{leaf.name} is flattened, so no convolution sees it. If it is an image, make it "
                f"uint8, or give it a channel axis, {[*leaf.shape, 1]}, as the wrapper "
                "gymnasium.wrappers:ReshapeObservation does."
            )
        dated = timestamp_sized(leaf, seen.extremes[leaf.name][1, 0])
        if dated and not ((leaf.timestamp and network.calendar) or network.encoder):
            yield (
                f"{leaf.name} has values of the size of a timestamp, and the network reads them as "
                "plain numbers. If they are dates, later ones will be unlike all that it has "
                "trained on. Show times relative to the present, such as the minutes until a "
                "deadline, beside one timestamp at most."
            )
        if np.array_equal(*seen.extremes[leaf.name]) and not one_move:
            yield (
                f"{leaf.name} never changed in {seen.steps:,} random steps. If it is a constant, "
                "the agent can learn nothing from it."
            )
        elif largest > _LARGE_INPUT and not (scaled or network.normalize_inputs or network.encoder):
            yield (
                f"{leaf.name} reaches {largest:.4g}, and the network takes it unscaled. Set "
                "agent.network.normalize_inputs=true."
            )


def _in_rewards(algorithm: "Algorithm", config: Config, seen: RandomPlay) -> Iterator[str]:
    from ..agents.networks.network import has_values

    agent, rewards = config.agent, [np.array(episode)[:, 1] for episode in seen.episodes]
    # The steps to each reward, from the one before or from its episode's start.
    waits = np.concatenate([np.diff(np.flatnonzero(one), prepend=-1) for one in rewards]).tolist()
    if not waits:
        yield (
            f"No reward came in {seen.steps:,} random steps. If exploration finds none either, "
            "there is nothing to learn from."
        )
        return
    largest = min(abs(np.concatenate(rewards)).max(), agent.reward_clip or math.inf)
    rewarded = len(waits) / seen.steps
    horizon = min(1 / max(1 - agent.gamma, 1e-9), seen.steps / max(1, len(seen.returns)))
    value = largest * max(1, rewarded * horizon)
    scale = agent.network.output_scale if has_values(algorithm.network) else None
    can_rescale = "agent.value_rescaling" in algorithm.config_keys
    fit = "Set agent.network.output_scale to about that."
    if scale and value > _LARGE_RETURN * scale and not (can_rescale and agent.value_rescaling):
        advice = "Set agent.value_rescaling=true." if can_rescale else fit
        yield f"Values may reach {value:.3g}. {advice}"
    if scale and value < _SMALL_RETURN * scale:
        yield f"Values may stay below {value:.2g}. {fit}"
    if agent.gamma ** ((wait := min(waits)) - 1) < _FAINT:
        yield (
            f"In random play, rewards came at least {wait} steps apart. Over that many, "
            "agent.gamma leaves under 1% of a reward, so raise it if actions count for so long."
        )
