"""Where an experiment puts its progress, curves, figures and verdicts."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text
from torch.utils.tensorboard import SummaryWriter

Item = TypeVar("Item")
_COLUMNS = ("quantity", "claimed", "measured", "agrees")


class Report:
    """A new folder of TensorBoard runs and PNG figures, which ends with `results.csv`."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise ValueError(f"Cannot create {folder}: {error}. Pass another --logdir.") from error
        self._folder = folder
        self._console = Console()
        self._writers: dict[str, SummaryWriter] = {}
        self._rows: list[tuple[str, str, str, str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for writer in self._writers.values():
            writer.close()
        if error is not None:
            return
        with (self._folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_COLUMNS, *self._rows])
        table = Table(*_COLUMNS)
        for row in self._rows:
            table.add_row(*map(Text, row))
        self._console.print(table)
        self._console.print(
            Text(f"Figures, TensorBoard runs and results.csv are in {self._folder}"), soft_wrap=True
        )

    def track(self, items: Sequence[Item], description: str) -> Iterator[Item]:
        """Iterate with a progress bar."""
        yield from track(items, description, console=self._console, refresh_per_second=2)

    def curve(self, run: str, tag: str, steps: Iterable[int], values: Iterable[float]) -> None:
        """Write a scalar's values to the TensorBoard run of that name."""
        if run not in self._writers:
            self._writers[run] = SummaryWriter(str(self._folder / run), max_queue=1000)
        for step, value in zip(steps, values, strict=True):
            self._writers[run].add_scalar(tag, float(value), int(step))

    def figure(self, name: str, figure: Figure) -> None:
        """Write `name`.png."""
        figure.savefig(self._folder / f"{name}.png")

    def claim(
        self, quantity: str, claimed: str, measured: str, agrees: bool | np.bool_ | None = None
    ) -> None:
        """Add a row to the table. `agrees` is None where there is nothing to agree with."""
        verdict = "" if agrees is None else "yes" if agrees else "NO"
        self._rows.append((quantity, claimed, measured, verdict))

    def claim_near(self, quantity: str, claimed: float, measured: float, margin: float) -> None:
        """Add a row for a number that should be within `margin` of the claimed one."""
        agrees = abs(measured - claimed) <= margin
        self.claim(quantity, f"{claimed:g} +/- {margin:g}", f"{measured:.2f}", agrees)
