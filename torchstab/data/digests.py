"""Telling whether two examples are the same, and whether that could be chance."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import math
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor, bfloat16, strided

_MAX_FEATURES = 4096


def fields(example: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The parts of an example, each after its path. A list inside one, of tokens say, is a part."""
    parts: Any
    if isinstance(example, Tensor | np.ndarray | int | float | str):
        parts = None
    elif isinstance(example, tuple) or (isinstance(example, list) and not path):
        parts = enumerate(example)
    elif isinstance(example, Mapping):
        parts = example.items()
    elif dataclasses.is_dataclass(example) or isinstance(example, SimpleNamespace):
        parts = vars(example).items() if hasattr(example, "__dict__") else None
    else:  # A graph of PyTorch Geometric, or a row of pandas.
        parts = example.to_dict().items() if hasattr(type(example), "to_dict") else None
    if parts is None:
        yield path, example
    else:
        for name, part in parts:
            yield from fields(part, f"{path}/{name}")


def digest(value: Any) -> bytes:
    """Eight bytes that are equal for equal contents, in any process."""
    if isinstance(value, Tensor):
        return digest_bytes(as_array(value).tobytes())
    contents = io.BytesIO()
    _ContentPickler(contents).dump(value)
    return digest_bytes(contents.getbuffer())


def digest_bytes(contents: bytes | memoryview) -> bytes:
    """The digest of a tensor with these contents."""
    return hashlib.sha1(contents, usedforsecurity=False).digest()[:8]


def as_array(tensor: Tensor) -> np.ndarray:
    """The values of any tensor."""
    dense = tensor if tensor.layout is strided else tensor.to_dense()
    return (dense.float() if dense.dtype is bfloat16 else dense).numpy(force=True)


def could_name(value: Any) -> bool:
    """Whether `value` has the form of an index, an id or a path."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return math.prod(value.shape) == 1 and could_name(value.item())
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int | str | bytes | os.PathLike | uuid.UUID)


def repeats_by_chance(digests: np.ndarray, examples: Sequence[Sequence[Any]]) -> bool:
    """Whether independent features would give a tenth or more of the repeats that were found.

    In a table of a few categories, equal rows are separate draws. Holding them out together would
    hide whole categories, or one label of each, from the shadow.

    Args:
        digests: Of all the examples.
        examples: The parts of each of a sample of them.
    """
    rows = [_features(parts) for parts in examples]
    if len({len(row) for row in rows}) > 1 or not 0 < len(rows[0]) <= _MAX_FEATURES:
        return False
    by_chance = math.prod(_share_of_equal_pairs(column) for column in zip(*rows, strict=True))
    return by_chance >= 0.1 * _share_of_equal_pairs(digests.tolist())


def _share_of_equal_pairs(values: Sequence[Any]) -> float:
    pairs = sum(count * (count - 1) for count in Counter(values).values())
    return pairs / (len(values) * (len(values) - 1))


def _features(parts: Sequence[Any]) -> list[Any]:
    features: list[Any] = []
    for part in parts:
        if isinstance(part, Tensor | np.ndarray | np.generic):
            values = as_array(part) if isinstance(part, Tensor) else part
            features += values.reshape(-1)[: _MAX_FEATURES + 1].tolist()
        elif isinstance(part, int | float):
            features.append(part)
        elif isinstance(part, list | tuple) and (inner := _features(part)):
            features += inner
        else:  # Text or a picture, which does not repeat by chance.
            return []
    return features


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A pickled tensor holds its whole storage and that storage's address.
        if isinstance(value, Tensor):
            return as_array(value).tobytes()
        if isinstance(value, Image):  # One that was opened from a file holds the file's name.
            return value.tobytes()
        return value.__qualname__ if isinstance(value, type | FunctionType) else None
