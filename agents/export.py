"""A policy as an ONNX graph that takes one step for a batch of players."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import RunError
from ..core.experience import ACTION, PREVIOUS_ACTION, REWARD, STATE
from ..core.spec import MASK, EnvSpec, Leaf
from .runner import PolicyRunner, decide

_EXAMPLES = 2  # the exporter would take a batch of one for a constant


def observation_inputs(spec: EnvSpec) -> dict[str, Leaf]:
    """The leaves by their input's name. Keys with dots can spell one name twice."""
    inputs: dict[str, Leaf] = {}
    for leaf in spec.leaves:
        name = ".".join(map(str, ["observation", *leaf.path]))
        while name in inputs:
            name += "_"
        inputs[name] = leaf
    return inputs


class _OneStep(nn.Module):
    """A runner's forward pass and decision, on flat inputs with the environment's own actions."""

    def __init__(self, runner: PolicyRunner, names: list[str]) -> None:
        super().__init__()
        self.algorithm, self._agent, self._names = runner.algorithm, runner.agent, names

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(dict(zip(self._names, values, strict=True))).values())

    def named_outputs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        spec, state = self._agent.env, given.get(STATE)
        rows = {leaf.name: given[name] for name, leaf in observation_inputs(spec).items()}
        if MASK in given:
            rows[MASK] = given[MASK]
        if state is not None:
            limit, reward = self._agent.config.agent.reward_clip, given[REWARD]
            rows[PREVIOUS_ACTION] = given[PREVIOUS_ACTION] - spec.action_start
            rows[REWARD] = reward if limit is None else reward.clamp(-limit, limit)
        rows = {name: column[None, :, None] for name, column in rows.items()}
        outputs, after = self.algorithm.network(rows, None if state is None else state[:, None])
        results = decide(self.algorithm, outputs, rows)
        results[ACTION] = results[ACTION] + spec.action_start
        results |= {} if state is None else {"next_state": after}
        return {name: column[:, 0] for name, column in results.items()}


def export_onnx(runner: PolicyRunner, path: Path) -> dict[str, Any]:
    """Writes the graph, and returns the forms of its inputs and the names of its outputs."""
    spec = runner.agent.env
    leaves = observation_inputs(spec)
    inputs = {name: torch.from_numpy(one.example(_EXAMPLES)) for name, one in leaves.items()}
    if spec.mask_source:
        inputs[MASK] = torch.ones(_EXAMPLES, spec.actions, dtype=torch.bool)
    if runner.state_shape:
        inputs[PREVIOUS_ACTION] = torch.full((_EXAMPLES,), spec.action_start)
        inputs[REWARD] = torch.zeros(_EXAMPLES)
        inputs[STATE] = torch.zeros(_EXAMPLES, *runner.state_shape)
    module = _OneStep(runner, list(inputs)).eval()
    with torch.no_grad():
        outputs = list(module.named_outputs(inputs))
    batch = torch.export.Dim("batch")
    # It warns about packages that are of no use here.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:  # as a user's own code may cause
        raise RunError(f"torch cannot export this network: {error.__cause__ or error}") from None
    assert program is not None
    facts = {"env": runner.agent.config.env.id, "action_start": spec.action_start}
    program.model.metadata_props["qtroupe"] = json.dumps(facts)
    program.save(path, external_data=False)
    shapes = {
        name: f"{str(one.dtype).removeprefix('torch.')}{['batch', *one.shape[1:]]}".replace("'", "")
        for name, one in inputs.items()
    }
    return {"inputs": shapes, "outputs": outputs}
