"""The options that the benchmarks share, and the suite of tasks that they choose."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

FIRST_EVALUATION_SEED = 1000

Logdir = Annotated[Path, typer.Option(help="Folder for the results.")]
ImagesFolder = Annotated[
    Path, typer.Option(help="Fashion-MNIST, from Debian's package or torchvision's download.")
]
Development = Annotated[bool, typer.Option(help="Run the tasks on which to choose defaults.")]


class Suite(NamedTuple):
    name: str
    seeds: range


def choose_suite(quick: bool, development: bool, seeds: int) -> Suite:
    """Evaluation has seeds of its own, on which no default was chosen."""
    name = "quick" if quick else "development" if development else "evaluation"
    first = FIRST_EVALUATION_SEED if name == "evaluation" else 0
    return Suite(name, range(first, first + seeds))
