"""What comes before a run: `presets`, `init` with its schema, and `check`."""

import json
import re

import gymnasium as gym
import jsonschema
import numpy as np
import pytest
from support.rig import plan_of

from qtroupe.agents.loading import complete_config, find_algorithm
from qtroupe.configs.loading import PRESETS, load_config, parse_config
from qtroupe.configs.yaml_text import parse_yaml
from qtroupe.tools.check import check
from qtroupe.tools.scaffold import commented, json_schema

SCHEMA = jsonschema.Draft202012Validator(json_schema())
PPO = {"algorithm": "ppo", "actors.envs": 4, "agent.rollout_length": 8}
FIXED_SCALE = {"agent.network.output_scale": 1}
AWKWARD = {
    "env": {"id": "a:b", "kwargs": {"x": "it's\n# é: [1]", "y": {3: None}}, "wrappers": ["m:W"]}
}


@pytest.mark.parametrize("source", [*PRESETS, AWKWARD], ids=str)
def test_a_written_config_says_the_same_with_or_without_its_comments(source):
    config = complete_config(given := load_config(source))
    text = "\n".join(commented(given, config, find_algorithm(config.algorithm)))
    uncommented = re.sub(r"^( *)# (?!yaml-l)", r"\1", text, flags=re.M)
    assert complete_config(parse_config(text)) == parse_config(uncommented) == config
    assert uncommented.count("# ") < text.count("# ") - 30
    originals = [PRESETS[source].read_text()] if isinstance(source, str) else []
    for one in (text, uncommented, *originals):
        SCHEMA.validate(parse_yaml(one, "config"))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("{env.id: X, env.kwargs.size: 3, replay: {max_bytes: 4 GiB, ratio: null}}", True),
        (
            "{env.id: X, agent: {network.hidden: [8], network.head: {id: 'm:A', kwargs: {a: 1}}}}",
            True,
        ),
        ("{env.id: X, learner: {rl: 1}}", False),
        ("{env.id: X, agent.gamma: 1.5}", False),
        ("{env.id: X, actors: {count: 0}}", False),
        ("{env.id: X, agent: {network: {hidden: [0]}}}", False),
        ("{env.id: X, algorithm: dqn}", False),
        ("{env.id: X, algorithm: {id: 'known_algorithms:Tagged', kwargs: {c: 1}}}", True),
        ("{env.id: X, agent.network.core: gru}", True),
        ("{env.id: X, learner.optimizer: adamw, learner.optimizer.kwargs.weight_decay: 0}", True),
        ("{env.id: X, agent.network.core: rnn}", False),
        ("{env.id: X, learner.device: gpu}", False),
    ],
)
def test_the_schema_agrees_with_the_loader(text, valid):
    assert SCHEMA.is_valid(parse_yaml(text, "config")) == valid
    if valid:
        find_algorithm(parse_config(text).algorithm)
    else:
        with pytest.raises(ValueError):
            find_algorithm(parse_config(text).algorithm)


def test_init_and_presets_on_the_command_line(commands):
    assert commands.invoke("init", "my.yaml", "seed=3", "--preset", "pong").returncode == 0
    file = commands.folder / "my.yaml"
    assert load_config(file) == load_config("pong", "seed=3")
    assert json.loads((commands.folder / "qtroupe.schema.json").read_text()) == json_schema()
    again = commands.invoke("init", "my.yaml")
    assert again.returncode == 2 and "exists" in again.stderr and load_config(file).seed == 3
    assert [line.split()[0] for line in commands.invoke("presets").stdout.splitlines()] == [
        *PRESETS
    ]


def test_a_written_config_marks_the_keys_that_its_algorithm_ignores():
    config = complete_config(given := load_config({"env.id": "any", "algorithm": "ppo"}))
    text = "\n".join(commented(given, config, find_algorithm(config.algorithm)))
    marked = re.findall(r"ppo[\s#]+ignores[\s#]+it\.\n *# (\w+)", text)
    assert {"warmup", "ratio", "n_step", "epsilon"} <= {*marked}
    assert not {"rollout_length", "gamma", "batch_size", "output_scale"} & {*marked}


