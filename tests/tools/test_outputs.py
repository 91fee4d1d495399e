"""After an error or a signal, a command has left all of its output or none."""

import errno
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import psutil
import pytest
from support.commands import until

from qtroupe.core.errors import ConfigError, RunError
from qtroupe.launch import train
from qtroupe.storage.drafts import drafts
from qtroupe.tools import dataset, scaffold
from qtroupe.tools.evaluation import PlayRequest
from qtroupe.tools.report import page
from qtroupe.tools.video import record_video


class Troubled(gym.Env):
    """Has the trouble that the variable TROUBLE names, in the episode with seed 10."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.trouble = seed == 10 and os.getenv("TROUBLE")
        return 0, {}

    def step(self, action):
        if self.trouble == "error":
            raise ValueError("it broke")
        if self.trouble == "interrupt":
            signal.raise_signal(signal.SIGINT)
        if self.trouble == "wait":
            Path("waiting").touch()
            time.sleep(100)
        return 1, 1.0, True, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    config = {"env.id": Troubled, "stop.env_steps": 1, "actors.envs": 1, "evaluation.episodes": 1}
    return train(config, run_dir=tmp_path_factory.mktemp("run"), inline=True, quiet=True).run_dir


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_move_that_fails_undoes_those_before_it(tmp_path):
    (tmp_path / "old").write_text("mine")
    (tmp_path / "folder/inner").mkdir(parents=True)
    before, paths = contents(tmp_path), [tmp_path / one for one in ("old", "a/b/new", "folder")]
    with pytest.raises(RunError, match="could not write"), drafts(*paths) as written:
        for draft in written:
            draft.write_text("draft")
    assert contents(tmp_path) == before


def test_a_new_file_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "key"
    with pytest.raises(RunError, match="File exists"), drafts(path, new=[path]) as (draft,):
        draft.write_text("draft")
        path.write_text("theirs")
    assert contents(tmp_path) == {path: b"theirs"}


def test_a_signal_between_two_moves_takes_effect_after_both(tmp_path, monkeypatch):
    def replace(draft, path, real=Path.replace):
        signal.raise_signal(signal.SIGINT)
        return real(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt), drafts(tmp_path / "a", tmp_path / "b") as written:
        for draft in written:
            draft.write_text("draft")
    assert contents(tmp_path) == {tmp_path / "a": b"draft", tmp_path / "b": b"draft"}


def test_init_writes_both_files_or_none(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scaffold, "write_json", full_disk)
        with pytest.raises(RunError, match="No space left"):
            scaffold.write_config(tmp_path / "my.yaml", None, [])
    assert not contents(tmp_path)
    scaffold.write_config(tmp_path / "my.yaml", None, [])
    with pytest.raises(ConfigError, match="File exists"):
        scaffold.write_config(tmp_path / "my.yaml", None, [])


def test_a_report_whose_table_fails_keeps_the_earlier_page(run_dir, tmp_path, monkeypatch):
    (tmp_path / "a.html").write_text("earlier")
    monkeypatch.setattr(page.sheets, "write_metrics", full_disk)
    with pytest.raises(RunError, match="No space left"):
        page.write_report([run_dir], tmp_path / "a.html", tmp_path / "a.csv", None)
    assert contents(tmp_path) == {tmp_path / "a.html": b"earlier"}


@pytest.mark.parametrize(
    ("trouble", "error"), [("error", RunError), ("interrupt", KeyboardInterrupt)]
)
def test_collect_and_video_leave_nothing(run_dir, tmp_path, monkeypatch, trouble, error):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("TROUBLE", trouble)
    request, children = PlayRequest(run_dir, 12, 0, 0), psutil.Process().children()
    with pytest.raises(error):
        dataset.collect_dataset(request, "lab/mine-v0")
    with pytest.raises(error):
        record_video(request, tmp_path / "film.mp4", None)
    assert not contents(tmp_path) and psutil.Process().children() == children


def test_a_dataset_whose_id_is_taken_meanwhile_gets_the_next(run_dir, tmp_path, monkeypatch):
    def publish(moves, new, real=dataset.publish):
        if new[0].name.endswith("-v0"):
            (new[0] / "theirs").mkdir(parents=True)
        real(moves, new)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(dataset, "publish", publish)
    name = dataset.collect_dataset(PlayRequest(run_dir, 1, 0, 0), None)["dataset"]
    assert name.endswith("-v1") and minari.load_dataset(name).id == name


@pytest.mark.parametrize(
    ("command", "number"),
    [(["collect"], signal.SIGHUP), (["video", "--output=out/film.gif"], signal.SIGTERM)],
)
def test_a_signal_leaves_nothing(run_dir, commands, monkeypatch, command, number):
    (out := commands.folder / "out").mkdir()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(out))
    monkeypatch.setenv("TROUBLE", "wait")
    process = commands.fork(*command, run_dir, "--episodes=12")
    until((commands.folder / "waiting").exists)
    assert contents(out)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 130 and not contents(out)
