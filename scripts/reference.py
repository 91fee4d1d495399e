"""Prints docs/configuration.md, from the schema and the built-in algorithms."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from qtroupe.agents.algorithm import Algorithm
from qtroupe.agents.algorithms.policy_gradient import PolicyGradient
from qtroupe.agents.defaults import MAX_RATIO_FACTOR
from qtroupe.agents.loading import ALGORITHM_KEYS, BUILT_IN, ROLLOUT_KEYS, TABLE_KEYS, TASK_DEFAULTS
from qtroupe.agents.spec import GRID_MAX_SIDE
from qtroupe.configs.changes import LIMITED_KEYS, RESUMABLE_KEYS
from qtroupe.configs.fields import PREFIX, option_defaults
from qtroupe.configs.loading import MAX_CHAIN, describe_presets
from qtroupe.configs.schema import FIELDS
from qtroupe.configs.sets import SetConfig
from qtroupe.configs.yaml_text import MAX_ALIASES, MAX_BYTES, MAX_DEPTH
from qtroupe.tools.scaffold import value_schemas

_INTRODUCTION = f"""\
<!-- Generated from the sections in configs/ by `python scripts/reference.py`. -->

# Configuration

`CONFIG` is a preset's name or the path of a YAML file. Only `env.id` is required.

```yaml
extends: cartpole
env: {{id: my_module:MyEnv-v0}}
learner: {{lr: 3e-4}}
```

A value comes from your own file and command, or else from the configs that your file extends, or
else from the algorithm's defaults. A run records every value, so its `config.yaml` needs no base.

- `key=value` arguments override the file: `learner.lr=3e-4`, `env.kwargs.size=8`,
  `'agent.network.hidden=[256, 256]'`. Dotted keys work in files too.
- A key that names a class takes `NAME` or `{{id: NAME, kwargs: {{…}}}}`, and one argument can be
  set alone: `algorithm.kwargs.quantiles=64`. A module is looked for on `PYTHONPATH`, in the working
  directory, and then beside your file and the files that it extends.
- `key=null` clears a setting. A key that cannot be `null` goes back to its default.
- Files are YAML 1.2, in UTF-8 or UTF-16. `1e-3` is a number, a count may be `2e6` or `2_000_000`,
  and a repeated key is an error. In `env.kwargs`, `yes` and `no` are text: write `true`, `false`.
