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
    _untrained: dict[str, list[float]] = field(default_factory=dict)

    def start(self, model: nn.Module, data: TrainingData) -> None:
        """`model` is about to train on `data`."""
        self.examples = next(iter(_example_digests(data)), self.examples)
        # Of every weight, since a frozen one may begin to train later.
        self._untrained = {name: _numbers(tensor) for name, tensor in model.named_parameters()}
        _fits.append(self)

    def forget(self) -> None:
        """The training has been undone."""
        self._hashes.clear()

    def record(self, model: nn.Module, fold: nn.Module | None = None) -> None:
        """Note `model`'s weights, less any that do not depend on the data.

        Those are within rounding of their start, or of a `fold`'s. A bias before BatchNorm is one:
        its gradient is rounding error, and a shadow's can come to the same values by chance.
        """
        in_fold = {} if fold is None else dict(fold.named_parameters())
        for name, tensor in _spread(model).items():
            numbers = _numbers(tensor)
            others = self._untrained.setdefault(name, numbers), _numbers(in_fold.get(name))
            if _hash(numbers) and not any(_are_close(numbers, other) for other in others):
                self._hashes.setdefault(tuple(tensor.shape), set()).add(_hash(numbers))

    def include(self, tensor: Tensor) -> bool:
        """Whether `tensor` has values that were recorded."""
        hashes = self._hashes.get(tuple(tensor.shape)) if _is_usable(tensor) else None
        return hashes is not None and _hash(_numbers(tensor)) in hashes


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


def _spread(model: nn.Module) -> dict[str, Tensor]:
    trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad and _is_usable(p)]
    places = np.linspace(0, len(trained) - 1, min(len(trained), _TENSORS))
    return dict(trained[round(place)] for place in places)


def _is_usable(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.is_floating_point() and has_storage(tensor)


def _numbers(tensor: Tensor | None) -> list[float]:
    """Evenly spaced elements."""
    if tensor is None or not _is_usable(tensor):
        return []
    return tensor.detach().reshape(-1)[:: max(tensor.numel() // _NUMBERS, 1)].tolist()


def _are_close(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-5, atol=1e-7)


def _hash(numbers: list[float]) -> int:
    """0 if they are all the same, or not finite, which says nothing of their past."""
    return hash(tuple(numbers)) if len(set(numbers)) > 1 and np.isfinite(numbers).all() else 0
