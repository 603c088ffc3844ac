"""Where a run's output goes. A path may be local, or any URL that fsspec opens."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

REPORT_FOLDER = "torchstab"


@dataclass(frozen=True)
class Destination:
    """Where a run's dashboard and report go.

    Attributes:
        writer: The run's TensorBoard writer, if it has one.
        folder: For the report's files, if the run has a log folder.
        prefix: What the trainer's logger puts before each scalar's tag.
        is_writer_public: Whether the trainer may upload the writer's files. They then get only
            curves, and the rest of the dashboard goes to a run of its own in `folder`.
    """

    writer: SummaryWriter | None = None
    folder: str | None = None
    prefix: str = ""
    is_writer_public: bool = False


def join(folder: str | os.PathLike[str], *names: str) -> str:
    """Like `os.path.join`, but a URL keeps its slashes on Windows too."""
    folder = os.fspath(folder)
    return (
        "/".join([folder.rstrip("/"), *names]) if "://" in folder else os.path.join(folder, *names)
    )


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a whole file, and its folders. A kill does not leave half of it."""
    files, path = url_to_fs(os.fspath(path))
    files.makedirs(os.path.dirname(path), exist_ok=True)
    if isinstance(files, LocalFileSystem):
        files.pipe_file(f"{path}.partial", content)
        os.replace(f"{path}.partial", path)
    else:
        files.pipe_file(path, content)


def run_folder(logdir: str | os.PathLike[str]) -> str:
    """Make and return a folder of this run's own: `logdir`, or `logdir/run_2` if that holds a run.

    TensorBoard takes the event files of one folder for one run, and drops the earlier readings
    when the steps start again.
    """
    files, root = url_to_fs(os.fspath(logdir))
    files.makedirs(root, exist_ok=True)
    numbers = count(2)
    folder, claim = os.fspath(logdir), REPORT_FOLDER
    while True:
        with suppress(FileExistsError):
            if not files.exists(f"{root}/{claim}"):
                # Atomic on a disk, so runs that start together get a folder each.
                files.mkdir(f"{root}/{claim}", create_parents=False)
                return folder
        claim = f"run_{next(numbers)}"
        folder = join(logdir, claim)
