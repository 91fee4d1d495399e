"""Every command opens a run in one way, whichever of its files is missing, cut or edited."""

import json
import logging
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.coordinated import Run

from qtroupe.agents.policy.file import read_policy
from qtroupe.configs.loading import dotted_values, dump_config
from qtroupe.launch import ConfigError, resume, train
from qtroupe.launch.slurm.submit import submit
from qtroupe.launch.sweep import plan_sweep, prepare
from qtroupe.launch.training import carry_on, coordinate
from qtroupe.protocol.membership import Membership
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.report.groups import group_runs
from qtroupe.tools.report.page import write_report
from qtroupe.tools.report.runs import read_runs
from qtroupe.tools.status import fetch_status, format_status

STORED = Path(__file__).parents[1] / "stored"
STEPS = 120
TINY = {
    "env": {"id": "known_envs:Cue-v0"},
    "agent": {"network": {"hidden": [8]}},
    "actors": {"envs": 2},
    "replay": {"warmup": 40, "block_length": 4},
    "learner": {"batch_size": 16},
    "evaluation": {"episodes": 2, "every": 40},
    "stop": {"env_steps": STEPS},
}
LONGER = [f"stop.env_steps={STEPS + 60}"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "tiny.yaml"
    path.write_text(json.dumps(TINY))
    return path


@pytest.fixture(scope="module")
def finished(source):
    """A run of two starts, so that it has two checkpoints and two snapshots."""
    folder = source.parent / "run"
    train(source, ["stop.env_steps=80"], run_dir=folder, inline=True, quiet=True)
    resume(folder, [f"stop.env_steps={STEPS}"], inline=True, quiet=True)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "seed=0")  # as a sweep names it


@pytest.fixture
def said():
    """The warnings, which a run keeps from the root logger."""
    handler, lines = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("qtroupe").addHandler(handler)
    yield lines
    logging.getLogger("qtroupe").removeHandler(handler)


def files(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def sweep(source, run, *overrides):
    (trial,) = plan_sweep(str(source), list(overrides), [], 1, run.parent)
    prepare([trial], inline=True)
    if not trial.is_finished:
        carry_on(trial.config, trial.folder, inline=True)


def damages(original, rng):
    """Each file deleted, and cut at a random byte or line. Then each folder deleted."""
    for path in sorted(original.rglob("*")):
        name = path.relative_to(original)
        if path.name in (".lock", "expected.json") or name.parent.name in ("logs", "tensorboard"):
            continue
        yield name, None
        if path.is_file():
            data = path.read_bytes()
            yield name, data[: rng.randrange(len(data) - 1)]
            if path.suffix in (".yaml", ".jsonl"):  # which stay valid
                lines = data.splitlines(keepends=True)
                yield name, b"".join(lines[: rng.randrange(len(lines))])


def damage(path, data):
    if data is not None:
        path.write_bytes(data)
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


@pytest.mark.parametrize("kind", ["new", "run-1-apex"])
@pytest.mark.slow
def test_no_cut_or_deleted_file_gives_a_traceback_or_changes_a_policy(
    kind, finished, source, tmp_path, said
):
    original = finished if kind == "new" else STORED / kind
    config = source if kind == "new" else original / "config.yaml"
    run = tmp_path / "seed=0"
    commands = {
        "status": lambda: format_status(fetch_status(str(run), None)),
        "eval": lambda: evaluate_run(PlayRequest(run, 1, 0, 0)),
        "report": lambda: group_runs(read_runs([tmp_path]))[0].curve("eval_return", "seconds"),
        "sweep": lambda: sweep(config, run),
        "resume": lambda: resume(run, inline=True, quiet=True),
    }
    for name, data in damages(original, random.Random(0)):
        shutil.rmtree(run, ignore_errors=True)
        damage(shutil.copytree(original, run) / name, data)
        policies, refused = files(run, "*.safetensors"), set()
        if data is not None:
            policies.pop(run / name, None)
        for command, call in commands.items():
            said.clear()
            try:
                call()
            except ConfigError as error:
                assert str(name.parent if name.suffix == ".npz" else name) in str(error), command
                refused.add(command)
            if command == "status" and data and not data.endswith(b"\n"):
                assert name.name in "".join(said), name
            assert policies.items() <= files(run, "*.safetensors").items(), (name, command)
        if name.parts[-1] in ("checkpoints", "learner"):
            assert refused == {"resume"}, name
        elif kind == "new":
            assert not refused, name


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/learner"])
def test_a_run_that_has_lost_its_checkpoints_goes_on_only_if_asked(run, source, lost, said):
    shutil.rmtree(run / lost)
    before, last = files(run), read_policy(run / "last.safetensors")
    for command in (
        lambda: resume(run, LONGER, inline=True),
        lambda: sweep(source, run, *LONGER),
        lambda: submit(str(source), LONGER, run, [], 60, dry_run=True),
    ):
        with pytest.raises(ConfigError, match=r"no checkpoint.*checkpoint\.if_lost=use_policy"):
            command()
        assert files(run) == before

    asked = [*LONGER, "checkpoint.if_lost=use_policy", "learner.lr=1e-12"]
    summary = resume(run, asked, inline=True, quiet=True)
    assert f"from the policy of update {last.updates}" in "".join(said)
    now = read_policy(run / "last.safetensors")
    assert summary.env_steps == STEPS + 60 and summary.updates == now.updates > last.updates
    for name in [name for name in last.arrays if name.endswith("weight") and "head" not in name]:
        assert np.allclose(now.arrays[name], last.arrays[name], atol=1e-6), name


def test_a_learner_refuses_by_itself_where_nobody_can_check_for_it(run, monkeypatch):
    monkeypatch.setattr("qtroupe.launch.session.check_checkpoint", lambda *_: None)
    shutil.rmtree(run / "checkpoints/learner")
    before = files(run, "*.safetensors") | files(run, "config.yaml") | files(run, "run.json")
    with pytest.raises(ConfigError, match="if_lost=use_policy"):
        resume(run, LONGER, inline=True)
    assert before.items() <= files(run).items()


def test_a_learner_that_joins_later_is_told_what_it_should_find(tmp_path, transport):
    def successor(checkpointed):
        run.roles["learner"].counters = lambda: {"checkpointed": checkpointed}
        run.roles["learner"].leave("crashed")
        run.restart()
        run.roles["learner"] = member = Membership(transport, "inproc://c", "learner", 60)
        return member.register(dump_config(run.plan.config), None, lambda: False)

    run = Run(tmp_path, transport)
    run.score(7, 1)
    first = successor(checkpointed=0)
    assert not first.had_checkpoint and first.policy.arrays["w"] == [7]
    assert successor(checkpointed=1).had_checkpoint and successor(checkpointed=0).had_checkpoint


def test_a_run_that_died_before_its_first_checkpoint_goes_on_from_its_policy(
    source, tmp_path, monkeypatch, said
):
    with monkeypatch.context() as patch:
        patch.setattr("qtroupe.learner.learner.Checkpoints.save", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(source, run_dir=tmp_path, inline=True, quiet=True)
    reached = read_policy(tmp_path / "last.safetensors").updates
    resume(tmp_path, LONGER, inline=True, quiet=True)
    assert reached and f"from the policy of update {reached}" in "".join(said)


def test_an_older_checkpoint_does_not_take_the_last_policy_back(run, said):
    max(run.glob("checkpoints/learner/*.npz")).unlink()
    last = (run / "last.safetensors").read_bytes()
    resume(run, [f"stop.env_steps={STEPS + 2}"], inline=True, quiet=True)
    assert (run / "last.safetensors").read_bytes() == last
    assert "the run had reached" in "".join(said)


def test_a_lost_last_policy_comes_back_from_the_checkpoint(run):
    last = read_policy(run / "last.safetensors")
    (run / "last.safetensors").write_bytes(b"cut")
    resume(run, inline=True, quiet=True)
    now = read_policy(run / "last.safetensors")
    assert all((now.arrays[name] == array).all() for name, array in last.arrays.items())
    assert (run / "last.safetensors.damaged").read_bytes() == b"cut"


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("agent.gamma", "gamma: 0.99", "gamma: 0.5"),
        ("actors.envs", "envs: 2", "envs: 1"),
        ("env.kwargs", "  kwargs: {}", "  kwargs: {unknown: 7}"),
    ],
)
def test_an_edited_config_follows_the_rules_for_overrides(run, source, key, old, new, said):
    edit(run / "config.yaml", old, new)
    before = files(run)
    for command in (
        lambda: resume(run, LONGER, inline=True),
        lambda: sweep(source, run),
        lambda: coordinate(source, LONGER, run),
        lambda: submit(str(run / "config.yaml"), LONGER, run, [], 60, dry_run=True),
    ):
        with pytest.raises(ConfigError, match=rf"(?s){key} is .*Correct .*config\.yaml"):
            command()
        assert files(run) == before
    said.clear()
    assert new.split()[-1] not in str(dotted_values(read_runs([run])[0].config)[key])
    assert f"was edited: {key}" in "".join(said)


