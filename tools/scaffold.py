"""`qtroupe init`: writes a commented config, and its JSON Schema beside it."""

from pathlib import Path

from ..configs.loading import Overrides, load_config
from ..configs.template import commented, json_schema
from ..core.errors import ConfigError
from ..core.files import user_path, write_json

SCHEMA = "qtroupe.schema.json"


def write_config(path: Path, preset: str | None, overrides: Overrides) -> None:
    text = commented(load_config(preset or {"env.id": "CartPole-v1"}, overrides), SCHEMA)
    path = user_path(path)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        write_json(path.with_name(SCHEMA), json_schema())
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or path}: {error.strerror}") from None
