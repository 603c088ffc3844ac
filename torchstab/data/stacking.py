"""What `default_collate` would give, taken as rows of tensors that are stacked already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset


def tensors_of(dataset: Any, keys: Sequence[Any]) -> list[Tensor] | None:
    """The examples at `keys`, stacked field by field, if `dataset` is no more than its tensors."""
    if type(dataset) is Subset and tensors_of(dataset.dataset, [0]):
        return tensors_of(dataset.dataset, [int(dataset.indices[key]) for key in keys])
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return None
    rows = np.asarray(keys)
    if rows.dtype.kind != "i" or rows.ndim != 1 or rows.min() < 0:
        return None
    index = torch.from_numpy(rows)
    return [own.index_select(0, index) if own.is_cpu else own[index] for own in dataset.tensors]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_contiguous() and not tensor.requires_grad
