"""`qtroupe check`: a few seconds of random play and one update, and what they suggest."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..agents.algorithms.choices import BranchingChoices, JointChoices
from ..agents.spec import AgentSpec, EncoderPlan, image_shape
from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source
from ..configs.schema import Config
from ..core.errors import ConfigError, RunError
from ..core.figures import NASH_CONV, RATING, as_columns
from ..core.leaves import Leaf
from ..core.readable import readable
from ..core.spec import EnvSpec
from ..envs.atari import plays_atari
from ..envs.batched import random_steps
from ..envs.copies import CLOSE_ADVICE, copies_advice
from ..envs.opening import has_separate_copies, open_envs
from ..envs.spaces import gymnasium_space
from ..launch.preflight.memory import check_fits, describe_memory, run_bytes
from ..launch.preflight.origin import Origin
from ..launch.preflight.preflight import preflight
from ..processes.logs import logging_to
from ..processes.own_process import gc_paused
from ..processes.watchdog import raising_if_stuck
from ..tracking.summary import yardstick
from ..tracking.warm_start import read_new_layers
from .mistakes import RandomPlay, likely_mistakes
from .set_advice import advise_on_sets, describe_sets, format_set

_ENVS = 4
_STEPS, _SECONDS = 10_000, 2.0  # of all copies together
_LONG_STEPS, _LONG_SECONDS = 100_000, 5.0  # for one copy, until an episode has ended
# A second copy that takes this much longer than the first is taken to be waiting for it.
_SLOWER_FACTOR, _SLOWER_SECONDS = 10, 5.0


class _Notices(logging.Handler):
    """What the environment's probe says that it leaves out. One with a `fix` is a warning."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.fixes: dict[str, str | None] = {}  # by message

    def emit(self, record: logging.LogRecord) -> None:
        self.fixes[record.getMessage()] = getattr(record, "fix", None)


