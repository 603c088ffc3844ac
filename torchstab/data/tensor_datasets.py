"""A shortcut for a TensorDataset: its batches are rows of its tensors, and need no collating."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from torchstab.data.batches import is_plain_tensor


def tensors_of(dataset: Any, keys: Sequence[Any]) -> list[Tensor] | None:
    """The examples at `keys`, stacked field by field, if `dataset` is no more than its tensors."""
    if type(dataset) is Subset and tensors_of(dataset.dataset, [0]):
        return tensors_of(dataset.dataset, [int(dataset.indices[key]) for key in keys])
    if type(dataset) is not TensorDataset:
        return None
    if not all(is_plain_tensor(own) and own.is_contiguous() for own in dataset.tensors):
        return None
    rows = np.asarray(keys)
    if rows.dtype.kind != "i" or rows.ndim != 1 or rows.min() < 0:
        return None
    index = torch.from_numpy(rows)
    return [own.index_select(0, index) if own.is_cpu else own[index] for own in dataset.tensors]
