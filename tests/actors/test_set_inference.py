"""An inference server among requests whose sets differ in width."""

import numpy as np
import pytest
from support.item_sets import box, spec_with
from support.rig import plan_of

from qtroupe.actors.inference import Batcher
from qtroupe.agents.policy.acting import ActorState
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.core.leaves import MASK
from qtroupe.protocol.messages import Infer, Inferred
from qtroupe.protocol.sockets import Client, RefusedError, Server

JOBS = "observation['jobs']"


def test_all_widths_are_answered_in_one_batch_and_a_misfit_fails_alone(transport):
    spec, rng = spec_with({"jobs": box(40, 2)}, 41, jobs={"pick": True}), np.random.default_rng(0)
    plan = plan_of(load_config({"env.id": "any", "agent.network.hidden": [8]}), spec)
    runner, server = PolicyRunner(plan.agent), Server(transport, "inproc://inference")
    batcher = Batcher(runner, server, plan.config.inference)
    batcher.load(Weights(Version("learner", 1), 0, runner.export()))

    def inputs_of(items, count):
        jobs = rng.random((count, 1, 40, 2), "f") * (np.arange(40) < items)[:, None]
        state, first = ActorState(spec, None, None, count), np.ones(count, bool)
        return state.observe(np.arange(count), first, {JOBS: jobs}, np.zeros((count, 1)))

    def ask(rows):
        (client := Client(transport, server.address, "inference")).send(
            Infer(rows=rows, state=None)
        )
        return client

    asked = [inputs_of(*sizes) for sizes in [(3, 2), (30, 1), (0, 3), (20, 2)]]
    misfits = [ask(asked[0].rows | {name: asked[3].rows[name]}) for name in (JOBS, MASK)]
    clients = [ask(one.rows) for one in asked]
    batcher.step(0)
    for inputs, client in zip(asked, clients, strict=True):
        wanted = runner.step(inputs).decision["q_values"]
        assert client.receive(Inferred, 0).decision["q_values"] == pytest.approx(wanted, abs=1e-4)
    for client, name in zip(misfits, ("jobs'] is float32", f"{MASK} is bool"), strict=True):
        with pytest.raises(RefusedError, match=name):
            client.receive(Inferred, 0)
