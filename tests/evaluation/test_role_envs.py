"""A role whose environment does not start is told about the settings for a limited simulator."""

from unittest.mock import Mock

import pytest

from qtroupe.configs.loading import load_config
from qtroupe.core.errors import RunError
from qtroupe.envs.opening import probe_env
from qtroupe.evaluation.role import open_role_envs


def locked():
    raise OSError("the simulator is in use")


def test_a_copy_that_does_not_start_names_both_settings():
    spec = probe_env(load_config({"env.id": "CartPole-v1"}).env, 0)
    place = Mock(config=load_config({"env.id": locked}), index=0)
    place.plan.spec, place.welcome.generation = spec, 0
    with pytest.raises(RunError, match=r"(?s)is in use.*env\.single_copy=true.*env\.index_kwarg"):
        open_role_envs(place, 1)
