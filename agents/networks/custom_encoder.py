"""`agent.network.encoder`: the user's module, in place of the built-in encoders."""

import torch
from torch import Tensor, nn

from ...configs.import_paths import ImportPath
from ...core.spec import EnvSpec
from ...core.trees import Tree, nest
from ..shapes import blaming, check_shape

_KEY = "agent.network.encoder"


class CustomEncoder(nn.Module):
    """Gives the user's module the observation's tree, as `[n, ...]` tensors in their own dtypes."""

    def __init__(self, path: ImportPath, spec: EnvSpec) -> None:
        super().__init__()
        self._paths = [leaf.path for leaf in spec.leaves]
        example = [torch.from_numpy(leaf.example(2)) for leaf in spec.leaves]
        with blaming(_KEY, path), torch.no_grad():
            self.module = path.bind(_KEY)(self._tree(example))
            # This also gives lazy layers their sizes.
            features = self.module.eval()(self._tree(example))
            self.module.train()
        self.features = features.shape[-1] if isinstance(features, Tensor) and features.dim() else 0
        check_shape(f"{_KEY}: {path.id}, for 2 observations,", features, (2, self.features))

    def forward(self, leaves: list[Tensor]) -> Tensor:
        return self.module(self._tree(leaves))

    def _tree(self, leaves: list[Tensor]) -> Tree:
        return nest(dict(zip(self._paths, leaves, strict=True)))
