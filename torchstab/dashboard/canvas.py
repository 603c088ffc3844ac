"""The look that all figures share, and what keeps them cheap to draw."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#555555"
PIXELS, _DPI = (600, 420), 110
_MOST_TICKS = 6


@contextmanager
def style() -> Iterator[None]:
    """Our look, whatever the user's settings for their own figures."""
    ours: dict[Any, Any] = {
        "text.parse_math": False,  # In the user's names, a $ is not mathematics.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "lines.markersize": 4,
    }
    with matplotlib.style.context(["default", ours]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_figure() -> Figure:
    """An empty figure. Nothing is laid out automatically, which would take a second drawing."""
    return Figure(figsize=(PIXELS[0] / _DPI, PIXELS[1] / _DPI), dpi=_DPI)


def new_axes(title: str, x: str, y: str, left: float = 0.16, right: float = 0.97) -> Axes:
    """The one axes of a new figure, with room above it for a legend."""
    figure = new_figure()
    figure.text(0.02, 0.97, title, size=11, weight="bold", va="top")
    axes = figure.add_axes((left, 0.125, right - left, 0.68))
    axes.set(xlabel=x, ylabel=y)
    axes.set_title("", y=1)  # With a fixed place, the ticks are not measured for it.
    axes.xaxis.set_label_coords(0.5, -0.11)
    axes.yaxis.set_label_coords(0.045, 0.465, figure.transFigure)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x == "step"))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return axes


def add_legend(axes: Axes) -> Figure:
    """Name the curves above the axes, where the names hide nothing, and return the figure."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    labels = axes.get_legend_handles_labels()[1]
    columns = 3 if max(map(len, labels)) < 22 else 2
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0.01, 0.93), "ncols": columns}
    figure.legend(frameon=False, fontsize=9, labelspacing=0.2, columnspacing=1.2, **place)
    return figure


def log_ticks(axis: Axis) -> None:
    """Give a logarithmic axis two to six round ticks, however short or long it is."""
    start, end = sorted(axis.get_view_interval())
    powers = 10.0 ** np.arange(math.floor(math.log10(start)), math.ceil(math.log10(end)) + 1)
    rounds = (np.outer(powers, digits).ravel() for digits in ([1], [1, 3], [1, 2, 5]))
    for ticks in (*rounds, np.asarray(MaxNLocator(4).tick_values(start, end))):
        inside = ticks[(start <= ticks) & (ticks <= end)]
        if len(inside) >= 3:
            break
    axis.set_major_locator(FixedLocator(inside[:: math.ceil(len(inside) / _MOST_TICKS)].tolist()))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def as_png(figure: Figure) -> bytes:
    """Draw a figure. A palette makes the file a third of the size, and quicker to write."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = PIL.Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    if not figure.images:
        image = image.quantize(method=PIL.Image.Quantize.FASTOCTREE)
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        palette[palette.min(axis=1) > 250] = 255  # The background was averaged with near whites.
        image.putpalette(palette.ravel().tolist())
    image.save(file := io.BytesIO(), "png", compress_level=3)
    return file.getvalue()
