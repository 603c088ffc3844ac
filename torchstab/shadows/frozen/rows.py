"""Taking rows of a batch's tensors, and finding which rows of a batch another batch consists of."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_SAMPLE = 256

TensorPairs = Sequence[tuple[Tensor, Tensor]]
"""Each tensor of the model's batch, with the one that a fold has in its place."""


def is_by_row(shape: Sequence[int], count: int) -> bool:
    """Whether a tensor of `shape` has one row for each of `count` examples."""
    return len(shape) > 0 and shape[0] == count


def rows_of(value: Any, rows: Sequence[int], count: int) -> Any:
    """A copy of a tensor, in its memory format: only `rows` of it, if it has `count` rows."""
    if not isinstance(value, Tensor):
        return value
    if not is_by_row(value.shape, count):
        return value.clone()
    index = torch.tensor(rows, device=value.device)
    return value.index_select(0, index) if value.is_contiguous() else value[index]


def corner(value: Any, shape: Sequence[int]) -> Any:
    """The corner of a tensor that has `shape`, which is the tensor with less padding."""
    if not isinstance(value, Tensor) or value.shape == shape:
        return value
    return value[tuple(slice(size) for size in shape[: value.ndim])]


def are_rows(rows: Sequence[int], pairs: TensorPairs) -> bool:
    """Whether each of the fold's tensors equals these `rows` of the model's, but for padding."""
    return all(
        len(own) == len(rows)
        and max(rows) < len(models)
        and torch.equal(corner(rows_of(models, rows, len(models)), own.shape), own)
        for models, own in pairs
    )


def guess_rows(pairs: TensorPairs, known: dict[object, list[object]]) -> Iterator[tuple[int, ...]]:
    """Find the fold's rows among the model's by their hashes, which `known` keeps for the model.

    A sample of each row nearly always tells the rows apart. If not, all of it does.
    """
    if len({len(own) for _, own in pairs}) != 1 or not all(own.numel() for _, own in pairs):
        return
    for most in (_SAMPLE, max(own[0].numel() for _, own in pairs)):
        if (key := (most, *(own.shape[1:] for _, own in pairs))) not in known:
            unpadded = (corner(models, (len(models), *own.shape[1:])) for models, own in pairs)
            known[key] = _sample_digests(unpadded, most)
        places: dict[object, deque[int]] = defaultdict(deque)
        for place, digest in enumerate(known[key]):
            places[digest].append(place)
        rows = []
        for digest in _sample_digests((own for _, own in pairs), most):
            if not places[digest]:
                return
            rows.append(places[digest][0])
            places[digest].rotate(-1)  # Equal rows are taken in turn, since dropout parts them.
        yield tuple(rows)


def row_digests(tensor: Tensor) -> list[int]:
    """A 64-bit hash of each row, computed on the tensor's device."""
    if not tensor.numel():
        return []
    rows = torch.atleast_1d(tensor)
    words = rows.flatten().contiguous().view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    words = words.view(len(rows), -1)
    factors = _random_factors(words.shape[1]).to(tensor.device)
    blocks = words.split(max(1, 2**20 // len(factors)))
    return torch.cat([block.long().mul_(factors).sum(1) for block in blocks]).tolist()


def _sample_digests(tensors: Iterable[Tensor], most: int) -> list[object]:
    """For each row, hashes of about `most` of its numbers in each tensor."""
    rows = (tensor.reshape(len(tensor), -1) for tensor in tensors)
    samples = (each[:, :: each.shape[1] // (2 * most) * 2 + 1] for each in rows)
    return list(zip(*map(row_digests, samples), strict=True))


@lru_cache(maxsize=4)
def _random_factors(count: int) -> Tensor:
    return torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
