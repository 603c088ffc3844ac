"""Everything that goes to TensorBoard, apart from the scalars that the trainer's loggers write."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from torchstab import tags
from torchstab.dashboard.canvas import PIXELS
from torchstab.dashboard.charts import Charts
from torchstab.dashboard.events import find_events
from torchstab.dashboard.hparams import Columns, settings_of
from torchstab.dashboard.report import History, Report
from torchstab.dashboard.results import final_readings
from torchstab.dashboard.shown import shown_examples
from torchstab.dashboard.summary import headline, sections


class Tabs:
    """Writes into the user's own run, and adds our columns and charts to those that they log."""

    def __init__(self, writer: SummaryWriter, optimizers: Sequence[Optimizer], prefix: str) -> None:
        writer.flush()
        self._writer, self._prefix = writer, prefix
        self._folder = Path(writer.get_logdir())
        self._columns = Columns(self._folder, settings_of(optimizers))
        self._charts = Charts(self._folder, prefix)
        vars(writer).update(_get_file_writer=self._watched_files, add_hparams=self._add_hparams)

    def resume(self, history: History, first_step: int) -> None:
        """Drop what a killed run logged after its checkpoint, and log what this folder lacks."""
        self._writer.flush()
        logged: dict[str, int] = {}
        for event in find_events(self._folder, tags.PREFIXES):
            if event.step < first_step:
                logged |= {value.tag: event.step for value in event.summary.value}
        # TensorBoard's Python loader takes the first of these for a start, and only then purges.
        restart = Event(session_log=SessionLog(status=SessionLog.START))
        for _ in range(2):
            self._writer._get_file_writer().add_event(restart, first_step)
        missing: dict[int, list[Any]] = {}
        for tag, points in history.items():
            for step, value in points:
                if step > logged.get(self._prefix + tag, -1):
                    scalar = Summary.Value(tag=self._prefix + tag, simple_value=value)
                    missing.setdefault(step, []).append(scalar)
        for step, values in sorted(missing.items()):
            self._write(Summary(value=values), step)

    def lay_out(self, report: Report) -> None:
        """Give a chart to whatever has readings."""
        if (layout := self._charts.update(report.history.keys())) is not None:
            self._write(layout, None)

    def show(self, report: Report, pictures: Mapping[str, bytes], step: int) -> None:
        """Write the summary, and the figures from their PNG files."""
        self.lay_out(report)
        self._writer.add_text(f"{tags.MONITOR}summary", _markdown(report), step)
        for name, png in pictures.items():
            width, height = PIXELS
            image = Summary.Image(width=width, height=height, encoded_image_string=png)
            self._write(Summary(value=[Summary.Value(tag=tags.MONITOR + name, image=image)]), step)

    def finish(self, report: Report, step: int) -> None:
        """Write the readings that runs are ranked by."""
        for tag, value in final_readings(report).items():
            self._writer.add_scalar(tag, value, step)
        self._columns.finish()
        self._writer.flush()

    def release(self) -> None:
        """Stop watching the writer, unless a row of ours must yet give way to the user's."""
        if self._columns.has_row:
            for name in ("_get_file_writer", "add_hparams"):
                vars(self._writer).pop(name, None)
            getattr(self._writer.file_writer, "__dict__", {}).pop("add_summary", None)

    def _write(self, summary: Any, step: int | None) -> None:
        self._writer._get_file_writer().add_summary(summary, step)

    def _watched_files(self) -> Any:
        files = type(self._writer)._get_file_writer(self._writer)  # A new one after each close.
        vars(files)["add_summary"] = partial(self._add_summary, files)
        return files

    def _add_hparams(self, *args: Any, **kwargs: Any) -> None:
        self._columns.give_way()  # This writes to a sub-run, through a writer of its own.
        type(self._writer).add_hparams(self._writer, *args, **kwargs)

    def _add_summary(self, files: Any, summary: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(summary, Summary):
            self._columns.extend(summary)
            self._charts.extend(summary)
        type(files).add_summary(files, summary, *args, **kwargs)


def _markdown(report: Report) -> str:
    paragraphs = [f"**{_as_text(headline(report))}**"]
    paragraphs += [f"**{title}.** {_as_text(text)}" for title, text in sections(report)]
    for title, examples in shown_examples(report).items():
        rows = [
            f"| {_as_text(each.caption)} | {_as_text(each.finding)} | {_as_text(each.text or '')} |"
            for each in examples
        ]
        paragraphs.append("\n".join([f"| {title} | | |", "|---|---|---|", *rows]))
    return "\n\n".join(paragraphs)


def _as_text(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*_\[\]<>&|#~!]", lambda mark: f"&#{ord(mark[0])};", one_line)
