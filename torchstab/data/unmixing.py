"""Turning off mixup and CutMix, by making each example its own partner."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_PERMUTATIONS = 16
_FLIPS = frozenset({torch.flip, Tensor.flip})
_ROLLS = frozenset({torch.roll, Tensor.roll})


class Unmixing(TorchFunctionMode):
    """Inside it, shuffling the rows of a batch leaves them in their order.

    Mixup blends a batch with a shuffled copy of itself, so here it gives back the batch. A shuffle
    is `torch.randperm`, indexing by a NumPy permutation, or `flip` or `roll` along the first axis.

    Attributes:
        has_seen_shuffle: Whether there has been one, of any length.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rows = self._permutations = 0
        self.has_seen_shuffle = False

    def begin_batch(self, rows: int) -> None:
        """Undo the shuffles of this many rows from now on, and leave all others alone."""
        self._rows, self._permutations = rows, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        value = func(*args, **kwargs)
        if func is torch.randperm:
            self.has_seen_shuffle = True
            self._permutations += len(value) == self._rows
            # Code that draws until no example is its own partner must come to an end.
            is_undone = len(value) == self._rows and self._permutations <= _MOST_PERMUTATIONS
            return value.sort().values if is_undone else value
        if _reorders_rows(func, args, kwargs):
            self.has_seen_shuffle = True
            return args[0].clone() if len(args[0]) == self._rows else value
        return value


def _reorders_rows(func: Any, args: Any, kwargs: Any) -> bool:
    if func is Tensor.__getitem__:
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        is_array = isinstance(index, np.ndarray) and index.dtype.kind == "i" and index.ndim == 1
        takes_whole_rows = is_array and args[0][args[1]].shape == args[0].shape
        return takes_whole_rows and np.array_equal(np.sort(index), np.arange(len(index)))
    if func in _FLIPS or func in _ROLLS:
        positional = args[2:] if func in _ROLLS else args[1:]
        axes = np.ravel(kwargs.get("dims", positional)).tolist()
        return axes == [0] or (not axes and args[0].ndim == 1)
    return False
