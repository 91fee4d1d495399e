"""The options and defaults of a user's algorithm."""

import json

import jsonschema
import pytest
from known_algorithms import Tagged
from own_algorithms import CORRIDOR, Cloning, variant
from support.rig import plan_of

from qtroupe.agents import (
    ApeX,
)
from qtroupe.agents.loading import complete_config, defaults_of
from qtroupe.configs.fields import validate_options
from qtroupe.configs.loading import dump_config, load_config, parse_config, with_defaults
from qtroupe.configs.yaml_text import parse_yaml
from qtroupe.envs.opening import probe_env
from qtroupe.launch import ConfigError
from qtroupe.tools.check import check
from qtroupe.tools.scaffold import SCHEMA, write_config


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("widht=2", "algorithm.kwargs.widht: unknown option .* Did you mean width"),
        ("width=0", r"algorithm.kwargs.width: should be greater than or equal to 1 \(got 0\)"),
        ("width=true", "algorithm.kwargs.width: should be a valid integer"),
        ("width=1.5", "algorithm.kwargs.width: should be a valid integer"),
        ("pair=[1, .inf]", "algorithm.kwargs.pair.1: should be a finite number"),
    ],
)
def test_options_are_validated_like_keys(override, reason):
    with pytest.raises(ConfigError, match=reason):
        complete_config(
            load_config(CORRIDOR | {"algorithm": Cloning}, f"algorithm.kwargs.{override}")
        )


def test_a_built_in_algorithm_has_no_options():
    with pytest.raises(ConfigError, match=r"algorithm.kwargs.width: .* It has none"):
        check("cartpole", "algorithm.kwargs.width=2")


def test_settings_beat_the_algorithms_defaults_which_beat_its_parents():
    tree = {"algorithm.kwargs.tag": 2e1, "algorithm": Tagged, "env.id": "x", "agent.n_step": 5}
    config = complete_config(load_config(tree))
    assert config.algorithm.kwargs == {"tag": 20} and config.agent.network.core.id == "gru"
    assert (config.agent.n_step, config.learner.batch_size, config.agent.stride) == (5, 32, 8)
    assert parse_config(dump_config(config)) == config


def test_defaults_may_follow_the_stop_rule_and_give_way_to_a_subclass_and_the_user():
    def defaults_for(spec, config):
        return {"learner": {"lr_decay_updates": config.stop.env_steps // spec.actions, "lr": 1}}

    parent = variant(ApeX, defaults_for=staticmethod(defaults_for))
    tree = CORRIDOR | {"algorithm": variant(parent, defaults={"learner.lr": 0.5})}
    learner = plan_of(load_config(tree, "stop.env_steps=300")).config.learner
    assert (learner.lr_decay_updates, learner.lr) == (100, 0.5)
    assert (
        plan_of(load_config(tree, "learner.lr_decay_updates=7")).config.learner.lr_decay_updates
        == 7
    )


def test_init_writes_the_options_with_their_meanings(tmp_path):
    path = tmp_path / "my.yaml"
    write_config(path, None, ["algorithm=own_algorithms:Cloning", "algorithm.kwargs.pair=[1, 2]"])
    text = path.read_text()
    assert (
        "## Only an option.\n# algorithm.kwargs.width: 3\n" in text and "# batch_size: 16" in text
    )
    assert load_config(path).algorithm.kwargs == {"pair": [1, 2]}
    schema = jsonschema.Draft202012Validator(json.loads((tmp_path / SCHEMA).read_text()))
    assert schema.is_valid(parse_yaml(text, "")) and not schema.is_valid(
        {"algorithm.kwargs.width": 0}
    )


class Picky(ApeX):
    class Options(ApeX.Options):
        clip: float | None = 1.0
        size: int = 4
        needed: int
        """It has no default."""

    defaults = {"learner": {"batch_size": 48, "optimizer": "adamw"}, "replay.warmup": 100}


def picky(*overrides):
    settings = ["algorithm.kwargs.needed=1", f"algorithm={__name__}:Picky", *overrides]
    return complete_config(load_config({"env.id": "CartPole-v1"}, settings))


def test_options_hold_in_any_order_and_may_be_null():
    config = picky("algorithm.kwargs.clip=null", "algorithm.kwargs.size=null")
    options = validate_options(Picky.Options, config.algorithm.kwargs)
    assert (options.clip, options.size, options.needed) == (None, 4, 1)


def test_keys_are_held_against_the_algorithms_defaults_and_not_ours():
    assert picky("learner.count=3", "replay.capacity=500").learner.batch_size == 48
    with pytest.raises(ConfigError, match=r"learner.batch_size \(48\) should be a multiple"):
        picky("learner.count=32")


def test_an_argument_alone_never_swaps_a_default_part():
    with pytest.raises(
        ConfigError, match=r"learner.optimizer: has arguments, so set it to the name"
    ):
        picky("learner.optimizer.kwargs.weight_decay=0.1")


def test_init_lists_an_option_that_is_required(tmp_path):
    write_config(tmp_path / "my.yaml", None, f"algorithm={__name__}:Picky")
    text = (tmp_path / "my.yaml").read_text()
    assert "## It has no default.\n# algorithm.kwargs.needed: null" in text
    with pytest.raises(ConfigError, match=r"algorithm.kwargs.needed: this is required"):
        check(tmp_path / "my.yaml", {})


def test_an_options_default_may_follow_the_task_unless_a_subclass_declares_it_anew():
    class ByTask(ApeX):
        class Options(ApeX.Options):
            depth: int = 1

        @classmethod
        def defaults_for(cls, spec, config):
            return {"algorithm.kwargs.depth": spec.actions}

    class Own(ByTask):
        class Options(ByTask.Options):
            depth: int = 7

    config = load_config({"env.id": "CartPole-v1"})
    spec = probe_env(config.env, 0)
    found = [defaults_of(cls, config, spec) for cls in (ByTask, Own)]
    assert [one.options for one in found] == [{"depth": 2}, {"depth": 7}]
    assert with_defaults(config, found[0]).algorithm.kwargs == {"depth": 2}
