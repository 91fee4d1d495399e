"""A run that has stopped goes on whole."""

import contextlib
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support.commands import restore_shard
from support.rig import contents, plan_of
from support.small_runs import TEN_STEPS

from qtroupe.agents import load_policy
from qtroupe.configs.loading import load_config
from qtroupe.core.trees import flatten
from qtroupe.launch import ConfigError, RunError, resume, train
from qtroupe.learner.learner import Checkpoints
from qtroupe.learner.trainer import Trainer
from qtroupe.replay.server import ReplayServer
from qtroupe.storage.archive import ArchiveSeries, read_archive
from qtroupe.storage.upgrade import CHECKPOINT, Format
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.status import fetch_status
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun

STORED = sorted(Path(__file__).parents[1].glob("stored/run-*"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(TEN_STEPS, ["stop.env_steps=600"], run_dir=folder, inline=True)
    return folder


@pytest.fixture
def moved(finished, commands):
    return shutil.copytree(finished, commands.run_dir)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_after_sigterm_replay_holds_exactly_what_it_held(tmp_path, monkeypatch):
    step, held = ReplayServer.step, []

    def watched(server, timeout):
        step(server, timeout)
        if server.limiter.collected > 1500 and not held:
            os.kill(os.getpid(), signal.SIGTERM)
            held.append(server.shard)

    monkeypatch.setattr(ReplayServer, "step", watched)
    config = TEN_STEPS | {"algorithm": "r2d2", "checkpoint": {"every": 0.1}}
    with pytest.raises(KeyboardInterrupt):
        train(config, ["replay.capacity=1100"], run_dir=tmp_path, inline=True)
    assert held[0].table.evicted and len(set(held[0].table.masses())) > 20
    assert contents(restore_shard(tmp_path)) == contents(held[0])


def test_a_finished_run_moves_and_goes_on_with_new_stop_rules(moved, commands, capsys):
    first = commands.read("summary.json")
    assert resume(moved).env_steps == 600 and "has met stop.env_steps" in capsys.readouterr().out
    assert commands.read("summary.json") == first

    overrides = {"stop.env_steps": 1400, "actors.count": 2, "learner.lr": 1e-4}
    second = resume(moved, overrides, inline=True)
    assert 1400 <= second.env_steps < 1408 and second.seconds > first["seconds"]
    assert second.updates == commands.metrics("evaluation")[-1]["updates"] > 2 * first["updates"]
    assert restore_shard(moved).table.steps > 1100
    for counter in ("env_steps", "updates", "seconds"):
        curve = [row[counter] for row in commands.metrics("progress")]
        assert curve == sorted(curve)
    assert "lr: 0.0001" in (moved / "config.yaml").read_text()
    assert fetch_status(str(moved), None)["env_steps"] == second.env_steps


def test_the_best_score_outlives_a_resume(tmp_path):
    config = TEN_STEPS | {"env": {"id": "known_envs:Fading-v0", "max_episode_steps": 1}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FADING_REWARD", "5")
        train(config, ["stop.env_steps=100"], run_dir=tmp_path, inline=True)
    best = (tmp_path / "best.safetensors").read_bytes()
    summary = resume(tmp_path, ["stop.env_steps=300"], inline=True)
    assert (summary.eval_return, summary.final_eval_return) == (5, 1)
    assert (tmp_path / "best.safetensors").read_bytes() == best


@pytest.mark.parametrize(
    "override",
    [
        "replay.capacity=5000",
        "replay.block_length=8",
        "agent.n_step=1",
        "algorithm=r2d2",
        "seed=1",
    ],
)
def test_an_unsafe_override_is_refused_by_name_and_changes_nothing(moved, override):
    before = files(moved)
    with pytest.raises(ConfigError, match=override.partition("=")[0] + " is "):
        resume(moved, ["stop.env_steps=2000", override])
    assert files(moved) == before


def test_a_setting_that_only_the_learner_refuses_changes_nothing_either(moved):
    files = [moved / name for name in ("summary.json", "config.yaml", "last.safetensors")]
    before = [file.read_bytes() for file in files]
    with pytest.raises(ConfigError, match=r"learner\.device"):
        resume(moved, ["learner.device=cuda:99", "stop.env_steps=1e6"], inline=True)
    assert [file.read_bytes() for file in files] == before


def test_damaged_newest_files_and_half_a_line_of_metrics_do_not_stop_a_resume(
    moved, commands, capsys
):
    resume(moved, ["stop.env_steps=900"], inline=True)
    for pattern in ("learner/checkpoint-*", "replay-0/snapshot-*", "coordinator/state-*"):
        max(moved.glob(f"checkpoints/{pattern}")).write_bytes(b"PK\x03\x04")
    with (moved / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"kind": "prog')
    assert resume(moved, ["stop.env_steps=1200"], inline=True).env_steps == 1200
    assert capsys.readouterr().out.count("Falling back to") == 3
    assert commands.metrics("progress")[-1]["env_steps"] == 1200


def test_a_full_disk_fails_the_run_by_name_and_loses_nothing(moved, commands, monkeypatch):
    config = moved / "config.yaml"
    config.write_text(config.read_text().replace("env_steps: 600", "env_steps: 1200"))
    saved = {
        path: data for path, data in files(moved).items() if path.suffix in (".npz", ".safetensors")
    }

    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        with pytest.raises(RunError, match="No space left"):
            resume(moved, inline=True)
    assert saved.items() <= files(moved).items()
    assert resume(moved, inline=True).stop_reason == "env_steps"


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_runs_stored_by_earlier_releases_open_whole(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    policy = load_policy(folder, allow="known_algorithms")
    spec = policy.runner.agent.env
    everything = np.ones(spec.team.seat_actions[0], bool) if spec.team else None
    policy.reset(seat=0)
    for step in expected["steps"]:
        decision = policy.step(step["obs"], step["reward"], everything)
        assert decision.q_values == pytest.approx(step["q_values"], abs=1e-4)
        if "action" in step:
            action = np.hstack([*flatten("", decision.action).values()])
            assert action == pytest.approx(step["action"], abs=1e-4)
    assert evaluate_run(PlayRequest(folder, 3, 0, 0))["returns"] == pytest.approx(
        expected["returns"], abs=1e-4
    )

    table = restore_shard(folder).table
    assert (len(table), table.steps) == (expected["items"], expected["stored_steps"])
    assert table.mass == pytest.approx(expected["mass"])
    summary = resume(folder, {"stop.env_steps": expected["env_steps"] + 200}, inline=True)
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-2])
    assert last["updates"] == summary.updates > expected["updates"] > 0


@pytest.mark.parametrize("stored", STORED[:2], ids=lambda path: path.name)
def test_a_checkpoint_of_format_1_gives_back_both_networks_and_adam(stored, tmp_path):
    folder = RunFolder(shutil.copytree(stored, tmp_path / "run"))
    run = StoredRun(folder)
    trainer = Trainer(plan_of(run.config.current, run.spec).agent)
    series = ArchiveSeries(folder.checkpoints / "learner", CHECKPOINT, run.id, 2)
    with contextlib.closing(series):
        Checkpoints(series, 60, trainer).restore()
        facts, arrays = read_archive(series.paths()[0], Format("as it is", 1), run.id)
    algorithm = trainer.algorithm
    restored = {
        "online": algorithm.network.state_dict(),
        "target": algorithm.target.network.state_dict(),
        "adam": trainer.optimizers.named["main"].state(),
    }
    assert trainer.updates == facts["updates"] and len(arrays) == sum(map(len, restored.values()))
    for name, array in arrays.items():
        part, _, key = name.partition("/")
        assert (restored[part][key].numpy() == array).all(), name


def test_a_run_from_before_an_option_goes_on_without_it_in_every_role(tmp_path):
    folder = shutil.copytree(STORED[0], tmp_path / "run")
    config = load_config(folder / "config.yaml")  # as roles and the coordinator read it
    assert config.actors.hold == 1 and not config.actors.epsilon_decay_updates
    assert not config.actors.stagger
    assert not (config.learner.soft_target or config.agent.network.normalize_inputs)


def test_a_second_interrupt_saves_nothing_that_may_be_half_changed(moved, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    before = files(moved / "checkpoints/replay-0")
    monkeypatch.setattr("qtroupe.replay.blocks.BlockStore.drop", interrupted)
    with pytest.raises(KeyboardInterrupt):
        resume(moved, ["stop.env_steps=2000"], inline=True)
    assert files(moved / "checkpoints/replay-0") == before


def test_a_run_that_died_while_stopping_is_finished_from_its_checkpoint(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("qtroupe.tracking.results.Results.add_final_weights", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(TEN_STEPS, ["stop.env_steps=400"], run_dir=tmp_path, inline=True)
    assert not (tmp_path / "last.safetensors").exists()
    summary = resume(tmp_path, inline=True)
    assert (summary.stop_reason, summary.env_steps, summary.final_eval_return) == (
        "env_steps",
        400,
        10,
    )
