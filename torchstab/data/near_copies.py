"""Finding near copies: examples that are far closer to each other than to any other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

MAX_SEARCHED = 60_000
"""The search compares all pairs, so it is not run on more distinct examples than this."""
NEIGHBOURS = 32
"""A set of near copies is found only if it has no more members than this."""
CLEAR_JUMP = 2.5
"""Copies are this many times closer to each other than to any other example."""
FAINT_JUMP = 1.2
MOST = 0.6
"""If this share of the examples show even a faint jump, the data set is made of copies."""

_GRID = 12
_WIDTH = _GRID**2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_COMPONENTS = 32
_BUCKETS = 128
_ROWS_AT_ONCE = 128
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def sketch_numbers(batch: np.ndarray) -> np.ndarray:
    """A short row for each example of `batch`. Similar examples get similar rows."""
    sides = sorted(np.argsort(batch.shape[1:], kind="stable")[-2:] + 1)
    if batch.size and len(sides) == 2 and min(batch.shape[side] for side in sides) >= 8:
        return _thumbnails(np.moveaxis(batch, sides, (-2, -1)))
    rows = _bounded(batch).reshape(len(batch), batch[0].size)
    # Columns are added up with random signs, which keeps distances about as they were.
    folds = max(math.ceil(rows.shape[1] / _WIDTH), 1)
    padded = np.zeros((len(rows), folds * _WIDTH), np.float32)
    padded[:, : rows.shape[1]] = rows
    if folds == 1:
        return padded
    return np.asarray(np.einsum("nfw,fw->nw", padded.reshape(-1, folds, _WIDTH), _signs(folds)))


def sketch_symbols(batch: np.ndarray) -> np.ndarray:
    """The same for tokens or the bytes of a text, from the runs of three that occur in it."""
    sketches = np.zeros((len(batch), _WIDTH), np.float32)
    for sketch, row in zip(sketches, batch.astype(np.uint64), strict=True):
        runs = np.unique(((row[:-2] * _MIXER + row[1:-1]) * _MIXER + row[2:]) * _MIXER)
        hashes = (runs >> np.uint64(40)).astype(int)
        sketch += np.bincount(hashes // 2 % _WIDTH, hashes % 2 * 2 - 1, _WIDTH)
    return np.asarray(sketches / np.linalg.norm(sketches, axis=1, keepdims=True).clip(1e-9))


def near_pairs(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `sketches` that are near copies, as the two ends of each pair.

    An example's distances to its nearest neighbours are sorted. If they jump after the k-th, those
    k are its copies. Among independent points in d dimensions, a jump by a factor r has the chance
    r ** -(d * k), so data of few dimensions needs a larger one. Independent real data has many
    faint jumps, at the edges of its clusters, so those count only where most examples have one.
    """
    points = _principal_components(sketches)
    count = min(NEIGHBOURS, len(points) // 2)
    if count < 4 or not points.size:
        return np.zeros(0, int), np.zeros(0, int)
    # The least of each bucket stands in for the nearest neighbours, at a tenth of a sort's cost.
    minima = [
        squares.reshape(len(squares), -1, _BUCKETS).min(1)
        for _, squares in _squared_distances(points)
    ]
    rounding = 1e-5 * np.square(points).sum(1, keepdims=True) + 1e-12
    nearest = np.maximum(np.sort(np.concatenate(minima))[:, :count], rounding)
    logs = np.log(nearest) / 2
    dimension = math.log(2) / max(np.median(logs[:, -1] - logs[:, count // 2 - 1]), 1e-3)
    jumps, ranks = np.diff(logs), np.arange(1, count)
    # The factor shares each example's allowance for error out among its ranks.
    chances = np.exp(-dimension * ranks * jumps) * ranks * (ranks + 1)
    believed = (jumps > math.log(CLEAR_JUMP)) & (chances < 0.005)
    faint = (jumps > math.log(FAINT_JUMP)) & (chances < 0.1)
    if faint.any(1).mean() >= MOST:
        believed = np.where(believed.any(1, keepdims=True), believed, faint)
    radii = np.where(believed, nearest[:, :-1] * FAINT_JUMP, 0).max(1)
    tied = np.flatnonzero(radii)
    first, second = [np.zeros(0, int)], [np.zeros(0, int)]
    for rows, squares in _squared_distances(points[tied]):
        radius = np.minimum(radii[tied[rows], None], radii[tied])
        own, other = np.nonzero(squares[:, : len(tied)] < radius)
        first.append(tied[rows[own]])
        second.append(tied[other])
    return np.concatenate(first), np.concatenate(second)


def _bounded(values: np.ndarray) -> np.ndarray:
    """As float32 with no NaN, and small enough to be squared and added up."""
    return np.asarray(np.nan_to_num(values.astype(np.float32).clip(-1e15, 1e15), copy=False))


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """Small grey versions, which ignore size, brightness, contrast and mirroring."""
    height, width = pictures.shape[-2:]
    planes = pictures.reshape(len(pictures), -1, height, width).astype(np.float32, copy=False)
    planes = _bounded(_pooling(height) @ planes @ _pooling(width).T)
    small = np.average(planes, 1, _LUMA if planes.shape[1] == len(_LUMA) else None)
    small -= small.mean((1, 2), keepdims=True)
    small /= small.std((1, 2), keepdims=True).clip(1e-12)
    left, right = small[..., : _GRID // 2], small[..., : _GRID // 2 - 1 : -1]
    return np.concatenate([left + right, abs(left - right)], -1).reshape(len(small), -1)


@lru_cache(256)
def _pooling(length: int) -> np.ndarray:
    """How much of each of `length` pixels lies in each cell of the grid."""
    edges = np.linspace(0, length, _GRID + 1, dtype=np.float32)[:, None]
    return np.diff((edges - np.arange(length, dtype=np.float32)).clip(0, 1), axis=0)


@lru_cache(16)
def _signs(folds: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (folds, _WIDTH))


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
