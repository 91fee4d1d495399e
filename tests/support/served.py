"""A replay server, and chunks to feed it."""

import dataclasses

import numpy as np

from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Chunk, Column, Layout
from qtroupe.protocol.messages import Batches, Done, Insert, Sample
from qtroupe.protocol.sockets import Client, Server
from qtroupe.replay.server import ReplayServer

LAYOUT = Layout({"row": Column((), "int64")}, {"value": Column((), "float32")}, (0, 1), 4, 1)


def chunk(number, priorities=(1, 1, 1, 1)):
    """Block `number` of an endless episode, with the one-step transitions that end in it."""
    anchors = np.arange(-1 if number else 0, 3)
    zeros = np.zeros_like(anchors)
    return Chunk(
        streams=np.array([0]),
        block_numbers=np.array([number]),
        rows={"row": 4 * number + np.arange(4)[None]},
        spans=np.stack([zeros, anchors, zeros, zeros + 1, zeros + 1]),
        priorities=np.float32(priorities)[: len(anchors)],
        records={"value": np.float32(4 * number + anchors)},
    )


class Served:
    def __init__(self, transport, **replay):
        tree = {"env": {"id": "any"}, "actors": {"count": 3, "envs": 1}}
        tree |= {"learner": {"batch_size": 4, "prefetch": 1}}
        config = load_config(tree | {"replay": {"warmup": 1, "ratio": None} | replay})
        self.server = ReplayServer(config, LAYOUT, Server(transport, "inproc://replay"), "now")
        transport.run_servers = lambda: self.server.step(0)
        self.clients = [Client(transport, "inproc://replay", "replay") for _ in range(4)]

    def insert(self, number, slot=0, incarnation="a", **changes):
        changed = dataclasses.replace(chunk(number), **changes)
        message = Insert(slot=slot, incarnation=incarnation, number=number, chunk=changed)
        return self.clients[slot % 3].call(message, Done, 0)

    def sample(self, priorities=None, batch_size=4):
        message = Sample(batches=1, batch_size=batch_size, priorities=priorities)
        return self.clients[3].call(message, Batches, 0)
