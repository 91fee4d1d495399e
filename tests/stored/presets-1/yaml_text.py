"""YAML 1.2 in and out, within limits that stop a small file from becoming a huge value."""

import io
import warnings
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..core.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_ALIASES = 1000
MAX_VALUES = 200_000  # with aliases expanded


@dataclass
class _Extent:
    anchor: str | None
    values: int = 1
    depth: int = 0


def _check_limits(text: bytes | str, source: str) -> None:
    """Measures the value from the parser's events, before anything is built."""
    anchors: dict[str, _Extent] = {}
    stack = [_Extent(None)]
    aliases = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        done = None
        if isinstance(event, events.CollectionStartEvent):
            stack.append(_Extent(event.anchor, depth=1))
            anchors.pop(event.anchor, None)
        elif isinstance(event, events.CollectionEndEvent):
            done = stack.pop()
        elif isinstance(event, events.ScalarEvent):
            done = _Extent(event.anchor)
        elif isinstance(event, events.AliasEvent):
            aliases += 1
            if event.anchor not in anchors:
                raise ConfigError(f"{source}: alias *{event.anchor} is undefined or holds itself")
            done = anchors[event.anchor]
        if len(stack) - 1 + (done.depth if done else 0) > MAX_DEPTH:
            raise ConfigError(f"{source}: nesting is past the limit of {MAX_DEPTH} levels")
        if done:
            if done.anchor:
                anchors[done.anchor] = done
            stack[-1].values += done.values
            stack[-1].depth = max(stack[-1].depth, done.depth + 1)
        if aliases > MAX_ALIASES or stack[-1].values > MAX_VALUES:
            raise ConfigError(
                f"{source}: past the alias limit of {MAX_ALIASES:,} aliases, "
                f"expanding to {MAX_VALUES:,} values"
            )


def parse_yaml(text: bytes | str, source: str) -> Any:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source}: size is past the limit of {MAX_BYTES // 1024} KiB")
    try:
        _check_limits(text, source)
        with warnings.catch_warnings(action="ignore"):
            return YAML(typ="safe", pure=True).load(text)
    except ConfigError:
        raise
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "repeated key" if isinstance(error, DuplicateKeyError) else "not valid YAML"
        raise ConfigError(f"{source}{line}: {kind}: {error.problem}") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise ConfigError(f"{source}: not valid YAML: {error}") from None


def dump_yaml(value: Any, source: str) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # pyright: ignore[reportAttributeAccessIssue]
    yaml.default_flow_style = None
    text = io.StringIO()
    try:
        yaml.dump(value, text)
    except (YAMLError, RecursionError) as error:
        raise ConfigError(f"{source}: only plain values can be configured: {error}") from None
    return text.getvalue()


def flow_yaml(value: Any) -> str:
    """On one line, as an override or a comment needs it."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, MAX_BYTES
    yaml.sort_base_mapping_type_on_output = False  # pyright: ignore[reportAttributeAccessIssue]
    yaml.dump({"_": value}, text)
    return text.getvalue().strip().removeprefix("{_: ").removesuffix("}")
