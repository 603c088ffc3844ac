"""Everything that goes to TensorBoard, apart from the scalars that the trainer's loggers write."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from torchstab import tags
from torchstab.dashboard import charts, hparams
from torchstab.dashboard.canvas import PIXELS
from torchstab.dashboard.events import find_events
from torchstab.dashboard.folders import Destination, join
from torchstab.dashboard.report import History, Report
from torchstab.dashboard.results import final_readings
from torchstab.dashboard.shown import audit_examples, monitor_examples
from torchstab.dashboard.summary import headline, sections
from torchstab.isolation.patches import Patches


class Tabs:
    """Writes the dashboard into the user's own run, or into a private one if theirs is public."""

    def __init__(self, destination: Destination, optimizers: Sequence[Optimizer]) -> None:
        assert destination.writer is not None
        self._curves = self._writer = destination.writer
        if destination.is_writer_public and destination.folder is not None:
            name = os.path.basename(self._curves.get_logdir())
            self._writer = SummaryWriter(join(destination.folder, "runs", name))
        self._prefix, self._settings = destination.prefix, hparams.settings_of(optimizers)
        self._patches = Patches()
        if self._writer.file_writer is not None:
            self._patches.wrap(self._writer.file_writer, "add_summary", self._with_our_columns)

    def resume(self, history: History, first_step: int) -> None:
        """Drop what a killed run logged after its checkpoint, and log what this folder lacks."""
        self._curves.flush()
        logged: dict[str, int] = {}
        for event in find_events(_folder(self._curves), tags.PREFIXES):
            if event.step < first_step:
                logged |= {value.tag: event.step for value in event.summary.value}
        missing = [
            (step, self._prefix + tag, value)
            for tag, points in history.items()
            for step, value in points
            if step > logged.get(self._prefix + tag, -1)
        ]
        # TensorBoard's Python loader takes the first of these for a start, and only then purges.
        restart = Event(session_log=SessionLog(status=SessionLog.START))
        for _ in range(2):
            _files(self._curves).add_event(restart, first_step)
        for step, tag, value in sorted(missing):
            self._curves.add_scalar(tag, value, step)

    def lay_out(self, logged: Collection[str]) -> None:
        """Give a chart to the tags that have readings."""
        if ours := charts.our_charts(logged, self._prefix):
            self._writer.flush()
            self._writer.add_custom_scalars(charts.layout(ours, _folder(self._writer)))

    def show(self, report: Report, pictures: Mapping[str, bytes], step: int) -> None:
        """Write the summary, and the figures from their PNG files."""
        self.lay_out(report.history)
        self._writer.add_text(f"{tags.MONITOR}summary", _markdown(report), step)
        for name, png in pictures.items():  # `add_image` would make each three times as large.
            image = Summary.Image(width=PIXELS[0], height=PIXELS[1], encoded_image_string=png)
            value = Summary.Value(tag=tags.MONITOR + name, image=image)
            _files(self._writer).add_summary(Summary(value=[value]), step)

    def finish(self, report: Report, step: int) -> None:
        """Write the readings that runs are ranked by."""
        for tag, value in final_readings(report).items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()
        hparams.complete_run(_folder(self._writer), self._settings)

    def close(self) -> None:
        """Leave the user's writer as it was."""
        self._patches.undo()
        if self._writer is not self._curves:
            self._writer.close()

    def _with_our_columns(
        self, add: Callable[..., None], summary: Any, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(summary, Summary):
            hparams.add_columns(summary, self._settings)
        add(summary, *args, **kwargs)


def _folder(writer: SummaryWriter) -> str:
    return str(writer.get_logdir())


def _files(writer: SummaryWriter) -> Any:
    if writer.file_writer is None:  # A closed writer opens a new file at its next call.
        writer.add_text(f"{tags.MONITOR}summary", "Training goes on.")
    return writer.file_writer


def _markdown(report: Report) -> str:
    paragraphs = [f"**{_as_text(headline(report))}**"]
    paragraphs += [f"**{title}.** {_as_text(text)}" for title, text in sections(report)]
    for title, examples in (audit_examples(report) | monitor_examples(report)).items():
        cells = [(each.caption, each.finding, each.preview.text or "") for each in examples]
        rows = [f"| {' | '.join(map(_as_text, row))} |" for row in cells]
        paragraphs.append("\n".join([f"| {title} | | |", "|---|---|---|", *rows]))
    return "\n\n".join(paragraphs)


def _as_text(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*_\[\]<>&|#~!]", lambda mark: f"&#{ord(mark[0])};", one_line)
