"""Defaults follow from the spaces and the device, and fit images of any size."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from qtroupe.agents import Algorithm, ApeX
from qtroupe.agents.loading import (
    BUILT_IN,
    TASK_DEFAULTS,
    algorithm_warnings,
    build_algorithm,
    complete_config,
    defaults_of,
)
from qtroupe.agents.networks.cores import WindowOptions
from qtroupe.agents.spec import AgentSpec, choose_network
from qtroupe.configs.changes import LOCAL_KEYS, load_recorded, unresumable
from qtroupe.configs.loading import dump_config, load_config, load_run_config, read_layers
from qtroupe.configs.settings import dotted_values
from qtroupe.core.action_space import ActionLeaf, ActionSpace
from qtroupe.core.errors import ConfigError
from qtroupe.core.leaves import Leaf
from qtroupe.core.spec import EnvSpec
from qtroupe.envs.spaces import describe_spaces
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun

STORED = Path(__file__).parents[1] / "stored"
TWO = ActionSpace.discrete(2)


def image_spec(*shape):
    return EnvSpec.of((Leaf((), shape, "uint8"),), TWO)


def completed(spec, *settings):
    return complete_config(load_config({"env.id": "any", "learner.device": "cpu"}, settings), spec)


def algorithm_for(spec, *settings, **network):
    config = completed(spec, *settings)
    plan = choose_network(config, spec, sequences=False).replace(**network)
    return build_algorithm(AgentSpec(config, plan))


@given(st.integers(17, 700), st.floats(1, 3), st.sampled_from(["cpu", "cuda"]))
def test_frames_of_any_size_get_a_network_of_one_size(side, aspect, device):
    shape = side, round(side * aspect), 1
    network = algorithm_for(image_spec(*shape), f"learner.device={device}").network
    outputs, _ = network({"observation": torch.zeros(1, 1, 1, *shape, dtype=torch.uint8)})
    assert outputs["q"].shape == (1, 1, 1, 2)
    # With weights that cannot cancel, the very last pixel must reach the features.
    encoder, frames = network.encoders[0], torch.zeros(2, *shape, dtype=torch.uint8)
    frames[1, -1, -1] = 255
    for parameter in encoder.parameters():
        torch.nn.init.constant_(parameter, float(parameter.dim() > 1))
    blank, marked = encoder(frames).sum(1)
    assert marked > blank == 0
    assert sum(map(torch.numel, network.parameters())) < {"cpu": 8e5, "cuda": 9e6}[device]


@pytest.mark.parametrize(
    ("setting", "layers"),
    [
        ("learner.device=cpu", ((8, 4, 4), (16, 3, 2), (32, 4, 2))),
        ("learner.device=cuda", ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
        ("agent.network.conv=null", ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    ],
)
def test_atari_frames_get_the_documented_layers(setting, layers):
    (plan,) = algorithm_for(image_spec(84, 84), setting).network_spec.encoders
    assert plan.convolutions == layers


def test_large_frames_get_small_batches_and_a_bounded_replay():
    usual, large = completed(image_spec(84, 84)), completed(image_spec(512, 512, 3))
    assert (usual.learner.batch_size, usual.replay.block_length) == (64, 8)
    assert (large.learner.batch_size, large.replay.block_length) == (16, 1)
    assert (usual.replay.max_bytes, large.replay.max_bytes) == (None, 2**32)
    assert completed(image_spec(512, 512, 3), "algorithm=r2d2").learner.batch_size == 8
    assert completed(image_spec(512, 512, 3), "replay.capacity=1e6").replay.max_bytes is None


@pytest.mark.parametrize("preset", ["atari-apex", "atari-r2d2"])
def test_the_published_presets_take_none_of_the_defaults_for_frames(preset):
    config = load_config(preset)
    assert complete_config(config, image_spec(84, 84)) == complete_config(config)
    assert complete_config(config).learner.lr_decay_updates is None


def test_no_default_undoes_or_refuses_what_the_user_sets():
    def plan(spec, setting):
        return algorithm_for(spec, setting).network_spec.encoders[0]

    assert plan(image_spec(20, 20, 2), "agent.network.egocentric=true").kind == "focus"
    assert plan(image_spec(8, 8), "agent.network.subtract_background=true").subtract_background
    assert completed(image_spec(84, 84), "actors.workers=24").actors.envs == 24


@pytest.mark.parametrize("folder", sorted(STORED.glob("run-*")), ids=lambda path: path.name)
def test_no_default_reaches_a_stored_run(folder):
    """A new key needs its place in `_FORMER_DEFAULTS`, and a new option an upgrade of its own."""
    run = StoredRun(RunFolder(folder))
    config, policy = run.config.trained, run.policy(run.best_file).agent.config
    sections = ("agent.", "actors.", "replay.", "learner.", "evaluation.")
    keys = {key for key in dotted_values(config) if key.startswith(sections)} - {"evaluation.env"}
    keys = {key for key in keys if not key.startswith(LOCAL_KEYS)}
    keys |= {key for table in TASK_DEFAULTS.values() for key in table if key.startswith(sections)}
    assert keys <= dotted_values(config, only_given=True).keys()
    assert policy.algorithm == config.algorithm
    if cls := BUILT_IN.get(config.algorithm.id):
        assert None not in map(config.algorithm.kwargs.get, cls.Options.model_fields)
        assert complete_config(config, run.spec).model_dump() == config.model_dump()
        assert "agent.rollout" not in "".join(algorithm_warnings(config, run.spec))
    # A policy's settings choose the network that it has, whatever its format.
    chosen = choose_network(policy, run.spec, BUILT_IN.get(policy.algorithm.id) is not ApeX)
    assert chosen == run.policy(run.best_file).agent.network


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_algorithm_warns_of_its_own_defaults(name):
    for spec in (image_spec(4), image_spec(10, 10, 4), image_spec(84, 84)):
        assert not [*algorithm_warnings(completed(spec, f"algorithm={name}"), spec)]


@pytest.mark.parametrize(
    ("name", "setting", "ignored"),
    [
        ("ppo", "replay.ratio=3", True),
        ("ppo", "agent.n_step=7", True),
        ("ppo", "actors.epsilon=0.9", True),
        ("ppo", "learner.publish_every=7", True),
        ("ppo", "agent.sequence_length=7", True),
        ("ppo", "agent.rollout_length=7", False),
        ("ppo", "agent.network.core=gru", False),
        ("recurrent_ppo", "agent.sequence_length=7", False),
        ("impala", "learner.publish_every=7", False),
        ("impala", "agent.rollout_length=7", False),
        ("impala", "agent.rollout_mode=strict", False),
        ("mmd", "learner.target_every=7", False),
        ("mmd", "learner.soft_target=false", False),
        ("mmd", "agent.sequence_length=7", True),
        ("ppo", "learner.soft_target=false", True),
        ("apex", "agent.rollout_length=7", True),
    ],
)
def test_a_key_is_named_only_if_it_has_no_effect_on_rollouts(name, setting, ignored):
    spec = image_spec(4)
    warnings = algorithm_warnings(completed(spec, f"algorithm={name}", setting), spec)
    assert [*warnings] == [f"{name} ignores {setting.partition('=')[0]}."] * ignored


def test_a_stored_core_means_what_it_did():
    """Runs and policies state only the options that were given, so these can never change."""
    assert WindowOptions().model_dump() == {"window": 128, "heads": 1, "changes": False}


class OwnTargets(ApeX):
    def bootstrap_value(self, next_q, next_target_q, mask):
        return next_target_q.mean(-1)


class OwnRatio(ApeX):
    defaults = {"replay": {"ratio": 2}}


def test_only_a_default_ratio_without_a_budget_of_steps_may_be_exceeded():
    grid = image_spec(10, 10, 4)
    for name, cls in BUILT_IN.items():
        replay = completed(grid, f"algorithm={name}", "stop.seconds=9").replay
        assert replay.max_ratio == (None if cls.items == "rollouts" else 8 * replay.ratio)
    for setting in ("replay.ratio=3", "replay.ratio=null", "stop.env_steps=9"):
        assert completed(grid, setting).replay.max_ratio is None
    given = load_config({"env.id": "any"})
    for cls, wanted in ((OwnTargets, True), (OwnRatio, False), (Algorithm, False)):
        assert ("replay.max_ratio" in defaults_of(cls, given, grid).settings) == wanted
    with pytest.raises(ConfigError, match=r"replay.max_ratio \(1\) is below replay.ratio \(2\)"):
        completed(grid, "replay.max_ratio=1")
    with pytest.raises(ConfigError, match=r"replay.max_ratio: also needs replay.ratio"):
        completed(grid, "replay.max_ratio=2", "replay.ratio=null")


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ({}, (2, 16)),
        ({"ratio": 100}, (100, None)),
        ({"ratio": 3}, (3, None)),
        ({"max_ratio": 9, "ratio": 2}, (2, 9)),
    ],
)
def test_a_resume_gets_just_the_ratio_that_it_sets(own, wanted):
    run, overrides = completed(grid := image_spec(10, 10, 4)), {"replay": own} if own else {}
    record = dump_config(run)
    edited = dump_config(run.replacing({f"replay.{key}": one for key, one in own.items()}))
    for config in (
        load_run_config(record, overrides, record),
        load_run_config(edited, record=record),
        load_recorded(read_layers({"env.id": "any"}, overrides), run),
    ):
        config = complete_config(config, grid)
        assert (config.replay.ratio, config.replay.max_ratio) == wanted
        assert not unresumable(config, run)


def test_a_new_run_from_a_runs_config_gets_just_the_ratio_that_it_sets():
    recorded = {"env.id": "any", "replay": {"ratio": 8, "max_ratio": 64}}
    for ratio in (None, 2, 100):
        assert load_config(recorded, {"replay.ratio": ratio}).replay.max_ratio is None
    assert load_config(recorded, ["replay.ratio=2", "replay.max_ratio=9"]).replay.max_ratio == 9


def box_spec(dimensions):
    return describe_spaces("any", spaces.Box(0, 1, (3,)), spaces.Box(-1, 1, (dimensions,)))


@pytest.mark.parametrize(
    ("dimensions", "own", "wanted"),
    [
        (1, [], (41, 1)),
        (2, [], (15, 1)),
        (3, [], (11, 3)),
        (2, ["agent.bins=21"], (21, 3)),
        (3, ["agent.bins=5"], (5, 1)),
    ],
)
def test_bins_are_as_fine_as_the_exact_form_allows(dimensions, own, wanted):
    agent = completed(box_spec(dimensions), *own).agent
    assert (agent.bins, agent.n_step) == wanted


@pytest.mark.parametrize("algorithm", ["apex", "dpg"])
def test_a_gamma_that_is_set_holds_from_the_first_update(algorithm):
    assert completed(box_spec(3), f"algorithm={algorithm}").agent.gamma_warmup > 0
    assert not completed(
        box_spec(3), f"algorithm={algorithm}", "agent.gamma=0.999"
    ).agent.gamma_warmup


def test_the_defaults_for_memory_fit_what_the_user_sets():
    def r2d2(*own):
        return completed(box_spec(1), "algorithm=r2d2", *own)

    assert r2d2().agent.network.core.id == "hybrid" and not r2d2().agent.network.hidden
    for own in ("agent.burn_in=4", "agent.network.lstm_layers=2", "agent.network.core=lstm"):
        assert r2d2(own).agent.network.core.id == "lstm"
    for algorithm in ("r2d2", "novelty"):
        assert r2d2(f"algorithm={algorithm}", "agent.network.core=null").agent.network.hidden
    assert r2d2("learner.count=8", "replay.shards=4", "actors.count=4").learner.batch_size == 32
    assert r2d2("learner.batch_size=50", "replay.capacity=1000").agent.sequence_length == 20


def test_a_heads_minus_infinity_stays_so_where_gaps_are_undone():
    spec = EnvSpec.of((Leaf((), (1,), "float32"),), TWO)
    shown = algorithm_for(spec).decide({"q": torch.tensor([[[3, -torch.inf]]])}, None)["q_values"]
    assert shown.tolist() == [[[3, -torch.inf]]]


def test_gaps_are_widened_only_where_no_other_rule_shapes_the_targets():
    grid = image_spec(10, 10, 4)
    assert completed(grid).agent.action_gap == 0.9
    assert completed(grid, "agent.munchausen=0.9").agent.action_gap == 0
    assert "agent.action_gap" not in defaults_of(OwnTargets, completed(grid), grid).settings


def test_shown_values_undo_the_widened_gaps_but_in_older_policies():
    spec, q = EnvSpec.of((Leaf((), (1,), "float32"),), ActionSpace.discrete(3)), [[[9.0, 4, 0]]]
    mask = torch.tensor([[[False, True, True]]])
    for true_gaps, shown in ((True, [4, 3]), (False, [4, 0])):
        algorithm = algorithm_for(spec, "agent.action_gap=0.75", true_gaps=true_gaps)
        decision = algorithm.decide({"q": torch.tensor(q)}, mask)
        assert decision["action"].item() == 1 and decision["q_values"][0, 0, 1:].tolist() == shown


def test_shown_values_undo_a_limited_widening():
    spec = EnvSpec.of((Leaf((), (1,), "float32"),), ActionSpace.discrete(4))
    limited = "agent.action_gap=0.75", "agent.action_gap_limit=2", "agent.network.output_scale=3"
    true = learned = torch.tensor([[[10.0, 9, 8, -20]]])
    for _ in range(100):  # to the fixed point of the targets
        learned = true + 0.75 * (learned - 10).clamp(min=-6)
    assert learned.flatten().tolist() == pytest.approx([10, 6, 3.5, -24.5])
    shown = algorithm_for(spec, *limited).decide({"q": learned}, None)["q_values"]
    torch.testing.assert_close(shown, true)


def test_each_branch_undoes_its_own_gaps():
    space = ActionSpace((ActionLeaf((), "MultiDiscrete", (2,), "int64", (0, 0), (2, 3)),))
    spec = EnvSpec.of((Leaf((), (1,), "float32"),), space)
    algorithm = algorithm_for(spec, "agent.action_gap=0.5", "agent.joint_limit=1")
    shown = algorithm.decide({"q": torch.tensor([[[8.0, 4, 0, 2, -2]]])}, None)["q_values"]
    np.testing.assert_array_equal(shown, [[[8, 6, 1, 2, 0]]])


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("agent.network.conv=lite", "agent.network.conv: should be light or wide"),
        ("learner.lr_decay_updates=stop", "learner.lr_decay_updates: should be auto"),
        ("learner.lr_decay_updates=0", "learner.lr_decay_updates: should be greater than"),
    ],
)
def test_a_key_that_takes_words_names_one_fault(setting, error):
    with pytest.raises(ConfigError, match=error) as raised:
        load_config({"env.id": "any"}, setting)
    assert "\n" not in str(raised.value)
