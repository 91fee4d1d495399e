"""Specs with sets, from spaces."""

import numpy as np
from gymnasium import spaces

from qtroupe.configs.sets import SetConfig
from qtroupe.envs.spaces import describe_spaces


def box(*shape, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, shape, dtype)


def spec_with(fields, actions, **sets):
    configs = {name: SetConfig(**one) for name, one in sets.items()}
    return describe_spaces("test", spaces.Dict(fields), spaces.Discrete(actions), sets=configs)
