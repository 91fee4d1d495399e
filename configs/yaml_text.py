"""YAML 1.2 in and out, within limits that stop a small file from becoming a huge value."""

import io
import json
import logging
import re
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from ..core.errors import ConfigError

MAX_BYTES = 256 * 1024  # of a file, and of its value with the aliases expanded
MAX_DEPTH = 32
MAX_ALIASES = 1000
VALUE_BYTES = 2  # that a value takes beside its own text, as in `a, ` or `- a`
# Where a space would be syntax or would be stripped: at the ends of a word, and in a number.
_SYNTAX = re.compile(r"[\s:,=?-].+|.+[\s#]|\d.\d", re.DOTALL)
_AFTER_COMMA = re.compile(r",0\d\d+\b")
_log = logging.getLogger(__name__)


@dataclass
class _Extent:
    anchor: str | None
    size: int = VALUE_BYTES
    depth: int = 0


def _check_events(text: str, source: str, stored: bool) -> None:
    """Checks limits and unquoted text from the parser's events, before anything is built."""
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
            done = _Extent(event.anchor, VALUE_BYTES + len(event.value.encode(errors="replace")))
            if not (event.style or stored):
                _check_unquoted(text, event.start_mark.index, event.end_mark.index, source)
                _check_comma(text, event.end_mark.index, event.value, source)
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
            stack[-1].size += done.size
            stack[-1].depth = max(stack[-1].depth, done.depth + 1)
        if aliases > MAX_ALIASES:
            raise ConfigError(f"{source}: past the alias limit of {MAX_ALIASES:,} aliases")
        if aliases and sum(extent.size for extent in stack) > MAX_BYTES:
            raise ConfigError(
                f"{source}, line {event.start_mark.line + 1}: past the alias limit. With its "
                f"aliases expanded, the size is over {MAX_BYTES // 1024} KiB"
            )


def _invisible(text: str, start: int, end: int) -> Iterator[int]:
    """The places of characters that look like a space or like nothing, and to YAML are letters."""
    for place, one in enumerate(text[start:end], start):
        if one != " " and unicodedata.category(one) in ("Zs", "Cf"):
            yield place


def _name_invisible(text: str, place: int) -> str:
    line, column = text.count("\n", 0, place) + 1, place - text.rfind("\n", 0, place)
    name = f"{unicodedata.name(text[place]).lower()} (U+{ord(text[place]):04X})"
    return f"line {line}, column {column} has a {name}, which YAML reads as a letter"


def _check_unquoted(text: str, start: int, end: int, source: str) -> None:
    """Refuses invisible characters, which pasted text often has, unless they are part of prose."""
    scalar, places = text[start:end], list(_invisible(text, start, end))
    padded, foreign = f" {scalar} ", len(scalar) - len(scalar.encode("ascii", "ignore"))
    for place in places:
        if text[place].isspace():  # with "=", these are overrides that the shell did not split
            stray = "=" in scalar or _SYNTAX.fullmatch(padded, place - start, place - start + 3)
        else:  # other scripts, and emoji, are spelt with joiners and marks of direction
            stray = foreign == len(places)
        if stray:
            raise ConfigError(
                f"{source}: {_name_invisible(text, place)}. Delete it or type a plain space, "
                "or put text that needs it in quotes."
            )
    if spaces := [place for place in places if text[place].isspace()]:
        _log.warning("%s: %s. It stays in the text.", source, _name_invisible(text, spaces[0]))


def _check_comma(text: str, end: int, scalar: str, source: str) -> None:
    """Refuses a number such as `0,001` or `1,024` in a list, where YAML would read two."""
    if (rest := _AFTER_COMMA.match(text, end)) and re.fullmatch(r"-?(0|[1-9]\d{0,2})", scalar):
        raise ConfigError(
            f"{source}: YAML reads {scalar}{rest[0]} as two numbers. Write one number with a "
            "decimal point and no commas, or put a space between two."
        )


def _likely_cause(text: str, line: int) -> str:
    """What pasting or an editor has put on this line or, as the parser may lag, the one before."""
    lines = text.splitlines(keepends=True)
    start, end = (len("".join(lines[: max(0, line + offset)])) for offset in (-1, 1))
    for place in _invisible(text, start, end):
        return f". Note that {_name_invisible(text, place)}."
    if "```" in text[start:end]:
        return ". Delete the lines of the Markdown code fence."
    return ". Type spaces in place of tabs." * ("\t" in text[start:end])


def _decode(data: bytes, source: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source}, line {line}: {error}. Save the file as UTF-8.") from None


def parse_yaml(text: bytes | str, source: str, stored: bool = False) -> Any:
    """The text's value. One that a run has `stored` may hold any character without quotes."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source}: size is past the limit of {MAX_BYTES // 1024} KiB")
    text = text if isinstance(text, str) else _decode(text, source)
    try:
        _check_events(text, source, stored)
        with warnings.catch_warnings(action="ignore"):
            return YAML(typ="safe", pure=True).load(text)
    except ConfigError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark
        kind = "repeated key" if isinstance(error, DuplicateKeyError) else "not valid YAML"
        message = f"{source}{f', line {mark.line + 1}' if mark else ''}: {kind}: {error.problem}"
        if mark and kind != "repeated key":
            message += _likely_cause(text, mark.line)
        raise ConfigError(message) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise ConfigError(f"{source}: not valid YAML: {error}") from None


class _WithoutBlanks(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        node.value = [pair for pair in node.value if pair[1].value != "" or pair[1].style]
        super().flatten_mapping(node)


def without_blank_keys(data: bytes) -> Any:
    """A valid file's value, without the keys that have nothing after them, not even `null`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _WithoutBlanks
    with warnings.catch_warnings(action="ignore"):
        return yaml.load(_decode(data, ""))


class _Representer(SafeRepresenter):
    """Quotes text with invisible characters, which `parse_yaml` would refuse."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        hidden = not value.isascii() and list(_invisible(value, 0, len(value)))
        return super().represent_scalar(tag, value, '"' if hidden else style, anchor)


def _writer() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.sort_base_mapping_type_on_output = False  # pyright: ignore[reportAttributeAccessIssue]
    return yaml


def dump_yaml(value: Any, source: str) -> str:
    yaml = _writer()
    yaml.default_flow_style = None
    text = io.StringIO()
    try:
        yaml.dump(value, text)
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{source}: only plain values can be configured: {error}") from None
    return text.getvalue()


def flow_yaml(value: Any) -> str:
    """On one line, as an override or a comment needs it."""
    yaml, text = _writer(), io.StringIO()
    yaml.default_flow_style, yaml.width = True, MAX_BYTES
    yaml.dump({"_": value}, text)
    return text.getvalue().strip().removeprefix("{_: ").removesuffix("}")
