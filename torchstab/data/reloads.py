"""Following the swaps' examples into a data set that was reloaded, or that changed its length."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from torchstab.data.digests import digest
from torchstab.data.edits import Edit, Omitting, Replacing
from torchstab.data.fetching import read_alike
from torchstab.data.survey import survey
from torchstab.data.training import TrainingData
from torchstab.swaps import DataChange, Key, Swap

MAX_SEARCHED = 100_000
"""A larger training set is searched for examples that moved only if it was surveyed anyway."""

_SPOT_CHECKS = 8


def edits_for(dataset: Any, changes: Sequence[DataChange], data: TrainingData) -> list[Edit]:
    """`changes`, which were planned on `data`, as they apply to `dataset`."""
    if data.is_stream or (dataset is data.dataset and len(dataset) == data.size):
        weights = None if data.draws.weights is None else data.draws.weights.tolist()
        return [
            Replacing(change.pairs, change.source)
            if isinstance(change, Swap)
            else Omitting(frozenset(change.indices), data.candidates, weights)
            for change in changes
        ]
    places = _new_places(dataset, data) or {key: [key] for key in range(len(dataset))}

    def found(keys: Iterable[Key]) -> list[int]:
        return [place for key in keys for place in places.get(key, ())]

    return [
        _followed(change, places, data)
        if isinstance(change, Swap)
        else Omitting(frozenset(found(change.indices)), found(data.candidates))
        for change in changes
    ]


def _followed(swap: Swap, places: Mapping[Any, list[int]], data: TrainingData) -> Replacing:
    pairs = {place: new for old, new in swap.pairs.items() for place in places.get(old, ())}
    if swap.is_null:
        return Replacing({place: place for place in pairs}, None)
    if swap.source is not None:
        return Replacing(pairs, swap.source)
    left = [places[new][0] for new in swap.replacements if new in places]
    if not left:
        return Replacing(pairs, data.dataset)
    spare = cycle(left)
    return Replacing(
        {at: places[new][0] if new in places else next(spare) for at, new in pairs.items()}, None
    )


def _new_places(dataset: Any, data: TrainingData) -> dict[Any, list[int]] | None:
    """Where each planned example is in `dataset`, by its contents. None if indices still hold."""
    shared = min(len(dataset), len(data.dataset))
    keys = np.unique(np.linspace(0, shared - 1, _SPOT_CHECKS, dtype=int)).tolist()
    is_surveyed = id(data.dataset) in data.surveys
    try:
        if dataset is data.dataset:
            if not is_surveyed:  # It changed in place, and what it held is not known.
                return None
        elif _digests(dataset, keys) == _digests(data.dataset, keys):
            return None
    except Exception:  # It may need a worker's set-up.
        return None
    if not is_surveyed and data.size > MAX_SEARCHED:
        return None
    planned = survey(data, data.dataset)
    owners: dict[int, list[Any]] = {}
    for key, identity in zip(data.candidates, planned.identities.tolist(), strict=True):
        owners.setdefault(identity, []).append(key)
    # With none of them in it, these are the same examples in a new form, such as a larger size.
    if not any(identity in owners for identity in planned.identify(data, dataset, keys)):
        return None
    places: dict[Any, list[int]] = {}
    for place, identity in enumerate(planned.identify(data, dataset, range(len(dataset)))):
        if copies := owners.get(identity):
            places.setdefault(copies.pop(0) if len(copies) > 1 else copies[0], []).append(place)
    return places


def _digests(dataset: Any, keys: Sequence[int]) -> list[bytes]:
    return list(map(digest, read_alike(dataset, keys)))
