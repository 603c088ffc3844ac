"""One pass over the training set, to find its exact duplicates and its class labels."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchstab.data.digests import digest, repeats_by_chance
from torchstab.data.fetching import DataState
from torchstab.data.training import TrainingData
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.swaps import Key

MAX_SURVEYED = 1_000_000
MAX_CLASSES = 1000

_WORTH_WORKERS = 10_000
_LABEL_FIELDS = ("label", "labels", "target", "y")


@dataclass
class Survey:
    """What one pass found, in the order of the keys."""

    digests: list[bytes] | None
    """Equal for examples that are copies of one another. None if there are no such copies."""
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
        parts = map(reader.__getitem__, [keys])
    try:
        digests, labels = zip(*(row for part in parts for row in part), strict=True)
    except Exception as error:
        raise UnsupportedSetupError(
            f"Early stopping reads examples outside the loader's workers, and that failed with "
            f"{describe(error)}. If a worker_init_fn opens the data, open it on first use too."
        ) from error
    has_copies = len(set(digests)) < len(keys) and not repeats_by_chance(
        digests, data.spread_examples(dataset, 256)
    )
    classes = set(labels)
    is_classes = None not in classes and len(classes) <= min(MAX_CLASSES, len(keys) // 2)
    return Survey(list(digests) if has_copies else None, list(labels) if is_classes else None)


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
                rows.append((digest(example), _label(example)))
        return rows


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
