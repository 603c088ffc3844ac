"""One pass over a data set, which keeps a little of each example: digests, a sketch, its label."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from torchstab.data.digests import as_array, as_numbers, digest, digest_bytes, fields
from torchstab.data.fetching import progress, read_alike, tensors_of
from torchstab.data.sketches import sketch
from torchstab.data.training import TrainingData
from torchstab.data.windows import traces_of
from torchstab.swaps import Key

_MAX_TRACED = 4
_KEYS_PER_TASK = 1024
_HELD_AT_ONCE = 32
_WORTH_WORKERS = 10_000
_LABEL_PATHS = ("/1", "/label", "/labels", "/target", "/y")


class ExampleLayout:
    """The parts of an example, by path, as a few examples show them.

    Attributes:
        shapes: Of each part that is a text, a number or an array.
        texts: The parts that are strings.
        fractions: The single numbers that are not whole, and so no index or id.
        label: The part that stands where a label usually does, if any.
        large: The arrays, pictures and texts of several words, largest first. The label is last.
        sketched: The parts in which near copies are looked for.
    """

    def __init__(self, examples: Iterable[Any]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.texts, self.fractions, sizes = set[str](), set[str](), defaultdict[str, int](int)
        for path, part in (each for example in examples for each in fields(example)):
            if (numbers := as_numbers(part)) is None:
                sizes[path] = max(sizes[path], len(part) if isinstance(part, list | bytes) else 0)
                continue
            self.shapes[path] = numbers.shape
            size = len(part.split()) if isinstance(part, str) else numbers.size
            sizes[path] = max(sizes[path], size)
            if isinstance(part, str):
                self.texts.add(path)
            elif size == 1 and not float(numbers.item().real).is_integer():
                self.fractions.add(path)
        self.label = next((path for path in _LABEL_PATHS if path in sizes), None)
        large = [path for path, size in sizes.items() if size > 1]
        self.large = sorted(large, key=lambda path: (path == self.label, -sizes[path]))
        self.sketched = self.large[:1] or sorted(self.fractions - {self.label})


@dataclass
class ExampleContents:
    """What is kept of some examples, with a row for each.

    Attributes:
        labels: The value of the label part, where that is one number, one-hot, or a string.
        digests: Of each part, by its path.
        sketches: Rows that are close for near copies, of one or two kinds. Empty unless asked for.
        traces: By path and axis, each example's first steps, with NaN after its end.
    """

    labels: list[Any]
    digests: dict[str, np.ndarray] = field(default_factory=dict)
    sketches: dict[int, np.ndarray] = field(default_factory=dict)
    traces: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence[ExampleContents]) -> ExampleContents:
        """All of `parts` in a row. An example that lacks a part has zeros for it."""
        whole = cls([label for part in parts for label in part.labels])
        starts = np.cumsum([0, *(len(part.labels) for part in parts)])
        for name, absent in ("digests", 0), ("sketches", 0), ("traces", np.nan):
            tables = [getattr(part, name) for part in parts]
            for key in dict.fromkeys(key for own in tables for key in own):
                pieces = {starts[at]: own[key] for at, own in enumerate(tables) if key in own}
                getattr(whole, name)[key] = _padded(pieces, starts[-1], absent)
        return whole

    def digest_of(self, paths: Iterable[str]) -> np.ndarray:
        """For each example, a number that is equal where all of these parts are."""
        total = np.zeros(len(self.labels), dtype=np.uint64)
        for path in sorted(paths):
            total = total * np.uint64(0x9E3779B97F4A7C15) + self.digests.get(path, np.uint64(0))
        return total


@dataclass
class ContentsReader:
    """Reads `ExampleContents`, here or in workers.

    Attributes:
        sketches: Whether to compute the short rows in which near copies are looked for.
        traced_steps: How many time steps of each example to keep, to find overlapping windows.
    """

    dataset: Any
    layout: ExampleLayout
    sketches: bool = False
    traced_steps: int = 0

    def read(self, data: TrainingData, keys: Sequence[Key]) -> ExampleContents:
        """The contents of the examples at `keys`. The data set is left as it was."""
        tasks: Any = [keys[at : at + _KEYS_PER_TASK] for at in range(0, len(keys), _KEYS_PER_TASK)]
        results: Iterable[ExampleContents]
        if tensors_of(self.dataset, keys[:1]) is not None:
            results = map(self._of_tensors, tasks)
        elif data.is_stream or not data.loader.num_workers or len(keys) <= _WORTH_WORKERS:
            results = self._of_examples(data.read(self.dataset, keys))
        else:
            results = DataLoader(
                self,  # type: ignore[arg-type]
                sampler=tasks,
                batch_size=None,
                num_workers=data.loader.num_workers,
                multiprocessing_context=data.loader.multiprocessing_context,
                generator=torch.Generator(),
            )
        parts = []
        with progress("Looking for related examples", len(keys)) as bar:
            for part in results:
                parts.append(part)
                bar.update(len(part.labels))
        return ExampleContents.joined(parts)

    def __getitem__(self, keys: Sequence[Key]) -> ExampleContents:
        return ExampleContents.joined(list(self._of_examples(read_alike(self.dataset, keys))))

    def _of_tensors(self, keys: Sequence[Key]) -> ExampleContents:
        tensors = tensors_of(self.dataset, keys) or []
        return self._of_columns({f"/{i}": as_array(each) for i, each in enumerate(tensors)})

    def _of_examples(self, examples: Iterator[Any]) -> Iterator[ExampleContents]:
        while some := [dict(fields(example)) for example in islice(examples, _HELD_AT_ONCE)]:
            paths = dict.fromkeys(path for parts in some for path in parts)
            yield self._of_columns({path: [parts.get(path) for parts in some] for path in paths})

    @np.errstate(all="ignore")  # Data may hold NaN and infinities.
    def _of_columns(self, columns: Mapping[str, Any]) -> ExampleContents:
        layout = self.layout
        found = ExampleContents([None] * max(map(len, columns.values()), default=0))
        numbers = {
            path: column if isinstance(column, np.ndarray) else list(map(as_numbers, column))
            for path, column in columns.items()
        }
        for path, column in columns.items():
            digests = (
                digest(part) if array is None else digest_bytes(array.tobytes())
                for part, array in zip(column, numbers[path], strict=True)
            )
            found.digests[path] = np.frombuffer(b"".join(digests), "<u8")
        if layout.label is not None and layout.label in columns:
            found.labels = list(map(_label, columns[layout.label], numbers[layout.label]))
        batches = {path: _batches(numbers.get(path, [None])) for path in layout.shapes}
        if self.sketches and layout.sketched and all(map(batches.get, layout.sketched)):
            found.sketches = dict(enumerate(self._sketches(batches)))
        for path in layout.large[:_MAX_TRACED] if self.traced_steps else ():
            for axis, own in enumerate(zip(*map(traces_of, batches.get(path, ())), strict=False)):
                pieces = dict(enumerate(each[:, : self.traced_steps] for each in own))
                found.traces[path, axis] = _padded(pieces, len(found.labels), np.nan)
        return found

    def _sketches(self, batches: Mapping[str, list[np.ndarray]]) -> list[np.ndarray]:
        path, *others = self.layout.sketched
        own = batches[path]
        if others:
            own = [np.column_stack([np.concatenate(batches[each]) for each in (path, *others)])]
        by_batch = (sketch(each, is_text=path in self.layout.texts) for each in own)
        return list(map(np.concatenate, zip(*by_batch, strict=False)))


def _label(part: Any, numbers: np.ndarray | None) -> Any:
    if isinstance(part, str):
        return part
    if numbers is None or numbers.size == 1:
        return None if numbers is None else numbers.item()
    is_one_hot = numbers.ndim == 1 and np.count_nonzero(numbers) == 1 and numbers.max() == 1
    return int(numbers.argmax()) if is_one_hot else None


def _batches(arrays: Any) -> list[np.ndarray]:
    """One batch if the arrays have one shape, else one for each. Empty unless all are real."""
    if isinstance(arrays, np.ndarray):
        return [] if arrays.dtype.kind == "c" else [arrays]
    if any(array is None or array.dtype.kind == "c" for array in arrays):
        return []
    if len({array.shape for array in arrays}) == 1:
        return [np.stack(arrays)]
    return [array[None] for array in arrays]


def _padded(pieces: Mapping[int, np.ndarray], rows: int, absent: float) -> np.ndarray:
    """A table that holds each piece from the row that is its key on, and `absent` elsewhere."""
    widest = max(pieces.values(), key=lambda piece: piece.shape[1:])
    table = np.full((rows, *widest.shape[1:]), absent, widest.dtype)
    for start, piece in pieces.items():
        table[start:][tuple(map(slice, piece.shape))] = piece
    return table
