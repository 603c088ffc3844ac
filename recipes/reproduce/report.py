"""Where an experiment puts its progress, curves, figures and verdicts.

All figures have one look: each series has its own colour and its own marker.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text
from torch.utils.tensorboard import SummaryWriter

Item = TypeVar("Item")
_COLUMNS = ("quantity", "claimed", "measured", "agrees")
# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv*P"


class PaperReport:
    """A folder of TensorBoard runs and PNG figures, which ends with `results.csv`."""

    def __init__(self, folder: Path) -> None:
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

    def figure(
        self, name: str, figure: Figure, legend_of: Axes | None = None, columns: int = 2
    ) -> None:
        """Write `name`.png, with one panel's legend below all the panels."""
        if legend_of is not None:
            handles, labels = legend_of.get_legend_handles_labels()
            figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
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


def panels(rows: int, columns: int, title: str, height: float = 3.7) -> tuple[Figure, list[Axes]]:
    """A titled figure, and its axes row by row."""
    figure = Figure(figsize=(4.3 * columns, height * rows + 0.6), dpi=90, layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def series(number: int, *, sparse: bool = True) -> dict[str, Any]:
    """Line options. Sparse markers are staggered, so that curves that coincide both show."""
    return {
        "color": COLOURS[number],
        "marker": _MARKERS[number],
        "markersize": 5,
        "markevery": (0.03 * number, 0.21) if sparse else None,
    }


def log_spaced(steps: int, points: int = 60) -> NDArray[np.int64]:
    """Whole steps from 1 to `steps`, about evenly spaced on a log axis."""
    return np.unique(np.geomspace(1, steps, points).round().astype(np.int64))
