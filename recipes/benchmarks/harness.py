"""What all benchmarks share: their options, trials that survive an interruption, and tables."""

import hashlib
import importlib
import json
import multiprocessing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Annotated, NamedTuple

import pandas as pd
import torch
import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import track

import torchstab
from torchstab.recipes import plain_loop
from torchstab.recipes.output import write_whole
from torchstab.recipes.quiet import silence_lightning

TORCHSTAB = Path(torchstab.__file__).parent

Logdir = Annotated[Path, typer.Option(help="Folder for the results.")]
Jobs = Annotated[int, typer.Option(min=1, help="Processes, each on one core.")]

Figures = dict[str, dict[str, float]]
"""What one trial measured: for each method, its figures by name."""


class Trial(NamedTuple):
    """One task under one seed. `run` gives its figures, which are saved as JSON at `path`."""

    task: str
    seed: int
    path: Path
    run: Callable[[], Figures]


def trials_folder(folder: Path, *code: Path) -> Path:
    """A subfolder named after the shared code and the folders in `code`.

    No table then mixes the trials of two versions.
    """
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(plain_loop.__file__)]
    files += [file for root in code for file in sorted(root.rglob("*.py"))]
    text = b"".join(file.read_bytes() for file in files if file.name != "report.py")
    return folder / f"trials-{hashlib.sha256(text).hexdigest()[:8]}"


def run_trials(trials: list[Trial], jobs: int) -> pd.DataFrame:
    """Run the trials that are not saved yet. Return a row for each task, seed and method."""
    missing = [trial for trial in trials if not trial.path.exists()]
    if jobs == 1:
        for trial in track(missing, "Trials"):
            _run_and_save(trial)
    else:
        with multiprocessing.get_context("spawn").Pool(jobs, silence_lightning) as pool:
            for _ in track(pool.imap_unordered(_run_and_save, missing), "Trials", len(missing)):
                pass
    rows = [
        {"task": trial.task, "seed": trial.seed, "method": method, **figures}
        for trial in trials
        for method, figures in json.loads(trial.path.read_text()).items()
    ]
    return pd.DataFrame(rows).set_index(["task", "seed", "method"])


def markdown_tables(tables: Mapping[str, pd.DataFrame], number_format: str = ".3f") -> str:
    """Each table in Markdown, with its name at the head of the first column."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return "" if pd.isna(value) else format(value, number_format)
        return str(value)

    parts = []
    for name, table in tables.items():
        lines = [[name, *table], ["---"] + ["---:"] * table.shape[1], *table.itertuples()]
        parts.append("\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines))
    return "\n\n".join(parts)


def write_results(folder: Path, main: str, details: str = "", plot: Figure | None = None) -> None:
    """Print the `main` tables, and save them in `folder` with the `details` and the `plot`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(f"{main}\n\n{details}".strip() + "\n", encoding="utf-8")
    if plot is not None:
        plot.savefig(folder / "results.png", dpi=110)
    console = Console()
    console.print(Markdown(main))
    console.print(f"Wrote the results in {folder}", markup=False, soft_wrap=True)


def import_extra(name: str) -> ModuleType:
    """Import a package of the `benchmarks` extra, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"This benchmark needs {name}, from the `benchmarks` extra. In the checkout, run: "
            f"pip install '.[benchmarks]'"
        ) from error


def _run_and_save(trial: Trial) -> None:
    trial.path.parent.mkdir(parents=True, exist_ok=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums depend on the number of threads, and results should not.
    try:
        figures = trial.run()
    finally:
        torch.set_num_threads(threads)
    write_whole(trial.path, lambda path: path.write_text(json.dumps(figures)))
