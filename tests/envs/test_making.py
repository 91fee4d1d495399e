"""Arguments whose names Gymnasium's own functions take too."""

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv

from qtroupe.configs.env import EnvConfig
from qtroupe.core.errors import ConfigError
from qtroupe.envs.making import Maker


def keeping(cls):
    def make(id=None, wrappers=None, **kwargs):
        env = cls(**kwargs)
        env.given = id, wrappers
        return env

    return make


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    single, vector = keeping(CartPoleEnv), keeping(CartPoleVectorEnv)
    spec = gym.envs.registration.EnvSpec("Named-v0", single, vector_entry_point=vector)
    monkeypatch.setitem(gym.registry, spec.id, spec)


def test_an_argument_may_be_named_id():
    maker = Maker(EnvConfig(id="Named-v0", kwargs={"id": 7}))
    assert maker.single().unwrapped.given == maker.vector(2).unwrapped.given == (7, None)
    assert gym.spec("Named-v0").kwargs == {}
    with pytest.raises(ConfigError, match=r"env.kwargs do not suit CartPole-v1: .* 'id'"):
        Maker(EnvConfig(id="CartPole-v1", kwargs={"id": 7})).single()


def test_the_names_that_a_vector_cannot_get_are_refused_for_it_alone():
    maker = Maker(EnvConfig(id="Named-v0", kwargs={"wrappers": 3}))
    assert maker.single().unwrapped.given == (None, 3)
    with pytest.raises(ConfigError, match=r"env.kwargs.wrappers: cannot reach the vector form"):
        maker.vector(2)
