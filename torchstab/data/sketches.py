"""A short row of numbers for each example, by which examples that look alike can be found."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

_GRID = 12
_WIDTH = _GRID**2
_FREQUENCIES = np.hypot(*np.indices((_GRID, _GRID)))
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def sketch(batch: np.ndarray, is_text: bool) -> list[np.ndarray]:
    """A short row for each example, close to those of similar ones. Pictures get two such rows."""
    if batch.ndim == 2 and (is_text or batch.dtype == np.int64):
        return [_runs_of_three(batch)]
    sides = sorted(np.argsort(batch.shape[1:], kind="stable")[-2:] + 1)
    if batch.size and len(sides) == 2 and min(batch.shape[side] for side in sides) >= 8:
        pictures = np.moveaxis(batch, sides, (-2, -1)).astype(np.float32, copy=False)
        return [_thumbnails(pictures), _spectra(pictures)]
    rows = _bounded(batch).reshape(len(batch), batch[0].size)
    # Columns are added up with random signs, which keeps distances about as they were.
    folds = max(math.ceil(rows.shape[1] / _WIDTH), 1)
    padded = np.zeros((len(rows), folds * _WIDTH), np.float32)
    padded[:, : rows.shape[1]] = rows
    if folds == 1:
        return [padded]
    return [np.einsum("nfw,fw->nw", padded.reshape(-1, folds, _WIDTH), _signs(folds))]


def _runs_of_three(batch: np.ndarray) -> np.ndarray:
    """For tokens or the bytes of a text: the runs of three that occur in each, hashed."""
    sketches = np.zeros((len(batch), _WIDTH), np.float32)
    for counts, row in zip(sketches, batch.astype(np.uint64), strict=True):
        runs = np.unique(((row[:-2] * _MIXER + row[1:-1]) * _MIXER + row[2:]) * _MIXER)
        hashes = (runs >> np.uint64(40)).astype(int)
        counts += np.bincount(hashes // 2 % _WIDTH, hashes % 2 * 2 - 1, _WIDTH)
    return _of_unit_length(sketches)


def _bounded(values: np.ndarray) -> np.ndarray:
    """As float32 with no NaN, and small enough to be squared and added up."""
    return np.asarray(np.nan_to_num(values.astype(np.float32).clip(-1e15, 1e15), copy=False))


def _of_unit_length(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9), np.float32)


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """Small grey versions, which ignore size, brightness, contrast and mirroring."""
    small = _grey_in(_pooling, pictures)
    small -= small.mean((1, 2), keepdims=True)
    small /= small.std((1, 2), keepdims=True).clip(1e-12)
    left, right = small[..., : _GRID // 2], small[..., : _GRID // 2 - 1 : -1]
    return np.concatenate([left + right, abs(left - right)], -1).reshape(len(small), -1)


def _spectra(pictures: np.ndarray) -> np.ndarray:
    """The strength of each low frequency. That ignores shifts too, but not noise or blur."""
    waves = _grey_in(_waves, pictures).reshape(-1, 2, _GRID, 2, _GRID)
    strengths = np.sqrt(np.square(waves).sum((1, 3)))
    # Unweighted, the lowest frequencies would decide, and pictures differ least in those.
    return _of_unit_length((strengths * _FREQUENCIES**0.5).reshape(len(waves), -1))


def _grey_in(basis: Callable[[int], np.ndarray], pictures: np.ndarray) -> np.ndarray:
    """Grey versions, with both axes in the `basis` for their length."""
    height, width = pictures.shape[-2:]
    planes = pictures.reshape(len(pictures), -1, height, width)
    planes = _bounded(basis(height) @ planes @ basis(width).T)
    return np.asarray(np.average(planes, 1, _LUMA if planes.shape[1] == len(_LUMA) else None))


@lru_cache(256)
def _pooling(length: int) -> np.ndarray:
    """How much of each of `length` pixels lies in each cell of the grid."""
    edges = np.linspace(0, length, _GRID + 1, dtype=np.float32)[:, None]
    return np.diff((edges - np.arange(length, dtype=np.float32)).clip(0, 1), axis=0)


@lru_cache(256)
def _waves(length: int) -> np.ndarray:
    """The cosines, and then the sines, of the lowest frequencies over `length` pixels."""
    angles = 2 * np.pi / length * np.outer(np.arange(_GRID), np.arange(length))
    return np.vstack([np.cos(angles), np.sin(angles)], dtype=np.float32)


@lru_cache(16)
def _signs(folds: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (folds, _WIDTH))
