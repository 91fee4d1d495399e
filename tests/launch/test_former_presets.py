"""Runs and sweeps that a release began from a preset go on with the same command."""

from pathlib import Path

import pytest

from qtroupe.configs.loading import load_config, source_of_run
from qtroupe.launch import ConfigError, train
from qtroupe.launch.sweep import plan_sweep, prepare
from qtroupe.tracking.resumption import open_place

RELEASED = Path(__file__).parents[1] / "stored" / "presets-1"


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*.yaml")), ids=lambda file: file.stem)
def test_a_presets_name_gives_a_run_the_settings_that_it_began_with(file):
    for trained in (load_config(file, "seed=3"), load_config(file.stem, "seed=3")):
        assert load_config(source_of_run(file.stem, "seed=3", trained), "seed=3") == trained


def test_a_sweep_of_a_retuned_preset_goes_on_and_still_refuses_other_settings(tmp_path):
    short = ["stop.env_steps=64", "evaluation.episodes=1"]
    as_released = [*short, "evaluation.cpu_share=null"]
    train(RELEASED / "cartpole.yaml", as_released, run_dir=tmp_path / "seed=0", inline=True)
    old, new = trials = plan_sweep("cartpole", short, [], 2, tmp_path)
    prepare(trials, inline=True)
    assert old.is_finished and not new.is_finished and new.config.learner.lr == 1e-3
    assert open_place("cartpole", short, old.folder)[0].agent.action_gap == 0
    with pytest.raises(ConfigError, match=r"agent\.action_gap is 0\.5 here"):
        prepare(plan_sweep("cartpole", [*short, "agent.action_gap=0.5"], [], 1, tmp_path), True)


@pytest.mark.parametrize(
    ("preset", "setting"),
    [
        ("repeat-previous", "agent.sequence_length=8"),
        ("repeat-previous", "learner.count=3"),
    ],
)
def test_a_retuned_preset_takes_the_overrides_that_it_took(preset, setting, caplog):
    assert load_config(preset, setting) == load_config(RELEASED / f"{preset}.yaml", setting)
    assert f"former settings of the preset {preset}" in caplog.text
    with pytest.raises(ConfigError, match=r"learner\.lr"):
        load_config(preset, [setting, "learner.lr=-1"])
