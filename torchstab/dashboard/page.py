"""The report as one self-contained HTML page."""

from __future__ import annotations

import base64
import html
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from torchstab.dashboard import figures, results, summary
from torchstab.dashboard.report import SHOWN_EXAMPLES, Report
from torchstab.dashboard.shown import monitor_examples

MAX_ROWS = 5000
"""A page lists this many of the most suspect examples. `examples()` has them all."""
MAX_PICTURES = 500
"""So many of them come with their pictures. Text is small, and always comes."""

_COLUMNS = {
    "label": "label",
    "predicted": "suggested",
    "label_score": "label score",
    "memorization": "memorization",
    "heldout_loss": "held-out loss",
    "train_loss": "training loss",
    "fold": "fold",
}


def render(report: Report, all_examples: bool, pictures: Mapping[str, bytes] | None = None) -> str:
    """The page.

    Args:
        report: The findings.
        all_examples: List up to `MAX_ROWS` of the audit's examples, not only the dashboard's few.
        pictures: The figures, if they have been drawn already.
    """
    if pictures is None:
        pictures = figures.pictures(report, with_examples=False)
    page = _template().render(
        verdict=results.verdict(report),
        headline=summary.headline(report),
        sections=summary.sections(report),
        figures={
            name: base64.b64encode(png).decode()
            for name, png in pictures.items()
            if name not in ("suspects", "examples")
        },
        shown=monitor_examples(report),
        table=_table(report, MAX_ROWS if all_examples else SHOWN_EXAMPLES),
        all_examples=all_examples,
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
    loader = jinja2.PackageLoader("torchstab.dashboard")
    return jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")


def _table(report: Report, count: int) -> dict[str, Any] | None:
    rows = results.example_rows(report, count)
    if report.audit is None or not rows:
        return None
    pictured = 0
    for row in rows:
        row["caption"] = summary.caption(row["key"], row.pop("name"))
        if report.show_data and pictured < MAX_PICTURES:
            preview = report.audit.gallery[row["key"]]
            row |= {"picture": preview.picture, "text": preview.text}
            pictured += preview.picture is not None
    return {
        "total": len(report.audit.examples),
        "order": "most memorized" if report.audit.flagged is None else "most suspect",
        "flagged": report.audit.flagged,
        "columns": [[name, title] for name, title in _COLUMNS.items() if name in rows[0]],
        "rows": summary.json_value(rows),
    }
