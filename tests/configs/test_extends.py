"""A config builds on a preset or on other files."""

import json
import os
import sys

import jsonschema
import pytest
from support.rig import plan_of

from qtroupe.configs.changes import own_overrides
from qtroupe.configs.import_paths import MODULE_FOLDERS
from qtroupe.configs.loading import MAX_CHAIN, PRESETS, dump_config, load_config, load_run_config
from qtroupe.configs.yaml_text import parse_yaml
from qtroupe.coordinator.roster import check_config
from qtroupe.core.errors import ConfigError
from qtroupe.launch.sweep import plan_sweep
from qtroupe.protocol.codec import ProtocolError
from qtroupe.tools.scaffold import json_schema, write_config

VALIDATOR = jsonschema.Draft202012Validator(json_schema())


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file under the working directory, and gives its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return name

    yield write
    os.environ.pop(MODULE_FOLDERS, None)


@pytest.mark.parametrize("name", PRESETS)
def test_a_file_or_a_mapping_that_only_extends_a_preset_is_that_preset(write, name):
    file = write(f"{name}.yaml", f"extends: {name}")
    assert load_config(file) == load_config({"extends": name}) == load_config(name)


def test_each_path_starts_at_its_own_file_and_the_nearest_value_wins(write):
    write("common/base.yaml", "extends: cartpole\nseed: 1\nagent: {gamma: 0.1, n_step: 2}")
    write("common/deep/middle.yaml", "extends: ../base.yaml\nagent.gamma: 0.2\nseed: 2")
    top = write("runs/top.yaml", "seed: 3\nextends: ../common/deep/middle.yaml")
    wanted = load_config("cartpole", ["seed=3", "agent.gamma=0.2", "agent.n_step=2"])
    assert load_config(top) == load_config({"extends": top}) == wanted
    assert load_config(top, "agent.n_step=null").agent.n_step == 5
    assert load_run_config(dump_config(wanted)) == wanted
    assert "extends" not in dump_config(load_config(top))


@pytest.mark.parametrize(
    ("base", "text", "overrides"),
    [
        ("hanabi-small", "env: {kwargs: {players: 3}}", ["env.kwargs.players=3"]),
        ("hanabi-small", "env: {kwargs: {players: null}}", ["env.kwargs.players=null"]),
        ("hanabi-small", "env: {kwargs: null}", ["env.kwargs=null"]),
        ("cartpole", "env.kwargs: {a: null, b: {1: 2}}", ["env.kwargs={a: null, b: {1: 2}}"]),
        ("mujoco", "algorithm: {kwargs: {noise: 1}}", ["algorithm.kwargs.noise=1"]),
        ("mujoco", "algorithm: {id: dpg, kwargs: {noise: 1}}", ["algorithm.kwargs.noise=1"]),
        (
            "mujoco",
            "algorithm: {id: 'a:A', kwargs: {b: 1}}",
            ["algorithm={id: 'a:A', kwargs: {b: 1}}"],
        ),
        ("mujoco", "algorithm: apex", ["algorithm=apex"]),
        ("cartpole", "agent.network.hidden: [8]", ["agent.network.hidden=[8]"]),
        ("cartpole", "stop.env_steps: 9\nstop: null", ["stop=null", "stop.env_steps=9"]),
        ("cartpole", "stop:\n  # seconds: 1\nagent:\n  network:\nlearner: {lr: }", []),
        (
            "cartpole",
            "env.kwargs: {a: '', b: &b {c: 1}, d: {<<: *b}}",
            ["env.kwargs={a: '', b: {c: 1}, d: {c: 1}}"],
        ),
    ],
)
def test_mappings_are_merged_and_only_a_written_null_clears(write, base, text, overrides):
    config = load_config(write("my.yaml", f"extends: {base}\n{text}"))
    assert config == load_config(base, overrides)
    assert VALIDATOR.is_valid(parse_yaml(f"extends: {base}\n{text}", ""))


def test_the_arguments_of_a_bases_algorithm_do_not_reach_another(write):
    write("base.yaml", "extends: mujoco\nalgorithm.kwargs.critics: 2")
    top = write("top.yaml", "extends: base.yaml")
    assert load_config(top, "algorithm=apex").algorithm.kwargs == {}


