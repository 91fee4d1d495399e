"""Real actors and a real replay server on real sockets, stepped by the test."""

import copy
from unittest import mock

import known_envs
import numpy as np

from qtroupe.actors.actor import Actor, Interaction
from qtroupe.actors.inference import LocalInference
from qtroupe.actors.role import make_shipper
from qtroupe.agents import greedy
from qtroupe.agents.policy.runner import Forward, PolicyRunner
from qtroupe.agents.tensors import export_weights
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.core.spec import MemoryHints
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch.plan import make_plan
from qtroupe.launch.preflight.trial import try_algorithm
from qtroupe.protocol.clients import ReplaySampler, ReplayWriter
from qtroupe.protocol.messages import Done, NewWeights, RunFacts, Sample
from qtroupe.protocol.packing import Unpacker
from qtroupe.protocol.sockets import Server
from qtroupe.protocol.weights import WeightsReader
from qtroupe.replay.server import ReplayServer

OBSERVATION = "observation"
SPELL = "observation['spell']"
# The papers' algorithms, in which an update changes the weights by its gradient alone.
PLAIN = {
    "agent.gamma": 0.99,
    "agent.gamma_warmup": 0,
    "agent.n_step": 3,
    "agent.double_q": True,
    "agent.time_baseline": 0,
    "agent.action_gap": 0,
    "agent.network.core": "lstm",
    "agent.network.normalize_inputs": False,
    "agent.network.output_scale": 1,
    "actors.hold": 1,
    "actors.epsilon_decay_updates": 0,
    "learner.lr": 1e-3,
    "learner.target_every": 50,
    "learner.soft_target": False,
}
PAPERS_IMAGES = {
    "agent.network.conv": None,
    "agent.network.egocentric": False,
    "agent.network.subtract_background": False,
    "agent.network.hidden": [128, 128],
    "replay.block_length": None,
    "replay.compression": "zstd",
}
DEFAULT = object()  # as a value for `plan_for`, which then leaves the key to its default
SCALED = {"agent__network__normalize_inputs": True, "agent__network__output_scale": None}

UNUSED_NETWORK = {"agent__network": {"hidden": [2], "lstm": 2}}  # for a `ScriptedPolicy`


def plan_for(env, kwargs=None, **settings):
    """`agent__n_step=3` stands for `agent.n_step=3`."""
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    source = PLAIN | PAPERS_IMAGES | {"env": {"id": f"known_envs:{env}-v0", "kwargs": kwargs or {}}}
    config = load_config(*without_defaults(source, overrides))
    return plan_of(config)


def without_defaults(source, overrides):
    unset = {key for key, value in overrides.items() if value is DEFAULT}
    return ({k: v for k, v in one.items() if k not in unset} for one in (source, overrides))


def plan_of(config, spec=None):
    """Like a run's preflight, without the random play that only its memory figures need."""
    spec = spec or probe_env(config.env, 0, config.team)
    return make_plan(config, RunFacts(spec, MemoryHints(), try_algorithm(config, spec)))


def weights_of(trainer):
    return export_weights(trainer.algorithm.network)


def q_and_target(trainer, batch):
    """Both sides of Q-learning's TD errors as its own loss computes them, and which are valid."""
    algorithm, sides = trainer.algorithm, []
    staged, compute = trainer.stage(batch), type(algorithm)._q_and_target

    def spy(*arguments):
        sides.extend(compute(*arguments))
        return sides

    with mock.patch.object(type(algorithm), "_q_and_target", spy):
        algorithm.loss(trainer.view(staged.delivery.tensors))
    return *sides, staged.valid[sides[0].shape[2]]


def scripted_q(observation):
    return np.sin(np.asarray(observation) @ np.arange(1.0, 10).reshape(3, 3)).astype(np.float32) * 9


class ScriptedPolicy(PolicyRunner):
    """Q-learning's acting on scripted values, for Spell and Film. Its state counts its rows."""

    def load(self, arrays, updates=0):
        assert not arrays
        self.updates = updates

    def q_values(self, rows):
        return scripted_q(rows[SPELL if SPELL in rows else OBSERVATION])

    def forward(self, rows, state, decides):
        q, decision = self.q_values(rows), {}
        if decides:
            decision = {"action": greedy(q, rows.get("action_mask")), "q_values": q}
        return Forward({"q": q}, None if state is None else state + 1, decision)


