"""Eight small tables and four sequences. small_data.txt describes and credits each."""

from importlib.resources import files

import numpy as np
import torch
from torch import Tensor


def load_table(name: str) -> tuple[Tensor, Tensor]:
    """Return a table's inputs (float32) and targets (int64 classes, or float32 values)."""
    return _array(f"{name}_inputs").float(), _array(f"{name}_targets")


def load_sequence(name: str) -> Tensor:
    """Return a series (float32), or a text (int64: 0 is a space, 1 to 26 are the letters)."""
    return _array(name)


def _array(key: str) -> Tensor:
    with (files(__package__) / "small_data.npz").open("rb") as file, np.load(file) as arrays:
        values = torch.from_numpy(arrays[key])
    return values if values.is_floating_point() else values.long()
