"""Real actors, a queue and a learner of rollouts on real sockets, stepped by the test."""

import dataclasses
import functools
import types
from typing import NamedTuple

import known_envs
import numpy as np
import torch

from qtroupe.actors.actor import Actor, Interaction
from qtroupe.actors.inference import LocalInference
from qtroupe.actors.role import make_shipper
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import ACTION, at
from qtroupe.core.trees import flatten
from qtroupe.envs.opening import open_envs
from qtroupe.learner.learner import Publisher
from qtroupe.learner.rollout_learner import RolloutLearner
from qtroupe.learner.rollouts import RolloutTrainer, join_rollouts
from qtroupe.learner.rounds import FreeRunning, Rounds
from qtroupe.protocol.clients import QueueReader, ReplayWriter
from qtroupe.protocol.sockets import Server
from qtroupe.protocol.weights import WeightsReader
from qtroupe.replay.queue import QueueServer
from support.played import spec_of
from support.rig import plan_of

GAMMA, TRACE, ENVS, LENGTH = 0.9, 0.8, 3, 10
SETTINGS = {
    "algorithm.id": "ppo",
    "algorithm.kwargs.trace": TRACE,
    "agent.gamma": GAMMA,
    "agent.gamma_warmup": 0,
    "agent.rollout_length": LENGTH,
    "agent.rollout_mode": "strict",
    "agent.sequence_length": 4,
    "agent.network.hidden": [8],
    "agent.network.lstm": 8,
    "agent.network.core": None,
    "actors.count": 1,
    "actors.envs": ENVS,
    "learner.batch_size": 16,
    "learner.lr": 0.01,
    "learner.device": "cpu",
    "learner.precision": "float32",
    "learner.cuda_graphs": False,
}
MEMORY = {"algorithm.id": "recurrent_ppo", "agent.network.core": "gru"}
IMPALA = {"algorithm.id": "impala", "agent.rollout_mode": "free"}
EPISODES = {"episodes": [(3, True), (23, False), (1, False), (6, True), (2, False)], "masked": True}
SPELL = {"env.id": "known_envs:Spell-v0", "env.kwargs": EPISODES}
FILM = {
    "env.id": "known_envs:Film-v0",
    "env.kwargs": EPISODES | {"shapes": [(6, 7)]},
    "env.frame_stack": 3,
    "agent.network.conv": [],
    "agent.network.egocentric": False,
}
TEAM = {"env.library": "pettingzoo", "env.id": "known_games:SpellInTurn", "env.kwargs.leaver": 0}
SHIFT = {"env.library": "pettingzoo", "env.id": "comings_and_goings:Shift", "env.frame_stack": 2}
_MOST_TURNS = 2000


def rollout_plan(settings):
    config = load_config(SETTINGS | settings)
    return plan_of(config, spec_of(config))


class Clock:
    """Takes the place of `time` in some modules, and moves only when it is told to."""

    def __init__(self, monkeypatch, *modules):
        self.now = 0.0
        for module in modules:
            monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: self.now))


class Row(NamedTuple):
    """What one environment showed, and what the policy made of it. Arrays are `[player, ...]`."""

    inputs: dict
    reward: np.ndarray
    last: bool
    terminated: bool
    action: dict
    extras: dict
    outputs: dict
    updates: int  # of the actor's weights


class LosingLives:
    """Environments that lose a life now and then, in the way of Atari's."""

    def __init__(self, envs):
        self.count, self.figures, self.reset = envs.count, envs.figures, envs.reset
        self._envs, self._next, self._rng = envs, None, np.random.default_rng(0)

    def step(self, envs, actions):
        if self._next:
            step, self._next = self._next, None
            return step
        step = self._envs.step(envs, actions)
        lost = (self._rng.random(self.count) < 0.2) & ~step.first & ~step.last
        if not lost.any():
            return step
        reward = np.where(lost[:, None], 0, step.reward)
        self._next = dataclasses.replace(step, reward=reward, first=step.first | lost)
        return dataclasses.replace(step, last=lost, terminated=lost, goes_on=True).select(lost)


class Flow:
    """A run of rollouts. `streams` has all rows that were answered, by slot and environment."""

    def __init__(self, transport, plan, wrap=lambda envs: envs, timed=False):
        known_envs.PLAYED.clear()
        self.plan, self.transport, self._wrap, config = plan, transport, wrap, plan.config
        self.trainer, self.streams = RolloutTrainer(plan.agent), {}
        self.queue = QueueServer(config, plan.layout, Server(transport, "inproc://queue"))
        free, server = config.agent.rollout_mode == "free", Server(transport, "inproc://learner")
        self.publisher = Publisher(self.trainer, server, "learner", 1 if free else None, int)
        reader = QueueReader(transport, ["inproc://queue"], plan.batch_bytes)
        publish = functools.partial(self.publisher.open_round, 0)
        self.source = (
            FreeRunning(config, reader) if free else Rounds(config, reader, publish, timed)
        )
        parts = self.publisher, None, None, None, float
        self.learner = RolloutLearner(self.trainer, self.source, plan.layout, *parts)
        transport.run_servers = lambda: self.queue.step(0)
        self.actors = [self.actor(slot, slot) for slot in range(config.actors.count)]

    def actor(self, slot, lease, inference=None):
        plan, reader = self.plan, WeightsReader(self.transport, "inproc://learner")
        inference = inference or LocalInference(PolicyRunner(plan.agent), reader)
        envs = self._wrap(open_envs(plan.config.env, plan.spec, plan.config.actors.envs))
        writer = ReplayWriter(self.transport, "inproc://queue", slot, f"actor {lease}")
        shipper = make_shipper(plan, inference, writer)
        ship = shipper.add

        def add(step, inputs, answer):
            for i, env in enumerate(step.envs.tolist()):
                facts = step.reward[i], step.last[i], step.terminated[i]
                made = flatten(ACTION, answer.action), answer.extras, answer.outputs
                made = [at(columns, i) for columns in made]
                row = Row(at(inputs.rows, i), *facts, *made, inference.version.updates)
                self.streams.setdefault((slot, env), []).append(row)
            ship(step, inputs, answer)

        shipper.add = add
        interaction = Interaction(plan.agent, plan.facts.algorithm, envs, slot, lease)
        return Actor(interaction, inference, shipper)

    def turn(self):
        for actor in self.actors:
            actor.step(0)

    def chunks(self):
        """Those of the next batch, which nothing trains on."""
        for _ in range(_MOST_TURNS):
            self.publisher.serve()
            self.turn()
            if chunks := self.source.next(0):
                return chunks
        raise AssertionError("no batch came")

    def batch(self):
        return join_rollouts(self.chunks(), self.plan.layout)

    def rollouts(self):
        return self.trainer.view_rollouts(self.batch())[0]

    def train(self):
        """Lets the learner train on the next batch."""
        updates = self.trainer.updates
        for _ in range(_MOST_TURNS):
            self.turn()
            self.learner.step(0)
            if self.trainer.updates > updates:
                return
        raise AssertionError("no batch came")

    @torch.no_grad()
    def disturb(self):
        """Makes the policy and the values depend on all their inputs, as first ones may not."""
        generator = torch.Generator().manual_seed(0)
        for parameter in self.trainer.algorithm.network.parameters():
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
        return self

    def watch_updates(self, look):
        """Calls `look` with the batch of each update, before that is made."""
        start = self.trainer._start

        def spy(tensors, *arguments, **named):
            with torch.no_grad():
                look(self.trainer.view(tensors))
            return start(tensors, *arguments, **named)

        self.trainer._start = spy
