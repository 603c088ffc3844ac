"""The report as one self-contained HTML page."""

from __future__ import annotations

import base64
import html
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np

from torchstab.answers.task import Task
from torchstab.dashboard import figures, results, shown, summary
from torchstab.dashboard.gallery import MAX_TEXT, Preview
from torchstab.dashboard.report import SHOWN_EXAMPLES, AuditFindings, Report
from torchstab.swaps import Key

# The limits of a page. The first two grow, so far, to take in the flagged examples.
MAX_ROWS, MAX_FLAGGED_ROWS = 5000, 20_000
MAX_PICTURES, MAX_FLAGGED_PICTURES = 500, 2000
MAX_CLASSES, MAX_CONFUSED_CLASSES = 100, 20
MAX_SETS, MAX_IN_A_SET = 20, 6
_SCORES = ("label_score", "is_label_issue", "memorization", "heldout_loss", "train_loss", "fold")


def render(report: Report, all_examples: bool, pictures: Mapping[str, bytes] | None = None) -> str:
    """The page.

    Args:
        report: The findings.
        all_examples: Show all the examples that fit. Otherwise the page is one for the logs: it
            shows the dashboard's few, and lists the other flagged ones by index and scores.
        pictures: The figures, if they have been drawn already.
    """
    if pictures is None:
        pictures = figures.pictures(report, with_examples=False)
    audit, details = report.audit, {}
    if audit is not None:
        details = {
            "table": _table(report, audit, all_examples),
            "classes": _classes(report, audit),
            "confusion": _confusion(report, audit),
            "conflicts": _sets(report, audit, audit.conflicts, all_examples),
            "related": _sets(report, audit, audit.related, all_examples),
        }
    page = _template().render(
        report=report,
        verdict=results.verdict(report),
        is_class_missed=bool(results.missed_classes(report)),
        headline=summary.headline(report),
        estimates=summary.estimate_rows(report),
        basis=report.reworded(" ".join(summary.basis(report))),
        sections=dict(summary.sections(report)),
        figures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        monitor=shown.monitor_examples(report),
        all_examples=all_examples,
        **details,
    )
    return page.encode(errors="replace").decode()  # A file's name need not be valid Unicode.


def in_notebook(report: Report) -> str:
    """The page in a frame of its own, which keeps its styles and script from the notebook."""
    page = html.escape(render(report, all_examples=False))
    return (
        f'<iframe title="torchstab report" sandbox="allow-scripts" srcdoc="{page}" '
        f'style="width: 100%; height: 720px; border: 0"></iframe>'
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchstab.dashboard"), autoescape=True
    )
    environment.filters |= {"thousands": "{:,}".format, "percent": summary.percent}
    environment.globals |= {"MAX_TEXT": MAX_TEXT}
    return environment.get_template("report.html")


def _table(report: Report, audit: AuditFindings, all_examples: bool) -> dict[str, Any]:
    """The rows, with the flagged ones first, and how many of them have been read and shown."""
    flagged = min(audit.flagged or 0, MAX_FLAGGED_ROWS)
    most = MAX_ROWS if all_examples else SHOWN_EXAMPLES
    most_pictures = int(np.clip(flagged, MAX_PICTURES, MAX_FLAGGED_PICTURES))
    rows = shown.example_rows(report, max(most, flagged))
    keys = audit.most_suspect(len(rows)).index.tolist()
    is_related = {key for keys in audit.related for key in keys}
    previews: list[Preview] = []
    pictured = 0
    for place, (key, row) in enumerate(zip(keys, rows, strict=True)):
        row["caption"] = shown.caption(row["key"], row.pop("name"))
        row["related"] = row.get("related") if key in is_related else None
        if place >= most and not all_examples:
            index = audit.examples.index.get_loc(key) if isinstance(key, str) else key
            rows[place] = {"caption": f"#{index}"} | {n: row[n] for n in _SCORES if n in row}
        elif report.show_data and place < most and pictured < most_pictures:
            previews.append(audit.gallery[key] if all_examples else audit.gallery[key].brief())
            row |= {"picture": previews[-1].url, "text": previews[-1].text}
            pictured += previews[-1].picture is not None
    return {
        "rows": summary.json_value(rows),
        "previewed": len(previews),
        "has_raw_numbers": any(preview.is_raw for preview in previews),
        "has_cut_text": any(len(preview.text or "") == MAX_TEXT for preview in previews),
        "failures": [preview.failure for preview in previews if preview.failure],
    }


def _classes(report: Report, audit: AuditFindings) -> list[dict[Any, Any]]:
    """A row for each class, or for those of least recall where there are too many."""
    if audit.by_class is None:
        return []
    names = audit.by_class.index if report.show_data else range(len(audit.by_class))
    table = audit.by_class.assign(name=names)
    table = table if len(table) <= MAX_CLASSES else table.nsmallest(MAX_CLASSES, "recall")
    return list(table.to_dict("records"))


def _confusion(report: Report, audit: AuditFindings) -> dict[str, Any] | None:
    """Counts by label and prediction, of the classes that are confused most often."""
    if audit.task not in (Task.MULTI_CLASS, Task.BINARY) or "predicted" not in audit.examples:
        return None
    pairs = audit.examples[["label", "predicted"]].to_numpy(float, na_value=-1)
    if not len(pairs := pairs[(pairs >= 0).all(1)].astype(int)):
        return None
    classes = np.unique(pairs)
    errors = np.bincount(pairs[pairs[:, 0] != pairs[:, 1]].ravel(), minlength=classes[-1] + 1)
    kept = np.sort(classes[np.argsort(-errors[classes], kind="stable")[:MAX_CONFUSED_CLASSES]])
    predictions = [pairs[pairs[:, 0] == label, 1] for label in kept]
    return {
        "names": shown.named(report, kept),
        "counts": [(own[:, None] == kept).sum(0).tolist() for own in predictions],
        "totals": [len(own) for own in predictions],
        "classes": len(classes),
    }


def _sets(
    report: Report, audit: AuditFindings, sets: Sequence[Sequence[Key]], all_examples: bool
) -> dict[str, Any]:
    """The first few of some sets of examples. In the logs, only their indices."""

    def card(key: Key) -> shown.Shown:
        if not (all_examples and report.show_data):
            index = audit.examples.index.get_loc(key) if isinstance(key, str) else key
            return shown.Shown(f"#{index}", "", Preview())
        preview, labels = audit.gallery[key].brief(), audit.examples.get("label")
        label = "" if labels is None else shown.label_text(shown.named(report, labels[key]))
        return shown.Shown(shown.caption(key, preview.name), label, preview)

    first = [(list(map(card, keys[:MAX_IN_A_SET])), len(keys)) for keys in sets[:MAX_SETS]]
    return {"first": first, "count": len(sets), "examples": sum(map(len, sets))}
