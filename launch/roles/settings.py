"""The settings with which a role asks to join a run."""

from ...configs.changes import own_overrides
from ...configs.loading import Overrides, Source, load_config
from ...configs.schema import Config
from ...core.errors import ConfigError
from ...tracking.resumption import open_place
from ...tracking.run_folder import RunFolder


def role_settings(
    source: Source, overrides: Overrides, folder: RunFolder | None, supervised: bool
) -> tuple[Config, list[str] | None]:
    """The role's config, and the user's own part of it, which alone must agree with a resumed run.

    A `supervised` role reads the run's very config, so it has no own part.
    """
    try:
        config = load_config(source, overrides)
    except ConfigError:  # the overrides may fit only the preset that the run began with
        config = open_place(source, overrides, folder)[0]
    return config, None if supervised else own_overrides(source, overrides)
