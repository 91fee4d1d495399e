"""A commented config to start from, and a JSON Schema with which editors check one."""

import re
import textwrap
from typing import Any

from .loading import FREE_KEYS, SCHEDULE, dotted_values, flatten_keys
from .options import PREFIX, Options
from .schema import AGENT_PARTS, COMPOUND_DEFAULTS, Config, is_section, schema_fields
from .yaml_text import flow_yaml

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_ALSO_TEXT = ("replay.max_bytes", "start.demonstrations")
_WIDTH = 100


def commented(config: Config, plain: Config, options: type[Options], schema_name: str) -> str:
    """Every key and option with its meaning. Those that are as in `plain`, the algorithm's config
    with nothing set, are commented out."""
    values = dotted_values(config) | {"algorithm": config.algorithm.id}
    defaults = dotted_values(plain) | {"algorithm": None}
    for prefixed, one in ((values, config), (defaults, plain)):
        prefixed |= {PREFIX + name: one.algorithm.kwargs.get(name) for name in options.model_fields}
    if plain.agent.stride:  # it follows the sequence's length
        defaults["agent.stride"] = config.agent.model_copy(update={"stride": None}).sequence_stride
    given, algorithms_own = (
        dict(flatten_keys(one.model_dump(exclude_unset=True))) for one in (config, plain)
    )
    fields = {PREFIX + name: field for name, field in options.model_fields.items()}
    lines = [f"# yaml-language-server: $schema={schema_name}"]
    for key, field in (
        {"algorithm": Config.model_fields["algorithm"]} | fields | schema_fields()
    ).items():
        indent, name = ("", key) if key in fields else ("  " * key.count("."), key.split(".")[-1])
        if key not in fields and is_section(field):
            lines += ["", f"{indent}{name}:"]
            continue
        lead, description = f"{indent}## ", field.description or ""
        if key in COMPOUND_DEFAULTS and key not in algorithms_own:
            description += f" For other actions than Discrete, it is {COMPOUND_DEFAULTS[key]}."
        lines += textwrap.wrap(
            " ".join(description.split()),
            _WIDTH,
            initial_indent=lead,
            subsequent_indent=lead,
        )
        # Left out, such a key would follow the kind of actions.
        pinned = key in COMPOUND_DEFAULTS and key in given and key not in algorithms_own
        # And the schedule would follow an interval that is in the file.
        pinned |= key == SCHEDULE and values["evaluation.every"] != defaults["evaluation.every"]
        unused = "# " * (values[key] == defaults[key] and not pinned)
        lines.append(f"{indent}{unused}{name}: {flow_yaml(values[key])}")
    return "\n".join(lines) + "\n"


def json_schema(options: type[Options] = Options) -> dict[str, Any]:
    """The schema of a config, with an algorithm's options as dotted keys.

    It admits all that the loader does: dotted keys, `null` for any key, and sizes as text.
    """
    source = Config.model_json_schema()

    def section(node: dict[str, Any], prefix: str) -> dict[str, Any]:
        properties = {}
        for key, field in schema_fields().items():
            if not key.startswith(prefix):
                continue
            name, inner, given = key.removeprefix(prefix), node, node
            for word in name.split("."):
                inner = resolved(given := inner["properties"][word])
            if is_section(field):
                properties[name] = section(inner, f"{key}.")
            else:
                forms = [plain(one) for one in given.get("anyOf", [given])]
                forms += [{"type": "null"}, *[{"type": "string"}] * (key in _ALSO_TEXT)]
                properties[name] = {"description": field.description, "anyOf": forms}
                if key in AGENT_PARTS:
                    properties[f"{name}.id"] = {"type": "string"}
        free = [re.escape(key.removeprefix(prefix)) for key in FREE_KEYS if key.startswith(prefix)]
        return {
            "type": ["object", "null"],
            "properties": properties,
            "patternProperties": {f"^{start}": {} for start in free},
            "additionalProperties": False,
        }

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        return source["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(one) for one in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:  # an import path, whose examples are its built-in names
            built_in = [{"enum": node["examples"]}] if "examples" in node else []
            return {"anyOf": [*built_in, {"type": "string", "pattern": ":"}, resolved(node)]}
        return {_BOUNDS.get(word, word): plain(inner) for word, inner in node.items()}

    schema, own = section(source, ""), options.model_json_schema()
    schema["properties"] |= {PREFIX + name: one for name, one in own["properties"].items()}
    shared = {"$defs": own["$defs"]} if "$defs" in own else {}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | shared | schema
