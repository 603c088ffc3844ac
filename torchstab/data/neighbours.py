"""Each example's nearest neighbours, and what they show of how the examples are related."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_SEARCHED = 60_000
"""The search compares all pairs, so it is not run on more distinct examples than this."""
FEWEST = 8
"""Fewer examples than this show nothing."""
NEIGHBOURS = 32
"""A set of near copies is found only if it has no more members than this."""
CLEAR_JUMP = 2.5
"""Copies are this many times closer to each other than to any other example."""
FAINT_JUMP = 1.2
MOST = 0.6
"""If this share of the examples show even a faint jump, the data set is made of copies."""
ISLAND_DIMENSIONS = 4
"""Independent points of fewer dimensions than this fall into small clusters by chance."""
ADJACENT = 0.35
"""Order matters if this many more examples than by chance lie close to their nearest in it."""

_COMPONENTS = 32
_BUCKETS = 128
_ROWS_AT_ONCE = 128
_SPANS = (4, 16, 64)
"""How many places apart two examples may be to count as adjacent. Each is tried."""
_CURVE = 1.5
"""Points of fewer dimensions than this lie along a line."""

Pairs = tuple[np.ndarray, np.ndarray]


class Order(NamedTuple):
    """How examples look alike along the data set.

    Attributes:
        reach: Up to how many places apart.
        has_few_runs: Whether they form a few long runs, which may be kinds of example.
    """

    reach: int
    has_few_runs: bool


class Neighbours:
    """The nearest neighbours among distinct examples, which it names by their rows.

    Args:
        sketches: A row for each example, in the data set's order. There must be `FEWEST`.
        islands: Whether small islands of neighbours count as near copies too. They find noisier
            copies than jumps in distance do, but often join two sets.
    """

    def __init__(self, sketches: np.ndarray, islands: bool) -> None:
        self._counts_islands = islands
        self._sketches, self._points = sketches, _principal_components(sketches)
        count, minima, nearest = min(NEIGHBOURS, len(sketches) // 2), [], []
        for _, squares in _squared_distances(self._points):
            # The least of each bucket stands in for the nearest, at a tenth of a sort's cost.
            by_bucket = squares.reshape(len(squares), -1, _BUCKETS)
            minima.append(by_bucket.min(1))
            best = np.argpartition(minima[-1], 1)[:, :2]
            in_bucket = np.take_along_axis(by_bucket, best[:, None], 2).argmin(1)
            nearest.append(in_bucket * _BUCKETS + best)
        rounding = 1e-5 * np.square(self._points).sum(1, keepdims=True) + 1e-12
        self._squares = np.maximum(np.sort(np.concatenate(minima))[:, :count], rounding)
        self._two_nearest = np.concatenate(nearest)
        growth = np.median(np.log(self._squares[:, -1] / self._squares[:, count // 2 - 1])) / 2
        self._dimension = math.log(2) / max(growth, 1e-3)

    @cached_property
    def near_copies(self) -> Pairs:
        """The two ends of each pair of near copies."""
        radii = self._radii_of_jumps()
        if not self._counts_islands:
            return self._within(radii)
        first, second = zip(self._within(radii), self._on_islands(radii), strict=True)
        return np.concatenate(first), np.concatenate(second)

    def order(self, extents: np.ndarray) -> Order | None:
        """How the examples' order relates them, as it does the frames of a video, if at all.

        Args:
            extents: For each example, over how many places its class is spread. Being stored class
                after class relates no examples.
        """
        nearest, limit = self._two_nearest[:, 0], int(np.median(extents)) // 10
        sets = linked_sets(self.near_copies, len(nearest))
        is_loose = sets != sets[nearest]
        is_grid = np.isclose(self._squares[:, 0], self._squares[:, 1], 1e-3, 0).mean() > 0.5
        if limit < 8 or is_loose.mean() < 0.2 or is_grid:
            return None
        apart, extents = abs(nearest - np.arange(len(nearest)))[is_loose], extents[is_loose]
        excess = {s: np.mean((apart <= s) - (2 * s / extents).clip(max=1)) for s in _SPANS}
        if not (spans := [span for span in _SPANS if span <= limit and excess[span] >= ADJACENT]):
            return None
        lags = np.unique(np.geomspace(1, limit, 24).round().astype(int))
        squares = np.array(list(map(self._usual_square, lags)))
        # Sorting by a column also brings neighbours together, and on a curve it explains it all.
        most = 2 / 3 if not self._is_sorted() else 1 / 3 if self._dimension > _CURVE else 0
        if not squares[0] < most * squares[-1]:
            return None
        reach = int(lags[np.argmax(squares >= squares[-1] - 0.1 * (squares[-1] - squares[0]))])
        return Order(reach, has_few_runs=spans[0] > _SPANS[0] and 2 * reach > limit)

    def interpolated(self) -> int:
        """How many examples lie on a line with their two nearest, as SMOTE's do, if many."""
        first, second = (self._points[ends] - self._points for ends in self._two_nearest.T)
        lengths = np.linalg.norm([first, second], axis=2).clip(1e-12)
        is_in_line = abs((first * second).sum(1)) > (1 - 1e-5) * lengths.prod(0)
        # Whole numbers line up by chance, and so do rows that differ in one or two columns.
        is_in_line &= abs(6 * lengths[0] / lengths[1] % 1 - 0.5) < 0.49
        is_in_line &= (self._sketches != self._sketches[self._two_nearest[:, 0]]).sum(1) > 2
        by_chance = 1 if self._dimension < _CURVE else 0.03 if self._dimension < 3 else 0.003
        return int(is_in_line.sum()) if is_in_line.sum() > 3 + by_chance * len(first) else 0

    def _radii_of_jumps(self) -> np.ndarray:
        """For each example, the squared distance within which its copies lie. 0 if it has none.

        If its sorted distances jump after the k-th neighbour, those k are its copies. Among
        independent points in d dimensions, a jump by a factor r has the chance r ** -(d * k), so
        data of few dimensions needs a larger one. Independent real data has many faint jumps, at
        the edges of its clusters, so those count only where most examples have one.
        """
        jumps, ranks = np.diff(np.log(self._squares) / 2), np.arange(1, self._squares.shape[1])
        # The factor shares each example's allowance for error out among its ranks.
        chances = np.exp(-self._dimension * ranks * jumps) * ranks * (ranks + 1)
        believed = (jumps > math.log(CLEAR_JUMP)) & (chances < 0.005)
        faint = (jumps > math.log(FAINT_JUMP)) & (chances < 0.1)
        if faint.any(1).mean() >= MOST:
            believed = np.where(believed.any(1, keepdims=True), believed, faint)
        return np.asarray(np.where(believed, self._squares[:, :-1] * FAINT_JUMP, 0).max(1))

    def _within(self, radii: np.ndarray) -> Pairs:
        """The pairs that lie within the `radii` of both their ends."""
        tied = np.flatnonzero(radii)
        first, second = [np.zeros(0, int)], [np.zeros(0, int)]
        for rows, squares in _squared_distances(self._points[tied]):
            radius = np.minimum(radii[tied[rows], None], radii[tied])
            own, other = np.nonzero(squares[:, : len(tied)] < radius)
            first.append(tied[rows[own]])
            second.append(tied[other])
        return np.concatenate(first), np.concatenate(second)

    def _on_islands(self, radii: np.ndarray) -> Pairs:
        """Link each example to its two nearest. Independent points then form one large whole.

        If most lie on small islands instead, as noisy visits of patients do, each island is a set.
        """
        size = len(self._points)
        first, second = np.arange(size).repeat(2), self._two_nearest.ravel()
        islands = linked_sets((first, second), size)
        is_small = np.bincount(islands)[islands] <= min(NEIGHBOURS, size / 8)
        is_small &= self._dimension >= ISLAND_DIMENSIONS and is_small.mean() >= 0.5
        crosses_jump = (radii[:, None] > 0) & (self._squares[:, :2] > radii[:, None])
        is_kept = is_small[first] & ~crosses_jump.ravel()
        return first[is_kept], second[is_kept]

    def _is_sorted(self) -> bool:
        steps = np.diff(self._sketches[:, np.ptp(self._sketches, axis=0) > 0], axis=0)
        return bool(((steps >= 0).all(0) | (steps <= 0).all(0)).any())

    def _usual_square(self, lag: int) -> float:
        """The squared distance of examples `lag` places apart, less the pairs across classes."""
        squares = np.sort(np.square(self._points[lag:] - self._points[:-lag]).sum(1))
        return float(squares[: len(squares) * 4 // 5].mean())


def linked_sets(pairs: Pairs, size: int) -> np.ndarray:
    """Number `size` examples so that a chain of `pairs` gives one number."""
    links = coo_array((np.ones(len(pairs[0])), pairs), (size, size))
    return np.asarray(connected_components(links, directed=False)[1], dtype=int)


def _principal_components(sketches: np.ndarray) -> np.ndarray:
    """With columns of large units scaled down, and those with two values scaled to 0 and 1."""
    low, high = sketches.min(0), sketches.max(0)
    is_binary = ((sketches == low) | (sketches == high)).all(0)
    spread = sketches.std(0, dtype=np.float64)
    typical = 0 if is_binary.all() else np.median(spread[~is_binary])
    scale = np.where(is_binary, high - low, np.maximum(spread, typical))[low < high]
    points = (sketches - sketches.mean(0, dtype=np.float64))[:, low < high] / scale
    axes = np.linalg.eigh(points.T @ points)[1][:, -_COMPONENTS:]
    return np.asarray(points @ axes, dtype=np.float32)


def _squared_distances(points: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows at a time, with their distances to all. Their own, and the padding, are huge."""
    norms, ones = np.square(points).sum(1), np.ones(len(points), np.float32)
    sources = np.column_stack([-2 * points, ones, norms])
    targets = np.zeros((sources.shape[1], math.ceil(len(points) / _BUCKETS) * _BUCKETS), np.float32)
    targets[-2] = 1e30
    targets[:, : len(points)] = np.column_stack([points, norms, ones]).T
    for start in range(0, len(points), _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(points)))
        squares = sources[rows] @ targets
        squares[rows - start, rows] = 1e30
        yield rows, squares
