"""How far two models are apart, in their parameters and in their losses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from torchstab.isolation.torch_internals import foreach_norm, foreach_sub
from torchstab.isolation.weights import same_memory

_SMALL = 2**16
_SHARED_NORMS: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int | torch.SymInt, int], float]]
_SHARED_NORMS = WeakKeyDictionary()


@dataclass(frozen=True)
class Divergence:
    """Squared distances and norms of two models' parameters, one entry for each name."""

    names: list[str]
    squared_distances: np.ndarray
    squared_norms: np.ndarray

    @property
    def distance(self) -> float:
        """The L2 norm of the difference."""
        return math.sqrt(self.squared_distances.sum())

    @property
    def normalized(self) -> float:
        """The distance over `sqrt(norm(main)^2 + norm(shadow)^2)`."""
        return _normalize(self.squared_distances.sum(), self.squared_norms.sum())

    def by_layer(self, layer_of: Callable[[str], str]) -> dict[str, float]:
        """The normalized distance of each group of parameters."""
        sums: dict[str, np.ndarray] = {}
        squares = np.stack([self.squared_distances, self.squared_norms], axis=1)
        for name, pair in zip(self.names, squares, strict=True):
            layer = layer_of(name)
            sums[layer] = sums.get(layer, 0) + pair
        return {layer: _normalize(*pair) for layer, pair in sums.items()}


@torch.no_grad()
def divergence(main: nn.Module, shadow: nn.Module) -> Divergence:
    """Compare two models' parameters, paired by name, with one device synchronisation.

    Frozen weights whose memory the two share cost nothing after the first call.
    """
    ours, theirs = _parameters(main), _parameters(shadow)
    if ours.keys() != theirs.keys():
        raise ValueError(
            f"The models cannot be compared: only one of them has the parameter "
            f"{min(ours.keys() ^ theirs.keys())!r}."
        )
    small: list[str] = []
    large: list[str] = []
    shared: list[str] = []
    for name, parameter in ours.items():
        if not parameter.requires_grad and same_memory(parameter, theirs[name]):
            shared.append(name)
        else:
            (small if parameter.numel() <= _SMALL else large).append(name)
    rows = [_small_squares([ours[n] for n in small], [theirs[n] for n in small])] if small else []
    rows += [_large_squares(ours[name], theirs[name]) for name in large]
    found = torch.cat([row.to(rows[0].device) for row in rows]).tolist() if rows else []
    squares = dict(zip(small + large, found, strict=True))
    squares |= {name: [0.0, *[_shared_squared_norm(theirs[name])] * 2] for name in shared}
    table = np.array([squares[name] for name in ours]).reshape(-1, 3)
    return Divergence(list(ours), table[:, 0], table[:, 1] + table[:, 2])


def parameter_distance(main: nn.Module, shadow: nn.Module) -> float:
    """The L2 norm of `main`'s parameters minus `shadow`'s."""
    return divergence(main, shadow).distance


def normalized_distance(main: nn.Module, shadow: nn.Module) -> float:
    """`parameter_distance` over `sqrt(norm(main)^2 + norm(shadow)^2)`: 1 for unrelated models."""
    return divergence(main, shadow).normalized


def growth_exponent(steps: Sequence[float], distances: Sequence[float]) -> float:
    """The least-squares slope of log distance against log step.

    Points that are not positive and finite are left out. With fewer than two, the result is NaN.

    Example:
        >>> round(growth_exponent([1, 2, 4], [3, 12, 48]), 6)
        2.0
    """
    points = np.array([steps, distances], dtype=float)
    x, y = np.log(points[:, (np.isfinite(points) & (points > 0)).all(axis=0)])
    if len(x) < 2 or x.min() == x.max():
        return math.nan
    x -= x.mean()
    return float(x @ y / (x @ x))


def late_growth(history: Sequence[tuple[int, float]]) -> float:
    """`growth_exponent` over the last nine tenths of a logged distance; NaN below 4 points."""
    if len(history) < 4:
        return math.nan
    # A fixed number of points, even in log step, keeps the cost flat over a long run.
    places = np.unique(np.geomspace(len(history) // 10 + 1, len(history), 32).round()) - 1
    steps, distances = zip(*(history[int(place)] for place in places), strict=True)
    return growth_exponent([step + 1 for step in steps], distances)


class MaxLossChange(Metric):
    """The largest change in one example's loss: an estimate of uniform stability from below."""

    full_state_update = False
    higher_is_better = False
    largest: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("largest", torch.zeros((), dtype=torch.float64), dist_reduce_fx="max")

    def update(self, main_losses: Tensor, shadow_losses: Tensor) -> None:
        """Add both models' losses on the same examples."""
        self.largest = torch.maximum(self.largest, (main_losses - shadow_losses).abs().max())

    def compute(self) -> Tensor:
        """The largest absolute difference so far."""
        return self.largest


class MeanWithError(Metric):
    """A weighted mean of losses, and its standard error, from independent units.

    A unit is one example, or a cluster of related ones: then pass the cluster's total loss, and
    its size as the weight.
    """

    full_state_update = False
    moments: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("moments", torch.zeros(3, 3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, totals: Tensor, weights: Tensor | None = None) -> None:
        """Add the loss of each unit, and its weight (1 by default)."""
        ones = torch.ones_like(totals)
        rows = torch.stack([ones, totals, ones if weights is None else weights]).double()
        self.moments = self.moments + rows @ rows.T

    def compute(self) -> tuple[Tensor, Tensor]:
        """The mean and its standard error, which is NaN for a single unit."""
        (units, total, weight), (_, total2, cross), (_, _, weight2) = self.moments
        mean = total / weight
        scatter = (total2 - 2 * mean * cross + mean**2 * weight2).clamp(min=0)
        return mean, (scatter * units / (units - 1) * (units > 1)).sqrt() / weight


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if not is_lazy(p)}


def _real(tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return _real(torch.view_as_real(tensor)) if tensor.is_complex() else tensor.float()


def _small_squares(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """For each pair: the squared distance and both squared norms, in a few calls for them all."""
    ours, theirs = list(map(_real, ours)), list(map(_real, theirs))
    norms = foreach_norm([*foreach_sub(ours, theirs), *ours, *theirs])
    if len({tensor.device for tensor in ours}) > 1:
        norms = [norm.cpu() for norm in norms]
    return torch.stack(norms).view(3, -1).T.square()


def _large_squares(ours: Tensor, theirs: Tensor) -> Tensor:
    # `norm` adds up in one run, and is off by 0.1% on 20 million floats. `sum` adds up in a tree.
    first, second = _real(ours), _real(theirs)
    apart = F.mse_loss(first, second, reduction="sum")
    return torch.stack([apart, first.square().sum(), second.square().sum()])[None]


def _shared_squared_norm(frozen: Tensor) -> float:
    """Memory that is still shared has not been written to, so its norm is taken once."""
    known = _SHARED_NORMS.setdefault(frozen.untyped_storage(), {})
    view = frozen.storage_offset(), frozen.numel()
    if view not in known:
        known[view] = float(_real(frozen).square().sum())
    return known[view]


def _normalize(squared_distance: float, squared_norm: float) -> float:
    return math.sqrt(float(squared_distance) / float(squared_norm)) if squared_norm else 0.0
