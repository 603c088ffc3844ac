"""The dashboard's figures."""

from __future__ import annotations

import math
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from torchstab.dashboard.report import Report
from torchstab.measures.distances import late_growth

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#555555"
_SIZE, _DPI = (5.2, 3.7), 110
_MAX_POINTS = 400
_MAX_LABEL = 28


def figures(report: Report) -> dict[str, Figure]:
    """The figures that `report` has readings for, by name."""
    drawers: dict[str, Callable[[Report], Figure | None]] = {
        "growth": _growth,
        "layers": _layers,
        "tradeoff": _tradeoff,
        "examples": _examples,
    }
    # Layer names and keys are the user's text, in which a $ is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        drawn = {name: draw(report) for name, draw in drawers.items()}
    return {name: figure for name, figure in drawn.items() if figure is not None}


def _axes(left: float = 0.16) -> tuple[Figure, Axes]:
    figure = Figure(figsize=_SIZE, dpi=_DPI)
    return figure, figure.add_axes((left, 0.14, 0.96 - left, 0.77))


def _series(report: Report, tag: str) -> np.ndarray:
    """Steps and values as two rows, thinned to what a figure can show."""
    points = np.array(report.history.get(tag, []), dtype=float).reshape(-1, 2)
    if len(points) > _MAX_POINTS:
        early = np.geomspace(1, len(points), _MAX_POINTS // 2) - 1
        even = np.linspace(0, len(points) - 1, _MAX_POINTS // 2)
        points = points[np.unique(np.concatenate([early, even]).round().astype(int))]
    return points.T


def _growth(report: Report) -> Figure | None:
    tag = "stability/parameter_distance"
    steps, distances = _series(report, tag)
    if not (distances > 0).any():
        return None
    figure, axes = _axes()
    axes.plot(steps + 1, distances, ".-", color=BLUE, label="distance")
    if f"{tag}_min" in report.history:
        low, high = (_series(report, f"{tag}_{end}")[1] for end in ("min", "max"))
        axes.fill_between(steps + 1, low, high, color=BLUE, alpha=0.2, lw=0, label="over shadows")
    for name, color, style in (
        ("chaos_floor", ORANGE, "-"),
        ("noise_floor", GREY, "-"),
        ("distance_bound", GREEN, "--"),
        ("convex_reference", GREEN, ":"),
    ):
        x, y = _series(report, f"stability/{name}")
        if len(x):
            axes.plot(x + 1, y, style, color=color, label=name.replace("_", " "))
    if math.isfinite(slope := late_growth(report.history[tag])):
        x = np.array([report.history[tag][len(report.history[tag]) // 10][0], steps[-1]]) + 1
        axes.plot(x, distances[-1] * (x / x[1]) ** slope, "k--", label=f"slope {slope:.2f}")
    axes.set(xscale="log", yscale="log", xlabel="step", ylabel="parameter distance")
    axes.set_title("Growth of the distance")
    for axis, (start, end) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        plain = FuncFormatter(lambda value, _: f"{value:g}")
        axis.set_major_formatter(plain)
        axis.set_minor_formatter(plain if end < 8 * start else NullFormatter())
    axes.legend(fontsize=9)
    return figure


def _layers(report: Report) -> Figure | None:
    layers = report.layers
    if not layers:
        return None
    steps = sorted({step for points in layers.values() for step, _ in points})
    steps = steps[:: -math.ceil(len(steps) / _MAX_POINTS)][::-1]
    by_step = [dict(points) for points in layers.values()]
    table = [[100 * values.get(step, math.nan) for step in steps] for values in by_step]
    labels = [name if len(name) <= _MAX_LABEL else f"…{name[1 - _MAX_LABEL :]}" for name in layers]
    figure, axes = _axes(left=0.05 + 0.0135 * max(map(len, labels)))
    mesh = axes.pcolormesh(steps, range(len(layers)), table, shading="nearest", vmin=0)
    axes.set_yticks(range(len(layers)), labels, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.invert_yaxis()
    axes.set(xlabel="step", title="Distance by layer")
    figure.colorbar(mesh, label="normalized distance (%)")
    return figure


def _tradeoff(report: Report) -> Figure | None:
    curves = {
        "early_stopping/optimization_error": ("optimization error", BLUE),
        "early_stopping/stability": ("stability", ORANGE),
        "early_stopping/heldout_loss": ("their sum, the held-out loss", GREEN),
        "early_stopping/heldout_metric": ("held-out metric", GREY),
    }
    if not curves.keys() & report.history.keys():
        curves = {
            "stability/probe_loss": ("loss on the probe", BLUE),
            "stability/max_loss_change": ("stability (largest change of loss)", ORANGE),
        }
    if not curves.keys() & report.history.keys():
        return None
    figure, axes = _axes()
    for tag, (label, color) in curves.items():
        steps, values = _series(report, tag)
        if len(steps):
            axes.plot(steps, values, ".-", color=color, label=label)
        if f"{tag}_stderr" in report.history:
            error = _series(report, f"{tag}_stderr")[1]
            axes.fill_between(steps, values - error, values + error, color=color, alpha=0.2, lw=0)
    if report.best_step is not None:
        axes.axvline(report.best_step, color=RED, ls="--", label="chosen stop")
    axes.set(xlabel="step", ylabel="loss", title="Stability against optimization error")
    axes.legend(fontsize=9)
    return figure


def _examples(report: Report) -> Figure | None:
    roles = list(dict.fromkeys(example.role for example in report.examples))
    if not roles:
        return None
    figure = Figure(figsize=_SIZE, dpi=_DPI)
    for row, role in enumerate(roles):
        top = 0.95 - 0.48 * row
        figure.text(0.02, top - 0.02, role.capitalize(), weight="bold")
        for column, example in enumerate(e for e in report.examples if e.role == role):
            left = 0.02 + 0.162 * column
            change = "" if example.loss_change is None else f"\nloss ±{example.loss_change:.2g}"
            caption = f"#{str(example.key)[-12:]}{change}"
            below = 0.07 if example.picture is None else 0.31
            figure.text(left + 0.075, top - below, caption, ha="center", va="top", size=8)
            if example.picture is not None:
                axes = figure.add_axes((left, top - 0.3, 0.15, 0.25))
                axes.imshow(example.picture)
                axes.set_axis_off()
    return figure
