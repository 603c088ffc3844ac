"""Telling whether two examples are the same, and whether that could be chance."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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
    elif dataclasses.is_dataclass(example):
        parts = [(f.name, getattr(example, f.name, None)) for f in dataclasses.fields(example)]
    elif isinstance(example, SimpleNamespace):
        parts = vars(example).items()
    else:  # A graph of PyTorch Geometric, or a row of pandas.
        parts = example.to_dict().items() if hasattr(type(example), "to_dict") else None
    if parts is None:
        yield path, example
    else:
        for name, part in parts:
            yield from fields(part, f"{path}/{name}")


def digest(value: Any) -> bytes:
    """Eight bytes that are equal for equal contents, in any process."""
    contents = io.BytesIO()
    _ContentPickler(contents).dump(value)
    return digest_bytes(contents.getbuffer())


def digest_bytes(contents: bytes | memoryview) -> bytes:
    """Eight bytes that stand for `contents`."""
    return hashlib.sha1(contents, usedforsecurity=False).digest()[:8]


def as_array(tensor: Tensor) -> np.ndarray:
    """The values of any tensor."""
    dense = tensor if tensor.layout is strided else tensor.to_dense()
    return (dense.float() if dense.dtype is bfloat16 else dense).numpy(force=True)


def as_numbers(part: Any) -> np.ndarray | None:
    """A part of an example as an array, and a text as its bytes. None if it is anything else."""
    if isinstance(part, Tensor):
        return as_array(part)
    if isinstance(part, str):
        return np.frombuffer(part.encode(errors="surrogatepass"), np.uint8)
    if isinstance(part, np.ndarray | np.generic | Image | list | int | float):
        with suppress(ValueError, TypeError, RuntimeError):  # A list of unlike things.
            array = np.asarray(part)
            return array if array.dtype.kind in "biuf" else None
    return None


def repeats_by_chance(digests: np.ndarray, examples: Sequence[Sequence[Any]]) -> bool:
    """Whether separate draws would give a tenth or more of the equal pairs that were found.

    In a table of a few categories, equal rows are not copies. Holding them out together would hide
    whole categories from the shadow. Such rows are equal about as often as their left parts and
    their right parts are, multiplied, wherever the row is cut.

    Args:
        digests: Of all the examples.
        examples: The parts of each of a sample of them.
    """
    rows = [np.concatenate([_features(part) for part in parts]) for parts in examples]
    width = max(1, *map(len, rows))
    # Pictures, texts and tokens are no table. A mask of varying length is one category.
    is_tokens = len(set(map(len, rows))) > 1 and any(row.max(initial=0) > 1 for row in rows)
    if width > _MAX_FEATURES or is_tokens or any(isinstance(part, str) for part in examples[0][:1]):
        return False
    table = np.stack([np.pad(row, (0, width - len(row))) for row in rows]).view(np.uint64)
    mixers = np.random.default_rng(0).integers(2**63, size=width, dtype=np.uint64) | np.uint64(1)
    left = np.cumsum((table ^ table >> np.uint64(32)) * mixers, axis=1)
    by_chance = (_share_of_equal_pairs(left) * _share_of_equal_pairs(left[:, -1:] - left)).min()
    return bool(by_chance >= 0.1 * _share_of_equal_pairs(digests[:, None])[0])


def _features(part: Any) -> np.ndarray:
    numbers = as_numbers(part)
    numbers = np.frombuffer(digest(part), np.uint8) if numbers is None else numbers
    return numbers.ravel()[: _MAX_FEATURES + 1].astype(np.float64)


def _share_of_equal_pairs(table: np.ndarray) -> np.ndarray:
    """For each column, the chance that two of its entries are equal."""
    ordered, rank = np.sort(table, axis=0), np.arange(1, len(table))[:, None]
    first_of_value = np.maximum.accumulate(rank * (ordered[1:] != ordered[:-1]), axis=0)
    return np.asarray((rank - first_of_value).sum(0) / rank.sum())


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A pickled tensor holds its whole storage and that storage's address.
        if isinstance(value, Tensor):
            return as_array(value).tobytes()
        if isinstance(value, Image):  # One that was opened from a file holds the file's name.
            return value.tobytes()
        return value.__qualname__ if isinstance(value, type | FunctionType) else None
