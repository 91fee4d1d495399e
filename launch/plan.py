"""What follows from a config and its environment, checked before any role starts."""

from dataclasses import dataclass

from ..actors.items import choose_items
from ..agents.blueprint import Blueprint, draw_blueprint
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.experience import Layout, count_bytes
from ..core.spec import EnvSpec
from ..protocol.codec import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES


@dataclass(frozen=True)
class Plan:
    config: Config
    blueprint: Blueprint
    layout: Layout


def make_plan(config: Config, spec: EnvSpec) -> Plan:
    blueprint = draw_blueprint(config, spec)
    layout = choose_items(config, blueprint).layout
    row = count_bytes(layout.rows)
    record = count_bytes(layout.records) + 64  # with its span, key and priority
    items = config.learner.prefetch * config.learner.batch_size
    _check_fits(
        items * (row * len(layout.offsets) + record), "learner.batch_size or learner.prefetch"
    )
    _check_fits(
        config.actors.envs * layout.block_length * (row + record),
        "actors.envs or replay.block_length",
    )
    return Plan(config, blueprint, layout)


def _check_fits(size: int, keys: str) -> None:
    if size > MAX_MESSAGE_BYTES - MAX_HEADER_BYTES:
        raise ConfigError(
            f"one message would take {size / 2**30:.1f} GiB, and the limit is "
            f"{MAX_MESSAGE_BYTES / 2**30:g} GiB. Lower {keys}."
        )
