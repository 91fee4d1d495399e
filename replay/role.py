"""Builds the replay role."""

import logging

from ..roles.place import Building, Place, Work
from ..storage.upgrade import SNAPSHOT
from .queue import QueueServer
from .server import ReplayServer
from .snapshots import Snapshots

_log = logging.getLogger(__name__)


def build_replay(place: Place) -> Building[Work]:
    """A shard's server, from its snapshot if there is one. A queue of rollouts stores nothing."""
    config, snapshots = place.config, None
    if place.plan.has_rollouts:
        queue = QueueServer(config, place.plan.layout, place.listen())
        yield
        return Work(queue.step, queue.counters)
    if config.checkpoint.replay:
        series = place.open_series(f"replay-{place.index}", SNAPSHOT)
        snapshots = Snapshots(series, config.checkpoint.every)
        place.cleanup.callback(snapshots.close)
    layout, incarnation = place.plan.layout, place.member.incarnation
    usual = place.plan.usual_layout
    server = ReplayServer(
        config, layout, place.listen(), incarnation, place.index, snapshots, place.timed, usual
    )
    if place.welcome.has_trained and not len(server.table):
        _log.warning("no snapshot in %s, so it fills anew", place.checkpoints)
    yield
    return Work(server.step, server.counters, server.save)
