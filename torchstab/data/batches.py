"""Recognising a batch that was moved or repacked on its way, and doing the same to its variants."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchstab.isolation.equality import are_equal
from torchstab.isolation.torch_internals import version_of

Path = tuple[Any, ...]

_SCALARS = (int, float, str, bytes, np.generic)
_MAX_DEPTH = 6


class BatchContents:
    """What a batch holds at one time.

    Attributes:
        leaves: Its tensors, arrays and other values, by their path.
    """

    def __init__(self, batch: Any) -> None:
        self.leaves: dict[Path, Any] = {}
        self._containers: list[type] = []
        self._versions: dict[int, int] = {}
        self._add(batch, ())

    def _add(self, item: Any, path: Path) -> None:
        if isinstance(item, Tensor):
            self.leaves[path] = item
            self._versions[id(item)] = version_of(item)
        elif (parts := _parts(item, path)) is None:
            # These do not count their changes, as tensors do.
            self.leaves[path] = item.copy() if isinstance(item, np.ndarray | list) else item
        else:
            self._containers.append(type(item))
            for name, part in parts.items():
                self._add(part, (*path, name))

    def origins(self, given: BatchContents, by_value: bool) -> dict[Path, Path] | None:
        """For each leaf of `given`, where it is here. None if one is new, or was changed.

        Args:
            given: Of the batch that reached the step.
            by_value: Whether a tensor with equal values counts, on any device.
        """
        origins = {}
        for path, leaf in given.leaves.items():
            others = (other for other in self.leaves if other != path)
            if path in self.leaves and self._holds(path, leaf, by_value):
                origins[path] = path
            elif found := [other for other in others if self._holds(other, leaf, by_value)]:
                origins[path] = found[0]
            else:
                return None
        return origins

    def has_form_of(self, given: BatchContents, origins: Mapping[Path, Path]) -> bool:
        """Whether `given` has every leaf where it is here, in containers of the same types."""
        is_in_place = list(origins.values()) == list(origins) == list(self.leaves)
        return is_in_place and self._containers == given._containers

    def is_unmodified(self, given: BatchContents, origins: Mapping[Path, Path]) -> bool:
        """Whether `given` was neither repacked, moved nor cast."""
        places = (map(_placement, contents.leaves.values()) for contents in (self, given))
        return self.has_form_of(given, origins) and all(map(operator.eq, *places))

    def _holds(self, path: Path, leaf: Any, by_value: bool) -> bool:
        own = self.leaves[path]
        if isinstance(own, Tensor):
            if version_of(own) != self._versions[id(own)]:
                return False
            if own is leaf or not by_value:
                return own is leaf
        return are_equal(_like(own, leaf) if isinstance(own, Tensor | np.ndarray) else own, leaf)


def repack(
    variant: Any,
    built: BatchContents,
    batch: Any,
    given: BatchContents,
    origins: Mapping[Path, Path],
) -> Any:
    """`variant` on the devices and in the containers that `batch` was put in after it was built."""
    has_same_form = built.has_form_of(given, origins)
    own = BatchContents(variant).leaves
    if own.keys() == built.leaves.keys():
        # Objects keep what is not among their leaves, so start from the variant's where possible.
        return map_leaves(
            variant if has_same_form else batch,
            lambda path, _: _like(own[origins[path]], given.leaves[path]),
        )
    # Its lists have other lengths, so only what was done to all tensors alike can be followed.
    pairs = zip(built.leaves.values(), given.leaves.values(), strict=False)
    tensors = [(old, new) for old, new in pairs if isinstance(new, Tensor)]
    devices = {new.device for _, new in tensors}
    if (
        not has_same_form
        or len(devices) != 1
        or any(old.dtype != new.dtype for old, new in tensors)
    ):
        raise ValueError("the batch was repacked before the step, and its variant has other parts")
    (device,) = devices
    return map_leaves(
        variant, lambda _, leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf
    )


def has_rows(batch: Any, size: int) -> bool:
    """Whether `batch` holds only plain tensors and lists, each with `size` rows."""
    return all(
        (isinstance(leaf, list | tuple) or is_plain_tensor(leaf)) and len(leaf) == size
        for leaf in BatchContents(batch).leaves.values()
    )


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    """A new batch of the `rows` of one that `has_rows`."""
    index = torch.from_numpy(np.array(rows))

    def take(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return type(leaf)(leaf[row] for row in rows)
        # Indexing is slower, but keeps a layout such as channels last.
        return leaf.index_select(0, index) if leaf.is_cpu and leaf.is_contiguous() else leaf[index]

    return map_leaves(batch, take)


def is_plain_tensor(leaf: Any) -> bool:
    """Whether `leaf` is an ordinary dense tensor that needs no gradient."""
    is_plain = type(leaf) is Tensor and not (leaf.is_nested or leaf.requires_grad)
    return is_plain and leaf.layout is torch.strided


def _placement(leaf: Any) -> object:
    return (leaf.device, leaf.dtype) if isinstance(leaf, Tensor) else None


def _like(leaf: Any, pattern: Any) -> Any:
    return (
        torch.as_tensor(leaf).to(pattern.device, pattern.dtype)
        if isinstance(pattern, Tensor)
        else leaf
    )


def _parts(item: Any, path: Path) -> Mapping[Any, Any] | None:
    """What a container or an object holds. None for a leaf, such as a list of words."""
    if len(path) == _MAX_DEPTH or isinstance(item, (Tensor, np.ndarray, Dataset, *_SCALARS)):
        return None
    if isinstance(item, list | tuple):
        return None if all(isinstance(part, _SCALARS) for part in item) else dict(enumerate(item))
    if isinstance(item, Mapping):
        return item
    return None if callable(item) and path else getattr(item, "__dict__", None)


def map_leaves(item: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A batch of the same form, with what `change` gives for each leaf and its path."""
    if (parts := _parts(item, path)) is None:
        return change(path, item)
    changed = {name: map_leaves(part, change, (*path, name)) for name, part in parts.items()}
    kind: Any = type(item)
    if isinstance(item, list | tuple):
        return kind(*changed.values()) if hasattr(item, "_fields") else kind(changed.values())
    if isinstance(item, Mapping) and not isinstance(item, MutableMapping):
        return kind(changed)
    new = copy.copy(item)
    target = new if isinstance(item, Mapping) else vars(new)
    for name, part in changed.items():
        target[name] = part
    return new
