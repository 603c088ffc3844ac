"""What a run writes unasked: TensorBoard's tabs, `summary.json` and `report.html`."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch.optim import Optimizer

from torchstab.dashboard import figures, page
from torchstab.dashboard.folders import Destination, join, write_bytes
from torchstab.dashboard.report import Report
from torchstab.dashboard.summary import as_dict
from torchstab.dashboard.tabs import Tabs
from torchstab.errors import describe, warn

FIRST_REFRESH_SECONDS = 60.0
"""Everything is written after this long, then each time the run's age doubles, and at the end."""


class Board:
    """A run's output. Make it before the user's hyperparameters are logged, if that can be.

    Args:
        destination: Where the output goes.
        optimizers: For the HParams tab.
    """

    def __init__(self, destination: Destination, optimizers: Sequence[Optimizer]) -> None:
        self._folder = destination.folder
        self._tabs: Tabs | None = None
        self._opened, self._next_refresh = time.monotonic(), FIRST_REFRESH_SECONDS
        self._is_open = self._is_laid_out = False
        if destination.writer is not None:
            with _warning_on_failure("The dashboard could not be set up"):
                self._tabs = Tabs(destination, optimizers)

    def open(self, report: Callable[[], Report], first_step: int | None) -> None:
        """Training starts, or resumes at `first_step` with the history so far in `report`."""
        self._is_open = True
        if self._tabs is not None and first_step:
            with _warning_on_failure("The earlier readings could not be written to TensorBoard"):
                self._tabs.resume(report().history, first_step)

    def refresh(self, report: Callable[[], Report], step: int, logged: Collection[str]) -> None:
        """A check is done, and the `logged` tags have readings. Write everything again, if due."""
        if time.monotonic() - self._opened > self._next_refresh:
            self._write(report, step, is_final=False)
            self._next_refresh = 2 * (time.monotonic() - self._opened)
        elif self._tabs is not None and not self._is_laid_out:
            self._is_laid_out = True
            with _warning_on_failure("The dashboard's charts could not be written"):
                self._tabs.lay_out(logged)

    def close(
        self, report: Callable[[], Report], step: int | None, kept: str | None = None
    ) -> None:
        """Training is over.

        Args:
            report: Gives the findings.
            step: The last step, or None if training broke off.
            kept: The path of the kept model's checkpoint, if one was saved.
        """
        try:
            if self._is_open:  # A refused run must not replace an earlier one's report.
                self._write(report, step, is_final=True, kept=kept)
        finally:
            if self._tabs is not None:
                self._tabs.close()
            self._tabs, self._is_open = None, False

    def _write(
        self,
        report: Callable[[], Report],
        step: int | None,
        is_final: bool,
        kept: str | None = None,
    ) -> None:
        if self._tabs is None and self._folder is None and kept is None:
            return
        with _warning_on_failure("The report could not be made"):
            found, pictures = report(), {}
            if self._tabs is not None or self._folder is not None:
                with _warning_on_failure("The dashboard's figures could not be drawn"):
                    pictures = figures.pictures(found, with_examples=self._tabs is not None)
            if self._folder is not None:
                answers = {
                    "summary.json": json.dumps(as_dict(found), indent=2),
                    "report.html": page.render(found, False, pictures),
                }
                _write_files(self._folder, answers | found.files)
            if kept is not None:
                # Lightning's checkpoint is a file, and Hugging Face's is a local folder.
                _write_files(kept if os.path.isdir(kept) else os.path.dirname(kept), found.files)
            step = found.last_step if step is None else step
            if self._tabs is not None and step is not None:
                self._tabs.show(found, pictures, step)
                if is_final:
                    self._tabs.finish(found, step)


def _write_files(folder: str, files: Mapping[str, str]) -> None:
    with _warning_on_failure(f"The report could not be written to {folder}"):
        for name, text in files.items():
            write_bytes(join(folder, name), text.encode())


@contextmanager
def _warning_on_failure(failure: str) -> Iterator[None]:
    """Turn an exception into a warning: failing to write output must not end the user's run."""
    try:
        yield
    except Exception as error:
        warn(f"{failure} ({describe(error)}).")
