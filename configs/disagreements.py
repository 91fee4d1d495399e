"""The rules between keys, which can be checked only once an algorithm has given its defaults."""

from collections.abc import Iterator

from ..core.algorithm_facts import Items
from .schema import Config

_IDLE = "a process would stay idle"


def disagreements(config: Config, items: Items) -> Iterator[str]:
    """What is wrong between the keys of a config that has its algorithm's defaults."""
    agent, actors, replay, learner = config.agent, config.actors, config.replay, config.learner
    if agent.munchausen and agent.value_rescaling:
        yield "agent.munchausen does not go with agent.value_rescaling"
    for key, count, bound_key, bound, consequence in [
        ("replay.shards", replay.shards, "actors.count", actors.count, "a shard would stay empty"),
        ("inference.count", config.processes["inference"], "actors.count", actors.count, _IDLE),
        ("actors.workers", actors.workers, "actors.envs", actors.envs, _IDLE),
    ]:
        if count > bound:
            yield f"{key} ({count}) is above {bound_key} ({bound}), so {consequence}"
    if learner.lr_schedule != "linear" and not learner.lr_decay_updates:
        yield "learner.lr_schedule: also needs learner.lr_decay_updates"
    if config.stop.eval_metric is not None and not config.evaluation.metric:
        yield "stop.eval_metric: also needs evaluation.metric, the figure's name"
    if config.evaluation.lower_is_better and not config.evaluation.metric:
        yield "evaluation.lower_is_better: also needs evaluation.metric"
    yield from _for_rollouts(config) if items == "rollouts" else _for_table(config, items)


def _for_rollouts(config: Config) -> Iterator[str]:
    if config.start.demonstrations:
        yield (
            f"start.demonstrations: {config.algorithm.id} learns only from its own rollouts. Learn "
            "from them with algorithm=apex, r2d2 or dpg."
        )


def _for_table(config: Config, items: Items) -> Iterator[str]:
    agent, replay, learner = config.agent, config.replay, config.learner
    batch, sequences = learner.batch_size, items == "sequences"
    if sequences and agent.sequence_stride > agent.sequence_length:
        yield (
            f"agent.stride ({agent.stride}) is above agent.sequence_length "
            f"({agent.sequence_length}), so some steps would never be trained on"
        )
    if batch % learner.count or batch < learner.count * replay.shards:
        yield (
            f"learner.batch_size ({batch}) should be a multiple of learner.count "
            f"({learner.count}), with an item for each of replay.shards in each part"
        )
    elif batch // learner.count - config.demonstrated_items < replay.shards:
        share = config.start.share
        yield f"start.share ({share}) leaves replay nothing of learner.batch_size ({batch})"
    if replay.max_ratio and not replay.ratio:
        yield "replay.max_ratio: also needs replay.ratio"
    elif replay.max_ratio and replay.ratio and replay.max_ratio < replay.ratio:
        yield f"replay.max_ratio ({replay.max_ratio:g}) is below replay.ratio ({replay.ratio:g})"
    too_small = f"replay.capacity ({replay.capacity} steps) is too small for"
    if replay.capacity < batch * (agent.sequence_length if sequences else 1):
        length = f" × agent.sequence_length ({agent.sequence_length})" * sequences
        yield f"{too_small} one batch, learner.batch_size ({batch}){length}"
    if replay.capacity < replay.warmup:
        yield f"{too_small} the warm-up, replay.warmup ({replay.warmup})"
