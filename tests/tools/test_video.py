"""`qtroupe video` for environments that cannot be filmed."""

import gymnasium as gym
import numpy as np
import pytest
from support.small_runs import TINY

from qtroupe.launch import ConfigError, RunError, train
from qtroupe.tools.evaluation import PlayRequest
from qtroupe.tools.video import record_video

PICTURES = {"none": None, "text": "a\nb", "ragged": [[1], [1, 2]], "letters": [["a"]]}


class Shy(gym.Env):
    metadata = {"render_modes": ["human", "rgb_array"]}
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, fault=None, render_mode=None):
        self.fault, self.render_mode = fault, render_mode
        if fault == "broken" or (fault == "asserts" and render_mode):
            raise AssertionError

    def reset(self, *, seed=None, options=None):
        if self.fault == "in reset" and self.render_mode:
            raise ValueError("no display")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1, False, False, {}

    def render(self):
        if self.fault == "in render":
            raise KeyError(self.render_mode)
        return super().render() if self.fault == "lacks" else PICTURES[self.fault]


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(TINY, {"env.id": Shy, "stop.env_steps": 8}, run_dir=folder, inline=True, quiet=True)

    def film(fault):
        request = PlayRequest(folder, 1, 0, 0, overrides=[f"env.kwargs.fault={fault}"])
        return record_video(request, folder / "film.gif", None)

    return film


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("asserts", "AssertionError, at " + __file__),
        ("in reset", "ValueError: no display"),
        ("in render", "KeyError"),
        ("lacks", "has no method render"),
        *((name, f"renders {picture!r}") for name, picture in PICTURES.items()),
    ],
)
def test_the_refusal_names_the_render_mode_and_the_cause(film, fault, cause):
    with pytest.raises(ConfigError, match="render_mode='rgb_array'") as refusal:
        film(fault)
    assert cause in str(refusal.value) and "Traceback" not in str(refusal.value)


def test_another_fault_is_not_blamed_on_the_render_mode(film):
    with pytest.raises(RunError, match="AssertionError") as failure:
        film("broken")
    assert "rgb_array'" not in str(failure.value)
