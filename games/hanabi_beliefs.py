"""Hanabi's encoder, which counts cards."""

import numpy as np
import torch
from torch import Tensor, nn

from .hanabi import Hanabi


class CardBeliefs(nn.Module):
    """An encoder that gives a player's own observation, and what follows from it by counting:

    - the chance of each card in each of one's own slots (the V0 belief of Foerster et al. 2019,
      which here also counts the partners' hands);
    - the chance that a card is playable, useless, or the last of its kind that is needed: for one's
      own, for the partners' as they are and as their hints leave them, and for the one just moved.
    """

    places: Tensor
    counting: Tensor
    offsets: Tensor

    def __init__(self, hanabi: Hanabi) -> None:
        super().__init__()
        parts, kinds = hanabi.parts, hanabi.perfect_score
        self._hand, self._grid = hanabi.hand_size, (hanabi.colours, hanabi.ranks)
        self._hinted = hanabi.players * hanabi.hand_size
        cards = [parts[name].reshape(-1) for name in ("possible_cards", "hands", "moved_card")]
        judged = sum(map(len, cards)) // kinds
        self.features = hanabi.size + hanabi.hand_size * kinds + 3 * judged

        # Four counts for each kind of card are linear in the bits.
        weights = np.zeros((4, hanabi.size, *self._grid), np.float32)
        offsets = np.zeros((4, *self._grid), np.float32)
        undiscarded, played, playable, held = weights
        offsets[0], offsets[2, :, 0] = hanabi.copies, 1
        ranks_of_discards = np.repeat(np.arange(hanabi.ranks), hanabi.copies)
        for colour, rank in np.ndindex(self._grid):
            undiscarded[parts["discards"][colour, ranks_of_discards == rank], colour, rank] = -1
            played[parts["fireworks"][colour, rank:], colour, rank] = 1
            if rank:
                playable[parts["fireworks"][colour, rank - 1], colour, rank] = 1
            else:
                playable[parts["fireworks"][colour], colour, rank] = -1
            held[parts["hands"][..., colour, rank], colour, rank] = 1
        buffers = {
            "places": np.concatenate(cards),
            "counting": weights.swapaxes(0, 1).reshape(-1, 4 * kinds),
            "offsets": offsets.reshape(-1),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        bits, hand, hinted = values.float(), self._hand, self._hinted
        counts = torch.addmm(self.offsets, bits, self.counting).float().unflatten(1, (4, -1))
        undiscarded, played, playable, held = counts.unbind(1)
        # A rank is out of reach once all copies of a lower one are discarded.
        reachable = (undiscarded == 0).unflatten(1, self._grid).cumsum(2).flatten(1) == 0
        needed, left = reachable * (1 - played), undiscarded - played
        traits = torch.stack([playable, 1 - needed, needed * (left == 1)], 1)

        cards = bits.index_select(1, self.places).unflatten(1, (-1, left.shape[1]))
        cards[:, :hand] *= (left - held)[:, None]
        cards[:, hand:hinted] *= left[:, None]
        cards /= cards.sum(2, keepdim=True).clamp_(min=1)
        chances = torch.bmm(cards, traits.mT).float()
        return torch.cat([bits, cards[:, :hand].flatten(1), chances.flatten(1)], 1)
