"""The few examples that the dashboard shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchstab.dashboard import results
from torchstab.dashboard.gallery import Gallery, Preview
from torchstab.dashboard.report import Report
from torchstab.dashboard.summary import caption, number
from torchstab.swaps import Key

PER_ROW = 6


@dataclass(frozen=True)
class Shown:
    """An example, and in a few words what was found about it."""

    caption: str
    finding: str
    preview: Preview

    @property
    def text(self) -> str | None:
        """The example itself, if it is no picture."""
        return self.preview.text


def shown_examples(report: Report) -> dict[str, list[Shown]]:
    """The audit's examples and then the monitor's, under their titles."""
    return audit_examples(report) | monitor_examples(report)


def audit_examples(report: Report) -> dict[str, list[Shown]]:
    """The most suspect examples, or the most memorized where labels were not judged."""
    if (audit := report.audit) is None or results.verdict(report).is_broken:
        return {}
    rows = results.example_rows(report)
    found = [_show(report, audit.gallery, row["key"], _finding(row)) for row in rows]
    titles = {None: "Most memorized examples", 0: "Least certain labels (none looks wrong)"}
    return {titles.get(audit.flagged, "Most suspect labels"): found} if found else {}


def monitor_examples(report: Report) -> dict[str, list[Shown]]:
    """What was swapped out, and the probe examples that this moved by more than noise."""
    effect, monitor = results.swap_effect(report), report.monitor
    if effect is None or monitor is None or results.verdict(report).is_broken:
        return {}
    swapped = [
        _show(
            report, monitor.gallery, key, f"loss {rise:+.2g}" + "\n(no finding)" * (rise <= noise)
        )
        for key, rise, noise in effect.changes.shown(PER_ROW)
    ]
    affected = [
        _show(report, monitor.probe_gallery, key, f"loss ±{change:.2g}")
        for key, change in effect.most_affected[:PER_ROW]
    ]
    groups = {"Swapped out": swapped, "Most affected": affected}
    return {title: found for title, found in groups.items() if found}


def _show(report: Report, gallery: Gallery, key: Key, finding: str) -> Shown:
    preview = gallery[key] if report.show_data else Preview()
    return Shown(caption(results.shown_key(report, key), preview.name), finding, preview)


def _finding(row: dict[str, Any]) -> str:
    label, predicted = (
        number(value) if isinstance(value, float) else value
        for value in (row.get("label"), row.get("predicted"))
    )
    if "label_score" not in row:
        return f"loss {row['memorization']:+.2g}"
    if label is None:
        return f"score {row['label_score']:.2f}"
    if not row.get("is_label_issue"):
        return f"{label}\n(not flagged)"
    return f"{label}" if predicted in (None, label) else f"{label}\n→ {predicted}?"
