"""Running a benchmark's trials so that an interrupted run can go on, and printing its tables."""

import hashlib
import json
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.progress import track


def run_missing(trials: Mapping[Path, Callable[[], object]], jobs: int) -> list[Any]:
    """Return each trial's result. It is saved as JSON at its path, and run only if not there."""
    missing = [(path, trial) for path, trial in trials.items() if not path.exists()]
    if jobs == 1:
        for work in track(missing, "Trials"):
            _run_and_save(work)
    else:
        with multiprocessing.get_context("spawn").Pool(jobs) as pool:
            for _ in track(pool.imap_unordered(_run_and_save, missing), "Trials", len(missing)):
                pass
    return [json.loads(path.read_text()) for path in trials]


def code_digest(*folders: Path) -> str:
    """Changes with the code in `folders`, so that no table mixes the trials of two versions."""
    files = [file for folder in folders for file in sorted(folder.glob("*.py"))]
    code = b"".join(file.read_bytes() for file in files if file.name != "report.py")
    return hashlib.sha256(code).hexdigest()[:8]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose columns after the first are right-aligned."""
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _run_and_save(work: tuple[Path, Callable[[], object]]) -> None:
    path, trial = work
    path.parent.mkdir(parents=True, exist_ok=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums depend on the number of threads, and results should not.
    try:
        result = trial()
    finally:
        torch.set_num_threads(threads)
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(result))
    unfinished.replace(path)
