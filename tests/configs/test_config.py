import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ruamel.yaml import YAML

from qtroupe.agents.loading import complete_config
from qtroupe.cli.main import app
from qtroupe.configs.loading import (
    PRESETS,
    config_for_roles,
    dump_config,
    load_config,
    load_run_config,
    parse_config,
)
from qtroupe.core.errors import ConfigError
from qtroupe.launch import train

ENV = "env: {id: CartPole-v1}\n"
CLEAN = ENV + "learner:\n  lr: 0.002\nreplay:\n  capacity: 2000000\n"
BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{inner}'] * 9)}]\n"
    for inner, name in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.002", "2e-3").replace("2000000", "2e6").encode(),
        CLEAN.replace("2000000", "2_000_000").strip().encode(),
        f"---\n# größe\n{CLEAN}stop:\nseed: null\n...\n".encode(),
        b"env.id: CartPole-v1\nlearner.lr: 2e-3\nreplay: {capacity: 2e+6}",
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, data):
    (tmp_path / "saved.yaml").write_bytes(data)
    config = load_config(tmp_path / "saved.yaml")
    assert config == parse_config(CLEAN)
    assert (config.learner.lr, repr(config.replay.capacity)) == (0.002, "2000000")


def test_overrides_set_and_clear():
    config = load_config(
        {
            "env": {"id": "X", "kwargs": {"a": 1, "b": {"c": 2}}},
            "agent": {"gamma": 0.5},
            "stop": {"seconds": 9},
        },
        [
            *("env.id=my_module:MyEnv-v0", "env.kwargs.a=null", "env.kwargs.b.d=[1e-3, x=y]"),
            *("agent.gamma=null", "replay.ratio=null", "stop=null", "stop.env_steps=2_000"),
            "agent.network={hidden: [8]}",
        ],
    )
    assert (config.env.id, config.env.kwargs) == (
        "my_module:MyEnv-v0",
        {"b": {"c": 2, "d": [0.001, "x=y"]}},
    )
    assert (config.agent.gamma, config.replay.ratio, config.agent.network.hidden) == (
        0.99,
        None,
        (8,),
    )
    assert config.stop.model_dump(exclude_none=True) == {"env_steps": 2000}


def test_python_values_may_come_from_numpy_and_pathlib():
    values = {"learner.lr": np.float64(0.25), "seed": np.int64(3), "env.kwargs.file": Path("a")}
    config = load_config("cartpole", values)
    assert (config.learner.lr, config.seed, config.env.kwargs) == (0.25, 3, {"file": "a"})
    with pytest.raises(ConfigError, match=r"env\.kwargs\.hook: should be text"):
        load_config({"env": {"id": "X", "kwargs": {"hook": print}}})


def test_shared_python_values_count_as_often_as_they_occur():
    with pytest.raises(ConfigError, match="size is past the limit"):
        load_config("cartpole", {"env.kwargs.text": [["x" * 200_000] * 400] * 400})


def test_no_break_spaces_stay_where_they_are_text(caplog):
    text = "# a\xa0:\nenv.kwargs:\n  a: '\xa01'\n  b: Level\xa01\n  c: oui\xa0!\n  d: א\u200f\n"
    kwargs = {"a": "\xa01", "b": "Level\xa01", "c": "oui\xa0!", "d": "א\u200f"}
    assert parse_config(ENV + text).env.kwargs == kwargs
    assert "line 5, column 11 has a no-break space" in caplog.text
    assert load_config({"env": {"id": "X", "kwargs": kwargs}}).env.kwargs == kwargs
    # Earlier releases stored it without quotes.
    assert load_run_config(ENV + text.replace("'", "")).env.kwargs == kwargs


def test_defaults_follow_the_algorithm_and_the_sequence_length():
    config = load_config({"env.id": "X"}, ["algorithm=r2d2", "agent.sequence_length=80"])
    config = complete_config(config)
    assert (config.learner.batch_size, config.agent.stride) == (32, 40)


@pytest.mark.parametrize(
    "preset", ["cartpole", "repeat-previous", "position-only-cartpole", "minatar"]
)
def test_a_saved_config_reads_back_the_same(preset):
    config = load_config(
        PRESETS[preset], {"env.kwargs": {"text": "1e3", "no": "no", "size": (2, 3)}}
    )
    assert parse_config(dump_config(config)) == config


