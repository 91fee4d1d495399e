"""Several replay shards behave as one."""

import dataclasses

import numpy as np
import pytest
from support.served import LAYOUT, chunk

from qtroupe.configs.loading import load_config
from qtroupe.learner import sampling
from qtroupe.learner.sampling import ShardedSampler
from qtroupe.protocol.clients import ReplayWriter
from qtroupe.protocol.messages import Sample
from qtroupe.protocol.sockets import Server
from qtroupe.replay.server import ReplayServer


class Cluster:
    """Each shard has one actor. An item's value is its step, plus 1000 in the second shard."""

    def __init__(self, transport, **replay):
        tree = {"env.id": "any", "actors": {"count": 2, "envs": 1}, "learner.batch_size": 16}
        config = load_config(tree | {"replay": {"shards": 2, "warmup": 1, "ratio": None} | replay})
        addresses = ["inproc://0", "inproc://1"]
        self.shards = [
            ReplayServer(config, LAYOUT, Server(transport, address), address, index, timed=True)
            for index, address in enumerate(addresses)
        ]
        self.running = list(self.shards)
        transport.run_servers = lambda: [shard.step(0) for shard in self.running]
        self.writers = [ReplayWriter(transport, at, slot, "a") for slot, at in enumerate(addresses)]
        self.sent = [0, 0]
        request = Sample(batches=2, batch_size=16)
        self.sampler = ShardedSampler(transport, addresses, request, "l", config.replay.warmup, 1)

    def offer(self, shard, priorities=(1, 1, 1, 1)):
        block = chunk(self.sent[shard], priorities)
        block = dataclasses.replace(block, records={"value": block.records["value"] + 1000 * shard})
        taken = self.writers[shard].offer(block, 0)
        self.sent[shard] += taken
        return block

    def batch(self):
        for _ in range(100):
            if batch := self.sampler.next(0):
                return batch
        raise AssertionError("no batch came")


@pytest.mark.parametrize("beta", [0.4, 1])
@pytest.mark.parametrize("scale", [0.001, 30])
def test_two_uneven_shards_give_the_weighted_estimates_of_one_table(transport, beta, scale):
    cluster, rng = Cluster(transport, alpha=1, beta=beta), np.random.default_rng(0)
    blocks = [cluster.offer(0, rng.uniform(1, 3, 4)) for _ in range(20)]
    blocks += [cluster.offer(1, scale * rng.uniform(1, 3, 4)) for _ in range(2)]
    values = np.concatenate([block.records["value"] for block in blocks])
    priorities = np.concatenate([block.priorities for block in blocks])
    assert all(writer.settled(0) for writer in cluster.writers)

    batches = [cluster.batch() for _ in range(400)]
    drawn = np.concatenate([batch.records["value"] for batch in batches])
    weights = np.concatenate([batch.weights * batch.weight_scale for batch in batches])
    assert all(len(batch.keys) == 16 and batch.weights.max() == 1 for batch in batches)
    assert all((batch.rows["row"][0] == batch.records["value"] % 1000).all() for batch in batches)
    # One table draws in proportion to p and weighs by p^-β. With β = 1 that is the plain mean.
    wanted = np.average(values, weights=priorities ** (1 - beta))
    assert np.average(drawn, weights=weights) == pytest.approx(wanted, rel=0.03)


def test_new_priorities_go_back_to_their_own_shard(transport):
    cluster = Cluster(transport, alpha=1)
    for shard in (0, 0, 1):
        cluster.offer(shard)
    for _ in range(30):
        batch = cluster.batch()
        cluster.sampler.reprioritize(
            batch, np.where(batch.records["value"] < 1000, 2, 5).astype("f")
        )
    assert [shard.table.masses().tolist() for shard in cluster.shards] == [[2] * 7, [5] * 3]


@pytest.mark.parametrize("second_actor_every", [1, 7, None])
def test_the_ratio_holds_for_the_run_however_uneven_the_actors(transport, second_actor_every):
    cluster, trained = Cluster(transport, ratio=4, warmup=50), 0
    for turn in range(1500):
        cluster.offer(0)
        if second_actor_every and turn % second_actor_every == 0:
            cluster.offer(1)
        batch = cluster.sampler.next(0)
        trained += len(batch.keys) if batch else 0
    collected = sum(shard.limiter.collected for shard in cluster.shards)
    assert collected > 2000 and trained / collected == pytest.approx(4, rel=0.03)


@pytest.mark.parametrize(("fast_every", "wanted"), [(20, 12), (2, 7), (0.25, 4)])
def test_shards_let_only_an_idle_learner_run_ahead(transport, fast_every, wanted):
    cluster, trained = Cluster(transport, ratio=4, max_ratio=12), 0
    for turn in range(600):
        if turn % max(fast_every, 1) == 0:
            cluster.offer(0)
        if turn % (7 * max(fast_every, 2)) == 0:
            cluster.offer(1)
        if turn % (4 if fast_every < 1 else 1) == 0 and cluster.sampler.next(0):
            trained += 16
    collected = sum(shard.limiter.collected for shard in cluster.shards)
    assert trained / collected == pytest.approx(wanted, rel=0.06)


def test_training_goes_on_without_a_silent_shard_and_takes_it_back(transport, monkeypatch):
    monkeypatch.setattr(sampling, "PATIENCE_SECONDS", 0)
    cluster = Cluster(transport)
    for shard in (0, 1):
        cluster.offer(shard)

    def sources():
        batch = [cluster.batch() for _ in range(8)][-1]
        return len(batch.keys), set(batch.records["value"] // 1000)

    assert sources() == (16, {0, 1})
    cluster.running.pop()
    assert sources() == (16, {0})
    cluster.running = cluster.shards
    assert sources() == (16, {0, 1})
