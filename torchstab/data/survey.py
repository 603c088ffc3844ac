"""One pass over the training set, to find its duplicates and its class labels."""

from __future__ import annotations

import hashlib
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchstab.data.digests import (
    as_array,
    could_name,
    digest,
    digest_bytes,
    fields,
    repeats_by_chance,
)
from torchstab.data.fetching import DataState, progress, tensors_of
from torchstab.data.training import TrainingData
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.swaps import Key

MAX_CLASSES = 1000

_RUN = 1024
_WORTH_WORKERS = 10_000
_LABEL_FIELDS = ("label", "labels", "target", "y")


@dataclass
class Survey:
    """What one pass found, in the order of the keys."""

    copies: np.ndarray | None
    """A number that examples share if they are copies of one another. None if none are."""
    labels: list[int] | None
    """Class labels, if every example has one in a usual place."""
    digest: str
    """Equal for data sets with the same examples in the same order."""


def survey(data: TrainingData, dataset: Any) -> Survey:
    """Read each of `data.candidates` from `dataset` once, and leave no trace on it."""
    if id(dataset) not in data.surveys:
        # The data set is kept too, since an id is unique only while its object lives.
        data.surveys[id(dataset)] = (_survey(data, dataset), dataset)
    found: Survey = data.surveys[id(dataset)][0]
    return found


def _survey(data: TrainingData, dataset: Any) -> Survey:
    size = len(data.candidates)
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(size, dtype=np.uint64))
    contents: set[str] = set()
    labels: list[Any] = []
    try:
        with progress("Looking for duplicates and labels", size) as bar:
            for run in _runs(data, dataset):
                for path, digests in run.columns.items():
                    columns[path][len(labels) :][: len(digests)] = digests
                contents |= run.contents
                labels += run.labels
                bar.update(len(run.labels))
    except Exception as error:
        raise UnsupportedSetupError(
            f"Blocks and folds read examples outside the loader's workers, and that failed with "
            f"{describe(error)}. If a worker_init_fn opens the data, open it on first use too."
        ) from error
    classes = set(labels)
    is_classes = None not in classes and len(classes) <= min(MAX_CLASSES, size // 2)
    return Survey(
        _copies(data, dataset, columns, contents),
        labels if is_classes else None,
        hashlib.sha256(_combined(columns, columns, size).tobytes()).hexdigest()[:16],
    )


def _copies(
    data: TrainingData, dataset: Any, columns: Mapping[str, np.ndarray], contents: set[str]
) -> np.ndarray | None:
    """Examples are copies if they differ at most in an index, an id or a path."""
    size = len(data.candidates)
    distinct = {path: len(np.unique(columns[path])) for path in columns.keys() - contents}
    # Ids repeat where two sets were joined. Without other contents, that could be a text.
    names = {path for path, count in distinct.items() if count >= (size / 4 if contents else size)}
    for paths in (columns.keys() - names, columns.keys()):
        digests = _combined(columns, paths, size)
        kinds, copies = np.unique(digests, return_inverse=True)
        if len(kinds) == size:
            return None
        # If so little is left, what looked like a name was the example itself.
        if len(paths) < len(columns) and len(kinds) < max(size / 50, min(size / 4, 10)):
            continue
        examples = data.spread_examples(dataset, 256)
        parts = [[part for path, part in fields(one) if path in paths] for one in examples]
        if not repeats_by_chance(digests, parts):
            return copies
    return None


def _combined(columns: Mapping[str, np.ndarray], paths: Iterable[str], size: int) -> np.ndarray:
    total = np.zeros(size, dtype=np.uint64)
    for path in sorted(paths):
        total = total * np.uint64(0x9E3779B97F4A7C15) + columns[path]
    return total


def _runs(data: TrainingData, dataset: Any) -> Iterable[_Run]:
    keys, reader = data.candidates, _Reader(dataset)
    runs: Any = [keys[start : start + _RUN] for start in range(0, len(keys), _RUN)]
    is_in_memory = data.is_stream or tensors_of(dataset, keys[:1]) is not None
    if is_in_memory or not data.loader.num_workers or len(keys) <= _WORTH_WORKERS:
        return map(reader.__getitem__, runs)
    return DataLoader(
        reader,  # type: ignore[arg-type]
        sampler=runs,
        batch_size=None,
        num_workers=data.loader.num_workers,
        multiprocessing_context=data.loader.multiprocessing_context,
        generator=torch.Generator(),
    )


@dataclass
class _Run:
    """Some examples in a row: their labels, and the digests of their parts by path."""

    labels: list[int | None] = field(default_factory=list)
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    contents: set[str] = field(default_factory=set)
    """The paths that hold more than a name."""


@dataclass
class _Reader:
    dataset: Any

    def __getitem__(self, keys: Sequence[Key]) -> _Run:
        tensors = tensors_of(self.dataset, keys)
        return self._read(keys) if tensors is None else _stacked_run(list(map(as_array, tensors)))

    def _read(self, keys: Sequence[Key]) -> _Run:
        run = _Run()
        columns: dict[str, list[bytes]] = defaultdict(lambda: [bytes(8)] * len(keys))
        for place, example in enumerate(DataState(self.dataset).read_alike(self.dataset, keys)):
            run.labels.append(_label(example))
            for path, part in fields(example):
                columns[path][place] = digest(part)
                if path not in run.contents and not could_name(part):
                    run.contents.add(path)
        run.columns = {path: _as_numbers(digests) for path, digests in columns.items()}
        return run


def _stacked_run(arrays: list[np.ndarray]) -> _Run:
    rows = [array.reshape(len(array), -1) for array in arrays]
    has_label = len(rows) > 1 and rows[1].shape[1] == 1
    run = _Run(list(map(_class, rows[1][:, 0].tolist())) if has_label else [None] * len(rows[0]))
    for position, column in enumerate(rows):
        path = f"/{position}"
        run.columns[path] = _as_numbers([digest_bytes(row.tobytes()) for row in column])
        if column.shape[1] != 1 or not all(map(could_name, column[:, 0].tolist())):
            run.contents.add(path)
    return run


def _as_numbers(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), dtype="<u8")


def _label(example: Any) -> int | None:
    label = None
    if isinstance(example, Mapping):
        label = next((example[name] for name in _LABEL_FIELDS if name in example), None)
    elif isinstance(example, list | tuple) and len(example) > 1:
        label = example[1]
    if isinstance(label, Tensor | np.ndarray | np.generic) and math.prod(label.shape) == 1:
        label = label.item()
    return _class(label)


def _class(label: Any) -> int | None:
    is_class = isinstance(label, int | numbers.Integral) or (
        isinstance(label, float) and label in (0, 1)
    )
    return int(label) if is_class else None
