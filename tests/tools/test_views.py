"""`check` shows all that the agent will not see, or will see differently."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from qtroupe.tools.check import check, format_check


class Cluttered(gym.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        day=spaces.Discrete(7),
        dice=spaces.MultiDiscrete([6, 6], start=[1, 1]),
        heat=spaces.Box(0, 255, (40, 40)),
        camera=spaces.Box(0, 255, (3, 8, 9), np.uint8),
        price=spaces.Box(0, 1, (2,), np.float64),
        mission=spaces.Text(5),
        nothing=spaces.Box(0, 1, (0,)),
        log=spaces.Sequence(spaces.Discrete(2)),
    )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {}

    def action_masks(self):
        return [True, True]


class Undeclared(Cluttered):
    observation_space = spaces.Dict(day=spaces.Discrete(7))

    def reset(self, *, seed=None, options=None):
        return {"day": 0, "goal": 1}, {}


@pytest.fixture
def shown(monkeypatch):
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 20)
    monkeypatch.setattr("qtroupe.tools.check.check_copies", lambda *_: None)
    return lambda config: format_check(check(config, {"stop.seconds": 9}))


def test_check_names_what_is_left_out_or_changed(shown):
    fields = [key for key in Cluttered.observation_space if key != "log"]
    text = shown({"env": {"id": Cluttered, "fields": fields}, "agent.reward_clip": 1})
    for start, *parts in [
        ("observation['day']: Discrete(7),", "one-hot"),
        ("observation['dice']: MultiDiscrete([6, 6], start=[1, 1]),", "one-hot"),
        ("observation['heat']: float32[40, 40],", "flattened to 1,600 numbers"),
        ("observation['camera']: uint8[3, 8, 9],", "height 8, width 9 and channels 3"),
        ("observation['price']: float64[2],", "as numbers, standardised"),
        ("observation['nothing']", "is empty"),
        ("env.fields leaves out log",),
        ("rewards are clipped",),
        ("actions: 2", "action_masks()"),
        ("warning: observation['mission']", "is text", "env.wrappers"),
        ("warning: observation['heat'] is flattened", "[40, 40, 1]"),
    ]:
        (line,) = [line for line in text.splitlines() if line.startswith(start)]
        assert all(part in line for part in parts), line


def test_check_names_a_key_that_the_space_lacks(shown):
    assert "warning: observation['goal']" in shown({"env.id": Undeclared})
