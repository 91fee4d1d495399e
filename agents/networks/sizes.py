"""How large a blueprint's network is, worked out without torch."""

import math
from typing import NamedTuple

from ...core.hanabi import NO_CARD
from .spec import EMBEDDING_SIZE, Blueprint, convolved_side, focus_features

_LSTM_VALUES = 16  # for each unit and row: gates, cell and output, with their gradients


class NetworkSize(NamedTuple):
    parameters: int
    activations: int  # values that the backward pass keeps of one row


def network_size(blueprint: Blueprint) -> NetworkSize:
    spec = blueprint.spec
    parameters = activations = width = 0
    for leaf, plan in zip(spec.leaves, blueprint.encoders, strict=True):
        features = math.prod(leaf.seen_shape)
        if plan.kind == "one_hot":
            features = sum(leaf.sizes)
        elif plan.kind == "embedding":
            features = EMBEDDING_SIZE * len(leaf.sizes)
            parameters += EMBEDDING_SIZE * sum(leaf.sizes)
        elif plan.kind == "beliefs" and spec.team and spec.team.hanabi:
            features += spec.team.hanabi.belief_size
        elif plan.kind == "focus":
            features = focus_features(leaf, plan)
        elif plan.kind == "image":
            sides = leaf.shape[plan.height_axis : plan.height_axis + 2]
            channels = features // math.prod(sides)
            for layer in plan.convolutions:
                out, kernel, _ = layer
                activations += features
                parameters += out * (channels * kernel**2 + 1)
                sides, channels = [convolved_side(side, (layer,)) for side in sides], out
                features = out * math.prod(sides)
        activations += 2 * features
        width += features
    for hidden in blueprint.hidden:
        parameters += hidden * (width + 1 + 2 * blueprint.layer_norm)
        activations += 2 * hidden
        width = hidden
    if lstm := blueprint.lstm:
        width += spec.actions + 1
        for _ in range(blueprint.lstm_layers):
            parameters += 4 * lstm * (width + lstm + 2)
            activations += _LSTM_VALUES * lstm
            width = lstm
    guesses = NO_CARD * spec.team.guessed_cards if spec.team else 0
    parameters += (width + 1) * (1 + spec.actions + guesses)
    return NetworkSize(parameters, spec.players * (activations + 3 * spec.actions))
