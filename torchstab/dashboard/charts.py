"""Our charts in TensorBoard's Custom Scalars tab, beside the user's own."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG

from torchstab import tags
from torchstab.dashboard.events import find_events

_CATEGORY = "torchstab"
_BANDS = {
    "Accuracy on new data, with its 95% interval": tags.AUDIT_ACCURACY,
    "Metric on new data, with its 95% interval": tags.AUDIT_METRIC,
    "Loss on new data, with its 95% interval": tags.AUDIT_LOSS,
    "Generalization gap, with its 95% interval": tags.AUDIT_GAP,
}
_FLOORS = (tags.CHAOS_FLOOR, tags.NOISE_FLOOR, tags.DISTANCE_BOUND)
_LINES = {
    "What the stopping rule judges by": (tags.SCORE,),
    "Stability against optimization error": (
        tags.STABILITY,
        tags.OPTIMIZATION_ERROR,
        tags.HELDOUT_LOSS,
    ),
    "Largest change of loss against loss": (tags.MAX_LOSS_CHANGE, tags.LOSS_BOUND, tags.PROBE_LOSS),
    "Distance, spread, floors and bound": (tags.DISTANCE, *tags.extremes(tags.DISTANCE), *_FLOORS),
}


Charts = dict[str, list[Any]]
"""By title, as `SummaryWriter.add_custom_scalars` takes them."""


def our_charts(logged: Collection[str], prefix: str) -> Charts:
    """A chart for whatever has been logged. `prefix` stands before each tag in the event files."""
    charts: Charts = {
        title: ["Margin", [prefix + each for each in (tag, *tags.interval(tag))]]
        for title, tag in _BANDS.items()
        if tags.interval(tag)[0] in logged
    }
    # A line's tag is a pattern, matched from the start.
    for title, lines in _LINES.items():
        if lines[0] in logged:
            charts[title] = ["Multiline", [f"{re.escape(prefix + tag)}$" for tag in lines]]
    if any(tag.startswith(tags.LAYERS) for tag in logged):
        charts["Distance by layer"] = ["Multiline", [re.escape(prefix + tags.LAYERS)]]
    return charts


def layout(ours: Charts, folder: str) -> dict[str, Charts]:
    """Our charts and the user's in `folder`, since TensorBoard reads only a run's last layout."""
    theirs = Layout()
    for event in find_events(folder, [CONFIG_SUMMARY_TAG]):
        for value in event.summary.value:
            if value.tag == CONFIG_SUMMARY_TAG:
                theirs = Layout.FromString(value.tensor.string_val[0])
    # Ours comes first: TensorBoard merges several runs' charts only into the first it meets.
    return {_CATEGORY: ours} | {
        category.title: {chart.title: _as_arguments(chart) for chart in category.chart}
        for category in theirs.category
        if category.title != _CATEGORY
    }


def _as_arguments(chart: Any) -> list[Any]:
    for series in chart.margin.series:
        return ["Margin", [series.value, series.lower, series.upper]]
    return ["Multiline", list(chart.multiline.tag)]
