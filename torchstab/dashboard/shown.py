"""Single examples and numbers, as the summary, the page and TensorBoard show them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torchstab.answers.task import Task
from torchstab.dashboard import results
from torchstab.dashboard.gallery import Gallery, Preview
from torchstab.dashboard.report import SHOWN_EXAMPLES, Report
from torchstab.swaps import Key

PER_ROW = 6
SWAPPED_OUT, MOST_AFFECTED = "Swapped out", "Most affected"


@dataclass(frozen=True)
class Shown:
    """An example, and in a few words what was found about it."""

    caption: str
    finding: str
    preview: Preview


def number(value: float | None) -> str:
    """Three digits, with no exponent for the sizes that people read without one."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 99.9 < abs(value) < 1e7 else f"{value:#.3g}"


def label_text(label: Any) -> str:
    """A class, a value, or several of either."""
    if isinstance(label, list):
        return ", ".join(map(label_text, label)) or "no class"
    return number(label) if isinstance(label, float) else str(label)


def shown_key(report: Report, key: Key) -> Key | None:
    """`key`, or None if it is text and data must not be shown: it may be the data itself."""
    return key if report.show_data or not isinstance(key, str) else None


def caption(key: Key | None, name: str | None = None) -> str:
    """What an example is called."""
    return name or ("an example" if key is None else key if isinstance(key, str) else f"#{key}")


def named(report: Report, label: Any) -> Any:
    """A label as plain values, with classes by name."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple):
        return [named(report, each) for each in label]
    audit = report.audit
    names = audit.class_names if audit and audit.class_names and report.show_data else ()
    return str(names[label]) if type(label) is int and 0 <= label < len(names) else label


def example_rows(report: Report, count: int = SHOWN_EXAMPLES) -> list[dict[str, Any]]:
    """The audit's most suspect examples, as plain values."""
    if (audit := report.audit) is None:
        return []
    table = audit.most_suspect(count)
    if not report.show_data:
        table = table.drop(columns=["label", "predicted", "worst_part"], errors="ignore")
    rows = []
    for key, values in zip(table.index.tolist(), table.to_dict("records"), strict=True):
        row: dict[str, Any] = {"key": shown_key(report, key)}
        row["name"] = audit.gallery.name(key) if report.show_data else None
        row |= {str(column): value for column, value in values.items()}
        row |= {name: named(report, row[name]) for name in ("label", "predicted") if name in row}
        if row.get("fold", 0) < 0:  # No fold held it out, so nothing is known of it.
            row = {name: row[name] if name in ("key", "name") else None for name in row}
        if (part := row.get("worst_part")) is not None:
            is_class = audit.task is Task.MULTI_LABEL
            row["worst_part"] = None if part < 0 else named(report, part) if is_class else part
        rows.append(row)
    return rows


def audit_examples(report: Report) -> dict[str, list[Shown]]:
    """The most suspect examples, or the most memorized where labels were not judged."""
    if (audit := report.audit) is None or results.verdict(report).is_broken:
        return {}
    found = [
        _show(report, audit.gallery, row["key"], _finding(row)) for row in example_rows(report)
    ]
    titles = {None: "Most memorized examples", 0: "Least certain labels (none looks wrong)"}
    return {titles.get(audit.flagged, "Most suspect labels"): found} if found else {}


def monitor_examples(report: Report) -> dict[str, list[Shown]]:
    """What was swapped out, and the probe examples that this moved by more than noise."""
    effect, monitor = results.swap_effect(report), report.monitor
    if effect is None or monitor is None or results.verdict(report).is_broken:
        return {}
    swapped = [
        _show(
            report, monitor.gallery, key, f"loss {rise:+.2g}" + "\n(only noise)" * (rise <= noise)
        )
        for key, rise, noise in effect.changes.shown(PER_ROW)
    ]
    affected = [
        _show(report, monitor.probe_gallery, key, f"loss ±{change:.2g}")
        for key, change in effect.most_affected[:PER_ROW]
    ]
    groups = {SWAPPED_OUT: swapped, MOST_AFFECTED: affected}
    return {title: found for title, found in groups.items() if found}


def _show(report: Report, gallery: Gallery, key: Key, finding: str) -> Shown:
    preview = gallery[key].brief() if report.show_data else Preview()
    return Shown(caption(shown_key(report, key), preview.name), finding, preview)


def _finding(row: dict[str, Any]) -> str:
    if row["memorization"] is None:
        return "not held out"
    if math.isnan(row.get("label_score", math.nan)):
        return f"loss {row['memorization']:+.2g}"
    if "label" not in row:
        return f"score {row['label_score']:.2f}"
    label, predicted = label_text(row["label"]), label_text(row["predicted"])
    if not row.get("is_label_issue"):
        return f"{label}\n(not flagged)"
    return label if predicted == label else f"{label}\n→ {predicted}?"
