"""The one comparison of spaces: for evaluation, resume, warm starts and demonstrations."""

import dataclasses
import itertools
from typing import Any, Literal

import numpy as np

from .action_space import ActionLeaf
from .leaves import ItemSet, Leaf
from .sets import as_tables, resized, rooms
from .spec import EnvSpec

Use = Literal["learning", "playing", "resuming"]


def misfit(found: EnvSpec, agent: EnvSpec, use: Use = "playing") -> str:
    """The first difference between `found` and an agent's spaces that matters, or "" if none does.

    Each use asks for more than the one before it:

    - learning from another's weights or episodes: the same observations and actions. Numbers may
      have another dtype, since they are converted, but an image's dtype sets its scale.
    - playing: also the same dtypes, players and team settings.
    - resuming: also the same place for masks, as many frames in a step, and room for as many items.
    """
    if use != "resuming":
        found = as_tables(found, agent)
    if found.sets != agent.sets:
        return f"its sets (env.sets) are {_sets(found)}, where the agent has {_sets(agent)}"
    if use != "resuming":
        agent = resized(agent, rooms(found))
    converts = use == "learning"
    for what, ours, theirs in (
        ("it shows", found.leaves, agent.leaves),
        ("it takes", found.action_space.leaves, agent.action_space.leaves),
    ):
        for here, there in itertools.zip_longest(ours, theirs):
            if _meaning(here, converts) != _meaning(there, converts):
                return f"{what} {_describe(here)}, where the agent has {_describe(there)}"
    if converts:
        return ""
    if found.seats != agent.seats:
        return f"it has {found.seats} players, and the agent expects {agent.seats}"
    if found.team != agent.team:
        return "its rules or team settings are not the agent's"
    if use == "playing":
        return ""
    if (here := _mask(found)) != (there := _mask(agent)):
        return f"it gives {here}, where the agent has {there}"
    if found.frames_per_step != agent.frames_per_step:
        return f"a step has {found.frames_per_step} frames, and had {agent.frames_per_step}"
    return ""


def _meaning(leaf: Leaf | ActionLeaf | None, converts: bool) -> Any:
    if not (leaf and converts):
        return leaf
    if isinstance(leaf, Leaf):
        pixels = leaf.height_axis is not None and leaf.dtype == "uint8"
        return dataclasses.replace(leaf, dtype="uint8" if pixels else "")
    bounds = np.array([leaf.low, leaf.high], np.float32).tolist()
    return leaf.path, leaf.shape, leaf.starts, leaf.sizes, bounds


def _describe(leaf: Leaf | ActionLeaf | None) -> str:
    if leaf is None:
        return "nothing more"
    shape = leaf.seen_shape if isinstance(leaf, Leaf) else leaf.shape
    text = f"{leaf.name} as {leaf.dtype}{list(shape)}"
    if leaf.sizes:
        text += f" with {_values(leaf.sizes)} categories from {_values(leaf.starts)}"
    if isinstance(leaf, ActionLeaf):
        text += f" from {_values(leaf.low)} to {_values(leaf.high)}" if leaf.low else ""
        text += f" in a {leaf.kind}"
    return text


def _sets(spec: EnvSpec) -> str:
    def describe(items: ItemSet) -> str:
        absent = f"padded with {items.padding:g}" if items.flags is None else "with flags"
        return f"{items.name} ({absent}{', picked from' * items.pick})"

    return " and ".join(map(describe, spec.sets)) or "none"


def _values(values: tuple[float, ...]) -> str:
    return f"{values[0]:.9g}" if len(set(values)) == 1 else f"{list(values)!s:.200}"


def _mask(spec: EnvSpec) -> str:
    return f"the mask {spec.mask_name}" if spec.mask_source else "no mask"
