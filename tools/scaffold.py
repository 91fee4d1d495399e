"""`qtroupe init`: writes a commented config, and its JSON Schema beside it."""

from pathlib import Path

from ..configs.loading import Overrides, load_config, with_defaults
from ..configs.options import Options
from ..configs.template import commented, json_schema
from ..core.errors import ConfigError
from ..core.files import user_path, write_json
from ..launch.user_modules import find_user_modules

SCHEMA = "qtroupe.schema.json"


def write_config(path: Path, preset: str | None, overrides: Overrides) -> None:
    config = load_config(preset or {"env.id": "CartPole-v1"}, overrides)
    plain, options = load_config({"algorithm": config.algorithm.id, "env.id": "?"}), Options
    if not config.algorithm.built_in:
        from ..agents.loading import complete_config, defaults_of, find_algorithm

        find_user_modules()
        cls = find_algorithm(config.algorithm)
        config, plain = complete_config(config), with_defaults(plain, defaults_of(cls))
        options = cls.Options
    text = commented(config, plain, options, SCHEMA)
    path = user_path(path)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        write_json(path.with_name(SCHEMA), json_schema(options))
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or path}: {error.strerror}") from None
