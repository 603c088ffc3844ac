"""What a run writes unasked: TensorBoard's tabs, `summary.json` and `report.html`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from torchstab.dashboard import figures, page
from torchstab.dashboard.report import Report
from torchstab.dashboard.summary import as_dict
from torchstab.dashboard.tabs import Tabs
from torchstab.errors import describe, warn

FIRST_REFRESH_SECONDS = 60.0
"""Everything is written after this long, then each time the run's age doubles, and at the end."""


class Board:
    """A run's output. Make it before the user's hyperparameters are logged, if that can be.

    Args:
        writer: The run's TensorBoard writer, if it has one.
        log_dir: The folder that gets `torchstab/`, if it has one.
        optimizers: For the HParams tab.
        prefix: What the logger puts before each scalar's tag.
    """

    def __init__(
        self,
        writer: SummaryWriter | None,
        log_dir: Path | None,
        optimizers: Sequence[Optimizer],
        prefix: str = "",
    ) -> None:
        self._folder = None if log_dir is None else Path(log_dir, "torchstab")
        self._tabs: Tabs | None = None
        self._opened, self._next_refresh = time.monotonic(), FIRST_REFRESH_SECONDS
        self._has_begun = self._is_laid_out = False
        if writer is not None:
            with _spared("The dashboard could not be set up"):
                self._tabs = Tabs(writer, optimizers, prefix)

    def open(self, report: Callable[[], Report], first_step: int | None) -> None:
        """Training starts, or resumes at `first_step` with the history so far in `report`."""
        self._has_begun = True
        if self._tabs is not None and first_step:
            with _spared("The earlier readings could not be written to TensorBoard"):
                self._tabs.resume(report().history, first_step)

    def refresh(self, report: Callable[[], Report], step: int) -> None:
        """A check is done. Write everything again, if it is time."""
        if time.monotonic() - self._opened > self._next_refresh:
            self._write(report, step, is_final=False)
            self._next_refresh = 2 * (time.monotonic() - self._opened)
        elif self._tabs is not None and not self._is_laid_out:
            self._is_laid_out = True
            with _spared("The dashboard's charts could not be written"):
                self._tabs.lay_out(report())

    def close(self, report: Callable[[], Report], step: int | None) -> None:
        """Training is over. `step` is None if it broke off."""
        if self._has_begun:  # A refused run must not replace an earlier one's report.
            self._write(report, step, is_final=True)
        if self._tabs is not None:
            self._tabs.release()
        self._tabs = self._folder = None

    def _write(self, report: Callable[[], Report], step: int | None, is_final: bool) -> None:
        if self._tabs is None and self._folder is None:
            return
        with _spared("The report could not be made"):
            found, pictures = report(), {}
            step = found.last_step if step is None else step
            with _spared("The dashboard's figures could not be drawn"):
                pictures = figures.pictures(found, with_examples=self._tabs is not None)
            if self._folder is not None:
                with _spared(f"The report could not be written to {self._folder}"):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    _replace(self._folder / "summary.json", json.dumps(as_dict(found), indent=2))
                    _replace(self._folder / "report.html", page.render(found, False, pictures))
            if self._tabs is not None and step is not None:
                self._tabs.show(found, pictures, step)
                if is_final:
                    self._tabs.finish(found, step)


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")  # A kill must not leave half a file.
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


@contextmanager
def _spared(failure: str) -> Iterator[None]:
    """A picture is not worth the user's run."""
    try:
        yield
    except Exception as error:
        warn(f"{failure} ({describe(error)}).")