def test_only_an_interval_from_the_users_files_selects_the_grid(write):
    write("base.yaml", "extends: minatar\nevaluation.every: 100_000")
    assert load_config({"extends": "minatar"}).evaluation.schedule == "budget"
    assert load_config(write("top.yaml", "extends: base.yaml")).evaluation.schedule == "grid"


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("extends: a.yaml", r"circle\nThe chain is a.yaml → b.yaml → a.yaml$"),
        ("extends: ./b.yaml", r"circle\nThe chain is a.yaml → b.yaml → ./b.yaml$"),
        ("extends: base", r"(?s)No such file.*Did you mean base.yaml\?.*a.yaml → b.yaml → base$"),
        ("extends: cartpol", r"(?s)Did you mean cartpole\?.*a.yaml → b.yaml → cartpol$"),
        ("extends: .", "Is a directory"),
        ("extends: [cartpole, pong]", "one preset's name, or the path of one file"),
        ("extend: cartpole", "b.yaml: extend: unknown key. Did you mean extends?"),
        ("learner: {extends: cartpole}", "b.yaml: learner.extends: unknown key"),
        ("env: [", r"(?s)b.yaml, line 1: not valid YAML.*a.yaml → b.yaml$"),
    ],
)
def test_a_broken_chain_is_shown(write, middle, reason):
    write("base.yaml", "")
    write("b.yaml", middle)
    with pytest.raises(ConfigError, match=reason):
        load_config(write("a.yaml", "extends: b.yaml"))


def test_a_chain_has_a_limit(write):
    write("1.yaml", "env.id: X")
    for number in range(2, MAX_CHAIN + 2):
        write(f"{number}.yaml", f"extends: {number - 1}.yaml")
    assert load_config(f"{MAX_CHAIN}.yaml").env.id == "X"
    with pytest.raises(ConfigError, match=rf"(?s)up to {MAX_CHAIN} configs.* 2.yaml → 1.yaml$"):
        load_config(f"{MAX_CHAIN + 1}.yaml")


def test_neither_an_override_nor_a_stored_run_can_extend(write):
    write("run/run.json", "{}")
    stored = write("run/config.yaml", "extends: cartpole")
    for load in (
        lambda: load_config("pong", "extends=cartpole"),
        lambda: load_config(stored),
        lambda: load_run_config("extends: cartpole"),
    ):
        with pytest.raises(ConfigError, match="extends belongs at the top of your own file"):
            load()


def test_init_writes_a_few_lines_for_a_preset_or_a_file(write, tmp_path):
    overrides = ["stop=null", "stop.seconds=5", "learner={lr: 0.1}"]
    write_config(tmp_path / "my.yaml", "pong", overrides)
    lines = (tmp_path / "my.yaml").read_text().splitlines()
    assert lines[1:] == ["extends: pong", "stop: null", "stop.seconds: 5", "learner.lr: 0.1"]
    write("deep/.keep", "")
    write_config(tmp_path / "deep/child.yaml", "my.yaml", [])
    assert (tmp_path / "deep/child.yaml").read_text().endswith("\nextends: ../my.yaml\n")
    assert load_config("deep/child.yaml") == load_config("pong", overrides)


def test_sweeps_and_roles_hold_a_base_files_settings_as_the_users_own(write, tmp_path):
    write("base.yaml", "extends: cartpole\nagent.gamma: 0.5")
    top = write("top.yaml", "extends: base.yaml")
    (run,) = plan_sweep(top, [], ["learner.lr=0.1"], 1, tmp_path / "sweep")
    assert run.config == load_config("cartpole", ["agent.gamma=0.5", "learner.lr=0.1"])
    assert run.command == ("cartpole", ["agent.gamma", "learner.lr"])
    plan = plan_of(load_config("cartpole"))
    with pytest.raises(ProtocolError, match=r"agent.gamma is 0.5 here and 0.996 in the run$"):
        check_config(plan.config, plan.facts.algorithm.defaults, "", own_overrides(top, []))


def test_a_module_beside_a_base_serves_the_roles_and_later_commands(write, commands):
    write("lib/beside_base.py", "from beside_helper import make")
    write(
        "lib/beside_helper.py",
        "import gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1')",
    )
    write("lib/base.yaml", "env.id: beside_base:make\nevaluation.episodes: 1\nactors.workers: 1")
    top = write("tasks/top.yaml", "extends: ../lib/base.yaml\nstop.env_steps: 200")
    trained = commands.invoke("train", top, "--run-dir", "run")
    assert trained.returncode == 0, trained.stderr
    for name in (top, "lib/base.yaml"):
        (commands.folder / name).unlink()
    played = commands.invoke("eval", "run", "--episodes", "2", "--json")
    assert len(json.loads(played.stdout)["returns"]) == 2, played.stderr


def test_the_folder_of_a_run_never_joins_the_import_path(write):
    write("run/run.json", "{}")
    write("run/planted.py", "")
    write("run/config.yaml", "env.id: planted:make")
    assert load_config({"extends": "run/config.yaml"}).env.id == "planted:make"
    assert MODULE_FOLDERS not in os.environ
