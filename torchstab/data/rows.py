"""Streams that make their own batches: there an example is one row of a finished batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass
class Rows:
    """Takes batches apart, and puts rows together again.

    A batch is a tuple, list or dict of columns, each of which is a tensor, an array or a list.

    Args:
        pattern: A batch, whose containers the rebuilt ones get.
    """

    pattern: Any

    @staticmethod
    def of(batch: Any) -> list[Any]:
        """The examples in `batch`."""
        if isinstance(batch, Mapping):
            return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        return list(zip(*batch, strict=True))

    def __call__(self, rows: Sequence[Any]) -> Any:
        """The batch of `rows`."""
        if isinstance(self.pattern, Mapping):
            columns = self.pattern.items()
            return {name: _column([row[name] for row in rows], like) for name, like in columns}
        pairs = zip(zip(*rows, strict=True), self.pattern, strict=True)
        return type(self.pattern)(_column(values, like) for values, like in pairs)


def _column(values: Sequence[Any], like: Any) -> Any:
    if isinstance(like, Tensor):
        return torch.stack([torch.as_tensor(value, dtype=like.dtype) for value in values])
    return np.stack(values) if isinstance(like, np.ndarray) else type(like)(values)