def test_a_harmless_edit_is_taken_and_kept_as_it_was_written(run):
    edit(run / "config.yaml", f"env_steps: {STEPS}", f"env_steps: {STEPS + 20}")
    text = f"# my note\n{(run / 'config.yaml').read_text()}"
    (run / "config.yaml").write_text(text)
    assert resume(run, inline=True, quiet=True).env_steps == STEPS + 20
    assert (run / "config.yaml").read_text() == text
    (run / "config.yaml").write_text(text.partition("stop:")[0])  # valid, and with no stop rule
    assert resume(run, inline=True, quiet=True).env_steps == STEPS + 20


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("envs: 2", "envs: 1"),
        ("hidden: [8]", "hidden: [9]"),
        ("block_length: 16", "block_length: 8"),
        ("algorithm: apex", "algorithm: r2d2"),
    ],
)
def test_an_older_run_refuses_an_edit_that_does_not_fit_until_it_is_taken_back(tmp_path, old, new):
    run = shutil.copytree(STORED / "run-1-apex", tmp_path / "run")
    text, policies = (run / "config.yaml").read_text(), files(run, "*.safetensors")
    edit(run / "config.yaml", old, new)
    with pytest.raises(ConfigError, match=r"other settings.*config\.yaml"):
        resume(run, ["stop.env_steps=270"], inline=True, quiet=True)
    assert files(run, "*.safetensors") == policies
    (run / "config.yaml").write_text(text)
    assert resume(run, ["stop.env_steps=270"], inline=True, quiet=True).env_steps == 270

    edit(run / "config.yaml", "gamma: 0.99", "gamma: 0.5")  # it has a record now
    with pytest.raises(ConfigError, match=r"agent\.gamma is"):
        resume(run, inline=True)


def test_torn_lines_are_passed_over_and_named_on_the_page(run, tmp_path):
    for name in ("provenance.jsonl", "metrics.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:-9])
    resume(run, LONGER, inline=True, quiet=True)
    assert len([*map(json.loads, (run / "provenance.jsonl").read_text().splitlines())]) == 2
    edit(run / "metrics.jsonl", "\n", "\n{torn\n")
    write_report([run], tmp_path / "page.html", None, None)
    assert "metrics.jsonl is damaged: passing over line 2" in (tmp_path / "page.html").read_text()
