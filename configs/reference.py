"""Prints the configuration reference: `python -m qtroupe.configs.reference`."""

import json
from typing import Any

from .loading import describe_presets
from .schema import COMPOUND_DEFAULTS, R2D2_DEFAULTS, Config, is_section, schema_fields
from .yaml_text import MAX_ALIASES, MAX_BYTES, MAX_DEPTH

_INTRODUCTION = f"""\
<!-- Generated from configs/schema.py by `python -m qtroupe.configs.reference`. -->

# Configuration

`CONFIG` is a preset's name or the path of a YAML file. Only `env.id` is required.

```yaml
algorithm: r2d2
env: {{id: my_module:MyEnv-v0}}
```

- `key=value` arguments override the file: `learner.lr=3e-4`, `env.kwargs.size=8`,
  `'agent.network.hidden=[256, 256]'`. Dotted keys work in files too.
- A key that names a class takes `NAME` or `{{id: NAME, kwargs: {{…}}}}`, and one argument can be
  set alone: `algorithm.kwargs.quantiles=64`. An algorithm may have its own defaults for the keys
  below. A key that it ignores is reported by `check` and at the start of a run.
- `key=null` clears a setting. A key that cannot be `null` goes back to the default below.
- Files are YAML 1.2, in UTF-8 or UTF-16. `1e-3` is a number, a count may be `2e6` or `2_000_000`,
  and a repeated key is an error. In `env.kwargs`, `yes` and `no` are text: write `true`, `false`.
- A file may have {MAX_BYTES // 1024} KiB, {MAX_DEPTH} levels of nesting, and
  {MAX_ALIASES:,} aliases. The size counts with the aliases expanded.
- Pasted text may hold no-break or zero-width spaces, which YAML reads as letters. They are an error
  with their line and column, or within prose a warning. Comments and quotes may hold them.
- The first stop rule that is met ends the run. With none, it goes on until Ctrl-C.
"""
_BOUNDS = {"minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">", "maximum": "≤", "le": "≤"}


def reference_page() -> str:
    lines = [_INTRODUCTION, "## Presets", "", "| name | what it trains |", "|---|---|"]
    lines += [f"| `{name}` | {text} |" for name, text in describe_presets().items()]
    lines += ["", "## Keys", "", "| key | default | range | meaning |", "|---|---|---|---|"]
    schema = Config.model_json_schema()
    for key, field in schema_fields().items():
        if is_section(field):
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        if key in R2D2_DEFAULTS:
            default += f", R2D2 `{json.dumps(R2D2_DEFAULTS[key])}`"
        if key in COMPOUND_DEFAULTS:
            default += f", [other actions](actions.md#defaults) `{COMPOUND_DEFAULTS[key]}`"
        meaning = " ".join(field.description.split()).replace("|", "\\|")
        lines.append(f"| `{key}` | {default} | {_range(schema, key)} | {meaning} |")
    return "\n".join(lines) + "\n"


def _range(schema: dict[str, Any], key: str) -> str:
    node = schema
    for name in key.split("."):
        node = node["properties"][name]
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    node = node.get("anyOf", [node])[0]
    bounds = {sign: node[word] for word, sign in _BOUNDS.items() if word in node}
    return ", ".join(f"{sign} {bound:,.0f}" for sign, bound in bounds.items())


if __name__ == "__main__":
    print(reference_page(), end="")
