"""What the examples themselves show: their labels, and which of them are related."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchstab.data import neighbours
from torchstab.data.contents import ContentsReader, ExampleContents, ExampleLayout
from torchstab.data.digests import fields, repeats_by_chance
from torchstab.data.training import TrainingData
from torchstab.data.windows import Timeline, find_windows
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.swaps import Key

_TRACED_NUMBERS = 2**23
"""The search for windows keeps this many numbers of a part, from each example's first steps."""


@dataclass
class Survey:
    """What one pass found. Arrays have an entry for each of `data.candidates`.

    Attributes:
        labels: Each example's label, where that is one number or a string in a usual place.
        targets: A digest of whatever stands in that place.
        identifying: The parts that tell examples apart, whatever their index, id or label.
        identities: A digest of those parts.
        copies: A number that examples share if their inputs are equal, and not by chance.
        near: The two ends of each pair of near copies.
        order: How their order relates the examples, if they are no windows and have no groups.
        interpolated: How many examples lie exactly between others.
        windows: Where the examples stand in time, if they are overlapping windows.
        unsearched: A sentence on what was not looked for, if anything.
    """

    labels: list[Any]
    targets: np.ndarray
    identifying: list[str]
    identities: np.ndarray
    copies: np.ndarray
    near: neighbours.Pairs = (np.zeros(0, int), np.zeros(0, int))
    order: neighbours.Order | None = None
    interpolated: int = 0
    windows: Timeline | None = None
    unsearched: str | None = None

    def identify(self, data: TrainingData, dataset: Any, keys: Sequence[Key]) -> list[int]:
        """The `identities` of the examples at `keys` in another data set."""
        contents = ContentsReader(dataset, ExampleLayout([])).read(data, keys)
        return list(contents.digest_of(self.identifying).tolist())


def survey(data: TrainingData, dataset: Any, search: bool = False) -> Survey:
    """Read each of `data.candidates` from `dataset`, once in a run, and leave no trace on it.

    Args:
        data: The training data.
        dataset: Its examples, with or without augmentation.
        search: Whether to look for near copies and windows too.
    """
    if id(dataset) not in data.surveys:
        # The data set is kept too, since an id is unique only while its object lives.
        data.surveys[id(dataset)] = (_survey(data, dataset, search), dataset)
    found: Survey = data.surveys[id(dataset)][0]
    return found


def _survey(data: TrainingData, dataset: Any, search: bool) -> Survey:
    size, has_gap = len(data.candidates), data.description.gap is not None
    is_small = size <= neighbours.MAX_SEARCHED
    steps = _TRACED_NUMBERS // size if search and not has_gap else 0
    try:
        layout = ExampleLayout(data.spread_examples(dataset, 4))
        reader = ContentsReader(dataset, layout, search and is_small and not has_gap, steps)
        contents = reader.read(data, data.candidates)
    except Exception as error:
        raise UnsupportedSetupError(
            f"Blocks and folds read examples outside the loader's workers, and that failed with "
            f"{describe(error)}. If a worker_init_fn opens the data, open it on first use too."
        ) from error
    inputs = _inputs(data, dataset, layout, contents)
    identifying = inputs or list(contents.digests)
    identities = contents.digest_of(identifying)
    _, firsts, copies = np.unique(
        identities if inputs else np.arange(size), return_index=True, return_inverse=True
    )
    targets = contents.digest_of([layout.label] if layout.label else [])
    found = Survey(contents.labels, targets, identifying, identities, copies)
    found.windows = _windows(layout, contents)
    if found.windows or has_gap or not search:
        return found
    if not is_small or not contents.sketches:
        why = f"there are over {neighbours.MAX_SEARCHED:,} examples"
        why = "the examples hold no arrays, pictures or texts" if is_small else why
        found.unsearched = (
            f"Near copies were not looked for, as {why}. If there are any, pass groups=."
        )
    elif set(layout.sketched) & set(inputs) and len(firsts) >= neighbours.FEWEST:
        firsts = np.sort(firsts)
        # Weaker evidence stands in for groups. Beside the user's own, it would only chain them.
        is_alone = data.description.groups is None
        sketches = [*contents.sketches.values()][: None if is_alone else 1]
        nearest, *more = (neighbours.Neighbours(rows[firsts], is_alone) for rows in sketches)
        order = nearest.order(_extents(targets[firsts])) if is_alone else None
        if order is not None:  # It did not see exact copies.
            order = order._replace(reach=order.reach * size // len(firsts))
        pairs = [firsts[np.array(each.near_copies)] for each in (nearest, *more)]
        # A shifted picture with another target, such as its object's position, is another example.
        pairs[1:] = [ends[:, np.equal(*targets[ends])] for ends in pairs[1:]]
        first, second = np.hstack(pairs)
        # Processes must agree on their folds, whatever their rounding.
        agreed = data.gather(((first, second), order, nearest.interpolated()))[0]
        found.near, found.order, found.interpolated = agreed
    return found


def _extents(targets: np.ndarray) -> np.ndarray:
    """Over how many places each example's class is spread: all, if targets seldom repeat."""
    size = len(targets)
    _, first, classes = np.unique(targets, return_index=True, return_inverse=True)
    last = size - 1 - np.unique(targets[::-1], return_index=True)[1]
    return (last - first + 1)[classes] if 2 * len(first) <= size else np.full(size, size)


def _inputs(
    data: TrainingData, dataset: Any, layout: ExampleLayout, contents: ExampleContents
) -> list[str]:
    """The fewest parts, taken largest first, in which separate examples are not equal by chance.

    Labels and ids are small, so they are not reached while a larger part is enough. The list is
    empty if all the parts together are not: equal examples are then separate draws.
    """
    size = len(contents.labels)
    distinct = {path: len(np.unique(column)) for path, column in contents.digests.items()}
    # A text with few values beside one with many is a class's name, or a prompt.
    most = max((distinct[path] for path in layout.texts), default=0)
    large = [p for p in layout.large if p not in layout.texts or 10 * distinct[p] >= most]
    large = [path for path in large if path != layout.label] or large
    # An id that never repeats would hide every copy.
    small = [
        path
        for path, count in distinct.items()
        if path not in (*large, layout.label) and (count < size or path in layout.fractions)
    ]
    words = [path for path in small if path in layout.texts and 10 * distinct[path] >= size]
    inputs: list[str] = []
    examples: list[dict[str, Any]] = []
    for more in filter(None, [*([path] for path in large), words, small]):
        inputs = list(dict.fromkeys(inputs + more))
        digests = contents.digest_of(inputs)
        count = len(np.unique(digests))
        if count == size:
            return inputs
        # With no large input, the example may be the path or id that was set aside.
        if 10 * count < size and (inputs[0] not in large or inputs[0] == layout.label):
            continue
        examples = examples or [dict(fields(one)) for one in data.spread_examples(dataset, 256)]
        if not repeats_by_chance(digests, [[one.get(path) for path in inputs] for one in examples]):
            return inputs
    return []


def _windows(layout: ExampleLayout, contents: ExampleContents) -> Timeline | None:
    """The timeline of overlapping windows, from the part and axis that give the fewest series."""
    found = []
    for (path, axis), traces in contents.traces.items():
        steps = max([traces.shape[1], *layout.shapes[path][axis : axis + 1]])
        # The target, which is taken to come last, reaches that much further.
        target = [shape for other, shape in layout.shapes.items() if other != path][-1:]
        ahead = min(max(target[0], default=1), steps) if target else 0
        found.append(find_windows(traces, steps + ahead))
    return min(filter(None, found), key=lambda timeline: timeline.series.max(), default=None)
