"""YAML 1.2 in and out, within limits that stop a small file from becoming a huge value."""

import io
import json
import logging
import re
import unicodedata
import warnings
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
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


def check_limits(source: str, size: int, depth: int = 0) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"{source}: size is past the limit of {MAX_BYTES // 1024} KiB")
    if depth > MAX_DEPTH:
        raise ConfigError(f"{source}: nesting is past the limit of {MAX_DEPTH} levels")


def _inner(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [one for pair in node.value for one in pair]
    return [] if isinstance(node, ScalarNode) else node.value


def _checked_nodes(root: Node, source: str) -> list[Node]:
    """Every node of a document that keeps to the limits. No alias is expanded to find that out."""
    extents: dict[Node, tuple[int, int]] = {}  # each one's size and depth

    def measure(node: Node, holders: tuple[Node, ...]) -> tuple[int, int]:
        if node in holders:
            raise ConfigError(f"{source}: an alias holds itself")
        if node not in extents:
            inner = [measure(one, (*holders, node)) for one in _inner(node)]
            text = node.value.encode(errors="replace") if isinstance(node, ScalarNode) else b""
            size = VALUE_BYTES + len(text) + sum(size for size, _ in inner)
            extents[node] = size, max((depth + 1 for _, depth in inner), default=0)
            if size > MAX_BYTES:
                raise ConfigError(
                    f"{source}, line {node.start_mark.line + 1}: past the alias limit. With its "
                    f"aliases expanded, the size is over {MAX_BYTES // 1024} KiB"
                )
        return extents[node]

    check_limits(source, *measure(root, ()))
    if sum(len(_inner(node)) for node in extents) + 1 - len(extents) > MAX_ALIASES:
        raise ConfigError(f"{source}: past the alias limit of {MAX_ALIASES:,} aliases")
    return list(extents)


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
    """Refuses `1,024` in a list, and invisible characters unless they are part of prose."""
    scalar, places = text[start:end], list(_invisible(text, start, end))
    if (rest := _AFTER_COMMA.match(text, end)) and re.fullmatch(r"-?(0|[1-9]\d{0,2})", scalar):
        raise ConfigError(
            f"{source}: YAML reads {scalar}{rest[0]} as two numbers. Write one number with a "
            "decimal point and no commas, or put a space between two."
        )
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


def _likely_cause(text: str, line: int) -> str:
    """What pasting or an editor has put on this line or, as the parser may lag, the one before."""
    lines = text.splitlines(keepends=True)
    start, end = (len("".join(lines[: max(0, line + offset)])) for offset in (-1, 1))
    for place in _invisible(text, start, end):
        return f". Note that {_name_invisible(text, place)}."
    if "```" in text[start:end]:
        return ". Delete the lines of the Markdown code fence."
    return ". Type spaces in place of tabs." * ("\t" in text[start:end])


def parse_yaml(text: bytes | str, source: str, stored: bool = False, blanks: bool = True) -> Any:
    """The text's value. One that a run has `stored` may hold any character without quotes.

    Without `blanks`, keys that have nothing after them, not even `null`, are left out.
    """
    check_limits(source, len(text))
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source}, line {line}: {error}. Save the file as UTF-8.") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            yaml = YAML(typ="safe", pure=True)
            if (root := yaml.compose(text)) is None:
                return None
            for node in _checked_nodes(root, source):
                if isinstance(node, ScalarNode) and not (node.style or stored):
                    _check_unquoted(text, node.start_mark.index, node.end_mark.index, source)
                elif isinstance(node, MappingNode) and not blanks:
                    node.value = [one for one in node.value if one[1].value != "" or one[1].style]
            return yaml.constructor.construct_document(root)
    except ConfigError:
        raise
    except RecursionError:
        check_limits(source, 0, MAX_DEPTH + 1)
    except MarkedYAMLError as error:
        mark = error.problem_mark
        kind = "repeated key" if isinstance(error, DuplicateKeyError) else "not valid YAML"
        message = f"{source}{f', line {mark.line + 1}' if mark else ''}: {kind}: {error.problem}"
        if mark and kind != "repeated key":
            message += _likely_cause(text, mark.line)
        raise ConfigError(message) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise ConfigError(f"{source}: not valid YAML: {error}") from None


class _Representer(SafeRepresenter):
    """Quotes text with invisible characters, which `parse_yaml` would refuse."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        hidden = not value.isascii() and list(_invisible(value, 0, len(value)))
        return super().represent_scalar(tag, value, '"' if hidden else style, anchor)


def dump_yaml(value: Any, one_line: bool = False) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.sort_base_mapping_type_on_output = False  # pyright: ignore[reportAttributeAccessIssue]
    yaml.default_flow_style, yaml.width = (True, MAX_BYTES) if one_line else (None, None)
    try:
        yaml.dump(value, text)
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"config: only plain values can be configured: {error}") from None
    return text.getvalue()


def flow_yaml(value: Any) -> str:
    """On one line, as an override or a comment needs it."""
    return dump_yaml({"_": value}, one_line=True).strip().removeprefix("{_: ").removesuffix("}")
