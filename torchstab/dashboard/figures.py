"""The dashboard's figures."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath

import numpy as np
import PIL.Image
import PIL.ImageOps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from torchstab import tags
from torchstab.answers.task import Task
from torchstab.dashboard import canvas
from torchstab.dashboard.canvas import BLUE, GREEN, GREY, ORANGE, PIXELS, RED, add_legend, new_axes
from torchstab.dashboard.gallery import shortened
from torchstab.dashboard.report import Report
from torchstab.dashboard.results import verdict
from torchstab.dashboard.shown import PER_ROW, Shown, audit_examples, monitor_examples
from torchstab.measures.distances import late_growth

_MAX_POINTS, _MAX_DOTS = 400, 5000
_MAX_LABEL = 24
_MAX_CAPTION = 14
_TILE = 84


def figures(report: Report, with_examples: bool = True) -> dict[str, Figure]:
    """The figures that `report` has readings for, by name."""
    drawers: dict[str, Callable[[Report], Figure | None]] = {
        "estimates": _estimates,
        "predictions": _predictions,
        "gap": _gap,
        "memorization": _memorization,
        "tradeoff": _tradeoff,
        "growth": _growth,
        "layers": _layers,
    }
    if with_examples:
        drawers["suspects"] = lambda report: _examples(audit_examples(report))
        drawers["examples"] = lambda report: _examples(monitor_examples(report))
    with canvas.style():
        drawn = {name: draw(report) for name, draw in drawers.items()}
    return {name: figure for name, figure in drawn.items() if figure is not None}


def pictures(report: Report, with_examples: bool = True) -> dict[str, bytes]:
    """The figures as PNG files."""
    with canvas.style():
        return {name: canvas.as_png(each) for name, each in figures(report, with_examples).items()}


def _series(report: Report, tag: str, steps: np.ndarray | None = None) -> np.ndarray:
    """Steps and values as two rows: at `steps`, or else thinned to what a figure can show."""
    points = np.array(report.history.get(tag, []), dtype=float).reshape(-1, 2)
    if steps is not None:
        values = dict(points.tolist())
        points = np.array([(step, values.get(step, math.nan)) for step in steps]).reshape(-1, 2)
    elif len(points) > _MAX_POINTS:
        early = np.geomspace(1, len(points), _MAX_POINTS // 2) - 1
        even = np.linspace(0, len(points) - 1, _MAX_POINTS // 2)
        kept = np.flatnonzero(points[:, 0] == report.kept_step)
        points = points[np.unique(np.concatenate([early, even, kept]).round().astype(int))]
    return np.where(np.isfinite(points), points, math.nan).T


def _curve(axes: Axes, report: Report, tag: str, label: str, color: str) -> None:
    """Draw a reading, with its interval if it has one."""
    steps, values = _series(report, tag)
    if len(steps):
        axes.plot(steps, values, ".-" if len(steps) <= 40 else "-", color=color, label=label)
    if tags.interval(tag)[0] in report.history:
        low, high = (_series(report, end, steps)[1] for end in tags.interval(tag))
        axes.fill_between(steps, low, high, color=color, alpha=0.2, lw=0)


def _mark_kept(axes: Axes, report: Report, offset: int = 0) -> None:
    if report.kept_step is not None:
        axes.axvline(report.kept_step + offset, color=RED, ls="--", lw=1, label="kept weights")


def _estimates(report: Report) -> Figure | None:
    tag = next((t for t in (tags.AUDIT_METRIC, tags.AUDIT_ACCURACY) if t in report.history), None)
    if tag is None:
        return None
    name = tag.removeprefix(tags.AUDIT)
    name = report.audit.titles.get(name, name) if report.audit else name
    axes = new_axes(f"{name[0].upper()}{name[1:]} on new data", "step", name)
    _curve(axes, report, tag, "out of fold, with its 95% interval", GREEN)
    if tag == tags.AUDIT_ACCURACY:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.4g}%"))
    _mark_kept(axes, report)
    return add_legend(axes)


def _predictions(report: Report) -> Figure | None:
    audit = report.audit if verdict(report).has_figures else None
    if not (
        audit and audit.task is Task.REGRESSION and report.show_data and "label" in audit.examples
    ):
        return None
    table = audit.examples[audit.examples["fold"] >= 0]
    is_flagged = table.get("is_label_issue", table["fold"] < 0).to_numpy(bool)
    axes = new_axes("Out-of-fold predictions against targets", "target", "predicted", left=0.18)
    for rows, color, label in (
        (table[~is_flagged], BLUE, "examples"),
        (table[is_flagged], ORANGE, "flagged"),
    ):
        if len(rows := rows.iloc[:: len(rows) // _MAX_DOTS + 1]):
            x, y = (np.ravel(rows[column].tolist()) for column in ("label", "predicted"))
            axes.plot(x, y, ".", color=color, alpha=0.5 if color == BLUE else 1, label=label)
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    ends = max(left, bottom), min(right, top)
    axes.plot(ends, ends, "--", color=GREY, lw=1, label="exactly right")
    return add_legend(axes)


def _gap(report: Report) -> Figure | None:
    if tags.AUDIT_GAP not in report.history:
        return None
    axes = new_axes("Generalization gap, with 95% intervals", "step", "loss")
    _curve(axes, report, tags.AUDIT_LOSS, "held-out loss", GREEN)
    _curve(axes, report, tags.AUDIT_TRAIN_LOSS, "training loss", BLUE)
    _curve(axes, report, tags.AUDIT_GAP, "gap", ORANGE)
    _mark_kept(axes, report)
    return add_legend(axes)


def _memorization(report: Report) -> Figure | None:
    if report.audit is None or "memorization" not in (table := report.audit.examples):
        return None
    values = table["memorization"].to_numpy(float)
    if not (is_known := np.isfinite(values)).any():
        return None
    axes = new_axes("Spread of memorization", "held-out loss minus training loss", "examples")
    counts, edges = np.histogram(values[is_known], 40)
    axes.stairs(counts, edges, fill=True, color=BLUE, label="all examples")
    if report.audit.flagged and "is_label_issue" in table:
        flagged = np.histogram(values[is_known & table["is_label_issue"].to_numpy(bool)], edges)[0]
        axes.stairs(flagged, edges, fill=True, color=ORANGE, label="flagged labels")
    axes.axvline(values[is_known].mean(), color="black", ls="--", lw=1, label="mean: the gap")
    axes.set(yscale="log", ylim=(0.7, max(1.5 * counts.max(), 10)))
    canvas.log_ticks(axes.yaxis)
    return add_legend(axes)


def _tradeoff(report: Report) -> Figure | None:
    stop = report.stop
    if stop is not None and stop.rule != "crossing" and tags.SCORE in report.history:
        return _judged(report)
    for stability, error, labels in (
        (tags.STABILITY, tags.OPTIMIZATION_ERROR, ("stability", "optimization error")),
        (tags.MAX_LOSS_CHANGE, tags.PROBE_LOSS, ("largest change of a loss", "loss on the probe")),
    ):
        if stability in report.history:
            axes = new_axes("Stability against optimization error", "step", "loss")
            _curve(axes, report, stability, labels[0], ORANGE)
            _curve(axes, report, error, labels[1], BLUE)
            _curve(axes, report, tags.HELDOUT_LOSS, "held-out loss", GREEN)
            _mark_kept(axes, report)
            return add_legend(axes)
    return None


def _judged(report: Report) -> Figure:
    """What the rule judged by, at a scale on which its choice can be seen."""
    stop = report.stop
    assert stop is not None
    axes = new_axes("What the stopping rule judged by", "step", "")
    _curve(axes, report, tags.SCORE, stop.judged, GREEN)
    steps, scores = _series(report, tags.SCORE)
    sign = -1 if stop.higher_is_better else 1
    if np.isfinite(scores).any():
        best = sign * np.nanmin(sign * scores)
        margins = _series(report, tags.SCORE_MARGIN, steps)[1]
        if (margins > 0).any():
            ties = best + sign * np.nan_to_num(margins)
            label = "within noise of the best"
            axes.fill_between(steps, best, ties, color=GREY, alpha=0.2, lw=0, label=label)
    if (kept := report.at(tags.SCORE, stop.kept_step)) is not None:
        label = f"chosen: epoch {stop.kept_epoch}"
        axes.plot([stop.kept_step or 0], [kept], "o", color=RED, ms=8, label=label)
    if stop.stopped_step is not None:
        label = f"stopped: epoch {stop.stopped_epoch}"
        axes.axvline(stop.stopped_step, color=GREY, ls=":", label=label)
    return add_legend(axes)


def _growth(report: Report) -> Figure | None:
    steps, distances = _series(report, tags.DISTANCE)
    if not (distances > 0).any():
        return None
    axes = new_axes("Growth of the distance", "step", "parameter distance")
    axes.plot(steps + 1, distances, ".-" if len(steps) <= 40 else "-", color=BLUE, label="distance")
    if tags.extremes(tags.DISTANCE)[0] in report.history:
        low, high = (_series(report, end, steps)[1] for end in tags.extremes(tags.DISTANCE))
        axes.fill_between(steps + 1, low, high, color=BLUE, alpha=0.2, lw=0)
    for tag, color, style in (
        (tags.CHAOS_FLOOR, ORANGE, "-"),
        (tags.NOISE_FLOOR, GREY, "-"),
        (tags.DISTANCE_BOUND, GREEN, "--"),
        (tags.CONVEX_REFERENCE, GREEN, ":"),
    ):
        x, y = _series(report, tag)
        if len(x):
            label = tag.removeprefix(tags.MONITOR).replace("_", " ")
            axes.plot(x + 1, y, style, color=color, label=label)
    step = report.latest_step(tags.DISTANCE)
    points = [point for point in report.history[tags.DISTANCE] if point[0] <= (step or 0)]
    if math.isfinite(slope := late_growth(points)):
        x = np.array([points[len(points) // 10][0], points[-1][0]]) + 1
        axes.plot(x, points[-1][1] * (x / x[1]) ** slope, "k--", lw=1, label=f"slope {slope:.2f}")
    _mark_kept(axes, report, offset=1)
    axes.set(xscale="log", yscale="log")
    canvas.log_ticks(axes.xaxis)
    canvas.log_ticks(axes.yaxis)
    return add_legend(axes)


def _layers(report: Report) -> Figure | None:
    if len(layers := report.layers) < 2:
        return None
    steps = np.array(sorted({step for points in layers.values() for step, _ in points}))
    steps = steps[:: -math.ceil(len(steps) / _MAX_POINTS)][::-1]
    table = [_series(report, tags.LAYERS + name, steps)[1] for name in layers]
    labels = [_last_characters(name, _MAX_LABEL) for name in layers]
    left = 0.05 + 0.0125 * max(map(len, labels))
    axes = new_axes("Normalized distance by layer", "step", "", left, right=0.84)
    axes.set_position((left, 0.125, 0.84 - left, 0.76))
    # Each reading covers the steps since the one before.
    mesh = axes.pcolormesh([-1, *steps], np.arange(len(layers) + 1) - 0.5, table, vmin=0)
    axes.set_yticks(range(len(layers)), labels, fontsize=8)
    axes.invert_yaxis()
    figure = axes.figure
    assert isinstance(figure, Figure)
    bar = figure.add_axes((0.855, 0.125, 0.025, 0.76))
    figure.colorbar(mesh, bar, ticks=MaxNLocator(3), format="%.2g").ax.tick_params(labelsize=8)
    return figure


def _examples(groups: Mapping[str, Sequence[Shown]]) -> Figure | None:
    """Two rows of pictures. Text goes to the Text tab, where any script can be read."""
    if not any(each.preview.picture for group in groups.values() for each in group):
        return None
    figure, sheet = canvas.new_figure(), PIL.Image.new("RGB", PIXELS, "white")
    (width, height), top = PIXELS, 0
    for title, group in groups.items():
        figure.text(0.02, 1 - (top + 12) / height, title, size=11, weight="bold", va="top")
        top += 40
        for place, each in enumerate(group):
            x, y = 10 + 98 * (place % PER_ROW), top + 170 * (place // PER_ROW)
            if (image := each.preview.picture) is not None:
                tile = PIL.ImageOps.contain(image, (_TILE, _TILE), PIL.Image.Resampling.NEAREST)
                sheet.paste(tile, (x + (_TILE - tile.width) // 2, y + (_TILE - tile.height) // 2))
            lines = [_last_characters(PurePath(each.caption).name, _MAX_CAPTION)]
            lines += [shortened(line, _MAX_CAPTION) for line in each.finding.split("\n")]
            where = ((x + _TILE / 2) / width, 1 - (y + _TILE + 6) / height)
            figure.text(*where, "\n".join(lines), ha="center", va="top", size=7.5)
        top += 160
    figure.figimage(np.asarray(sheet), zorder=-1)
    return figure


def _last_characters(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"
