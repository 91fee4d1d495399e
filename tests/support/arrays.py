"""Runs a test on NumPy arrays and on tensors."""

import numpy as np
import pytest
import torch

both = pytest.mark.parametrize("array", [np.array, torch.tensor], ids=["numpy", "torch"])
