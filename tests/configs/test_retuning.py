"""Runs and sweeps go on from what they recorded, however presets and defaults are retuned."""

import shutil
from pathlib import Path

import pytest
from support.rig import plan_of

from qtroupe.agents import R2D2
from qtroupe.agents.loading import complete_config
from qtroupe.configs.loading import PRESETS, config_for_roles, load_config
from qtroupe.core.errors import ConfigError
from qtroupe.launch.session import Session
from qtroupe.launch.slurm.job import JobFiles
from qtroupe.launch.slurm.submit import submit
from qtroupe.launch.sweep import plan_sweep, prepare, taking_over
from qtroupe.launch.training import carry_on, coordinate
from qtroupe.tracking.resumption import open_place
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun

STORED = Path(__file__).parents[1] / "stored"
SPEC = plan_of(load_config("cartpole")).spec
BEFORE = "{env.id: CartPole-v1, learner.lr: 0.01, replay.beta: 0.9, stop.env_steps: 100}"
AFTER = "{env.id: CartPole-v1, learner.lr: 0.02, replay.warmup: 300, stop.env_steps: 200}"


@pytest.fixture
def preset(tmp_path, monkeypatch):
    """The file of a preset that is named `mine`."""
    (file := tmp_path.resolve() / "mine.yaml").write_text(BEFORE)
    monkeypatch.setitem(PRESETS, "mine", file)
    return file


def record(config, path):
    """Makes a run folder as the start of a run does."""
    path.mkdir(parents=True)
    (folder := RunFolder(path)).create(config, SPEC)
    return folder


def begin(runs, count):
    prepare(runs, inline=True)
    with taking_over(runs):
        for run in runs[:count]:
            record(run.config, run.folder.path)


@pytest.mark.parametrize("name", ["cartpole", "repeat-previous", "pong", "hanabi"])
def test_a_presets_name_gives_a_run_the_settings_that_it_began_with(tmp_path, name):
    own = ["seed=3", "agent.sequence_length=8", "agent.stride=4"][: 3 - (name == "repeat-previous")]
    began = load_config(STORED / f"presets-1/{name}.yaml", own)
    assert open_place(name, own, record(began, tmp_path / "run"))[0] == began


def test_only_the_users_own_settings_lie_over_a_record(tmp_path, preset, monkeypatch):
    began = complete_config(load_config("mine", "algorithm=r2d2"))
    folder = record(began, tmp_path / "run")
    preset.write_text(AFTER)
    monkeypatch.setitem(R2D2.defaults, "agent.n_step", 7)
    assert open_place("mine", "algorithm=r2d2", folder)[0] == began
    assert open_place("mine", "stop.env_steps=300", folder)[0].stop.env_steps == 300
    own_file = open_place({"env.id": "CartPole-v1", "learner.lr": 0.5}, [], folder)[0]
    assert (own_file.learner.lr, own_file.agent.n_step, own_file.stop.env_steps) == (0.5, 2, None)
    assert open_place("pong", [], folder)[0].env.id == "ALE/Pong-v5"  # for which it is refused


def test_an_algorithms_options_keep_their_recorded_values(tmp_path):
    run = shutil.copytree(STORED / "run-4-dpg", tmp_path / "run")
    source = {"env.id": "action_envs:Quadratic", "algorithm": "rdpg", "algorithm.kwargs.width": 8}
    config, stored = open_place(source, [], RunFolder(run))
    assert config.algorithm == stored.config.trained.algorithm
    assert config.algorithm.kwargs["noise"] == 0.4


def test_new_seeds_and_points_of_a_sweep_are_like_those_that_have_run(tmp_path, preset):
    grid = ["algorithm=r2d2,apex", "agent.sequence_length=8,32"]
    planned = plan_sweep("mine", [], grid, 2, tmp_path / "sweep")
    begin(planned, 1)
    preset.write_text(AFTER)
    prepare(again := plan_sweep("mine", [], grid, 2, tmp_path / "sweep"), inline=True)
    assert [run.config for run in again] == [run.config for run in planned]
    assert [(one.config.agent.n_step, one.config.agent.stride) for one in again[:4]] == [
        (2, 4),
        (2, 16),
        (2, None),
        (2, None),
    ]
    # Another experiment in the same folder owes nothing to this one.
    for overrides, grid in [([], ["replay.alpha=0"]), (["agent.gamma=0.5"], ["algorithm=apex"])]:
        (other,) = plan_sweep("mine", overrides, grid, 1, tmp_path / "sweep")
        assert other.config.learner.lr == 0.02


