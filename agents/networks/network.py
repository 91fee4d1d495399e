"""The Q-network: an encoder for each leaf, dense layers, an optional LSTM and a dueling head."""

import contextlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.experience import OWN_CARDS, PREVIOUS_ACTION, REWARD, Arrays
from ...core.hanabi import NO_CARD
from ...core.spec import Leaf, Team
from ..custom import CustomEncoder, make_agent, shaped
from .encoders import Categorical, Encoder, Flat, Focus, Image
from .hanabi import CardBeliefs
from .scales import Standardizer, ValueUnit
from .spec import Blueprint, EncoderPlan

Tensors = dict[str, Tensor]


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    # A frame from the wire may start at any address, and torch assumes alignment.
    if not (array.flags.aligned and array.flags.writeable):
        array = array.copy()
    return torch.from_numpy(array).to(device)


def to_tensors(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: to_tensor(array, device) for name, array in arrays.items()}


def build_encoder(leaf: Leaf, plan: EncoderPlan, team: Team | None = None) -> Encoder:
    if plan.kind == "beliefs":
        assert team and team.hanabi
        return CardBeliefs(team.hanabi)
    if plan.kind in ("one_hot", "embedding"):
        return Categorical(leaf, plan)
    return {"flat": Flat, "focus": Focus, "image": Image}[plan.kind](leaf, plan)


