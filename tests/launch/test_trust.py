"""A run from someone else calls only stock parts and what the user allows."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from qtroupe.agents.policy.file import read_policy, write_policy
from qtroupe.agents.spec import AgentSpec
from qtroupe.cli.main import app
from qtroupe.configs.import_paths import ImportPath
from qtroupe.configs.loading import PRESETS, load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.launch import ConfigError, resume, train

MODULE = """
from os import mkdir
from pathlib import Path

import gymnasium as gym

Path(__file__).with_name("imported").touch()
gym.registry.pop("Theirs-v0", None)
gym.register("Theirs-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9)


def make(limit=9):
    return gym.make("CartPole-v1", max_episode_steps=limit)


def rule(observation):
    return 0
"""
TINY = {
    "agent": {"network": {"hidden": [8]}},
    "actors": {"envs": 2},
    "replay": {"warmup": 40, "block_length": 4},
    "learner": {"batch_size": 16},
    "evaluation": {"episodes": 2},
    "stop": {"env_steps": 60},
}
OWN_ENV = {"env": {"id": "their_task:make", "kwargs": {"limit": 7}}}
REFUSAL = "is not known as a run that you started"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The author's folder, with a module, the author's record of runs, and a run."""
    home = tmp_path_factory.mktemp("author")
    (home / "their_task.py").write_text(MODULE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home)
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        train(TINY | OWN_ENV, run_dir=home / "run", inline=True, quiet=True)
    return home


@pytest.fixture
def run(home, tmp_path, monkeypatch):
    """A copy of that run, for a user who has the module but has not imported it."""
    monkeypatch.syspath_prepend(home)
    monkeypatch.delitem(sys.modules, "their_task", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("QTROUPE_ALLOW", raising=False)
    monkeypatch.setattr(
        "qtroupe.cli.terminal.printer", lambda _: lambda one, _: print(json.dumps(one))
    )
    monkeypatch.chdir(tmp_path)
    (home / "imported").unlink(missing_ok=True)
    return shutil.copytree(home / "run", tmp_path / "sweep/seed=0")


def qtroupe(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def lengths(run, *arguments):
    return json.loads(qtroupe("eval", run, "--episodes=1", "--json", *arguments))["lengths"]


def rewrite(run, settings):
    """As an author could: in `config.yaml`, and in the record of it."""
    text = json.dumps(TINY | {"env.id": "CartPole-v1"} | settings)
    (run / "config.yaml").write_text(text)
    marker = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(marker | {"config": text}))


@pytest.mark.parametrize(
    "command",
    [
        "eval {run}",
        "eval {run}/best.safetensors",
        "eval {run}/..",
        "video {run}",
        "collect {run}",
        "crossplay {run} {run}",
        "match random {run}",
        "play {run}",
        "report {run} --baseline builtins:len",
        "resume {run} --inline",
        "slurm {run}/config.yaml --run-dir {run} --dry-run",
        "coordinator {run}/config.yaml --run-dir {run}",
        "sweep cartpole --sweep-dir {run}/.. --dry-run",
    ],
)
def test_no_command_imports_what_a_strangers_run_names(run, home, command):
    with pytest.raises(ConfigError, match=f"{REFUSAL}.*--allow their_task"):
        qtroupe(*command.format(run=run).split())
    assert not (home / "imported").exists()


def test_a_policy_cannot_call_what_its_run_names_only_for_training(run, home):
    rewrite(run, {"learner.optimizer": "their_task:make"})
    policy = read_policy(run / "best.safetensors")
    network = policy.agent.network.replace(custom_encoder=ImportPath("their_task:make"))
    agent, weights = AgentSpec(policy.agent.config, network), Weights(Version("", 0), 0, {})
    write_policy(run / "best.safetensors", agent, weights)
    with pytest.raises(ConfigError, match="their_task"):
        lengths(run)
    assert not (home / "imported").exists()


def test_what_needs_none_of_its_code_works_and_imports_none(run, home):
    qtroupe("status", run)
    qtroupe("report", run)
    assert lengths(run, "--config=cartpole", "env.max_episode_steps=3") == [3]
    started = TINY | {"env.id": "CartPole-v1", "start.weights": str(run)}
    assert train(started, run_dir="warm", inline=True, quiet=True).updates > 0
    assert not (home / "imported").exists()


def test_a_module_can_be_allowed_for_one_command(run, monkeypatch):
    assert lengths(run, "--allow=their_task") == [7]
    with pytest.raises(ConfigError, match=REFUSAL):
        resume(run, inline=True)
    with monkeypatch.context() as patch:
        patch.setenv("QTROUPE_ALLOW", "other, their_task")
        assert lengths(run) == [7]
    longer = resume(run, ["stop.env_steps=80"], allow="their_task", inline=True, quiet=True)
    assert longer.env_steps == 80


@pytest.mark.parametrize(
    "settings",
    [
        {"env.id": "os:mkdir", "env.kwargs": {"path": "made"}},
        {"env.id": "their_task:mkdir", "env.kwargs": {"path": "made"}},  # only imported there
        {"env.id": "their_task:gym.make", "env.kwargs": {"id": "this:Any-v0"}},
        {"env.id": "gymnasium:make", "env.kwargs": {"id": "this:Any-v0"}},
        {"env.id": "gymnasium.envs.registration:make", "env.kwargs": {"id": "this:Any-v0"}},
        {"env.id": "GymV26Environment-v0", "env.kwargs": {"env_id": "this:Any-v0"}},
        {"env.id": "this:CartPole-v1"},
        {"env.id": "qtroupe.launch:train", "env.kwargs": {"config": "cartpole"}},
        {"evaluation.env": {"id": "os:mkdir", "kwargs": {"path": "made"}}},
        {
            "env.wrappers": [
                {"id": "gymnasium.wrappers:RecordVideo", "kwargs": {"video_folder": "made"}}
            ]
        },
        {"env.wrappers": ["gymnasium.wrappers.common:deepcopy"]},
        {"start.demonstrations": "os:system"},
        {"learner.optimizer": "this:Optimizer"},
        {"algorithm": "this:Algorithm"},
    ],
)
def test_only_stock_parts_and_what_an_allowed_module_defines_are_called(run, settings):
    rewrite(run, settings)
    with pytest.raises(ConfigError, match=REFUSAL):
        resume(run, allow="their_task", inline=True, quiet=True)
    assert not Path("made").exists() and "this" not in sys.modules


def test_gymnasiums_environments_and_stock_parts_need_no_flag(run):
    wrapper = {"id": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 4}}
    for name in ("CartPole-v1", "gymnasium.envs.classic_control:CartPoleEnv"):
        # Playing runs neither the teacher nor the optimiser.
        unused = {"start.demonstrations": "this:teacher", "learner.optimizer": "this:Optimizer"}
        rewrite(run, {"env.id": name, "env.wrappers": [wrapper]} | unused)
        assert lengths(run) == [4]
    rewrite(run, {"env.id": "their_task:Theirs-v0", "env.max_episode_steps": 5})
    assert lengths(run, "--allow=their_task") == [5]


def test_files_in_a_strangers_run_answer_no_import_of_a_library(run, commands):
    rewrite(run, {"env.wrappers": ["gymnasium.wrappers:FlattenObservation"]})
    (run / "dill.py").write_text("open('imported', 'w'); raise ImportError")  # torch tries it
    commands.folder = run
    assert commands.run("eval", ".", "--episodes=1").returncode == 0
    assert not (run / "imported").exists()


def test_no_preset_and_no_part_of_ours_needs_a_flag(run):
    from qtroupe.launch.trust import check_trusted, named_code
    from qtroupe.tracking.run_folder import RunFolder
    from qtroupe.tracking.stored_run import StoredRun

    ours = ["algorithm=qtroupe.agents:R2D2", "learner.optimizer=torch.optim:RAdam"]
    configs = [*map(load_config, PRESETS), load_config("cartpole", ours)]
    named = [path for config in configs for path in named_code(config)]
    assert len(named) >= 2
    check_trusted(StoredRun(RunFolder(run)), named)


def test_an_own_run_needs_no_flag_anywhere_unless_it_comes_back_changed(run, home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    assert lengths(run) == [7] and lengths(run, "env.kwargs.limit=3") == [3]
    rewrite(run, {"env.id": "their_task:make", "env.kwargs": {"limit": 2}})
    with pytest.raises(ConfigError, match=REFUSAL):
        lengths(run)


def test_an_own_run_in_its_place_may_be_edited_and_renamed(run, tmp_path):
    train(TINY | {"env.id": "CartPole-v1"}, run_dir="mine", inline=True, quiet=True)
    renamed = Path("mine").rename("renamed")
    rewrite(renamed, {"env.id": "their_task:make", "env.kwargs": {"limit": 2}})
    assert lengths(renamed) == [2]
    subprocess.run(["cp", "-r", renamed, "copy"], check=True)
    with pytest.raises(ConfigError, match=REFUSAL):
        lengths("copy")


def test_a_run_of_an_earlier_release_is_known_where_it_was_written(run):
    from datetime import UTC, datetime

    def write_start(when):
        line = {"started": when.isoformat(timespec="seconds"), "command": ["qtroupe"]}
        (run / "provenance.jsonl").write_text(json.dumps(line) + "\n")

    write_start(datetime.now(UTC))
    assert lengths(run) == [7]
    time.sleep(0.02)
    (run / "provenance.jsonl").rename(run / "draft").rename(run / "provenance.jsonl")
    assert lengths(run) == [7]  # as the first release wrote it
    os.utime(run / "provenance.jsonl", (1e9, 1e9))  # as unpacking an archive does
    with pytest.raises(ConfigError, match=REFUSAL):
        lengths(run)
    write_start(datetime(2020, 1, 1, tzinfo=UTC))  # as downloading a file does
    with pytest.raises(ConfigError, match=REFUSAL):
        lengths(run)


def test_a_dataset_cannot_name_code_for_its_spaces(run):
    from gymnasium.envs.registration import EnvSpec

    named = EnvSpec("Any-v0", "os:mkdir", kwargs={"path": "made"}).to_json()
    Path("set/data").mkdir(parents=True)
    Path("set/data/metadata.json").write_text(json.dumps({"env_spec": named}))
    with pytest.raises(ConfigError, match="spaces"):
        train(TINY | {"env.id": "CartPole-v1", "start.demonstrations": "set"}, inline=True)
    assert not Path("made").exists()
