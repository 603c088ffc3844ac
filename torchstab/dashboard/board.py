"""Writing the dashboard to TensorBoard. The scalars go through the host's loggers."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from torchstab.dashboard.hparams import ColumnAdder, final_readings, session_start, settings_of
from torchstab.dashboard.report import Report
from torchstab.dashboard.summary import sentences
from torchstab.errors import describe, warn
from torchstab.isolation.patches import Patches

FIRST_REFRESH_SECONDS = 60.0
"""Figures are drawn after this long, then each time the run's age doubles, and at the end."""

# A chart's tags are patterns, matched from the start. A logger may put a prefix before a tag.
CHARTS = {
    "Stability against optimization error": (
        "early_stopping/(stability|optimization_error|heldout_loss)",
    ),
    "Largest change of loss against loss": ("stability/(max_loss_change|loss_bound|probe_loss)",),
    "Distance, spread, floors and bound": (
        "stability/parameter_distance(_min|_max)?",
        "stability/(chaos_floor|noise_floor|distance_bound)",
    ),
    "Distance by layer": ("stability_layers/.*",),
}


class Board:
    """Does nothing until it is opened on a writer."""

    def __init__(
        self, writer: Any = None, log_dir: Path | None = None, optimizers: Sequence[Optimizer] = ()
    ) -> None:
        self._given = (writer, optimizers)
        self._writer: Any = None
        self._patches = Patches()

    def open(self, report: Any, first_step: Any) -> None:
        """Write the layout, and start to watch for the user's hyperparameters."""
        writer, optimizers = self._given if callable(report) else (report, first_step)
        if writer is None:
            return
        self._writer = writer
        self._opened, self._next_refresh = time.monotonic(), FIRST_REFRESH_SECONDS
        self._settings = settings_of(optimizers)
        self._columns = ColumnAdder(self._settings)
        self._patches.wrap(writer._get_file_writer(), "add_summary", self._columns)
        charts = {
            title: ["Multiline", [f"(.*-)?{tag}$" for tag in tags]]
            for title, tags in CHARTS.items()
        }
        with self._own_run() as own:
            own.add_custom_scalars({"torchstab": charts})

    def refresh(self, report: Callable[[], Report], step: int) -> None:
        """Draw the figures and the summary again, if it is time."""
        if self._writer is not None and time.monotonic() - self._opened > self._next_refresh:
            self._draw(report, step)
            self._next_refresh = 2 * (time.monotonic() - self._opened)

    def close(self, report: Callable[[], Report], step: int | None) -> None:
        """Write the final figures, summary and readings, unless training broke off."""
        self._patches.undo()
        if self._writer is not None and step is not None:
            self._draw(report, step)
            # Without hyperparameters of the user's, stay out of their run: they may log some yet.
            with self._own_run() as own:
                writer = self._writer if self._columns.has_added else own
                if writer is own:
                    own._get_file_writer().add_summary(session_start(self._settings))
                for tag, value in final_readings(report()).items():
                    writer.add_scalar(tag, value, step)
        self._writer = None

    def _own_run(self) -> SummaryWriter:
        # TensorBoard reads one layout from each run and merges them, so ours gets its own run.
        return SummaryWriter(f"{self._writer.get_logdir()}/torchstab")

    def _draw(self, report: Callable[[], Report], step: int) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg  # Slow to import.

        from torchstab.dashboard.figures import figures

        try:
            found = report()
            text = "\n\n".join(map(_as_plain_markdown, sentences(found)))
            self._writer.add_text("stability/summary", text, step)
            for name, figure in figures(found).items():
                canvas = FigureCanvasAgg(figure)
                canvas.draw()
                pixels = np.asarray(canvas.buffer_rgba())[..., :3]
                self._writer.add_image(f"stability/{name}", pixels, step, dataformats="HWC")
        except Exception as error:  # A picture is not worth the user's run.
            warn(f"The dashboard's figures could not be drawn ({describe(error)}).")


def _as_plain_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#~!]", lambda mark: f"&#{ord(mark[0])};", text)
