"""A team's episodes, as they were played and as replay holds them."""

import contextlib

from known_games import LOG

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.envs.opening import probe_env
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.sockets import Transport
from support.experience import HALF_DECAYED, calibrated_trainer
from support.rig import LISTING, PLAIN, SPELL, Rig, plan_of, q_and_target, record_chunks, weights_of

SETTINGS = {key.replace("__", "."): value for key, value in LISTING.items()} | {
    "agent": {"gamma": 0.9, "n_step": 2, "sequence_length": 4, "stride": 3, "burn_in": 2},
    "agent.network": {"hidden": [16], "lstm": 8, "lstm_layers": 2},
    "actors": {"envs": 3, "epsilon_spread": 0},
    "learner.device": "cpu",
}
PASS = 3
_SPECS = {}


def spec_of(config):
    """A game's probe plays 1,000 steps, and many tests share a game."""
    if (game := repr((config.env, config.team))) not in _SPECS:
        _SPECS[game] = probe_env(config.env, 0, config.team)
    return _SPECS[game]


class Played:
    """Experience from one fixed network, with all that it was asked and answered."""

    def __init__(self, form, algorithm, method, steps=150, kwargs=None, shipped=False, **settings):
        kwargs = {"leaver": 0, "shared": method == "vdn"} | (kwargs or {})
        env = {"library": "pettingzoo", "id": f"known_games:{form}", "kwargs": kwargs}
        tree = {"algorithm": algorithm, "env": env, "team": {"method": method}}
        config = load_config(tree if shipped else PLAIN | tree, SETTINGS | settings)
        self.plan = plan_of(config, spec_of(config))
        self.config = self.plan.config
        self.trainer = calibrated_trainer(self.plan) if shipped else Trainer(self.plan.agent)
        self.players, self.turns = self.plan.spec.players, form == "SpellInTurn"
        self.q, self.states, self.calls = {}, {}, []
        outer = self
        LOG.clear()

        class Spy(PolicyRunner):
            def forward(self, rows, state, decides):
                forward = super().forward(rows, state, decides)
                outer.calls.append(rows[SPELL].shape[:2])
                for row, spells in enumerate(rows[SPELL]):
                    key = tuple(spells.max(0)[:3].astype(int).tolist())
                    outer.q[key] = forward.outputs["q"][row]
                    outer.states[key] = None if state is None else state[row]
                return forward

        with Transport() as transport:
            rig = Rig(self.plan, transport)
            rig.weights = Weights(Version("learner", HALF_DECAYED), 0, weights_of(self.trainer))
            chunks, actor = record_chunks(rig), rig.actor(Spy)
            with contextlib.closing(rig.envs):
                rig.act(actor, steps)
            self.counters, self.batch = actor.counters(), rig.everything()
            self.first_priorities = rig.first_priorities(chunks, self.batch)

    def anchors(self):
        spells = self.batch.rows[SPELL][self.plan.layout.max_before]
        return enumerate(map(tuple, spells.max(1)[:, :3].astype(int).tolist()))

    def trained_steps(self):
        for item, (game, episode, anchor) in self.anchors():
            left = LOG[game, episode].length - anchor
            for time in range(min(self.plan.layout.trained_steps, left)):
                yield time, item, (game, episode, anchor + time)

    def present(self, game, episode, step):
        record = LOG[game, episode]
        if step == record.length and record.terminates:
            return []
        gone = self.config.env.kwargs["leaver"] if step >= 3 and episode % 2 else None
        return [seat for seat in range(self.players) if seat != gone]

    def action(self, game, episode, step, seat):
        return LOG[game, episode].moves[step].actions.get(seat, PASS)

    def reward(self, game, episode, step, seat):
        rewards = LOG[game, episode].moves[step].rewards
        return max(rewards.values()) if self.config.team.method == "vdn" else rewards.get(seat, 0)

    def targets(self):
        q, goal, real = q_and_target(self.trainer, self.batch)
        return q.detach().numpy(), goal.numpy(), real