class QNetwork(nn.Module):
    """With `mixed`, the encoders and the dense layers alone compute in bfloat16."""

    def __init__(self, blueprint: Blueprint, mixed: bool = False) -> None:
        super().__init__()
        self.blueprint, self.mixed = blueprint, mixed
        spec = blueprint.spec
        self.agent, own = make_agent(blueprint.own_agent), blueprint.own_encoder
        self.own_encoder = CustomEncoder(own, spec) if own else None
        plans = [] if own else zip(spec.leaves, blueprint.encoders, strict=True)
        self._leaves = [(leaf, build_encoder(leaf, plan, spec.team)) for leaf, plan in plans]
        self.encoders = nn.ModuleList(encoder for _, encoder in self._leaves)
        width = sum(encoder.features for _, encoder in self._leaves)
        width = self.own_encoder.features if self.own_encoder else width
        self.torso = nn.Sequential()
        for hidden in blueprint.hidden:
            self.torso.append(nn.Linear(width, hidden))
            if blueprint.layer_norm:
                self.torso.append(nn.LayerNorm(hidden))
            self.torso.append(nn.ReLU(inplace=True))
            width = hidden
        if blueprint.lstm:
            self.core = nn.LSTM(width + spec.actions + 1, blueprint.lstm, blueprint.lstm_layers)
            width = blueprint.lstm
        self.rewards = Standardizer(1) if blueprint.normalize_rewards else None
        self.unit = ValueUnit() if blueprint.output_scale is None else None
        own_head = self.agent.head(width, spec.actions) if self.agent else None
        self._duels = own_head is None
        self.head = nn.Linear(width, 1 + spec.actions) if own_head is None else own_head
        # Random biases drown small observations, and random first Q-values drown small rewards.
        with torch.no_grad():
            for layer in self.torso:
                if isinstance(layer, nn.Linear):
                    layer.bias.zero_()
            if self._duels and isinstance(self.head, nn.Linear):
                self.head.bias.zero_()
                self.head.weight.mul_(0.1)
        cards = spec.team.guessed_cards if spec.team else 0
        self.guess = nn.Linear(width, cards * NO_CARD) if cards else None

    def forward(self, rows: Tensors) -> Tensor:
        """Without memory: `[..., player, *shape]` rows to `[..., player, action]` Q-values."""
        return self.duel(self.encode(rows))

    def unroll(self, rows: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        """With memory: Q-values for `[time, batch, player, *shape]` rows, and the state after them.

        state: `[batch, *blueprint.state_shape]`, from before the first row.
        """
        features, after = self.remember(rows, state)
        return self.duel(features), after

    def remember(self, rows: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        """Like `unroll`, but up to the features that the heads read."""
        actions = torch.arange(self.blueprint.spec.actions, device=state.device)
        previous = rows[PREVIOUS_ACTION][..., None] == actions  # all False at an episode's start
        reward = rows[REWARD][..., None]
        reward = self.rewards(reward) if self.rewards else reward
        inputs = torch.cat([self.encode(rows), previous.float(), reward], -1)
        hidden, cell = state.flatten(0, 1).movedim(1, 0).contiguous().chunk(2)
        outputs, after = self.core(inputs.flatten(1, 2), (hidden, cell))
        after = torch.cat(after).movedim(0, 1).reshape(state.shape)
        return outputs.unflatten(1, state.shape[:2]), after.contiguous()

    def guessing_loss(self, features: Tensor, rows: Tensors) -> Tensor | None:
        """The cross-entropy of each player's guess at its own cards, as a mean over those that it
        holds (Hu and Foerster 2019)."""
        if self.guess is None:
            return None
        labels = rows[OWN_CARDS].long()
        logits = self.guess(features).reshape(-1, NO_CARD)
        losses = functional.cross_entropy(
            logits, labels.flatten(), ignore_index=NO_CARD, reduction="none"
        )
        return losses.view_as(labels).sum(-1) / (labels != NO_CARD).sum(-1).clamp(min=1)

    def arrange(self, rows: Tensors) -> Tensors:
        """The same rows, laid out once for all the passes that will read them."""
        return rows | {
            leaf.name: encoder.arrange(rows[leaf.name]) for leaf, encoder in self._leaves
        }

    def find_backgrounds(self, rows: Tensors) -> None:
        """From `[batch, player, ...]` rows."""
        for leaf, encoder in self._leaves:
            if isinstance(encoder, Image) and encoder.background is not None:
                encoder.background.copy_(encoder.median(rows[leaf.name].flatten(0, 1)))

    def observe(self, rows: Tensors) -> None:
        """Adds `[time, batch, player, ...]` rows to the statistics of the inputs."""
        for leaf, encoder in self._leaves:
            for values in rows[leaf.name]:
                encoder.observe(values.flatten(0, 1))
        if self.rewards:
            self.rewards.observe(rows[REWARD])

    def statistics(self) -> list[Tensor]:
        """All that is set from batches, and not by gradients."""
        parts = [part for part in (self.encoders, self.rewards, self.unit) if part is not None]
        learned = set(self.parameters())
        stored = [one for part in parts for one in part.state_dict(keep_vars=True).values()]
        return [one for one in stored if one not in learned]

    def export_weights(self) -> Arrays:
        return {
            name: value.to("cpu", copy=True).numpy() for name, value in self.state_dict().items()
        }

    def import_weights(self, arrays: Arrays) -> None:
        self.load_state_dict(to_tensors(arrays, torch.device("cpu")))

    def encode(self, rows: Tensors) -> Tensor:
        leaves = self.blueprint.spec.leaves
        first = rows[leaves[0].name]
        leading = first.shape[: first.dim() - len(leaves[0].seen_shape)]
        values = [rows[leaf.name].reshape(-1, *leaf.seen_shape) for leaf in leaves]
        precision = contextlib.nullcontext()
        if self.mixed:  # with no cache of casts, which a CUDA graph could not replay
            precision = torch.autocast(first.device.type, torch.bfloat16, cache_enabled=False)
        with precision:
            if own := self.own_encoder:
                parts = [own(values)]
            else:
                parts = [
                    encoder(one) for (_, encoder), one in zip(self._leaves, values, strict=True)
                ]
            features = self.torso(torch.cat(parts, 1) if len(parts) > 1 else parts[0])
        return features.float().unflatten(0, leading)

    def duel(self, features: Tensor) -> Tensor:
        """Q = V + A − mean(A) (Wang et al. 2016), unless the agent has a head of its own."""
        q, actions = self.head(features), self.blueprint.spec.actions
        if self._duels:
            value, advantages = q.split([1, actions], -1)
            q = advantages + (value - advantages.mean(-1, keepdim=True))
        else:
            q = shaped("agent.custom: the head", q, (*features.shape[:-1], actions))
        if self.unit:
            return q * self.unit.size
        scale = self.blueprint.output_scale or 1
        return q if scale == 1 else q * scale