- A file may have {MAX_BYTES // 1024} KiB, {MAX_DEPTH} levels of nesting, and
  {MAX_ALIASES:,} aliases. The size counts with the aliases expanded.
- Pasted text may hold no-break or zero-width spaces, which YAML reads as letters. They are an error
  with their line and column, or within prose a warning. Comments and quotes may hold them.
- The first stop rule that is met ends the run. With none, it goes on until Ctrl-C.

## Building on another config

`extends` names one preset, or one file by its path from the extending file's folder. That file may
extend another, in a chain of up to {MAX_CHAIN}. All other paths start at the working directory.

- Mappings such as `env.kwargs` are merged by key, and so are a class's `kwargs` unless you name
  another class. Lists are replaced.
- `null` clears what the base sets: a key, an entry of a mapping, or a section, as in `stop: null`.
  A key with nothing after it changes nothing.

## Presets

| name | what it trains |
|---|---|"""
_BY_TASK = f"""
## Defaults by task

Some defaults follow from the spaces and the learner's device. *Grids* are images whose shorter side
is up to {GRID_MAX_SIDE}, *frames* are larger ones, and all other observations are *vectors*.
A later row wins. An algorithm's own defaults win over the rows for any algorithm, and those of
`recurrent_ppo`, `impala` and `mmd` also over the rows for the on-policy algorithms. The rows for
games with sides win over all. For
large frames, batches and blocks also shrink, and replay keeps 4 GiB unless you set its capacity.
Unless you set `replay.ratio` or `stop.env_steps`, Q-learning and DPG get a `replay.max_ratio`
of {MAX_RATIO_FACTOR} times their ratio. So do their subclasses that give no ratio of their own.
A run's `config.yaml` has the values that it got.

| where | defaults |
|---|---|"""
_TABLE = """
| key | default | range | on resume | meaning |
|---|---|---|---|---|"""
# The classes that have a section, each with the text that names it. Parents come first.
_SECTIONS: dict[type[Algorithm], str] = {
    **{cls: f"`{name}`" for name, cls in BUILT_IN.items() if cls.items != "rollouts"},
    PolicyGradient: "On-policy algorithms",
    **{cls: f"`{name}`" for name, cls in BUILT_IN.items() if cls.items == "rollouts"},
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference_page() -> str:
    forms = {key: found[0] for key, found in value_schemas().items()}
    lines = [
        _INTRODUCTION,
        *(f"| `{name}` | {text} |" for name, text in describe_presets().items()),
    ]
    lines += [_BY_TASK, *(f"| {name} | {_listed(one)} |" for name, one in TASK_DEFAULTS.items())]
    lines += [
        "\n## Keys of every algorithm\n",
        f"Only [on-policy algorithms](on-policy.md) read {_quoted(ROLLOUT_KEYS)}.",
        f"They ignore {_quoted(TABLE_KEYS)}.",
        _TABLE,
    ]
    shared = [key for key in forms if key not in ALGORITHM_KEYS]
    lines += [_row(key, FIELDS[key], FIELDS[key].default, forms[key]) for key in shared]
    lines += ["\n## Keys of a set\n", "Each entry of `env.sets` names [a set](sets.md).", _TABLE]
    entry = forms["env.sets"]["additionalProperties"]["properties"]
    for name, field in SetConfig.model_fields.items():
        form = entry[name].get("anyOf", [entry[name]])[0]
        lines.append(_row(f"env.sets.NAME.{name}", field, field.default, form))
    lines += [
        "\n## Keys of each algorithm\n",
        "`check` and the start of a run name a key that you set and the algorithm ignores.",
        "On a resume, an option's new value fits unless stored weights or columns depend on it.",
    ]
    for cls in _SECTIONS:
        lines += _algorithm_section(cls, forms)
    return "\n".join(lines) + "\n"


def _algorithm_section(cls: type[Algorithm], forms: dict[str, Any]) -> Iterator[str]:
    """What the class adds to its parent."""
    parent, declared = cls.__bases__[0], vars(cls)
    keys = [key for key in forms if key in cls.config_keys and key not in parent.config_keys]
    defaults = declared.get("defaults", {})
    yield f"\n### {_SECTIONS[cls]}"
    if title := _SECTIONS.get(parent, "").lower():
        anchor = title.strip("`").replace(" ", "-")
        yield f"\nIt builds on the keys and defaults of [{title}](#{anchor})."
    if other := {key: one for key, one in defaults.items() if key not in keys}:
        whose = "Its" if cls in BUILT_IN.values() else "Their"
        yield f"\n{whose} own defaults are {_listed(other)}."
    rows = [
        _row(key, FIELDS[key], defaults.get(key, FIELDS[key].default), forms[key]) for key in keys
    ]
    if "Options" in declared:
        values, nodes = option_defaults(cls.Options), cls.Options.model_json_schema()["properties"]
        for option in inspect.get_annotations(cls.Options):
            field = cls.Options.model_fields[option]
            rows.append(_row(PREFIX + option, field, values[option], nodes[option]))
    yield from [_TABLE, *rows] if rows else []


def _quoted(keys: tuple[str, ...]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"`{key}: {json.dumps(one)}`" for key, one in settings.items())


def _row(key: str, field: FieldInfo, value: Any, form: dict[str, Any]) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(value)}`"
    if any(key in table for table in TASK_DEFAULTS.values()):
        default += ", or [by task](#defaults-by-task)"
    limits = {sign: form[word] for word, sign in _BOUNDS.items() if form.get(word, 2**63) < 2**63}
    bounds = ", ".join(f"{sign} {limit:,.10g}" for sign, limit in limits.items())
    resume = "may change" if key.startswith(RESUMABLE_KEYS) else "fixed"
    resume = "if it fits" if key.startswith(PREFIX) else resume
    resume = f"may {LIMITED_KEYS[key][0]}" if key in LIMITED_KEYS else resume
    meaning = " ".join((field.description or "").split()).replace("|", "\\|")
    return f"| `{key}` | {default} | {bounds} | {resume} | {meaning} |"


if __name__ == "__main__":
    print(reference_page(), end="")
