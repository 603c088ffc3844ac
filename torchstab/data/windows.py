"""Finding examples that are overlapping windows of a series or a text, in any order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, dijkstra

MIN_STEPS = 5
"""A shorter row of numbers is not looked at as a window."""

_MAX_MATCHED = 16
_PROBES = 32
_STRIDES_TRIED = 64
_MIXERS = np.random.default_rng(0).integers(2**62, size=_MAX_MATCHED)


@dataclass
class Timeline:
    """Where the examples stand in time. Those within `reach` of each other overlap.

    Attributes:
        starts: Each example's time. Separate series lie more than `reach` apart.
        series: For each example, the number of the series that it was cut from.
        gap: `reach`, counted in examples.
    """

    starts: np.ndarray
    series: np.ndarray
    reach: int
    gap: int

    @classmethod
    def in_order(cls, examples: int, gap: int) -> Timeline:
        """One series in the data set's order, as `gap=` describes it."""
        return cls(np.arange(examples), np.zeros(examples, int), gap, gap)

    def near(self, places: np.ndarray) -> np.ndarray:
        """For each example, whether it is or overlaps one of those at `places`."""
        own, starts = np.sort(self.starts[places]), self.starts
        after = np.searchsorted(own, starts + self.reach, "right")
        return np.asarray(after > np.searchsorted(own, starts - self.reach))


def traces_of(batch: np.ndarray) -> list[np.ndarray]:
    """For each axis that could be time, one number for each example and step."""
    axes = [1, 2] if batch.ndim == 3 else [1] if batch.ndim > 1 else []
    others = [tuple(set(range(1, batch.ndim)) - {axis}) for axis in axes]
    return [batch.sum(summed, dtype=np.float32) for summed in others]


def find_windows(traces: np.ndarray, span: int) -> Timeline | None:
    """The timeline, if most examples hold the beginning of another one. Each may have its scale.

    Args:
        traces: Examples x steps, with NaN after an example's end.
        span: How many steps an example covers, with its target.
    """
    count, steps = traces.shape
    if steps < MIN_STEPS:
        return None
    matched = _MAX_MATCHED if steps >= 48 else min(max(steps // 2, MIN_STEPS - 1), 8)
    stretches = sliding_window_view(traces, matched, axis=1)
    heads, owners = np.unique(_shape_hashes(stretches[:, 0]), return_index=True)

    def beginning_with(values: np.ndarray) -> np.ndarray:
        shapes = _shape_hashes(values)
        at = np.searchsorted(heads, shapes).clip(max=len(heads) - 1)
        return np.where((heads[at] == shapes) & (shapes != 0), owners[at], -1)

    def confirmed(rows: np.ndarray, shift: Any, others: np.ndarray) -> np.ndarray:
        """Whether the two go on alike, as a phrase that merely recurs in a text does not."""
        further = np.minimum(matched, stretches.shape[1] - 1 - shift)
        own, other = (
            _shape_hashes(stretches[rows, shift + further]),
            _shape_hashes(stretches[others, further]),
        )
        return np.asarray((others >= 0) & ((own == other) | (own == 0) | (other == 0)))

    # Padding and a shared prompt also shift, but they give few distinct beginnings.
    if 4 * len(heads) < count:
        return None
    rows = np.unique(np.linspace(0, count - 1, _PROBES, dtype=int))
    probes = stretches[rows, 1:]
    hits = confirmed(rows[:, None], np.arange(1, stretches.shape[1]), beginning_with(probes))
    # What also matches backwards does so by chance, as ramps and one-hot rows do.
    if hits.any(1).mean() < 0.4 or any(
        2 * (beginning_with(sign * probes[..., ::-1]) >= 0).sum() > hits.sum() for sign in (1, -1)
    ):
        return None
    seen = hits.argmax(1)[hits.any(1)] + 1
    stride = int(np.bincount(seen).argmax())
    following, shifts = np.full(count, -1), np.zeros(count, int)
    for shift in sorted({*seen, *range(stride, stretches.shape[1], stride)[:_STRIDES_TRIED]}):
        open_ends = np.flatnonzero(following < 0)
        others = beginning_with(stretches[open_ends, shift])
        following[open_ends] = np.where(confirmed(open_ends, shift, others), others, -1)
        shifts[open_ends] = shift
    return _timeline(following, shifts, span - 1, stride)


def _shape_hashes(stretches: np.ndarray) -> np.ndarray:
    """A hash of each stretch that ignores its level and scale. 0 if it is flat or has a NaN."""
    with np.errstate(all="ignore"):
        centred = stretches - stretches[..., :1]
        levels = np.rint(centred / abs(centred).max(-1, keepdims=True) * 1000)
    return np.asarray(np.nan_to_num(levels).astype(np.int64) @ _MIXERS[: levels.shape[-1]])


def _timeline(following: np.ndarray, shifts: np.ndarray, reach: int, stride: int) -> Timeline:
    count, linked = len(following), np.flatnonzero(following >= 0)
    ends = linked.astype(np.int32), following[linked].astype(np.int32)
    links = coo_array((shifts[linked], ends), (count, count)).tocsr()
    series = connected_components(links, directed=False)[1].astype(int)
    last = np.flatnonzero(following < 0)
    until_end = dijkstra(links, directed=False, indices=last, min_only=True)
    # A series that repeats itself exactly has no end.
    starts = np.where(np.isfinite(until_end), -until_end, stride * np.arange(count)).astype(int)
    return Timeline(starts + series * (np.ptp(starts) + reach + 1), series, reach, reach // stride)
