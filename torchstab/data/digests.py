"""Telling whether two examples are the same, and whether that could be chance."""

from __future__ import annotations

import hashlib
import io
import math
import pickle
from collections import Counter
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, bfloat16
from torch.utils._pytree import tree_leaves

_MAX_FEATURES = 4096


def digest(example: Any) -> bytes:
    """Equal for examples with equal contents."""
    contents = io.BytesIO()
    _ContentPickler(contents).dump(example)
    return hashlib.sha1(contents.getbuffer(), usedforsecurity=False).digest()


def repeats_by_chance(digests: Sequence[bytes], examples: Sequence[Any]) -> bool:
    """Whether independent features would give a tenth or more of the repeats that were found.

    In a table of a few categories, equal rows are separate draws. Holding them out together would
    hide whole categories, or one label of each, from the shadow.

    Args:
        digests: Of all the examples.
        examples: A sample of them.
    """
    rows = [_features(example) for example in examples]
    if len({len(row) for row in rows}) > 1 or not 0 < len(rows[0]) <= _MAX_FEATURES:
        return False
    by_chance = math.prod(_share_of_equal_pairs(column) for column in zip(*rows, strict=True))
    return by_chance >= 0.1 * _share_of_equal_pairs(digests)


def _share_of_equal_pairs(values: Sequence[Any]) -> float:
    pairs = sum(count * (count - 1) for count in Counter(values).values())
    return pairs / (len(values) * (len(values) - 1))


def _features(example: Any) -> list[Any]:
    features: list[Any] = []
    for leaf in tree_leaves(example):
        if isinstance(leaf, Tensor | np.ndarray | np.generic):
            leaf = leaf.to_dense() if isinstance(leaf, Tensor) else leaf
            features += leaf.reshape(-1)[: _MAX_FEATURES + 1].tolist()
        elif isinstance(leaf, int | float):
            features.append(leaf)
        else:  # Text or a picture, which does not repeat by chance.
            return []
    return features


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A pickled tensor holds its whole storage and that storage's address.
        if isinstance(value, Tensor):
            dense = value.detach().to_dense().cpu()
            return (dense.float() if dense.dtype is bfloat16 else dense).numpy().tobytes()
        return value.__qualname__ if isinstance(value, type | FunctionType) else None
