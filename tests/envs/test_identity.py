"""Each copy is an object of its own, and an id means the same task in every process."""

import contextlib
import subprocess
import sys

import comings_and_goings
import pytest
import wrapped_envs as made
from pettingzoo.utils import parallel_to_aec

from qtroupe.configs.loading import load_config
from qtroupe.envs import EnvPool
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import ConfigError, train

pytestmark = pytest.mark.usefixtures("forked_workers")

GAME = comings_and_goings.Chores()
SHARED = "one and the same (Till|Chores) object"
ALONE = {"env.id": made.the_one, "actors.envs": 1, "evaluation": {"envs": 1, "episodes": 2}}
ALONE |= {"replay.warmup": 50, "learner.batch_size": 8, "stop.env_steps": 100}


def the_game():
    return GAME


def the_game_in_turns():
    return parallel_to_aec(GAME)


@pytest.mark.parametrize(
    ("env", "workers"),
    [
        ({"id": made.the_one}, 0),
        ({"id": made.the_one_wrapped}, 0),
        ({"id": made.the_one_wrapped}, 1),
        ({"id": the_game, "library": "pettingzoo"}, 0),
        ({"id": the_game_in_turns, "library": "pettingzoo"}, 0),
    ],
)
def test_one_object_cannot_be_two_copies(env, workers):
    config = load_config({"env": env}).env
    spec = probe_env(config, 0)
    with pytest.raises(ConfigError, match=SHARED):
        open_envs(config, spec, 2, workers=workers)
    for _ in range(2):  # one at a time is right
        with contextlib.closing(open_envs(config, spec, 1)) as envs:
            assert envs.reset(0).first.all()


def test_a_pool_of_ones_own_refuses_it_too():
    with pytest.raises(ConfigError, match=SHARED):
        EnvPool(made.the_one_wrapped, 2, workers=1)


def test_training_and_evaluation_share_one_object_only_as_a_single_copy(tmp_path):
    with pytest.raises(ConfigError, match=SHARED):
        train(ALONE, run_dir=tmp_path / "shared", inline=True)
    summary = train(ALONE, {"env.single_copy": True}, run_dir=tmp_path / "single", inline=True)
    assert summary.eval_return == 100


def test_an_id_that_the_script_has_registered_again_is_refused(tmp_path, commands):
    (tmp_path / "shop.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Till-v0', 'wrapped_envs:Till', kwargs={'price': 1})\n"
    )
    script = """
import gymnasium as gym
import shop
from qtroupe.launch import ConfigError, train

gym.register("Till-v0", "wrapped_envs:Till", kwargs={"price": 7})
gym.spec("CartPole-v1").max_episode_steps = 5
for name in ("shop:Till-v0", "CartPole"):
    try:
        train({"env.id": name, "stop.env_steps": 100}, run_dir=name[:4], quiet=True)
    except ConfigError as error:
        print(error)
"""
    output = commands.script(script)
    assert "kwargs.price is 7 here and 1 there" in output
    assert "max_episode_steps is 5 here and 500 there" in output
    assert not (tmp_path / "shop").exists()


def test_a_script_may_register_its_own_class_and_be_imported_for_it(tmp_path):
    script = """
import gymnasium as gym
import wrapped_envs
from qtroupe.configs.loading import load_config
from qtroupe.launch.preflight.preflight import _probe_envs, probe, probing, registrations_here

class Mine(wrapped_envs.Till):
    pass

gym.register("Class-v0", Mine)
gym.register("Text-v0", f"{__name__}:Mine")
if __name__ == "__main__":
    config = load_config({"env.id": "mine:Class-v0", "evaluation.env.id": "mine:Text-v0"})
    with probing():
        print(probe(_probe_envs, config, None, registrations_here(config))[0].players)
"""
    (tmp_path / "mine.py").write_text(script)
    assert subprocess.check_output([sys.executable, "mine.py"], cwd=tmp_path) == b"1\n"
