"""Weights on their way through relays."""

import os
import signal

import numpy as np
import pytest
from support.commands import until

from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.protocol.sockets import Server
from qtroupe.protocol.weights import Relay, WeightsReader, WeightsServer
from qtroupe.tools.status import fetch_status

SIZE = 1000


class Chain:
    """A learner's server, and relays that each read from the one before."""

    def __init__(self, transport, relays):
        self.updates = 0
        self.learner = WeightsServer(Server(transport, "inproc://0"), "the learner", self.now, int)
        self.relays = [
            Relay(
                WeightsReader(transport, f"inproc://{i}"),
                Server(transport, f"inproc://{i + 1}"),
                int,
            )
            for i in range(relays)
        ]

    def now(self):
        return Weights(Version("l", self.updates), 0, {"w": np.full(SIZE, self.updates, np.uint8)})

    def settle(self):
        for _ in range(12):
            self.learner.serve(0)
            for relay in self.relays:
                relay.step(0)


@pytest.mark.parametrize(("relays", "readers"), [(1, 1), (1, 100), (2, 100)])
def test_the_learner_sends_each_version_once_and_every_reader_gets_it(transport, relays, readers):
    chain = Chain(transport, relays)
    readers = [WeightsReader(transport, f"inproc://{relays}") for _ in range(readers)]
    for chain.updates in range(3):
        chain.settle()
        for reader in readers:
            reader.ask()
        chain.settle()
        assert all((reader.collect(0).arrays["w"] == chain.updates).all() for reader in readers)
        assert chain.learner.sent_bytes == SIZE * (chain.updates + 1)


def test_a_relay_that_nobody_asks_stops_fetching(transport):
    chain = Chain(transport, 1)
    WeightsReader(transport, "inproc://1").ask()
    for chain.updates in range(10):
        chain.settle()
    assert chain.learner.sent_bytes == 2 * SIZE


@pytest.mark.parametrize(
    ("settings", "relays"),
    [
        ("actors.count=8", 0),
        ("actors.count=9", 1),
        ("actors.count=1000", 4),
        ("actors.count=1000 actors.inference=remote", 0),
        ("actors.count=1000 learner.relays=0", 0),
        ("learner.relays=2", 2),
    ],
)
def test_relays_follow_the_number_of_readers(settings, relays):
    assert load_config("cartpole", settings.split()).processes["relay"] == relays


@pytest.mark.slow
def test_actors_get_fresh_weights_through_relays_that_are_killed(commands):
    settings = "learner.relays=2", "actors.count=2", "stop.eval_return=null"
    commands.fork("train", "cartpole", *settings, "--run-dir", "run")
    commands.wait_for_updates()

    def counters(role, name):
        rows = fetch_status(str(commands.run_dir), None)["roles"]
        return [row["counters"].get(name, 0) for row in rows if row["role"] == role]

    for index in (0, 1):
        os.kill(commands.pids()["relay", index], signal.SIGKILL)
    until(lambda: commands.metrics("progress")[-1]["restarts"] == 2)
    (newest,) = counters("learner", "weights_updates")
    until(lambda: min(counters("actor", "weights_updates")) > newest)
    until(lambda: all(counters("relay", "sent_weights_bytes")))