@pytest.mark.parametrize(
    ("kwargs", "parses"),
    [("{a: [1e-9, '1e3', 'a\xa0', null]}", 0), ("{a: {1: 2}}", 1), ("{a: 2024-02-01}", 1)],
)
def test_a_role_parses_yaml_only_for_what_json_cannot_hold(kwargs, parses):
    config = complete_config(load_config("repeat-previous", f"env.kwargs={kwargs}"))
    text = config_for_roles(config)
    with mock.patch.object(YAML, "compose", autospec=True, side_effect=YAML.compose) as spy:
        assert parse_config(text) == config
    assert spy.call_count == parses


def test_a_new_run_never_parses_the_config_that_it_has_written(tmp_path):
    brief = {"stop.env_steps": 1, "evaluation.episodes": 1, "actors.envs": 1}
    with mock.patch.object(YAML, "compose", autospec=True, side_effect=YAML.compose) as spy:
        train({"env.id": "CartPole-v1"} | brief, run_dir=tmp_path, inline=True, quiet=True)
    assert spy.call_count == 1  # of the user's few settings, to see that they keep to the limits


def test_a_file_may_ask_for_an_older_yaml():
    text = f"%YAML 1.1\n---\n{ENV}env.kwargs: {{a: no, b: 010}}"
    assert parse_config(text).env.kwargs == {"a": False, "b": 8}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            ENV + "learner: {batchsize: 4}",
            ["learner.batchsize", "Did you mean learner.batch_size?"],
        ),
        (ENV + "learner: {learning_rate: 1}", ["Did you mean learner.lr?"]),
        (ENV + "gamma: 0.9", ["Did you mean agent.gamma?"]),
        (ENV + "learner: {optimiser: sgd}", ["Did you mean learner.optimizer?"]),
        (ENV + "learner: {normalizer: 1}", ["unknown key. The keys of learner are count, batch_"]),
        (ENV + "replay: {size: 1}", ["unknown key. The keys of replay are capacity"]),
        (ENV + "env.size: 1", ["unknown key. The keys of env are id", "env.kwargs"]),
        (ENV + "learner.optimizer.momentum: 1", ["mean learner.optimizer.kwargs.momentum?"]),
        (ENV + "seed:\xa01", ["line 2, column 6 has a no-break space (U+00A0)"]),
        (ENV + "learner:\n\xa0\xa0lr: 1", ["line 3, column 1 has a no-break space"]),
        (ENV + "seed:\xa01\nlearner.lr: 1", ["line 2, column 6 has a no-break space"]),
        (ENV + "seed: 1\n\xa0\nlearner.lr: 1", ["line 3, column 1 has a no-break space"]),
        (ENV + "env.kwargs: {size: 8\xa0}", ["line 2, column 21 has a no-break space"]),
        (ENV + "env.kwargs.size: 8\u202f000", ["narrow no-break space (U+202F)"]),
        (ENV + "env.kwargs.mo\u200bde: a", ["line 2, column 14 has a zero width space"]),
        (f"```yaml\n{ENV}```", ["line 1", "Markdown code fence"]),
        (ENV + "learner:\n\tlr: 1", ["line 3", "spaces in place of tabs"]),
        (ENV + "learner.lr: '0.1'", ["learner.lr", "In quotes, a number is text"]),
        (ENV + "lerner: {lr: 1}", ["lerner", "Did you mean learner?"]),
        (ENV + "seed: 1\nseed: 2", ["line 3", "repeated key", "seed"]),
        (ENV + "env.id: Taxi-v4", ["env.id: repeated key"]),
        (ENV + "actors: {count: many}", ["actors.count", "integer", "many"]),
        (ENV + "actors: {count: true}", ["actors.count", "integer"]),
        (ENV + "actors: {count: 1.5}", ["actors.count", "integer"]),
        (ENV + "agent: {gamma: 1.5}", ["agent.gamma", "less than or equal to 1"]),
        (ENV + "learner: {lr: .nan}", ["learner.lr", "finite"]),
        (ENV + "learner: {device: gpu}", ["learner.device", "cuda"]),
        (ENV + "algorithm: dqn", ["algorithm", "apex", "r2d2"]),
        (
            ENV + "cluster: {coordinator: 'tcp://0.0.0.0:7700'}",
            ["cluster.coordinator", "loopback", "keygen"],
        ),
        (ENV + "replay: {capacity: 20, warmup: 10}", ["replay.capacity", "learner.batch_size"]),
        (ENV + "replay: {capacity: 900}", ["replay.capacity", "replay.warmup"]),
        (ENV + "algorithm: r2d2\nagent: {stride: 33}", ["agent.stride", "agent.sequence_length"]),
        (
            ENV + "learner: {batch_size: 1e6, prefetch: 64}\nreplay: {capacity: 1e6}",
            ["GiB", "learner.batch_size"],
        ),
        ("", ["env.id", "required"]),
        ("env: CartPole-v1", ["env", "env.id"]),
        ("- 1\n- 2", ["keys and values"]),
        ("env:\n\tid: X", ["line 2", "not valid YAML"]),
        ("env: !!python/object/apply:os.getcwd []", ["not valid YAML"]),
        ("env: {id: CartPol-v1}", ["env.id", "unknown environment", "CartPole"]),
        ("env: {id: 'nowhere:Env-v0'}", ["env.id", "cannot import nowhere"]),
        ("{algorithm: dpg, env: {id: CartPole-v1}}", ["algorithm", "continuous", "discrete"]),
        ("env: {id: CartPole-v1, kwargs: {wind: 1}}", ["env.kwargs", "wind"]),
        ("env: {id: CartPole-v1, sets: {jobs: {}}}", ["env.sets.jobs", "has no jobs"]),
        (
            "env: {id: 'known_envs:Noise-v0', kwargs: {space: gray}}\n"
            "agent.network.conv: [[4, 10, 1]]",
            ["agent.network.conv"],
        ),
        pytest.param(ENV + "#" * 300_000, ["size", "256 KiB"], id="size"),
        pytest.param("a: " + "[" * 5000, ["nesting", "32"], id="nesting"),
        pytest.param(BOMB, ["alias limit"], id="aliases"),
        ("%YAML 1.3\n---\n" + ENV, ["not valid YAML"]),
        (ENV + f"cluster.coordinator: ipc:///{'x' * 100}", ["cluster.coordinator", "90 bytes"]),
        ("env: {id: 'known_envs:Old-v0'}", ["env.id", "terminated, truncated"]),
        pytest.param(
            f"env: {{id: X, kwargs: {{a: &a {'x' * 2000}, b: [{'*a, ' * 200}]}}}}",
            ["aliases expanded"],
            id="expanded",
        ),
        pytest.param(
            f"a: &a {'x' * 200_000}\nb: &b [{'*a, ' * 400}]\nc: [{'*b, ' * 400}]",
            ["line 2", "aliases expanded", "256 KiB"],
            id="long text",
        ),
        pytest.param(f"a: &a 1\nb: [{'*a, ' * 1001}]", ["1,000 aliases"], id="many aliases"),
        (f"a: &a {'[' * 20}1{']' * 20}\nb: {'[' * 20}*a{']' * 20}", ["nesting", "32"]),
        ("a: *b", ["line 1", "undefined alias"]),
        ("a: &a [*a]", ["alias", "itself"]),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, monkeypatch, text, words):
    (tmp_path / "bad.yaml").write_text(text)
    message = refused(tmp_path, monkeypatch, "train", "bad.yaml")
    assert all(word in message for word in words), message
    assert [path.name for path in tmp_path.iterdir()] == ["bad.yaml"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "cartpol"], "Did you mean cartpole?"),
        (["train", "cartpole", "env.kwargs.a=b\xa0seed=1"], "no-break space"),
        (["train", "cartpole", "seed"], "key=value"),
        (["train", "cartpole", "--run-dir", "."], "already holds config.yaml"),
        (["train", "cartpole", "--run-dir", "config.yaml"], "cannot write"),
        (["actor", "cartpole", "actor.envs=3"], "Did you mean actors.envs"),
        (["train", "cartpole", "stop.seconds="], "key=value"),
        (["train", "~nobody-at-all/x.yaml"], "cannot be read"),
        (["train", "cartpole", "--run-dir", "x" * 300], "cannot write"),
        (["eval", "."], "no run folder"),
    ],
)
def test_bad_usage_is_refused_and_loses_nothing(tmp_path, monkeypatch, arguments, words):
    (tmp_path / "config.yaml").write_text("mine")
    assert words in refused(tmp_path, monkeypatch, *arguments)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def refused(folder, monkeypatch, *arguments):
    """The message of a command that is refused, without a process of its own."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ConfigError) as caught:
        app(arguments, prog_name="qtroupe")
    return str(caught.value)


@pytest.mark.parametrize(
    ("command", "words"),
    [("train cartpole seeed=1", "seeed: unknown key"), ("eval . --episodes 0", "--episodes")],
)
def test_a_refusal_ends_with_status_2_and_no_traceback(commands, command, words):
    result = commands.invoke(*command.split())
    assert result.returncode == 2 and words in result.stderr
    assert "Traceback" not in result.stderr


def test_the_reference_page_is_the_schemas():
    root = Path(__file__).parents[2]
    page = runpy.run_path(root / "scripts/reference.py")["reference_page"]()
    assert (root / "docs/configuration.md").read_text(encoding="utf-8") == page, (
        "run: python scripts/reference.py > docs/configuration.md"
    )
