"""A policy as an ONNX graph that takes one step for a batch of players."""

import json
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...core.action_space import ActionLeaf
from ...core.errors import ConfigError, RunError
from ...core.experience import ACTION, PREVIOUS_ACTION, PROBABILITIES, REWARD, STATE
from ...core.leaves import MASK, Leaf
from ...core.seats import SeatActions, own_leaves
from ...core.sets import resized
from ...core.spec import EnvSpec
from ...core.teams import SEAT
from ...core.trees import column_name, flatten, unflatten
from ..actions import draw_action
from .export_sets import Picks, open_sets
from .runner import PolicyRunner, decide
from .sizes import shape_with_room, split_room, state_with_room

AnyLeaf = TypeVar("AnyLeaf", Leaf, ActionLeaf)
_LEAST_DRAW = 1e-20  # whose logarithm is finite
_EXAMPLES = 2  # the exporter would take a batch of one for a constant
_EXAMPLE_ROWS = 3  # of a set, for the same reason


def named_leaves(root: str, leaves: Sequence[AnyLeaf]) -> dict[str, AnyLeaf]:
    """The leaves by their name in the graph. Keys with dots can spell one name twice."""
    named: dict[str, AnyLeaf] = {}
    for leaf in leaves:
        counts = isinstance(leaf, Leaf) and leaf.sequence and leaf.sequence.counts
        name = ".".join(map(str, [root, *((*leaf.path[:-1], "present") if counts else leaf.path)]))
        while name in named:
            name += "_"
        named[name] = leaf
    return named


def _to_env(leaf: ActionLeaf, values: Tensor) -> Tensor:
    """`ActionLeaf.to_env`, for the graph."""
    dtype = getattr(torch, leaf.dtype)
    if leaf.sizes:
        return (values + torch.tensor(leaf.start)).to(dtype)
    middle, radius, low, high = map(torch.tensor, (*leaf.middle_and_radius, *leaf.bounds))
    values = (middle + radius * values.double()).maximum(low).minimum(high)
    return (values if dtype.is_floating_point else values.round()).to(dtype)


def _from_env(leaf: ActionLeaf, values: Tensor) -> Tensor:
    if leaf.sizes:
        return values - torch.tensor(leaf.start)
    middle, radius = leaf.middle_and_radius
    scaled = (values.double() - torch.tensor(middle)) / torch.tensor(np.where(radius, radius, 1))
    return scaled.float().clamp(-1, 1)


def _require_one_scale(spec: EnvSpec) -> None:
    """Refuses a team unless each seat's actions are the first dimensions of the graph's."""
    for tree in spec.team.seat_trees if spec.team else ():
        for own, common in zip(tree, spec.action_tree, strict=True):
            pairs = (own.starts, common.starts), (own.low, common.low), (own.high, common.high)
            if any(ours != theirs[: len(ours)] for ours, theirs in pairs):
                raise ConfigError(
                    f"export: the players' {own.name} differs in its bounds or starts, and a graph "
                    "has one of each. Use load_policy, or give them one space in a wrapper."
                )


def _for_own_seats(spec: EnvSpec, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """The rows with what belongs to other roles as it was in training, whatever was given."""
    seats, rows = rows[SEAT.name].long(), rows.copy()
    for leaf in spec.game_leaves:
        fills = torch.tensor([leaf in own_leaves(spec, seat) for seat in range(spec.seats)])[seats]
        blank = torch.from_numpy(leaf.example(1))
        rows[leaf.name] = rows[leaf.name].where(fills[(..., *[None] * len(leaf.seen_shape))], blank)
    each = [SeatActions(spec, seat) for seat in range(spec.seats)]
    free = torch.tensor(np.array([one.widen(None) for one in each]))
    own = torch.tensor(np.array([np.isin(range(spec.actions), one.places) for one in each]))
    rows[MASK] = free[seats] & (rows[MASK] | ~own[seats])
    return rows


def _describe_seats(spec: EnvSpec) -> list[dict[str, Any]]:
    """For each seat, the graph's inputs, outputs and mask's flags that are its own."""
    assert spec.team
    observed = named_leaves("observation", spec.leaves).items()
    chosen = named_leaves(ACTION, spec.action_space.leaves).items()
    return [
        {
            "observation": [name for name, leaf in observed if leaf in own_leaves(spec, seat)],
            ACTION: [name for name, leaf in chosen if own.action_key in ((), leaf.path[:1])],
            MASK: SeatActions(spec, seat).places.tolist(),
        }
        for seat, own in enumerate(spec.team.own_spaces)
    ]


def _has_unlike_roles(spec: EnvSpec) -> bool:
    return bool(spec.team and spec.team.own_spaces and spec.has(SEAT))


class _OneStep(nn.Module):
    """A runner's forward pass and decision, on flat inputs with the environment's own actions."""

    def __init__(self, runner: PolicyRunner, names: list[str]) -> None:
        super().__init__()
        self.algorithm, self._agent, self._names = runner.algorithm, runner.agent, names

    def forward(self, *values: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self._names, values, strict=True))
        spec, state = self._agent.env, given.get(STATE)
        observed, actions = named_leaves("observation", spec.leaves), spec.action_space.leaves
        rows = {leaf.name: given[name] for name, leaf in observed.items()}
        if MASK in given:
            rows[MASK] = given[MASK]
        if _has_unlike_roles(spec):
            rows = _for_own_seats(spec, rows)
        picks = Picks(spec, rows) if spec.picked else None
        rows = open_sets(spec, rows) | ({MASK: picks.mask} if picks else {})
        if state is not None:
            limit, reward = self._agent.input_reward_clip, given[REWARD]
            for name, leaf in named_leaves(PREVIOUS_ACTION, actions).items():
                rows[column_name(PREVIOUS_ACTION, leaf.path)] = _from_env(leaf, given[name])
            if spec.picked:
                state, rows[PREVIOUS_ACTION] = split_room(spec, state, rows[PREVIOUS_ACTION])
            rows[REWARD] = reward if limit is None else reward.clamp(-limit, limit)
        rows = {name: column[None, :, None] for name, column in rows.items()}
        outputs, after = self.algorithm.network(rows, None if state is None else state[:, None])
        decision = decide(self.algorithm, outputs, rows)
        if self.algorithm.stochastic:
            odds, mode = decision[PROBABILITIES], unflatten(ACTION, decision)
            noise = -torch.rand_like(odds).clamp(min=_LEAST_DRAW).log()
            decision |= flatten(ACTION, draw_action(spec.action_space, mode, odds, noise))
        if picks:
            decision = picks.for_env(decision)
            if after is not None:
                after = state_with_room(after[:, 0], picks.no_choice[:, 0], picks.room)[:, None]
        results = {
            name: _to_env(leaf, decision.pop(column_name(ACTION, leaf.path)))
            for name, leaf in named_leaves(ACTION, actions).items()
        }
        results |= decision
        results |= {} if after is None else {"next_state": after}
        return {name: column[:, 0] for name, column in results.items()}


