"""Our charts in TensorBoard's Custom Scalars tab, beside the user's own."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG
from torch.utils.tensorboard.summary import custom_scalars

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


class Charts:
    """Keeps one layout with the user's charts and ours: TensorBoard reads only a run's last."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._prefix = prefix
        self._ours: dict[str, list[Any]] = {}
        self._theirs: list[Any] = []
        for event in find_events(folder, [CONFIG_SUMMARY_TAG]):
            self.extend(event.summary)

    def extend(self, summary: Any) -> None:
        """Add ours to a layout of the user's, as it is being written."""
        for value in summary.value:
            if value.tag == CONFIG_SUMMARY_TAG:
                categories = Layout.FromString(value.tensor.string_val[0]).category
                self._theirs = [each for each in categories if each.title != _CATEGORY]
                value.CopyFrom(self._layout().value[0])

    def update(self, logged: Collection[str]) -> Any | None:
        """The layout with a chart for whatever has been logged, unless it is unchanged."""
        charts: dict[str, list[Any]] = {
            title: ["Margin", [self._prefix + each for each in (tag, *tags.interval(tag))]]
            for title, tag in _BANDS.items()
            if tags.interval(tag)[0] in logged
        }
        # A line's tag is a pattern, matched from the start.
        for title, lines in _LINES.items():
            if lines[0] in logged:
                charts[title] = ["Multiline", [f"{re.escape(self._prefix + t)}$" for t in lines]]
        if any(tag.startswith(tags.LAYERS) for tag in logged):
            charts["Distance by layer"] = ["Multiline", [re.escape(self._prefix + tags.LAYERS)]]
        if charts == self._ours:
            return None
        self._ours = charts
        return self._layout()

    def _layout(self) -> Any:
        summary = custom_scalars({_CATEGORY: self._ours} if self._ours else {})
        stored = summary.value[0].tensor.string_val
        ours = Layout.FromString(stored[0]).category
        # Ours comes first: TensorBoard merges several runs' charts only into the first it meets.
        stored[0] = Layout(category=[*ours, *self._theirs]).SerializeToString()
        return summary
