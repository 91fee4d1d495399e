"""What follows from a config and its environment, checked before any role starts."""

from ..actors.layout import choose_layout
from ..agents.spec import AgentSpec, choose_network
from ..configs.loading import with_defaults
from ..configs.schema import Config
from ..configs.self_play import kind_of
from ..core.errors import ConfigError
from ..core.experience import Layout, count_bytes
from ..core.sets import resized
from ..core.spec import EnvSpec
from ..protocol.codec import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES
from ..protocol.messages import RunFacts
from ..protocol.packing import largest_packed
from ..replay.footprint import least_bytes
from ..roles.place import Plan

_MAX_BYTES = MAX_MESSAGE_BYTES - MAX_HEADER_BYTES
_IMAGE_REQUEST_BYTES = 2**26  # both sides hold a few requests
_RECORD_OVERHEAD = 64  # its span, key and priority


def make_plan(config: Config, facts: RunFacts) -> Plan:
    """Refuses what no message could carry. Images and items count once the hints know them."""
    spec, hints, defaults = facts.spec, facts.hints, facts.algorithm.defaults
    config = with_defaults(config, defaults)
    _check_sides(config, spec)
    agent = AgentSpec(config, choose_network(config, spec, defaults.sequences))
    whole = choose_layout(config, spec, facts.algorithm)
    layout = choose_layout(config, usual_spec(facts), facts.algorithm)
    if defaults.items == "rollouts":
        size = config.actors.envs * (layout.block_length + layout.stack) * count_bytes(layout.rows)
        sequences = -(-layout.block_length // config.agent.sequence_length) + 1
        size += config.actors.envs * sequences * count_bytes(layout.records)
        _check_fits(size, "actors.envs or agent.rollout_length")
        return Plan(agent, facts, whole, 1, size, layout)
    row = count_bytes(layout.rows) + count_bytes(layout.records) + _RECORD_OVERHEAD
    _check_fits(
        config.actors.envs * layout.block_length * row, "actors.envs or replay.block_length"
    )

    prefetch, expected = (
        config.learner.prefetch,
        _batch_bytes(config, layout, hints.compression or 0),
    )
    if layout.packed:
        # Twice the mean is more than any item's blocks.
        worst = 2 * _batch_bytes(config, whole, 1)
        prefetch = max(1, int(min(prefetch, _MAX_BYTES / worst, _IMAGE_REQUEST_BYTES / expected)))
    keys = "replay.block_length" if layout.packed else "learner.prefetch"
    _check_fits(prefetch * expected, f"learner.batch_size or {keys}")

    least = least_bytes(config, layout)
    if (config.replay.max_bytes or least) < least:
        raise ConfigError(
            f"replay.max_bytes: should be at least {least:,}, to hold the blocks that are under "
            "way. Or lower actors.envs or replay.block_length."
        )
    return Plan(agent, facts, whole, prefetch, expected, layout)


def usual_spec(facts: RunFacts) -> EnvSpec:
    """The spec whose sets have room for only the items to expect."""
    known = facts.hints.items
    return resized(facts.spec, {one.name: known.get(one.name, 1) for one in facts.spec.sets})


def acting_networks(config: Config) -> int:
    """How many networks an actor holds. Those of its opponents are never remote."""
    plays = config.self_play
    files = sum(kind_of(one.player) == "policy" for one in plays.opponents)
    return (config.actors.inference != "remote") + 2 * bool(plays.pool_share) + files


def _check_sides(config: Config, spec: EnvSpec) -> None:
    plays = config.self_play
    wanted = {
        "self_play": plays.pool_share or plays.opponents,
        "evaluation.opponents": {*config.evaluation.opponents} - {"random"},
    }
    for key in wanted:
        if wanted[key] and not (spec.sides and spec.sides.count > 1):
            raise ConfigError(f"{key}: {config.env.id} has no opposed sides, so no opponents")
    if spec.sides and config.env.single_copy:
        raise ConfigError("env.single_copy: a game with sides needs copies for its evaluation")
    if spec.sides and config.actors.envs < spec.seats * max(1, config.actors.workers):
        raise ConfigError(
            f"actors.envs: counts the seats of a game with sides, so it should be at least "
            f"{spec.seats}, or that many for each of actors.workers"
        )


def _batch_bytes(config: Config, layout: Layout, compression: float) -> float:
    """The size of a batch, in which images travel as whole blocks."""
    blocks = 1 + (layout.max_before + layout.max_after) / layout.block_length
    images = blocks * sum(largest_packed(layout.block_bytes(name)) for name in layout.packed)
    plain = count_bytes(layout.plain_rows) * len(layout.offsets) + count_bytes(layout.records)
    return config.learner.batch_size * (plain + _RECORD_OVERHEAD + compression * images)


def _check_fits(size: float, keys: str) -> None:
    if size > _MAX_BYTES:
        raise ConfigError(
            f"one message would take {size / 2**30:.1f} GiB, and the limit is "
            f"{MAX_MESSAGE_BYTES / 2**30:g} GiB. Lower {keys}."
        )
