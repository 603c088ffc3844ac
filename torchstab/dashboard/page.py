"""The report as one self-contained HTML page."""

import html

from torchstab.dashboard.report import Report
from torchstab.dashboard.summary import summary_text


def render(report: Report, all_examples: bool) -> str:
    """The page."""
    return f"<pre>{html.escape(summary_text(report))}</pre>"
