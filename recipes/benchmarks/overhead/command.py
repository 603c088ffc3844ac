"""`torchstab benchmark overhead`."""

import itertools
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from torchstab.recipes.benchmarks.harness import (
    TORCHSTAB,
    Jobs,
    Logdir,
    Trial,
    markdown_tables,
    run_trials,
    trials_folder,
    write_results,
)
from torchstab.recipes.benchmarks.overhead.cases import CASES
from torchstab.recipes.benchmarks.overhead.measuring import SIZES, Setting, cost_table
from torchstab.recipes.benchmarks.overhead.trainers import TRAINERS


def _only(names: Collection[str]) -> object:
    return typer.Option(help=f"Only these of: {', '.join(names)}.")


def overhead(
    logdir: Logdir = Path("runs"),
    case: Annotated[list[str] | None, _only(CASES)] = None,
    size: Annotated[list[str] | None, _only(SIZES)] = None,
    trainer: Annotated[list[str] | None, _only(TRAINERS)] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Fits of each kind.")] = 2,
    scale: Annotated[float, typer.Option(min=0, max=2.5, help="Multiplies the examples.")] = 1.0,
    cpu: Annotated[bool, typer.Option(help="Use the CPU even if there is a GPU.")] = False,
    quick: Annotated[bool, typer.Option(help="Tiny fits, to try the command.")] = False,
    jobs: Jobs = 1,
) -> None:
    """Time whole fits with and without the studies, and the same answers by hand."""
    cases, sizes = _choose("case", case, CASES), _choose("size", size, SIZES)
    trainers = _choose("trainer", trainer, TRAINERS)
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    scale, epochs = (0.0, 1) if quick else (scale, None)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the memory profiler prints its progress.
    folder = logdir / "benchmark-overhead"
    saved = (
        trials_folder(folder, Path(__file__).parent, TORCHSTAB)
        / f"{device}-{'quick' if quick else scale}"
    )
    times, peaks = [], []
    for repeat, case_name, size_name, trainer_name in itertools.product(
        range(repeats), cases, sizes, trainers
    ):
        setting = Setting(case_name, size_name, trainer_name, device, scale, epochs)
        task, file = (
            f"{case_name}, {size_name}, {trainer_name}",
            f"{case_name}-{size_name}-{trainer_name}",
        )
        path = saved / f"{file}-{repeat}.json"
        times.append(Trial(task, repeat, path, partial(setting.measure, repeat)))
        if not repeat and (size_name, trainer_name) == (sizes[0], trainers[0]):
            peaks.append(Trial(task, 0, saved / f"{file}-memory.json", setting.measure_memory))
    costs = cost_table(run_trials(times, jobs))
    memory = run_trials(peaks, jobs)["megabytes"].droplevel("seed").unstack("method")
    tables = {f"time over a plain fit's, {device}": costs, "peak MB of tensors": memory}
    write_results(folder, markdown_tables(tables, ".2f"))


def _choose(option: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    if unknown := set(given or ()) - set(known):
        raise ValueError(f"Unknown {option} {min(unknown)!r}. Choose from: {', '.join(known)}.")
    return [name for name in known if not given or name in given]
