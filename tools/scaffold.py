"""`qtroupe init`: writes a commented config, and its JSON Schema beside it."""

from pathlib import Path

from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, load_config, with_defaults
from ..configs.options import Options, validate_options
from ..configs.template import commented, json_schema
from ..storage.drafts import drafts
from ..storage.files import user_path, write_json

SCHEMA = "qtroupe.schema.json"


def write_config(path: Path, preset: str | None, overrides: Overrides) -> None:
    config = load_config(preset or {"env.id": "CartPole-v1"}, overrides)
    plain, options = load_config({"algorithm": config.algorithm.id, "env.id": "?"}), Options
    if config.algorithm.id not in ("apex", "r2d2"):  # whose defaults are known without torch
        from ..agents.loading import defaults_of, find_algorithm

        find_user_modules()
        cls = find_algorithm(config.algorithm)
        config, plain = (with_defaults(one, defaults_of(cls)) for one in (config, plain))
        options = cls.Options
    if options.model_fields.keys() <= config.algorithm.kwargs.keys():  # none is missing
        validate_options(options, config.algorithm.kwargs)
    text = commented(config, plain, options, SCHEMA)
    path = user_path(path)
    with drafts(path, path.with_name(SCHEMA), new=[path]) as (config_draft, schema_draft):
        config_draft.write_text(text, "utf-8")
        write_json(schema_draft, json_schema(options))
