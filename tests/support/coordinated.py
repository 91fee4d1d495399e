"""A coordinator with roles that a test plays by hand."""

import numpy as np

from qtroupe.configs.loading import dump_config
from qtroupe.coordinator.coordinator import Coordinator
from qtroupe.core.experience import Version, Weights
from qtroupe.protocol.membership import Membership
from qtroupe.protocol.messages import Score
from qtroupe.protocol.sockets import Server
from qtroupe.tracking.results import Results
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun
from support.rig import plan_for

ALL = ("replay", "learner", "actor", "evaluator")


class Run:
    def __init__(self, path, transport, roles=ALL, launched=False, **settings):
        plan = plan_for("Cue", **settings)
        self.folder = RunFolder(path)
        self.folder.create(plan.config, plan.spec)
        self.plan, self.now, self.server = plan, 0.0, Server(transport, "inproc://c")
        self.coordinator = Coordinator(
            plan.config,
            plan.facts,
            Results(StoredRun(self.folder), plan.agent),
            self.server,
            launched,
            lambda: self.now,
        )
        transport.run_servers = lambda: self.coordinator.step(0)
        self.roles = {role: Membership(transport, "inproc://c", role, 60) for role in roles}
        for member in self.roles.values():
            member.register(dump_config(plan.config), None, lambda: False)
            member.ready = True
            member.beat()

    def restart(self):
        self.coordinator.results.close()
        results = Results(StoredRun(self.folder), self.plan.agent)
        self.coordinator = Coordinator(
            self.plan.config, self.plan.facts, results, self.server, False, lambda: self.now
        )

    def score(self, updates, value, final=False, confirmed=False, held_out=False):
        evaluator = self.roles["evaluator"]
        facts = {"episodes": 1, "cut": 0, "confirmed": confirmed, "final": final}
        evaluator.report(
            Score(
                incarnation=evaluator.incarnation,
                weights=weights(updates),
                mean_return=value,
                held_out=held_out,
                **facts,
            )
        )


def weights(updates):
    return Weights(Version("l", updates), 0, {"w": np.float32([updates])})
