"""An override changes its key alone, and who sets the interval decides the schedule."""

import datetime
from pathlib import Path

import pytest

from qtroupe.agents.loading import complete_config
from qtroupe.configs.loading import (
    PRESETS,
    config_for_playing,
    config_for_roles,
    dump_config,
    load_config,
    load_run_config,
    parse_config,
    with_defaults,
)
from qtroupe.configs.settings import dotted_values
from qtroupe.core.algorithm_facts import AlgorithmDefaults
from qtroupe.core.errors import ConfigError
from qtroupe.launch.sweep import plan_sweep
from qtroupe.tools.scaffold import write_config

OLDER_RUN = Path(__file__).parents[1] / "stored/run-4-dpg/config.yaml"


def changed(source, overrides):
    before, after = (dotted_values(load_config(source, one)) for one in ([], overrides))
    return {key for key in before if before[key] != after[key]}


@pytest.mark.parametrize(
    ("setting", "needed"),
    [("agent.sequence_length=8", "agent.stride=8"), ("learner.count=3", "learner.batch_size=33")],
)
def test_an_override_that_does_not_fit_its_preset_names_the_key_in_its_way(setting, needed):
    keys = {one.partition("=")[0] for one in (setting, needed)}
    with pytest.raises(ConfigError) as refusal:
        complete_config(load_config("atari-r2d2", setting))
    assert all(key in str(refusal.value) for key in keys)
    assert changed("atari-r2d2", [setting, needed]) == keys


def test_a_part_that_is_named_again_keeps_its_arguments():
    wide = {"extends": "mujoco", "algorithm.kwargs.width": 256}
    assert not changed(wide, "algorithm=dpg")
    assert load_config(wide, "algorithm=apex").algorithm.kwargs == {}
    assert load_config(wide, "algorithm={id: dpg}").algorithm.kwargs == {}
    own = {"env.id": "X", "learner.optimizer": {"id": "sgd", "kwargs": {"momentum": 0.9}}}
    assert not changed(own, "learner.optimizer=sgd")


@pytest.mark.parametrize(
    ("source", "overrides", "schedule"),
    [
        ("cartpole", [], "budget"),
        ("minatar", [], "budget"),
        (PRESETS["minatar"], [], "budget"),
        ("minatar", ["evaluation.every=100_000"], "grid"),
        ("cartpole", ["evaluation={every: 10}"], "grid"),
        ("cartpole", ["evaluation.schedule=budget", "evaluation.every=10"], "budget"),
        ("minatar", ["evaluation.schedule=grid"], "grid"),
        ({"env.id": "X", "evaluation.every": 10}, [], "grid"),
        ({"env.id": "X", "evaluation.every": 10}, ["evaluation.every=null"], "budget"),
        (OLDER_RUN, ["evaluation.every=10"], "budget"),
    ],
)
def test_the_schedule_is_a_grid_where_the_user_sets_the_interval(
    tmp_path, source, overrides, schedule
):
    config = load_config(source, overrides)
    assert config.evaluation.schedule == schedule
    assert (
        load_run_config(dump_config(config), "evaluation.every=7").evaluation.schedule == schedule
    )
    # As roles and a sweep's runs read it, also where the interval is the algorithm's.
    for defaults in ({}, {"evaluation.every": 9}):
        one = with_defaults(config, AlgorithmDefaults(defaults))
        assert parse_config(config_for_roles(one)).evaluation.schedule == schedule
        (tmp_path / "run.yaml").write_text(dump_config(one))
        assert load_config(tmp_path / "run.yaml").evaluation.schedule == schedule


@pytest.mark.parametrize(
    ("preset", "overrides", "schedule"),
    [
        ("cartpole", [], "budget"),
        ("cartpole", ["stop.env_steps=1000"], "grid"),
        ("minatar", [], "grid"),
        ("minatar", ["evaluation.schedule=budget"], "budget"),
    ],
)
def test_a_sweep_with_a_budget_of_steps_is_scored_on_a_grid(tmp_path, preset, overrides, schedule):
    (run,) = plan_sweep(preset, overrides, [], 1, tmp_path)
    assert run.config.evaluation.schedule == schedule


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("minatar", []), ("repeat-previous", []), ("cartpole", ["evaluation.every=5000"])],
)
def test_a_file_from_a_preset_has_the_presets_schedule(tmp_path, preset, overrides):
    write_config(tmp_path / "my.yaml", preset, overrides)
    assert load_config(tmp_path / "my.yaml") == load_config(preset, overrides)


@pytest.mark.parametrize(
    ("overrides", "grid", "reason"),
    [
        (["agent.network.hidden=[1,024]"], [], "reads 1,024 as two numbers"),
        ([], ["learner.lr=0,001"], "reads 0,001 as two numbers"),
        (["replay.max_bytes=1,5 GiB"], [], "such as 1.5 GiB"),
        (["replay.max_bytes=4 000 MB"], [], "such as 1.5 GiB"),
    ],
)
def test_a_comma_or_a_space_within_a_number_is_refused(tmp_path, overrides, grid, reason):
    with pytest.raises(ConfigError, match=reason):
        plan_sweep("cartpole", overrides, grid, 1, tmp_path)


def test_commas_between_numbers_and_dates_are_read_as_they_are_meant():
    config = load_config("cartpole", "env.kwargs={a: [0,0.001,100,1], b: [001,002], c: 2024-02-01}")
    kwargs = {"a": [0, 0.001, 100, 1], "b": [1, 2], "c": datetime.date(2024, 2, 1)}
    assert config_for_playing(config, "env.kwargs.d=1").env.kwargs == kwargs | {"d": 1}
