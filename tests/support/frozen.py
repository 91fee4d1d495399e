"""A learner on fixed episodes, and checks of what it computes from them."""

import dataclasses

import pytest

from qtroupe.agents.batch import ALONE
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.learner.calibration import calibration_is_due
from qtroupe.learner.trainer import Trainer
from qtroupe.storage.archive import strip_prefix
from support.reference import Episode
from support.rig import (
    DEFAULT,
    LISTING,
    OBSERVATION,
    PLAIN,
    Rig,
    plan_for,
    q_and_target,
    record_chunks,
    weights_of,
)

EPISODES = {"episodes": [(3, True), (23, False), (1, False), (14, True)], "masked": True}
SMALL = {"agent__network": {"hidden": [16], "lstm": 8}, "actors__envs": 3, "learner__device": "cpu"}
SMALL["learner__precision"] = "float32"
algorithms = pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
SHIPPED = {key.replace(".", "__"): DEFAULT for key in PLAIN} | {"calibrated": True}


def reconfigured(agent, seed=None, **learner):
    """The same agent with another seed, or other keys of `learner`."""
    config = agent.config
    changes = {"learner": config.learner.model_copy(update=learner)}
    changes["seed"] = config.seed if seed is None else seed
    return dataclasses.replace(agent, config=config.model_copy(update=changes))


def calibrate_on(trainer, batch):
    """The first update's calibration alone. The next update is then one that has none."""
    staged = trainer.stage(batch)
    rows = strip_prefix("rows", staged.delivery.tensors)
    trainer._calibrator.add(batch, rows, staged.returns, ALONE)
    trainer.algorithm.updates = 3
    assert not calibration_is_due(trainer.updates)


class Frozen:
    """Experience from one fixed network, with every Q-value that the actor computed.

    With `calibrated`, that network has its statistics from some earlier experience.
    """

    def __init__(self, transport, env="Spell", kwargs=EPISODES, calibrated=False, **settings):
        self.plan = plan_for(
            env, kwargs, **LISTING | SMALL | {"actors__epsilon_spread": 0} | settings
        )
        self.config = self.plan.config
        self.trainer = Trainer(self.plan.agent)
        if calibrated:
            with type(transport)() as own:
                self._collect(own, env)
            calibrate_on(self.trainer, self.batch)
        self._collect(transport, env)

    def _collect(self, transport, env):
        self.seen = seen = {}

        class Spy(PolicyRunner):
            def forward(self, rows, state, decides):
                forward = super().forward(rows, state, decides)
                if env.startswith("Spell"):
                    observations = map(tuple, rows[OBSERVATION][:, 0].tolist())
                    seen.update(zip(observations, forward.outputs["q"][:, 0], strict=True))
                return forward

        self.rig = Rig(self.plan, transport, arrays=weights_of(self.trainer))
        chunks = record_chunks(self.rig)
        self.rig.act(self.rig.actor(Spy), 200)
        self.batch = self.rig.everything()
        self.first_priorities = self.rig.first_priorities(chunks, self.batch)

    def targets(self, batch=None):
        return q_and_target(self.trainer, batch or self.batch)

    def trained_steps(self):
        """(time, item, episode, step) of every step that is no padding."""
        layout = self.plan.layout
        anchors = self.batch.rows[OBSERVATION][layout.max_before, :, 0].astype(int).tolist()
        for item, (name, number, anchor) in enumerate(anchors):
            episode = Episode(self.config, name, number)
            for time in range(min(layout.trained_steps, episode.length - anchor)):
                yield time, item, episode, anchor + time


def check_q_values(frozen):
    q, _, real = frozen.targets()
    steps = list(frozen.trained_steps())
    assert len(steps) == real.sum() > 150
    for time, item, episode, t in steps:
        acted_on = frozen.seen[tuple(episode.observation(t))][episode.actions[t]]
        assert q[time, item, 0].item() == pytest.approx(acted_on, abs=1e-5)


def check_episodes_are_apart(transport, **settings):
    def q_values(first_length):
        kwargs = {"episodes": [(first_length, True), (9, False)]}
        with type(transport)() as own:
            frozen = Frozen(own, kwargs=kwargs, algorithm="r2d2", actors__epsilon=0, **settings)
        return {
            key: q.tolist()
            for key, q in frozen.seen.items()
            if (key[0] + key[1]) % 2 and key[1] < 4
        }

    short, long = q_values(2), q_values(5)
    assert len(short) == 3 * 2 * 10
    assert short == long


FILM = {"episodes": [(3, True), (23, False), (1, False)], "shapes": [[12, 9, 3]], "masked": True}
SHORT = {"agent__sequence_length": 4, "agent__burn_in": 3, "agent__stride": 2}


def filmed(transport, **settings):
    return Frozen(transport, "Film", FILM, **SHORT | {"env__frame_stack": 3} | settings)
