"""Recognizing weights that a model had while it trained here, and so that have seen its examples.

Only a few numbers of a few tensors are kept, for the latest fits of this process. They are known by
value, so it does not matter whether they come back in the same object, a copy or a checkpoint.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.data.digests import digest
from torchstab.data.training import TrainingData
from torchstab.isolation.sharing import has_storage

_TENSORS = 16
_NUMBERS = 32
_LEAST_OVERLAP = 0.1


@dataclass(eq=False)
class TrainedWeights:
    """The weights that one model has had since its training changed them.

    Attributes:
        examples: Digests of examples that it trained on.
    """

    examples: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    _hashes: dict[tuple[int, ...], set[int]] = field(default_factory=dict)
    _untrained: set[int] = field(default_factory=set)

    def start(self, model: nn.Module, data: TrainingData) -> None:
        """`model` is about to train on `data`."""
        self.examples = next(iter(_example_digests(data)), self.examples)
        self._untrained = {_hash(tensor) for tensor in _spread(model)}
        _fits.append(self)

    def forget(self) -> None:
        """The training has been undone."""
        self._hashes.clear()

    def record(self, model: nn.Module, fold: nn.Module | None = None) -> None:
        """Note `model`'s weights, less any that a `fold`'s shadow has too, whatever its data."""
        common = self._untrained.union(() if fold is None else map(_hash, _spread(fold)))
        for tensor in _spread(model):
            if (found := _hash(tensor)) and found not in common:
                self._hashes.setdefault(tuple(tensor.shape), set()).add(found)

    def include(self, tensor: Tensor) -> bool:
        """Whether `tensor` has values that were recorded."""
        hashes = self._hashes.get(tuple(tensor.shape)) if _is_usable(tensor) else None
        return hashes is not None and _hash(tensor) in hashes


_fits: deque[TrainedWeights] = deque(maxlen=64)


def has_trained_on(model: nn.Module, data: TrainingData) -> bool:
    """Whether some of the model's weights come from an earlier fit on examples of `data`."""
    earlier = [fit for fit in _fits if any(map(fit.include, model.parameters()))]
    return bool(earlier) and any(
        np.isin(examples, fit.examples).mean() > _LEAST_OVERLAP
        for examples in _example_digests(data)
        for fit in earlier
    )


def _example_digests(data: TrainingData) -> Iterable[np.ndarray]:
    """Of all the examples if a study has read them; and then of a few, which every run can have."""
    yield from (found.identities for found, _ in data.surveys.values())
    with suppress(Exception):  # Reading may need a worker's set-up.
        yield np.array([hash(digest(each)) for each in data.spread_examples(data.examples, 16)])


def _spread(model: nn.Module) -> list[Tensor]:
    trained = [p for p in model.parameters() if p.requires_grad and _is_usable(p)]
    places = np.unique(np.linspace(0, len(trained) - 1, _TENSORS).round()) if trained else []
    return [trained[int(place)] for place in places]


def _is_usable(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.is_floating_point() and has_storage(tensor)


def _hash(tensor: Tensor) -> int:
    """Of evenly spaced elements. 0 if they are all the same, which says nothing of their past."""
    values = tensor.detach().reshape(-1)[:: max(tensor.numel() // _NUMBERS, 1)].tolist()
    return hash(tuple(values)) if len(set(values)) > 1 else 0
