"""The names that data sets have for their examples, for tables that a person reads."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

_LISTS = ("names", "samples", "imgs", "files", "filenames", "paths", "image_paths")


def name_of(dataset: Any, index: int) -> str | None:
    """The path or name of an example, as `ImageFolder` and its like list them."""
    if isinstance(dataset, Subset):
        return name_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        part = bisect_right(starts, index) - 1
        return name_of(dataset.datasets[part], index - starts[part])
    for attribute in _LISTS:
        entries = getattr(dataset, attribute, None)
        if isinstance(entries, Sequence | np.ndarray) and len(entries) == len(dataset):
            entry = entries[index]
            entry = list(entry.values()) if isinstance(entry, Mapping) else entry
            entry = entry[0] if isinstance(entry, tuple | list) and entry else entry
            if isinstance(entry, str | os.PathLike):
                return str(entry)
    return None
