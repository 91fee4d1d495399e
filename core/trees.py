"""Trees of arrays (an array, or dicts and tuples of trees), and their flat form as columns."""

import functools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

Tree = Any
Path = tuple[str | int, ...]
_MAX_GAPS = 1024  # in a tuple. Numbers that lie further apart are the keys of a dict


def column_name(root: str, path: Path) -> str:
    """The name under which one array of a tree is stored, such as `extras["log_prob"]`."""
    return root + json.dumps(path) if path else root


def place_name(root: str, path: Path) -> str:
    """The name of a part of a tree in messages, as its author would write it."""
    return root + "".join(f"[{key!r}]" for key in path)


def part_at(tree: Tree, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, tree)


def flatten(root: str, tree: Tree, path: Path = ()) -> dict[str, Any]:
    """The tree's arrays by column name."""
    if not isinstance(tree, dict | tuple):
        return {column_name(root, path): tree}
    columns = {}
    for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if inner is not None or isinstance(tree, dict):  # a tuple may have gaps
            columns |= flatten(root, inner, (*path, key))
    return columns


def unflatten(root: str, columns: Mapping[str, Any]) -> Tree:
    """The tree of those columns that `flatten` named with this root. Without any, it is `{}`."""
    if root in columns:
        return columns[root]
    start = f"{root}["
    arrays = {_path(name[len(root) :]): columns[name] for name in columns if name.startswith(start)}
    return nest(arrays) if arrays else {}


@functools.lru_cache(maxsize=1024)
def _path(text: str) -> Path:
    return tuple(json.loads(text))


def nest(arrays: dict[Path, Any]) -> Tree:
    """The tree that has these arrays at these paths. A gap in a tuple is None."""
    if () in arrays:
        return arrays[()]
    keys = dict.fromkeys(path[0] for path in arrays)
    parts = {key: nest({p[1:]: one for p, one in arrays.items() if p[0] == key}) for key in keys}
    if any(isinstance(key, str) or not 0 <= key < len(keys) + _MAX_GAPS for key in keys):
        return parts
    return tuple(parts.get(index) for index in range(1 + max(map(int, keys))))


def map_tree(function: Callable[..., Any], *trees: Any) -> Any:
    """Calls `function` with the arrays that the trees have at each place."""
    if (first := trees[0]) is None:  # a gap
        return None
    if isinstance(first, dict):
        return {key: map_tree(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_tree(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def at_rows(tree: Tree, index: Any) -> Tree:
    """Each array of a tree, at one index."""
    return map_tree(lambda one: one[index], tree)


def subtree(arrays: Mapping[Path, Any], root: Path) -> Tree:
    """The tree of those arrays whose paths begin with `root`."""
    depth = len(root)
    return nest({path[depth:]: one for path, one in arrays.items() if path[:depth] == root})
