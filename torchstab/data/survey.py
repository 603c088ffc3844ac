"""One pass over the training set, to find its exact duplicates and its class labels."""

from __future__ import annotations

import hashlib
import io
import numbers
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchstab.data.fetching import DataState
from torchstab.data.training import TrainingData
from torchstab.errors import UnsupportedSetupError
from torchstab.swaps import Key

MAX_SURVEYED = 1_000_000
MAX_CLASSES = 1000

_WORTH_WORKERS = 10_000
_LABEL_FIELDS = ("label", "labels", "target", "y")


@dataclass
class Survey:
    """What one pass found, in the order of the keys."""

    digests: list[bytes]
    """Equal for examples that are equal, given the same random draws."""
    labels: list[int] | None
    """Class labels, if every example has one in a usual place."""


def survey(data: TrainingData, dataset: Any) -> Survey:
    """Read each of `data.candidates` from `dataset` once, and leave no trace on it."""
    keys = data.candidates
    if len(keys) > MAX_SURVEYED:
        raise UnsupportedSetupError(
            f"Looking for duplicates and labels reads every example once, and is limited to "
            f"{MAX_SURVEYED:,} examples; this set has {len(keys):,}. Pass deduplicate=False, and "
            f"stratify=False or the labels."
        )
    reader = _Reader(dataset)
    if data.loader.num_workers and len(keys) > _WORTH_WORKERS:
        runs: Any = [keys[start : start + 256] for start in range(0, len(keys), 256)]
        parts: Any = DataLoader(
            reader,  # type: ignore[arg-type]
            sampler=runs,
            batch_size=None,
            num_workers=data.loader.num_workers,
            multiprocessing_context=data.loader.multiprocessing_context,
            generator=torch.Generator(),
        )
    else:
        parts = [reader[keys]]
    digests, labels = zip(*(row for part in parts for row in part), strict=True)
    classes = set(labels)
    is_classes = None not in classes and len(classes) <= min(MAX_CLASSES, len(keys) // 2)
    return Survey(list(digests), list(labels) if is_classes else None)


@dataclass
class _Reader:
    dataset: Any

    def __getitem__(self, keys: Sequence[Key]) -> list[tuple[bytes, int | None]]:
        state = DataState(self.dataset)
        rows = []
        with state.preserved(seed=0):
            same_draws = state.capture()
            for key in keys:
                state.restore(same_draws)
                example = self.dataset[key]
                rows.append((_digest(example), _label(example)))
        return rows


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A pickled tensor holds its whole storage and that storage's address.
        if isinstance(value, Tensor):
            dense = value.detach().to_dense().cpu()
            dense = dense.float() if dense.dtype is torch.bfloat16 else dense
            return dense.numpy().tobytes()
        return value.__qualname__ if isinstance(value, type | FunctionType) else None


def _digest(example: Any) -> bytes:
    contents = io.BytesIO()
    _ContentPickler(contents).dump(example)
    return hashlib.sha1(contents.getbuffer(), usedforsecurity=False).digest()


def _label(example: Any) -> int | None:
    label = None
    if isinstance(example, Mapping):
        label = next((example[name] for name in _LABEL_FIELDS if name in example), None)
    elif isinstance(example, list | tuple) and len(example) > 1:
        label = example[1]
    if isinstance(label, Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    is_class = isinstance(label, numbers.Integral) or (isinstance(label, float) and label in (0, 1))
    return int(label) if is_class else None  # type: ignore[arg-type]