def _item_axes(spec: EnvSpec) -> dict[str, str]:
    """The name of the second axis of each input that has an entry for each row of some set."""
    axes, by_path = {}, {}
    for items in spec.sets:
        axis = re.sub(r"\W", "_", items.name, flags=re.ASCII) + "_rows"
        while axis in by_path.values():
            axis += "_"
        by_path |= dict.fromkeys((*items.paths, items.flags), axis)
        if items.pick and spec.mask_source:
            axes[MASK] = f"{axis} + {spec.further_actions}" if spec.further_actions else axis
            if spec.mask_source == "observation":  # a game's has no flag for the pass
                own = spec.leaf_at(spec.mask_key).shape[0] - spec.leaves_of(items)[0].shape[0]
                by_path[spec.mask_key] = f"{axis} + {own}" if own else axis
    leaves = named_leaves("observation", spec.leaves).items()
    return axes | {name: by_path[leaf.path] for name, leaf in leaves if leaf.path in by_path}


def export_onnx(runner: PolicyRunner, path: Path) -> dict[str, Any]:
    """Writes the graph, and returns the forms of its inputs and the names of its outputs."""
    sets = enumerate(runner.agent.env.sets, _EXAMPLE_ROWS)
    spec = resized(runner.agent.env, {items.name: rows for rows, items in sets})
    _require_one_scale(spec)
    leaves = named_leaves("observation", spec.leaves)
    inputs = {name: torch.from_numpy(one.example(_EXAMPLES)) for name, one in leaves.items()}
    if spec.mask_source:
        inputs[MASK] = torch.ones(_EXAMPLES, spec.actions, dtype=torch.bool)
    if runner.state_shape:
        for name, leaf in named_leaves(PREVIOUS_ACTION, spec.action_space.leaves).items():
            inputs[name] = torch.from_numpy(leaf.none((_EXAMPLES,)))
        inputs[REWARD] = torch.zeros(_EXAMPLES)
        inputs[STATE] = torch.zeros(_EXAMPLES, *shape_with_room(spec, runner.state_shape))
    module = _OneStep(runner, list(inputs)).eval()
    with torch.no_grad():
        outputs = list(module(*inputs.values()))
    batch, axes = torch.export.Dim("batch"), _item_axes(spec)
    dynamic = [{0: batch} | ({1: axes[name]} if name in axes else {}) for name in inputs]
    # It warns about packages that are of no use here.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(tuple(dynamic),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:  # as a user's own code may cause
        raise RunError(f"torch cannot export this network: {error.__cause__ or error}") from None
    assert program is not None
    facts: dict[str, Any] = {"env": runner.agent.config.env.id, "action_start": spec.action_start}
    if _has_unlike_roles(spec):
        facts["seats"] = _describe_seats(spec)
    program.model.metadata_props["qtroupe"] = json.dumps(facts)
    program.save(path, external_data=False)
    shapes = {}
    for name, one in inputs.items():
        sides = ["batch", axes[name], *one.shape[2:]] if name in axes else ["batch", *one.shape[1:]]
        shapes[name] = f"{str(one.dtype).removeprefix('torch.')}[{', '.join(map(str, sides))}]"
    return {"inputs": shapes, "outputs": outputs}
