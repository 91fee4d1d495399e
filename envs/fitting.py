"""Whether an agent can play another environment than the one that it was trained on."""

import itertools

from ..core.spec import EnvSpec, Leaf
from .action_spaces import gymnasium_space


def misfit(found: EnvSpec, trained: EnvSpec) -> str:
    """The first difference that matters to the agent, or nothing. Masks may come from elsewhere."""
    for here, there in itertools.zip_longest(found.leaves, trained.leaves):
        if here != there:
            return f"it shows {_describe(here)}, where the agent expects {_describe(there)}"
    if found.action_space != trained.action_space:
        here, there = (gymnasium_space(one.action_space) for one in (found, trained))
        return f"its actions are {here}, and the agent's are {there}"
    if found.players != trained.players:
        return f"it has {found.players} players, and the agent expects {trained.players}"
    if found.team != trained.team:
        return "its rules or team settings are not the agent's"
    return ""


def _describe(leaf: Leaf | None) -> str:
    if leaf is None:
        return "nothing more"
    categories = f" with {list(leaf.sizes)!s:.80} categories from {list(leaf.starts)!s:.80}"
    return f"{leaf.name} as {leaf.dtype}{list(leaf.seen_shape)}{categories * bool(leaf.sizes)}"