@pytest.mark.parametrize(
    ("source", "overrides", "reason"),
    [
        ("mine", [], "agent.n_step is 2 here and 4"),
        ("mine", ["agent.n_step=4", "learner.lr=0.5"], "learner.lr is 0.5 here"),
        ("cartpole", ["agent.n_step=4"], "learner.lr is 0.0025 here"),
    ],
)
def test_a_sweep_refuses_what_the_user_has_changed(tmp_path, preset, source, overrides, reason):
    begin(plan_sweep("mine", ["agent.n_step=4", "stop.seconds=9"], [], 1, tmp_path / "sweep"), 1)
    with pytest.raises(ConfigError, match=reason):
        prepare(plan_sweep(source, overrides, [], 1, tmp_path / "sweep"), inline=True)
    (run,) = plan_sweep("mine", ["agent.n_step=4"], [], 1, tmp_path / "sweep")
    assert run.config.stop.seconds is None


def test_a_sweep_of_the_first_release_gets_more_seeds_of_its_own_kind(tmp_path, preset):
    run = shutil.copytree(STORED / "run-1-apex", tmp_path / "sweep/seed=0")
    trained = StoredRun(RunFolder(run)).config.trained
    preset.write_text(AFTER.replace("CartPole-v1", f"'{trained.env.id}'"))
    old, new = runs = plan_sweep("mine", [], [], 2, run.parent)
    assert old.is_finished and not new.is_finished
    assert new.config == trained.model_copy(update={"seed": 1})
    assert new.config.evaluation.schedule == "budget"
    prepare(runs[:1], inline=True)


def test_a_role_takes_the_settings_of_a_run_that_has_resumed(preset):
    from qtroupe.configs.changes import with_run_settings
    from qtroupe.coordinator.roster import check_config
    from qtroupe.launch.role_process import role_settings
    from qtroupe.protocol.codec import ProtocolError

    plan = plan_of(load_config("mine", "learner.threads=3"), SPEC)
    run = plan.config, plan.facts.algorithm.defaults
    preset.write_text(AFTER)

    def join(source, *overrides):
        config, own = role_settings(source, overrides, None)
        return with_run_settings(config, check_config(*run, config_for_roles(config), own))

    joined = join("mine", "actors.workers=2")
    assert (joined.learner.lr, joined.replay.beta, joined.replay.warmup) == (0.01, 0.9, 1000)
    assert (joined.actors.workers, joined.learner.threads) == (2, None)
    with pytest.raises(ProtocolError, match=r": replay.beta is 0.5 here and 0.9 in the run$"):
        join("mine", "replay.beta=0.5")
    with pytest.raises(ProtocolError, match=r"env.id is 'MinAtar"):
        join("minatar")


def test_sweeps_jobs_and_coordinators_name_only_the_users_keys_as_ignored(
    preset, tmp_path, caplog, monkeypatch
):
    own = ["algorithm=ppo", "actors.hold=3"]
    prepare(runs := plan_sweep("mine", own, [], 2, tmp_path / "sweep"), inline=True)
    submit("mine", own, job := tmp_path / "job", [], 60, dry_run=True)
    assert caplog.messages == ["warning: ppo ignores actors.hold."] * 2

    def named(session, _):
        return {"actors.hold", "replay.beta"} - session.unwritten

    monkeypatch.setattr(Session, "run", named)
    assert coordinate("mine", own, tmp_path / "run") == {"actors.hold"}
    assert not coordinate(str(JobFiles(job).config), [], job)
    assert not carry_on(runs[0].config, runs[0].folder, inline=True)
