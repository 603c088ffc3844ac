"""One look for all figures: each series has its own colour and its own marker."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv*P"


def panels(rows: int, columns: int, title: str, height: float = 3.7) -> tuple[Figure, list[Axes]]:
    """A titled figure, and its axes row by row."""
    figure = Figure(figsize=(4.3 * columns, height * rows + 0.6), dpi=90, layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def series(number: int, *, sparse: bool = True) -> dict[str, Any]:
    """Line options. Sparse markers are staggered, so that curves that coincide both show."""
    return {
        "color": COLOURS[number],
        "marker": _MARKERS[number],
        "markersize": 5,
        "markevery": (0.03 * number, 0.21) if sparse else None,
    }


def log_spaced(steps: int, points: int = 60) -> NDArray[np.int64]:
    """Whole steps from 1 to `steps`, about evenly spaced on a log axis."""
    return np.unique(np.geomspace(1, steps, points).round().astype(np.int64))
