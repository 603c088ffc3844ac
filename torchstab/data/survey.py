"""One pass over the training set, to find its duplicates and its class labels."""

from __future__ import annotations

import hashlib
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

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
from torchstab.data.fetching import DataState, progress
from torchstab.data.stacking import tensors_of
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
    identities: np.ndarray
    """A number for each example's contents, which does not depend on its index or its path."""
    identifying: frozenset[str]
    """The parts of an example that `identities` are made of."""

    def identify(self, data: TrainingData, dataset: Any, keys: Sequence[Key]) -> list[int]:
        """The `identities` of the examples at `keys` in another data set."""
        return list(
            _combined(_read(data, dataset, keys).columns, self.identifying, len(keys)).tolist()
        )


def survey(data: TrainingData, dataset: Any) -> Survey:
    """Read each of `data.candidates` from `dataset` once, and leave no trace on it."""
    if id(dataset) not in data.surveys:
        # The data set is kept too, since an id is unique only while its object lives.
        data.surveys[id(dataset)] = (_survey(data, dataset), dataset)
    found: Survey = data.surveys[id(dataset)][0]
    return found


def _survey(data: TrainingData, dataset: Any) -> Survey:
    size = len(data.candidates)
    whole = _read(data, dataset, data.candidates)
    columns, classes = whole.columns, set(whole.labels)
    is_classes = None not in classes and len(classes) <= min(MAX_CLASSES, size // 2)
    paths = _identifying(whole)
    copies = _copies(data, dataset, columns, paths)
    if copies is None and len(paths) < len(columns):
        copies = _copies(data, dataset, columns, frozenset(columns))
    return Survey(
        copies,
        cast(list[int], whole.labels) if is_classes else None,
        hashlib.sha256(_combined(columns, columns, size).tobytes()).hexdigest()[:16],
        _combined(columns, paths, size),
        paths,
    )


def _read(data: TrainingData, dataset: Any, keys: Sequence[Key]) -> _Run:
    whole = _Run(columns=defaultdict(lambda: np.zeros(len(keys), dtype=np.uint64)))
    try:
        with progress("Looking for duplicates and labels", len(keys)) as bar:
            for run in _runs(data, dataset, keys):
                for path, digests in run.columns.items():
                    whole.columns[path][len(whole.labels) :][: len(digests)] = digests
                whole.contents |= run.contents
                whole.labels += run.labels
                bar.update(len(run.labels))
    except Exception as error:
        raise UnsupportedSetupError(
            f"Blocks and folds read examples outside the loader's workers, and that failed with "
            f"{describe(error)}. If a worker_init_fn opens the data, open it on first use too."
        ) from error
    return whole


def _identifying(whole: _Run) -> frozenset[str]:
    """The paths of the parts that are not an index, an id or a file's name."""
    size, columns = len(whole.labels), whole.columns
    # Ids repeat where two sets were joined. With no other contents, though, that could be a text.
    least = size / 4 if whole.contents else size
    names = {path for path in columns.keys() - whole.contents if _distinct(columns[path]) >= least}
    rest = frozenset(columns.keys() - names)
    # If little is left, what looked like a name was the example itself.
    is_enough = _distinct(_combined(columns, rest, size)) >= max(size / 50, min(size / 4, 10), 2)
    return rest if is_enough else frozenset(columns)


def _distinct(digests: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(digests))))


def _copies(
    data: TrainingData, dataset: Any, columns: Mapping[str, np.ndarray], paths: frozenset[str]
) -> np.ndarray | None:
    digests = _combined(columns, paths, len(data.candidates))
    if _distinct(digests) == len(digests):
        return None
    examples = data.spread_examples(dataset, 256)
    parts = [[part for path, part in fields(one) if path in paths] for one in examples]
    return None if repeats_by_chance(digests, parts) else np.unique(digests, return_inverse=True)[1]


def _combined(columns: Mapping[str, np.ndarray], paths: Iterable[str], size: int) -> np.ndarray:
    total = np.zeros(size, dtype=np.uint64)
    for path in sorted(paths):
        total = total * np.uint64(0x9E3779B97F4A7C15) + columns[path]
    return total


def _runs(data: TrainingData, dataset: Any, keys: Sequence[Key]) -> Iterable[_Run]:
    reader = _Reader(dataset)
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
