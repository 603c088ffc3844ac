"""What `default_collate` would give, taken as rows of tensors that are stacked already."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate


@dataclass
class StackedExamples:
    """Examples that are flat tuples, lists or dicts of numbers and arrays, stacked part by part."""

    names: list[Any] | None
    tensors: list[Tensor]

    @classmethod
    def of(cls, examples: Sequence[Any]) -> StackedExamples | None:
        """The stack, or None if a batch of some of `examples` might be more than its rows."""
        if {type(example) for example in examples} not in ({tuple}, {list}, {dict}):
            return None
        names = list(examples[0]) if type(examples[0]) is dict else None
        if names is not None and any(list(example) != names for example in examples):
            return None
        tensors = []
        for column in zip(
            *(examples if names is None else map(dict.values, examples)), strict=True
        ):
            # A batch's dtype would depend on which examples it holds.
            if len({getattr(part, "dtype", None) or type(part) for part in column}) > 1:
                return None
            tensors.append(default_collate(list(column)))
        return cls(names, tensors) if all(map(_is_plain, tensors)) else None

    def batch(self, rows: Sequence[int]) -> Any:
        """The batch of the examples at `rows`."""
        tensors = _rows_of(self.tensors, np.array(rows))
        return tensors if self.names is None else dict(zip(self.names, tensors, strict=True))


def tensors_of(dataset: Any, keys: Sequence[Any]) -> list[Tensor] | None:
    """The examples at `keys`, stacked field by field, if `dataset` is no more than its tensors."""
    if type(dataset) is Subset and tensors_of(dataset.dataset, [0]):
        return tensors_of(dataset.dataset, [int(dataset.indices[key]) for key in keys])
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return None
    rows = np.asarray(keys)
    if rows.dtype.kind != "i" or rows.ndim != 1 or rows.min() < 0:
        return None
    return _rows_of(dataset.tensors, rows)


def _rows_of(tensors: Sequence[Tensor], rows: np.ndarray) -> list[Tensor]:
    index = torch.from_numpy(rows)
    return [own.index_select(0, index) if own.is_cpu else own[index] for own in tensors]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_contiguous() and not tensor.requires_grad
