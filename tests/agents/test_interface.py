"""What the learner and a policy file promise a user's algorithm."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from own_algorithms import Cloning
from support.frozen import EPISODES, Frozen
from support.rig import plan_for
from torch import nn

from qtroupe.agents import (
    Loss,
    Network,
    load_policy,
)
from qtroupe.agents.policy.file import write_policy
from qtroupe.configs.import_paths import ImportPath
from qtroupe.core.experience import Version, Weights
from qtroupe.launch import ConfigError
from qtroupe.learner.trainer import Trainer


@pytest.mark.parametrize("part", ["custom_encoder", "core"])
def test_a_bare_module_name_in_a_policy_file_is_not_imported(tmp_path, monkeypatch, part):
    (tmp_path / "marker.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    agent = plan_for("Forever", algorithm="r2d2").agent
    agent = dataclasses.replace(
        agent, network=agent.network.replace(**{part: ImportPath("marker")})
    )
    write_policy(tmp_path / "policy", agent, Weights(Version("", 0), 0, {}))
    with pytest.raises(ConfigError, match="marker"):
        load_policy(tmp_path / "policy")
    assert "marker" not in sys.modules


def test_only_the_acting_network_and_its_target_start_from_the_stored_state(transport):
    frozen = Frozen(transport, algorithm="r2d2", agent__burn_in=0, agent__stride=4)
    trainer, algorithm = frozen.trainer, frozen.trainer.algorithm
    batch, starts = trainer.view(trainer.stage(frozen.batch).delivery.tensors), []
    other = Network(algorithm.network_spec)
    for network, inner in [
        (algorithm.network,) * 2,
        (algorithm.target, algorithm.target.network),
        (other,) * 2,
    ]:
        inner.core.register_forward_pre_hook(lambda _, inputs: starts.append(inputs[1]))
        batch.current(network)
    stored = torch.tensor(frozen.batch.records["state"][:, 0])
    assert stored.any() and torch.equal(starts[0], stored) and torch.equal(starts[1], stored)
    assert not starts[2].any()


def test_a_metrics_mean_has_no_importance_weights(transport):
    frozen = Frozen(transport, algorithm="r2d2")
    halved = dataclasses.replace(frozen.batch, weights=frozen.batch.weights / 2)
    batch = frozen.trainer.view(frozen.trainer.stage(halved).delivery.tensors)
    threes = torch.where(batch.valid, 3.0, 99)
    assert batch.mean(threes).item() == pytest.approx(1.5)
    assert batch.mean(threes, weighted=False).item() == pytest.approx(3)


class Transposed(Cloning):
    def setup_learner(self):
        self.table = nn.Parameter(torch.zeros(2, 3).T)

    def loss(self, batch):
        return Loss(-self.table[0, 1])


def test_a_parameter_in_another_layout_gets_its_own_gradient_and_is_saved_in_c_order(transport):
    frozen = Frozen(transport)
    trainer = Trainer(plan_for("Spell", EPISODES, algorithm=Transposed).agent)
    trainer.update(frozen.batch)
    saved = trainer.export_state().arrays["modules/table"]
    assert saved.flags.c_contiguous and np.argwhere(saved).tolist() == [[0, 1]]
