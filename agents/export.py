"""A policy as an ONNX graph that takes one step for a batch of players."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import RunError
from ..core.experience import PREVIOUS_ACTION, REWARD, STATE
from ..core.spec import MASK, Leaf
from . import td
from .custom import example_of
from .networks.network import QNetwork

_EXAMPLES = 2  # the exporter would take a batch of one for a constant


def input_name(leaf: Leaf) -> str:
    return ".".join(map(str, ["observation", *leaf.path]))


class _OneStep(nn.Module):
    def __init__(self, network: QNetwork, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        blueprint, given = self.network.blueprint, dict(zip(self._names, values, strict=True))
        spec, after = blueprint.spec, []
        rows = {leaf.name: given[input_name(leaf)][None, :, None] for leaf in spec.leaves}
        if blueprint.lstm:
            limit, reward = blueprint.reward_clip, given[REWARD]
            rows[PREVIOUS_ACTION] = (given[PREVIOUS_ACTION] - spec.action_start)[None, :, None]
            rows[REWARD] = (reward if limit is None else reward.clamp(-limit, limit))[None, :, None]
            q, state = self.network.unroll(rows, given[STATE][:, None])
            after = [state[:, 0]]
        else:
            q = self.network(rows)
        q = q[0, :, 0]
        action = td.greedy(q, given.get(MASK)) + spec.action_start
        return action, td.unrescale(q) if blueprint.value_rescaling else q, *after


def export_onnx(network: QNetwork, path: Path) -> dict[str, Any]:
    """Returns its inputs and outputs."""
    blueprint = network.blueprint
    spec = blueprint.spec
    inputs = {input_name(leaf): example_of(leaf, _EXAMPLES) for leaf in spec.leaves}
    outputs = ["action", "q_values"]
    if spec.mask_source:
        inputs[MASK] = torch.ones(_EXAMPLES, spec.actions, dtype=torch.bool)
    if blueprint.lstm:
        inputs[PREVIOUS_ACTION] = torch.zeros(_EXAMPLES, dtype=torch.int64)
        inputs[REWARD] = torch.zeros(_EXAMPLES)
        inputs[STATE] = torch.zeros(_EXAMPLES, *blueprint.state_shape[1:])
        outputs.append("next_state")
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(
        logging.ERROR
    )  # about packages that are of no use here
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _OneStep(network, list(inputs)).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:  # as a user's own encoder may cause
        raise RunError(f"torch cannot export this network: {error.__cause__ or error}") from None
    assert program is not None
    facts = {"env": blueprint.env_id, "action_start": spec.action_start}
    program.model.metadata_props["qtroupe"] = json.dumps(facts)
    program.save(path, external_data=False)
    shapes = {
        name: f"{str(one.dtype).removeprefix('torch.')}{['batch', *one.shape[1:]]}".replace("'", "")
        for name, one in inputs.items()
    }
    return {"inputs": shapes, "outputs": outputs}
