"""What the presets know belongs in the defaults, which a user's own task gets too."""

import pytest

from qtroupe.configs.loading import PRESETS, load_config
from qtroupe.configs.settings import dotted_values

PAPERS = {"atari-apex", "atari-r2d2", "hanabi"}


@pytest.mark.parametrize("name", PRESETS)
def test_only_a_papers_preset_has_over_five_settings_beside_its_environment_and_stop_rule(name):
    given = dotted_values(load_config(name), only_given=True)
    given.pop("evaluation.schedule", None)  # which loading adds
    settings = [key for key in given if not key.startswith(("env.", "stop."))]
    assert (len(settings) > 5) == (name in PAPERS), settings
