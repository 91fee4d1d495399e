"""What networks need in a game with sides: one for each role, and a board from one's own side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import ConfigError
from ...core.seats import board_of
from ...core.spec import EnvSpec
from ...core.teams import SEAT
from ..tensors import Tensors, indexable


class SideNetworks(nn.Module):
    """Gives each row the outputs of its seat's network. Their scales are the first network's.

    Every network runs on all rows, so that no shape depends on the seats, as graphs and ONNX need.
    """

    owners: Tensor  # [network, seat] flags
    cuda_graphs = True

    def __init__(self, networks: list[nn.Module], of_seat: tuple[int, ...]) -> None:
        super().__init__()
        self.each, self.of_seat = nn.ModuleList(networks), of_seat
        owners = torch.tensor(of_seat) == torch.arange(len(networks))[:, None]
        self.register_buffer("owners", owners, persistent=False)

    def forward(self, rows: Tensors, state: Tensor | None = None) -> tuple[Tensors, Tensor | None]:
        results = [network(rows, state) for network in self.each]
        seats = rows[SEAT.name]
        outputs = {
            name: self.of_own_network(seats, [one[name] for one, _ in results])
            for name in results[0][0]
        }
        after = [one for _, one in results]
        return outputs, None if state is None else self.of_own_network(seats[0], after)

    def advance(self, rows: Tensors, state: Tensor) -> Tensor:
        """As in `Network`. Without it, the first network's would answer for all."""
        after = self(rows, state)[1]
        assert after is not None
        return after

    def of_own_network(self, seats: Tensor, values: list[Tensor]) -> Tensor:
        """From each network's `[..., *rest]` values, those for the `[...]` seats."""
        chosen, seats = values[0], seats.long()
        for index, others in enumerate(values[1:], 1):
            own = self.owners[index][seats]
            chosen = others.where(own[(..., *[None] * (others.dim() - own.dim()))], chosen)
        return chosen

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in ("each", "source"):
                raise
        found = getattr(self.each[0], name)
        if isinstance(found, nn.Module) and any(True for _ in found.parameters()):
            raise ConfigError(
                f"algorithm: this game has a network for each role, so there is no one {name}. "
                "Reach it through qtroupe.agents.for_each_side."
            )
        return found


class Viewpoint(nn.Module):
    """Shows the second seat its pieces on the first seat's planes, so that both learn one game.

    Otherwise a position's value changes sign with the seat, which a network is slow to find out.
    """

    orders: Tensor  # of the planes for each seat, which broadcast against the board

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        board = board_of(spec)
        assert board and spec.sides and spec.sides.swapped_planes
        self._board = board
        self._axis, order = spec.sides.swapped_planes
        shape = [1] * len(self._board.seen_shape)
        shape[self._axis] = len(order)
        orders = torch.tensor([sorted(order), order]).view(2, *shape)
        self.register_buffer("orders", orders, persistent=False)

    @staticmethod
    def suits(spec: EnvSpec) -> bool:
        return bool(spec.sides and spec.sides.swapped_planes) and spec.has(SEAT)

    def forward(self, rows: Tensors) -> Tensors:
        board = rows[self._board.name]
        planes = self.orders[rows[SEAT.name].long()].expand_as(board)
        # ONNX Runtime has `where` for only some dtypes.
        seen = board.to(indexable(board.dtype)).gather(self._axis, planes)
        return rows | {self._board.name: seen.to(board.dtype)}


def network_for_sides(make: Callable[[], nn.Module], spec: EnvSpec) -> nn.Module:
    """What `make` gives, or one of those for each role if the game has several."""
    first, of_seat = make(), spec.sides.networks if spec.sides else (0,)
    if not (max(of_seat) and isinstance(first, nn.Module)):
        return first
    return SideNetworks([first, *(make() for _ in range(max(of_seat)))], of_seat)


def for_each_side(network: nn.Module, rows: Tensors, function: Callable[[Any], Tensor]) -> Tensor:
    """`function(network)`, where each of the `[time, batch, player]` rows gets its own side's."""
    if not isinstance(network, SideNetworks):
        return function(network)
    return network.of_own_network(rows[SEAT.name], [function(one) for one in network.each])


def seats_of_networks(module: nn.Module) -> dict[nn.Module, list[int]]:
    """For each part of a side's network in the module, the seats that it plays."""
    return {
        part: [seat for seat, owner in enumerate(sides.of_seat) if owner == index]
        for sides in module.modules()
        if isinstance(sides, SideNetworks)
        for index, network in enumerate(sides.each)
        for part in network.modules()
    }
