"""`qtroupe init`: writes a config to start from, and a JSON Schema with which editors check it."""

import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..agents.algorithm import Algorithm
from ..agents.loading import BUILT_IN, TASK_DEFAULTS, defaults_of, find_algorithm, unread_keys
from ..configs.fields import PREFIX, Options, validate_options
from ..configs.import_paths import find_user_modules
from ..configs.loading import PRESETS, Overrides, load_config, read_overrides, with_defaults
from ..configs.schema import AGENT_PARTS, FIELDS, SECTIONS, Config
from ..configs.sets import SetConfig
from ..configs.settings import ENTRY_KEYS, EXTENDS, dotted_values, flatten_keys
from ..configs.yaml_text import flow_yaml
from ..storage.drafts import drafts
from ..storage.files import user_path, write_json

SCHEMA = "qtroupe.schema.json"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_ALSO_TEXT = ("replay.max_bytes", "start.demonstrations")
_WIDTH = 100


def write_config(path: Path, preset: str | None, overrides: Overrides) -> None:
    """With a `preset`, or a file in its place, the config extends that. Else it lists every key."""
    path = user_path(path)
    own = dict(flatten_keys(dict(read_overrides(overrides))))
    config = load_config({EXTENDS: preset} | own if preset else {"env.id": "CartPole-v1"} | own)
    find_user_modules()
    cls = find_algorithm(config.algorithm)
    complete = with_defaults(config, defaults_of(cls, config))
    if cls.Options.model_fields.keys() <= complete.algorithm.kwargs.keys():  # none is missing
        validate_options(cls.Options, complete.algorithm.kwargs)
    if not preset:
        lines = commented(config, complete, cls)
    else:
        if (base := user_path(preset)).is_file():
            preset = os.path.relpath(base.resolve(), path.resolve().parent)
        lines = [f"{key}: {flow_yaml(value)}" for key, value in ({EXTENDS: preset} | own).items()]
    text = "\n".join([f"# yaml-language-server: $schema={SCHEMA}", *lines, ""])
    with drafts(path, path.with_name(SCHEMA), new=[path]) as (config_draft, schema_draft):
        config_draft.write_text(text, "utf-8")
        write_json(schema_draft, json_schema(cls.Options))


def commented(config: Config, complete: Config, cls: type[Algorithm]) -> Iterator[str]:
    """A line for every key and option, below its meaning.

    Those that `config` does not set are commented out, with their values in the `complete` config.
    """
    given = {"algorithm", *dotted_values(config, only_given=True)}
    given |= {PREFIX + name for name in config.algorithm.kwargs}
    own = {PREFIX + name: field for name, field in cls.Options.model_fields.items()}
    unread = unread_keys(cls)
    values = dotted_values(complete) | {"algorithm": config.algorithm.id}
    values |= {key: complete.algorithm.kwargs.get(key.removeprefix(PREFIX)) for key in own}
    for key, field in ({"algorithm": FIELDS["algorithm"]} | own | FIELDS).items():
        indent, name = ("", key) if key in own else ("  " * key.count("."), key.split(".")[-1])
        if key in SECTIONS:
            yield f"\n{indent}{name}:"
            continue
        meaning, lead = " ".join((field.description or "").split()), f"{indent}## "
        if key in unread:
            meaning += f" {config.algorithm.id} ignores it."
        elif any(key in table for table in TASK_DEFAULTS.values()):
            meaning += " Its default may differ with the spaces."
        yield from textwrap.wrap(meaning, _WIDTH, initial_indent=lead, subsequent_indent=lead)
        yield f"{indent}{'# ' * (key not in given)}{name}: {flow_yaml(values[key])}"


def value_schemas() -> dict[str, list[Any]]:
    """For each key, the JSON Schema of each form that its value may take, the usual one first."""
    source = Config.model_json_schema()

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        return source["$defs"][node["$ref"].rpartition("/")[2]]

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(one) for one in node]
        if not isinstance(node, dict):
            return node
        if node.get("$ref", "").endswith(SetConfig.__name__):
            return plain(resolved(node))
        if "$ref" in node:  # an import path, whose examples are its built-in names
            built_in = [{"enum": node["examples"]}] if "examples" in node else []
            whole = resolved(node) | {"required": []}  # its id may come from a base
            return {"anyOf": [*built_in, {"type": "string", "pattern": ":"}, whole]}
        return {_BOUNDS.get(word, word): plain(inner) for word, inner in node.items()}

    def walk(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
        for name, node in section["properties"].items():
            if (key := prefix + name) in SECTIONS:
                yield from walk(resolved(node), f"{key}.")
            else:
                text = [{"type": "string"}] * (key in _ALSO_TEXT)
                yield key, [*plain(node.get("anyOf", [node])), *text, {"type": "null"}]

    source["properties"]["algorithm"]["examples"] = [*BUILT_IN]
    return dict(walk(source, ""))


def json_schema(options: type[Options] = Options) -> dict[str, Any]:
    """The schema of a config, with an algorithm's options as dotted keys.

    It admits all that the loader does: dotted keys, `null` for any key, and sizes as text.
    """
    values = {
        key: {"description": FIELDS[key].description, "anyOf": forms}
        for key, forms in value_schemas().items()
    }
    values |= {f"{key}.id": {"type": "string"} for key in AGENT_PARTS}
    values[EXTENDS] = {
        "description": "The preset to build on, or the path of a file from this file's folder.",
        "type": ["string", "null"],
        "examples": [*PRESETS],
    }
    own = options.model_json_schema()
    values |= {PREFIX + name: one for name, one in own["properties"].items()}

    def section(prefix: str) -> dict[str, Any]:
        inside = [key for key in (*values, *SECTIONS, *ENTRY_KEYS) if key.startswith(prefix)]
        return {
            "type": ["object", "null"],
            "properties": {
                key.removeprefix(prefix): values.get(key) or section(f"{key}.")
                for key in inside
                if key not in ENTRY_KEYS
            },
            "patternProperties": {
                f"^{re.escape(key.removeprefix(prefix))}": {} for key in inside if key in ENTRY_KEYS
            },
            "additionalProperties": False,
        }

    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return head | {"$defs": own.get("$defs", {})} | section("")
