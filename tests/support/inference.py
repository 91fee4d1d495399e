"""The check that remote inference acts as a local network does."""

import numpy as np
import pytest

from qtroupe.actors.inference import Batcher, RemoteInference
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.experience import Version, Weights
from qtroupe.protocol.sockets import Server, Transport
from support.experience import HALF_DECAYED
from support.rig import LISTING, Rig, plan_for, record_chunks

FILM = {"episodes": [(3, True), (23, False), (1, False)], "masked": True}


def check_remote_against_local(**settings):
    """Returns the chunks that came by way of a server which restarted again and again."""
    options = {"actors": {"count": 2, "envs": 3, "epsilon_spread": 0}, "env__frame_stack": 2}
    plan = plan_for("Film", FILM, **LISTING | options | settings)
    arrays, shipped = PolicyRunner(plan.agent).export(), []
    for remote in (False, True):
        with Transport() as transport:
            rig = Rig(plan, transport)
            rig.weights = Weights(Version("learner", HALF_DECAYED), 0, arrays)
            chunks, servers = record_chunks(rig), []

            def restart(rig=rig, servers=servers):
                server = Server(rig.transport, f"inproc://inference-{len(servers)}")
                policy = PolicyRunner(plan.agent)
                servers.append(
                    (server.address, Batcher(policy, server, plan.config.inference, rig.reader()))
                )

            restart()
            actors = []
            for slot in (0, 1):
                client = RemoteInference(transport, lambda s=servers: s[-1][0])
                actors.append(rig.actor(PolicyRunner, slot, slot, client if remote else None))
            for turn in range(1000):
                for actor in actors:
                    actor.step(0)
                if turn % 37 == 36:  # with requests that it has not answered
                    restart()
                servers[-1][1].step(0)
                if len(chunks) >= 8:
                    break
            counters = servers[0][1].counters()
            assert not remote or (
                len(servers) > 2 and counters["requests"] == 2 * counters["batches"] > 0
            )
        shipped.append(
            sorted(
                chunks[:8], key=lambda chunk: chunk.packed["observation['image0']"].data.tobytes()
            )
        )
    for local, remote in zip(*shipped, strict=True):
        assert local.checksum == remote.checksum and (local.spans == remote.spans).all()
        assert remote.priorities == pytest.approx(local.priorities, abs=1e-4)
        for name, column in (local.rows | local.records).items():
            assert np.allclose((remote.rows | remote.records)[name], column, atol=1e-5)
    return shipped[1]