@pytest.fixture
def brief(monkeypatch):
    """`check` with little play, and without the processes that it starts for other findings."""
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 1000)  # 250 for each copy
    monkeypatch.setattr("qtroupe.tools.check._LONG_STEPS", 500)
    monkeypatch.setattr("qtroupe.tools.check.check_copies", lambda *_: None)
    monkeypatch.setattr("qtroupe.tools.check.preflight", lambda config, **_: plan_of(config))


class Flawed(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, scale=1, reward=1, length=10, seeded=True):
        self.scale, self.reward, self.length, self.seeded = scale, reward, length, seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.t = 0
        return self.np_random.random(1, np.float32) * self.scale, {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        reward = self.reward * (over or self.length is None)
        return self.np_random.random(1, np.float32) * self.scale, reward, over, False, {}


@pytest.mark.parametrize(
    ("kwargs", "settings", "warning"),
    [
        ({}, {}, None),
        ({"scale": 1e4, "reward": 1e4}, {}, None),
        ({"reward": 1e-3}, {}, None),
        ({"scale": 1e4}, {"agent.network.normalize_inputs": False}, "takes it unscaled"),
        ({"scale": 0}, {}, "never changed"),
        ({"reward": 0}, {}, "No reward came"),
        ({"reward": 1e4}, FIXED_SCALE, "Values may reach 1e+04. Set agent.value_rescaling"),
        ({"reward": 1e4}, FIXED_SCALE | PPO, "1e+04. Set agent.network.output_scale"),
        ({"reward": 1e4}, FIXED_SCALE | {"agent.reward_clip": 1}, None),
        ({"reward": 1e-3}, FIXED_SCALE, "output_scale"),
        ({"length": None}, {}, "still going after 500 random steps, and no time limit"),
        ({}, {"env.metrics.cost": "sum"}, "gave a sum of cost other than 0"),
        ({"length": 100}, {"agent.gamma": 0.9}, "100 steps apart"),
        ({"seeded": False}, {}, "Two resets"),
        (
            {},
            {"agent.burn_in": 9},
            "ignores agent.burn_in. Sequences and memory need algorithm=r2d2",
        ),
        ({}, {"stop": None}, "no stop rule"),
        ({}, {"stop.env_steps": 10}, "within replay.warmup"),
        ({}, PPO | {"stop.env_steps": 32, "actors.count": 1}, "within the first rollouts"),
        ({}, PPO | {"stop.env_steps": 500}, None),
        ({}, {"algorithm": "recurrent_ppo"}, None),
        ({}, {"algorithm": "impala"}, None),
        ({}, {"actors.count": 10_000}, "would be refused"),
    ],
)
def test_each_mistake_gets_its_warning_and_no_other(brief, kwargs, settings, warning):
    report = check({"env": {"id": Flawed, "kwargs": kwargs}, "stop.seconds": 9}, settings)
    assert [warning in one for one in report["warnings"]] == [True] * bool(warning)


def test_only_the_users_own_keys_are_named_as_ignored():
    report = check({"extends": "cartpole", "algorithm": "ppo"}, ["actors.hold=3"])
    assert [one for one in report["warnings"] if "ignores" in one] == ["ppo ignores actors.hold."]


def test_one_copy_plays_on_until_a_long_episode_ends(brief):
    env = {"id": Flawed, "kwargs": {"length": 400, "reward": 3}}
    report = check({"env": env, "agent.gamma": 1, "stop.seconds": 9}, [])
    assert (report["episodes"], report["random_return"], report["warnings"]) == (1, 3, [])


def test_check_reports_what_random_play_earns(commands):
    report = json.loads(commands.invoke("check", "cartpole", "--json").stdout)
    assert 20 < report["random_return"] < 25 and report["rewards"] == [1, 1]
    assert report["parameters"] == 5 * 64 + 65 * 64 + 4 * 64 + 65 * 3 and report["loss"] > 0
    assert not list(commands.folder.iterdir())