def check(source: Source, overrides: Overrides) -> dict[str, Any]:
    layers = read_new_layers(source, overrides)
    config = layers.load()
    find_user_modules()
    with gc_paused(), logging_to(notices := _Notices()):
        plan = preflight(config, imports_algorithm=True, unwritten=layers.unwritten)
    origin = Origin(plan)
    check_copies(plan.config, plan.spec)
    from ..agents.policy.runner import PolicyRunner
    from ..agents.shapes import blaming
    from ..launch.preflight.trial import Practice

    config, spec, facts, memory = plan.config, plan.spec, plan.facts.algorithm, run_bytes(plan)
    runner = PolicyRunner(plan.agent)
    count = min(_ENVS * (spec.seats if spec.sides else 1), config.actors.envs)
    with contextlib.closing(open_envs(config.env, spec, count)) as envs:
        play = RandomPlay(envs, spec)
        try:
            play.record(envs, config.seed, _STEPS // envs.count, _SECONDS)
        except RunError as error:  # perhaps at the index of an item that is not there
            if not play.extremes:
                raise
            advice = advise_on_sets(spec, config.env.sets, play.sample.columns())
            raise RunError("\n".join([str(error), *(text for _, text in advice)])) from None
        if not play.returns:  # episodes may be long
            play.record(envs.first_alone(), config.seed, _LONG_STEPS, _LONG_SECONDS, until_end=True)
        with blaming("algorithm", config.algorithm, "failed on the environment's observations"):
            practice = Practice(runner, facts, envs, config.cluster.timeout)
            practice.update()
    trainer = practice.trainer
    refusals = []
    try:
        check_fits(plan, memory)
    except ConfigError as error:  # only a warning, since the run may be meant for a larger machine
        refusals.append(f"A run here would be refused: {error}")
    mask = spec.mask_name if spec.mask_source else None
    notes = [text for text, fix in notices.fixes.items() if not fix]
    return {
        "env": config.env.id,
        "algorithm": config.algorithm.id,
        "options": config.algorithm.kwargs,
        "items": facts.defaults.items,
        "extras": {
            name: f"{dtype}{list(shape[1:])}" for name, (shape, dtype) in facts.extras.items()
        },
        "observation": [
            {
                "name": leaf.name,
                "dtype": leaf.dtype,
                "shape": leaf.seen_shape,
                "seen": play.range_of(leaf),
                "space": _describe_space(leaf),
                "input": _describe_input(plan.agent, leaf, encoder),
            }
            for leaf, encoder in zip(spec.leaves, plan.agent.network.encoders, strict=True)
            if not (leaf.sequence and leaf.sequence.counts)
        ],
        "sets": list(describe_sets(spec, play.sample.columns())),
        "notes": [*notes, *_other_changes(plan.agent)],
        "actions": None if spec.action_tree else spec.actions,
        "action_space": str(gymnasium_space(spec.action_space)),
        "choices": _describe_choices(runner.algorithm),
        "masked": spec.mask_source is not None,
        "mask": "the game's rules" if config.env.library == "openspiel" else mask,
        "players": spec.seats,
        "sides": _describe_sides(config, play, runner.algorithm.stochastic),
        "steps": play.steps,
        "episodes": len(play.returns),
        "random_return": float(np.mean(play.returns)) if play.returns else None,
        "rewards": play.score_range,
        "info": {name: float(np.nanmean(one)) for name, one in as_columns(play.figures).items()},
        "start": origin.describe(),
        "network": str(runner.network),
        "parameters": facts.acting_parameters,
        "optimizers": {
            name: sum(one.numel() for one in parameters)
            for name, parameters in trainer.optimizers.parameters.items()
        },
        "device": str(trainer.device),
        "loss": trainer.loss_sum,
        "metrics": trainer.metrics.means(),
        "memory": describe_memory(plan, memory),
        "warnings": [
            *refusals,
            *facts.warnings,
            *(f"{text}. {fix}" for text, fix in notices.fixes.items() if fix),
            *likely_mistakes(runner.algorithm, config, play),
        ],
    }


def format_check(report: dict[str, Any]) -> str:
    def listed(title: str, key: str) -> list[str]:
        pairs = [
            f"{name} {readable(value) if isinstance(value, float) else value}"
            for name, value in report[key].items()
        ]
        return [f"{title}: {', '.join(pairs)}"] if pairs else []

    masked = f", with a mask from {report['mask']}" if report["mask"] else ""
    team = f", for each of {report['players']} players" * (report["players"] > 1)
    ended = "no episode ended"
    if episodes := report["episodes"]:
        ended = f"{episodes:,} episodes with a mean return of {readable(report['random_return'])}"
    if episodes and (sides := report["sides"]):
        means = (f"{name} {readable(mean)}" for name, mean in sides["random_returns"].items())
        ended = f"{episodes:,} episodes of single players, with mean returns of {', '.join(means)}"
    lines = [
        "{algorithm} on {env}, learning from {items}".format(**report),
        *listed("options", "options"),
        *listed("stores", "extras"),
        "",
        *(
            f"{leaf['name']}: {leaf['space']}, seen {_span(*leaf['seen'])}; "
            f"the network gets it {leaf['input']}"
            for leaf in report["observation"]
        ),
        *map(format_set, report["sets"]),
        *report["notes"],
        f"actions: {report['actions'] or report['action_space']}{masked}{team}",
        *[f"  {report['choices']}"] * bool(report["choices"]),
        *(_format_sides(report["sides"]) if report["sides"] else ()),
        f"random play: {report['steps']:,} steps, rewards {_span(*report['rewards'])}, {ended}",
        *listed("figures from info", "info"),
        *report["start"],
        "",
        report["network"],
        f"{report['parameters']:,} parameters. One update on {report['device']} gave a loss of "
        f"{report['loss']:.3g}.",
        *listed("parameters of each optimiser", "optimizers"),
        *listed("metrics", "metrics"),
        report["memory"],
        "",
        *([f"warning: {one}" for one in report["warnings"]] or ["no likely mistake was found"]),
    ]
    return "\n".join(lines)


def _describe_sides(config: Config, play: RandomPlay, stochastic: bool) -> dict[str, Any] | None:
    if not (sides := play.spec.sides):
        return None
    names, seats, returns = np.array(sides.names), np.array(play.seats), np.array(play.returns)

    def grouped(of_seat: tuple[int, ...]) -> list[list[str]]:
        return [names[np.equal(of_seat, one)].tolist() for one in range(max(of_seat) + 1)]

    fixed = [(one.player, one.share) for one in config.self_play.opponents]
    return {
        "seats": grouped(sides.of_seat),
        "networks": grouped(sides.networks),
        "takes_turns": sides.takes_turns,
        "perfect_information": sides.perfect_information,
        "stochastic": stochastic,
        "pool_share": config.self_play.pool_share,
        "fixed_opponents": [{"player": name, "share": share} for name, share in fixed],
        "random_returns": {
            sides.names[one]: returns[seats == one].mean() for one in sorted({*play.seats})
        },
    } | yardstick(config, play.spec)


def _format_sides(sides: dict[str, Any]) -> Iterator[str]:
    seats, networks = ([", ".join(one) for one in sides[key]] for key in ("seats", "networks"))
    moves = "take turns" if sides["takes_turns"] else "move at once"
    hidden = "" if sides["perfect_information"] else "may not "
    yield f"sides: {' against '.join(seats)}{', all on one' * (not seats[1:])}"
    yield f"  the players {moves}" + f", and {hidden}see the whole game" * sides["takes_turns"]
    yield "networks: " + "; ".join(f"one for {one}" for one in networks)
    draws = (
        "draws its moves from its probabilities" if sides["stochastic"] else "plays its best move"
    )
    yield f"  in evaluation and deployment, the policy {draws}"
    if "opponents" not in sides:
        return
    others = [("the pool", sides["pool_share"])]
    others += [(one["player"], one["share"]) for one in sides["fixed_opponents"]]
    shares = [("itself", 1 - sum(share for _, share in others)), *others]
    yield "trains against: " + ", ".join(
        f"{name} {share:.0%}" for name, share in shares if share > 1e-9
    )
    meaning = {NASH_CONV: ", exact, and 0 at an equilibrium", RATING: ", its Elo against the pool"}
    metric = f"{sides['metric']}{meaning.get(sides['metric'], '')}; and " * bool(sides["metric"])
    yield f"scored by: {metric}the return against {', '.join(sides['opponents'])}"


def _span(low: float, high: float) -> str:
    return f"from {readable(low)} to {readable(high)}"


def check_copies(config: Config, spec: EnvSpec) -> None:
    """Raises ConfigError, with the settings that help, if a second copy cannot start."""
    env, actors, scoring = config.env, config.actors, config.evaluation
    if not has_separate_copies(env):
        return
    try:
        with raising_if_stuck(config.cluster.timeout):
            open_envs(env, spec, 1).close()
    except RunError as error:
        raise ConfigError(
            f"{env.id} does not start again once it has been closed: {error}\n{CLOSE_ADVICE}"
        ) from None
    if env.single_copy:
        return

    @contextlib.contextmanager
    def started(index: int, workers: int, limit: float) -> Iterator[None]:
        """Opens a copy and takes one step in it, since a simulator may start as late as that."""
        with contextlib.ExitStack() as cleanup:
            with raising_if_stuck(limit):
                envs = open_envs(env, spec, 1, workers=workers, timeout=limit, first_index=index)
                cleanup.callback(envs.close)
                list(random_steps(envs, spec, config.seed, steps=1))
            yield

    def second_fails(workers: int, limit: float) -> Exception | None:
        try:
            with started(1, workers, limit):
                return None
        except (RunError, ConfigError) as error:
            return error

    # Some locks keep out only other processes, and some only the holder's own.
    shares = actors.envs > max(1, actors.workers) or min(scoring.envs, scoring.episodes) > 1
    for workers in (0, 1) if shares else (1,):
        began, limit = time.monotonic(), config.cluster.timeout
        # Each has a new first copy, since closing a second one drops its process's POSIX locks.
        with started(0, 0, limit):
            if not workers:
                limit = min(limit, _SLOWER_SECONDS + _SLOWER_FACTOR * (time.monotonic() - began))
            error = second_fails(workers, limit)
        # What fails in a worker even alone is no matter of copies.
        if error and not (workers and second_fails(workers, limit)):
            place = "another" if workers else "the same"
            raise ConfigError(
                f"a second copy of {env.id} does not start in {place} process while the first is "
                f"open: {error}\n{copies_advice(env)}"
            )


def _describe_space(leaf: Leaf) -> str:
    """A leaf as its space: categories as Gymnasium writes them, and any other as an array."""
    if leaf.in_set:
        return f"items of {_describe_space(leaf.item)}"
    if not leaf.sizes:
        return f"{leaf.dtype}{list(leaf.shape)}"
    sizes, starts = (np.reshape(one, leaf.shape).tolist() for one in (leaf.sizes, leaf.starts))
    start = f", start={starts}" * any(leaf.starts)
    return f"{'Multi' * bool(leaf.shape)}Discrete({sizes}{start})"


def _describe_input(agent: AgentSpec, leaf: Leaf, plan: EncoderPlan) -> str:
    """What the built-in encoder makes of a leaf."""
    if not (leaf.in_set or leaf in agent.env.plain_leaves):
        return "as a flag for each item"
    if leaf.in_set:
        return f"item by item, {_describe_form(leaf.item, plan)}"
    stack = [f"with the {leaf.stack - 1} frames before"] * (leaf.stack > 1)
    if encoder := agent.network.custom_encoder:
        return ", ".join([*stack, f"as it is, to {encoder.id}"])
    return ", ".join([*stack, _describe_form(leaf, plan)])


def _describe_form(leaf: Leaf, plan: EncoderPlan) -> str:
    if plan.kind in ("one_hot", "embedding", "beliefs"):
        forms = {"one_hot": "one-hot", "embedding": "embedded"}
        return forms.get(plan.kind, "with card beliefs")
    if plan.kind in ("flat", "calendar"):
        count = math.prod(leaf.seen_shape)
        form = f"flattened to {count:,} numbers" if len(leaf.seen_shape) > 1 else "as numbers"
    else:
        form = "as an image of height {}, width {} and channels {}".format(
            *image_shape(leaf, plan.height_axis)
        )
    side = 2 * plan.focus_radius + 1
    channel = "the agent" if plan.focus_channel is None else f"channel {plan.focus_channel}"
    changes = {
        f"with a window of {side} by {side} around {channel}": plan.kind == "focus",
        "with its timestamp as the time of day, week and year": plan.kind == "calendar",
        "less its background": plan.subtract_background,
        "standardised": plan.normalize,
        "divided by 255": plan.scale != 1,
        "rounded to float32": leaf.dtype == "float64" and not plan.normalize,
    }
    return ", ".join([form, *(text for text, applies in changes.items() if applies)])


def _describe_choices(algorithm: object) -> str | None:
    """How Q-learning takes an action space of several dimensions, and what that rules out."""
    choices = getattr(algorithm, "choices", None)
    if not isinstance(choices, JointChoices | BranchingChoices):
        return None
    bins = f" Each continuous dimension has {choices.bins} values (agent.bins)."
    bins *= any(leaf.low for leaf in choices.space.leaves)
    if isinstance(choices, JointChoices):
        return f"exact: a Q-value for each of the {choices.count:,} joint actions.{bins}"
    return (
        f"branching: {len(choices.sizes):,} dimensions have their own Q-values, {choices.count:,} "
        f"in all.{bins} An action's value is their mean, so it cannot learn that the best choice "
        "in one dimension depends on the choice in another at the same step. If it does, raise "
        "agent.joint_limit to the number of joint actions, or use algorithm=dpg for a Box."
    )


def _other_changes(agent: AgentSpec) -> Iterator[str]:
    """What else differs between the environment's own output and what the agent gets."""
    spec, config = agent.env, agent.config
    if plays_atari(config.env):
        yield "the frames are preprocessed"
    if spec.frames_per_step > 1:
        yield f"each action is repeated for {spec.frames_per_step} frames"
    if config.env.life_loss == "terminal":
        yield "in training, a lost life ends the episode"
    if spec.team and spec.team.seat_widths:
        yield "the players' vectors are padded with zeros to the longest"
    if limit := config.agent.reward_clip:
        yield f"rewards are clipped to between {-limit:g} and {limit:g}"
