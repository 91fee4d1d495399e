"""An environment that breaks its library's interface is told the cause and the fix."""

import enum
import sys

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.envs.batched import blame_environment
from qtroupe.envs.opening import open_envs, probe_env

SEEN = np.zeros(2, np.float32)
BOX = spaces.Box(0, 1, (2,))
OLD_SPACE = type("Discrete", (), {"__module__": "gym.spaces.discrete", "n": 2})()
OldEnv = type("Env", (), {"__module__": "gym.core"})


class Sound(gym.Env):
    observation_space, action_space = BOX, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        return SEEN, 0.0, False, False, {}


class OldWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, reward, done, info


def steps(*returned):
    return {"step": lambda self, action: returned}


def old_reset(self, seed=None):
    return SEEN, {}


def own_mistake(self, action):
    _, _ = (1, 2, 3)


old_reset.__qualname__ = "Mine.reset"
CASES = {
    "no options": (
        {"reset": old_reset},
        r"'options'.*def reset\(self, \*, seed=None, options=None\)",
    ),
    "no info": ({"reset": lambda self, **_: np.zeros(3)}, r"reset.*\(observation, info\)"),
    "two numbers": ({"reset": lambda self, **_: SEEN}, r"reset.*\(observation, info\)"),
    "no reset": ({"reset": gym.Env.reset}, r"reset.*\(observation, info\)"),
    "no step": ({"step": gym.Env.step}, "has no method step"),
    "done": (steps(SEEN, 0.0, False, {}), r"step.*terminated, truncated, info\)"),
    "info": (steps(SEEN, 0.0, False, False, None), "with a dict for info"),
    "rewards": (steps(SEEN, [1, 2], False, False, {}), r"\[1, 2\] as reward. It should be one"),
    "no reward": (steps(SEEN, None, False, False, {}), "None as reward"),
    "shape": (steps(np.zeros(3), 0, False, False, {}), r"has shape \(3,\); its space says \(2,\)"),
    "old actions": ({"action_space": OLD_SPACE}, "gym.spaces.discrete.Discrete.*import gymnasium"),
    "old observations": ({"observation_space": OLD_SPACE}, "from gymnasium import spaces"),
    "old field": ({"__init__": lambda self: spaces.Dict(a=OLD_SPACE)}, "import gymnasium as gym"),
    "a number": ({"action_space": 2}, "the action space is a int.*gymnasium.spaces"),
    "key": ({"observation_space": spaces.Dict({(0, 1): BOX})}, r"the key \(0, 1\).*rename"),
    "nested sequence": (
        {"observation_space": spaces.Dict(a=BOX, b=spaces.Sequence(spaces.Sequence(BOX)))},
        "Sequence space.*other than b in env.fields",
    ),
    "graph": ({"observation_space": spaces.Graph(BOX, None)}, "Graph space.*env.wrappers"),
    "text": ({"observation_space": spaces.Text(4)}, "no numeric observation.*env.wrappers"),
    "unbounded": ({"action_space": spaces.Box(0, np.inf)}, "is unbounded.*ActionWrapper"),
    "exits": ({"__init__": lambda self: sys.exit(2)}, "no command-line arguments"),
}


def make(case):
    changes = {"step": own_mistake} if case == "own" else CASES[case][0]
    return type("Mine", (Sound,), changes)()


def no_spaces():
    return type("Bare", (gym.Env,), {})()


def old_gym():
    return type("Mine", (OldEnv,), {})()


def nothing():
    return None


class OldGame(pettingzoo.ParallelEnv):
    possible_agents = agents = ("a", "b")

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, SEEN)


gym.register("Misnamed-v0", "known_envs:Absent")


def refusal(**env):
    with pytest.raises(ConfigError) as caught:
        probe_env(load_config({"env": env}).env, 0)
    assert "Traceback" not in str(caught.value)
    return caught


@pytest.mark.parametrize("limit", [None, 9], ids=["bare", "wrapped"])
@pytest.mark.parametrize("case", CASES)
def test_a_breach_gets_its_cause_and_its_fix(case, limit):
    refusal(id=make, kwargs={"case": case}, max_episode_steps=limit).match(CASES[case][1])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": no_spaces}, "observation_space.*Set both spaces"),
        ({"id": old_gym}, "import gymnasium as gym"),
        ({"id": "Misnamed-v0"}, "entry_point of Misnamed-v0 is wrong.*Absent"),
        ({"id": nothing}, "NoneType.*subclass of gymnasium.Env"),
        ({"id": Sound, "wrappers": [OldWrapper]}, r"test_contract.py:\d+.*terminated, truncated"),
        ({"id": OldGame}, "env.library=pettingzoo"),
        ({"id": OldGame, "library": "pettingzoo"}, r"should return \(observations, infos\)"),
        ({"id": "crossword", "library": "openspiel"}, "does not number its actions.*another game"),
        ({"id": "nfg_game", "library": "openspiel"}, "Its parameters are: filename"),
    ],
)
def test_what_is_no_usable_environment_is_named(env, message):
    refusal(**env).match(message)


def test_an_environments_own_mistake_keeps_its_traceback():
    with pytest.raises(RunError, match=r"(?s)Traceback.*own_mistake.*too many values"):
        probe_env(load_config({"env": {"id": make, "kwargs": {"case": "own"}}}).env, 0)


def test_a_method_that_only_some_command_needs_is_named_there():
    with pytest.raises(ConfigError, match="has no method render"), blame_environment("Sound"):
        Sound().render()


class Key(enum.StrEnum):
    SPEED = "speed"


class OddKeys(Sound):
    observation_space = spaces.Dict([(Key.SPEED, BOX), (np.str_("grip"), BOX), (np.int64(3), BOX)])

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.observation_space, SEEN), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def test_keys_are_stored_as_the_text_or_number_that_they_equal():
    config = load_config({"env.id": OddKeys}).env
    step = open_envs(config, probe_env(config, 0), 1).reset(0)
    assert list(step.observation) == [f"observation[{key!r}]" for key in ("speed", "grip", 3)]
