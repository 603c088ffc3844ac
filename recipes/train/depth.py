"""Pixels of more than 8 bits, and the one scale that takes a whole data set's down to 8.

A camera or scanner seldom fills the range of its file format. Scaling by that range turns the
images black, and scaling each by its own loses which of them are the bright ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

Ranges = Mapping[str, tuple[float, float]]
"""The values that become black and white, for "integer" and for "float" pixels."""

_USUAL_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
_STRAY_FACTOR = 8


class Extent(NamedTuple):
    """The values that one image uses."""

    kind: str
    darkest: float
    brightest: float


@dataclass(frozen=True)
class DeepImage:
    """Grey or RGB values as the file holds them, and their opacity if it has any."""

    values: np.ndarray
    alpha: Image.Image | None = None

    def __post_init__(self) -> None:
        if not np.isfinite(self.values).all():
            raise ValueError("some of its pixels are NaN or infinite")

    @property
    def extent(self) -> Extent:
        """A value counts if two neighbours reach it, which a hot or dead pixel does not."""
        padded = self.values.repeat(2, axis=1) if self.values.shape[1] == 1 else self.values
        pairs = [(padded[:, 1:], padded[:, :-1]), (padded[1:], padded[:-1])]
        darkest = min(np.maximum(*pair).min() for pair in pairs if pair[0].size)
        brightest = max(np.minimum(*pair).max() for pair in pairs if pair[0].size)
        return Extent(self._kind, *sorted((float(darkest), float(brightest))))

    def to_8_bits(self, ranges: Ranges) -> Image.Image:
        """Scale by `ranges`, or if they know no such pixels, by the bits that are in use."""
        black, white = ranges.get(self._kind) or _usual_range(self.values.min(), self.values.max())
        scaled = (self.values.astype(np.float32) - black) / (white - black)
        if np.mean((scaled < -1) | (scaled > 2)) > 0.5:
            raise ValueError(
                f"its pixels, from {self.values.min():g} to {self.values.max():g}, lie far outside "
                f"those of the training images, from {black:g} to {white:g}"
            )
        image = Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))
        if self.alpha is not None:
            image.putalpha(self.alpha)
        return image

    @property
    def _kind(self) -> str:
        return "float" if self.values.dtype.kind == "f" else "integer"


def common_ranges(extents: Iterable[Extent]) -> dict[str, tuple[float, float]]:
    """The ranges that hold all of these images, but for a few on a far larger scale."""
    by_kind: dict[str, list[tuple[float, float]]] = {}
    for kind, darkest, brightest in extents:
        by_kind.setdefault(kind, []).append((darkest, brightest))
    return {kind: _common_range(*np.transpose(ends)) for kind, ends in by_kind.items()}


def _common_range(darkest: np.ndarray, brightest: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(darkest, 0.1), np.quantile(brightest, 0.9)
    reach = _STRAY_FACTOR * (high - low) or np.inf
    black = darkest[darkest >= high - reach].min()
    white = brightest[brightest <= low + reach].max()
    return (float(black), float(white)) if black < white else _usual_range(black, white)


def _usual_range(darkest: float, brightest: float) -> tuple[float, float]:
    white = next((white for white in _USUAL_WHITES if white >= brightest), brightest)
    return min(float(darkest), 0.0), float(white)
