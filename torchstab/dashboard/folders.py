"""Where a run's output goes."""

import os
from itertools import count
from pathlib import Path


def run_folder(logdir: str | os.PathLike[str]) -> Path:
    """Make and return a folder of this run's own: `logdir`, or `logdir/run_2` if that holds a run.

    TensorBoard takes the event files of one folder for one run, and drops the earlier readings
    when the steps start again.
    """
    root = Path(logdir)
    root.mkdir(parents=True, exist_ok=True)
    numbers = count(2)
    folder, claim = root, root / "torchstab"
    while True:
        try:
            claim.mkdir()  # Atomic, so runs that start together get a folder each.
        except FileExistsError:
            folder = claim = root / f"run_{next(numbers)}"
        else:
            return folder