class Rig:
    def __init__(self, plan, transport, address="inproc://rig", arrays=None):
        known_envs.PLAYED.clear()
        self.plan, self.transport, self.address = plan, transport, address
        self.replay = ReplayServer(plan.config, plan.layout, Server(transport, address), "replay")
        self.weights = Weights(Version("learner", 0), 0, arrays or {})
        self._learner = Server(transport, f"{address}.learner")
        transport.run_servers = self.run_servers

    def run_servers(self):
        self.replay.step(0)
        self._learner.serve(self._give_weights, 0)

    def _give_weights(self, request, _):
        return Done() if request.have == self.weights.version else NewWeights(weights=self.weights)

    def actor(self, policy=ScriptedPolicy, slot=0, lease=0, inference=None):
        plan, actors = self.plan, self.plan.config.actors
        self.writer = ReplayWriter(self.transport, self.address, slot, f"actor {lease}")
        self.envs = open_envs(plan.config.env, plan.spec, actors.envs, workers=actors.workers)
        inference = inference or LocalInference(policy(plan.agent), self.reader())
        interaction = Interaction(plan.agent, plan.facts.algorithm, self.envs, slot, lease)
        return Actor(interaction, inference, make_shipper(plan, inference, self.writer))

    def reader(self):
        return WeightsReader(self.transport, f"{self.address}.learner")

    def act(self, actor, env_steps):
        while actor.counters()["env_steps"] < env_steps:
            actor.step(0)
        while not self.writer.settled(0):
            pass

    def everything(self):
        """Each stored item once, as the learner receives it. Needs `replay.alpha=0`."""
        assert len(self.replay.table), "replay is empty"
        sampler = ReplaySampler(
            self.transport, self.address, Sample(batches=1, batch_size=len(self.replay.table))
        )
        while (batch := sampler.next(0)) is None:
            pass
        assert len(set(batch.keys)) == len(self.replay.table)
        return Unpacker(self.plan.layout).unpack(batch)

    def first_priorities(self, chunks, batch):
        """The priorities with which the batch's items arrived. Nothing may have been evicted."""
        if chunks[0].priorities is None:
            return None
        priorities = np.concatenate([one.priorities for one in chunks if one.record_count])
        by_key = dict(zip(self.replay.table._queue[: len(priorities)], priorities, strict=True))
        return np.array([by_key[key] for key in batch.keys])


# Replay as a plain list: uniform, unlimited and always ready.
LISTING = {
    "replay__alpha": 0,
    "replay__ratio": None,
    "replay__warmup": 1,
    "learner__prefetch": 64,
    "learner__batch_size": 100,
}


def record_chunks(rig):
    """The list to which every chunk that replay stores is added."""
    chunks, insert = [], rig.replay.table.insert
    rig.replay.table.insert = lambda streams, chunk: chunks.append(chunk) or insert(streams, chunk)
    return chunks


def contents(shard):
    """All that a shard holds, oldest item first, read back by sampling and free of slot numbers."""
    shard = copy.deepcopy(shard)
    table, items = shard.table, []
    facts = [shard.limiter.collected, shard.limiter.trained, shard.rng.bit_generator.state]
    facts += [table.steps, table.blocks.packed_bytes, len(table.blocks), table.masses().tolist()]
    facts += [{slot: sender.stored for slot, sender in shard.senders.items()}]
    if len(table):
        slots = table._slots(table.evicted, len(table))
        table._tree.set(slots, 1.0)
        batch = Unpacker(table._layout).unpack(table.sample(1, len(table)).at(0))
        place = {key & 0xFFFFFFFF: index for index, key in enumerate(batch.keys.tolist())}
        order = [place[slot] for slot in slots.tolist()]
        items = [column[:, order].tobytes() for column in batch.rows.values()]
        items += [c[order].tobytes() for c in (batch.before, batch.after, *batch.records.values())]
    return facts, items
