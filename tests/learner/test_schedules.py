"""What follows the count of updates goes on from it after a lost checkpoint."""

import copy
from unittest import mock

import numpy as np
import pytest
from support.rig import LISTING, Rig, plan_for, weights_of

from qtroupe.agents import ApeX
from qtroupe.agents.networks.network import Network
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.experience import Version, Weights
from qtroupe.learner.learner import Checkpoints
from qtroupe.learner.trainer import Trainer
from qtroupe.storage.archive import ArchiveSeries
from qtroupe.storage.upgrade import CHECKPOINT

SMALL = {"agent__network": {"hidden": [16], "lstm": 8}, "actors__envs": 3, "learner__device": "cpu"}


def going_on(transport, folder, updates, **settings):
    """A trainer that has only the policy of this many updates, and a batch."""
    plan = plan_for("Cue", **LISTING | SMALL | settings, checkpoint__if_lost="use_policy")
    trainer = Trainer(plan.agent)
    rig = Rig(plan, transport, arrays=weights_of(trainer))
    rig.act(rig.actor(PolicyRunner), 100)
    policy = Weights(Version("learner", updates), 0, weights_of(trainer))
    series = ArchiveSeries(folder, CHECKPOINT, "run", 2)
    Checkpoints(series, 60, trainer).restore(True, policy)
    return trainer, rig.everything()


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
@pytest.mark.parametrize(("updates", "rate"), [(4, 0.05), (60, 0.06), (500, 0.02)])
def test_the_learning_rate_goes_on(transport, tmp_path, optimizer, updates, rate):
    schedule = {"lr": 0.1, "lr_warmup_updates": 10, "lr_decay_updates": 100, "lr_final": 0.02}
    settings = {f"learner__{key}": value for key, value in schedule.items()}
    trainer, batch = going_on(
        transport, tmp_path, updates, learner__optimizer=optimizer, **settings
    )
    before = weights_of(trainer)
    trainer.update(batch)
    # A new Adam's first step is as long as its learning rate.
    steps = [abs(one - before[name]).max() for name, one in weights_of(trainer).items()]
    assert np.max(steps) == pytest.approx(rate, rel=0.02)


def test_the_usual_novelty_starts_from_the_first_batch(transport, tmp_path):
    settings = {"algorithm": "novelty", "agent__n_step": 1}
    trainer, batch = going_on(transport, tmp_path, 500, **settings)
    new = Trainer(plan_for("Cue", **LISTING | SMALL | settings).agent)
    for one in (trainer, new):
        one.update(batch)
    assert trainer.algorithm.mean_novelty == new.algorithm.mean_novelty > 0


class WithCritic(ApeX):
    def setup_learner(self):
        super().setup_learner()
        self.critic = copy.deepcopy(self.network).requires_grad_(False)


def test_a_network_that_does_not_act_surveys_its_first_batch_in_every_learner(transport, tmp_path):
    first, batch = going_on(transport, tmp_path, 500, algorithm=WithCritic)
    second, third = Trainer(first.agent), Trainer(first.agent)

    def surveyed(trainer, state):
        trainer.import_state(state)  # as each learner of a group does, and as any restart does
        with mock.patch.object(Network, "survey", autospec=True) as survey:
            trainer.update(batch)
        return [call.args[0] for call in survey.call_args_list]

    state = first.export_state()
    for one in (first, second):
        assert surveyed(one, state) == [one.algorithm.critic]
    assert surveyed(third, first.export_state()) == []
