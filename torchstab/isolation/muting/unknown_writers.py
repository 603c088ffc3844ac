"""Protecting the files that the model's code writes through a compiled library that is not listed.

The model's turn comes first. If its thread wrote to a disk, the files that changed without passing
through Python are looked for, and saved. If a copy's turn then changes one of them, and its thread
wrote that many bytes besides its own files, the file is put back and the copy is refused.
Only Linux counts the writes of a thread.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.muting.diversions import unmuted
from torchstab.isolation.muting.overlay import LARGEST_COPY, Overlay
from torchstab.isolation.stand_ins import ADVICE

if sys.platform == "linux":
    import resource

_MOST_ENTRIES = 2000
_CLOCK_TICK_NS = 20_000_000  # A file's time can lag the clock's by this much.


class UnknownWriters:
    """The files that the model wrote in an unknown way, each with a saved copy.

    Attributes:
        known: The files that the model wrote through a function that is diverted.
    """

    def __init__(self) -> None:
        self.known: set[str] = set()
        self._saved = Overlay()
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self.begin_models_turn()

    def begin_models_turn(self) -> None:
        """What is written from now on is the model's."""
        self._since, self._written = time.time_ns() - _CLOCK_TICK_NS, _bytes_sent_to_disks()

    def end_models_turn(self, *named: Iterable[str]) -> None:
        """Save what it wrote, in the working folder or near a path that its code holds."""
        written = _bytes_sent_to_disks() - self._written
        if not (written > 0 or self._stamps):
            return
        with unmuted():
            # One that has changed is found again below, unless someone else changed it.
            self._stamps = {p: stamp for p, stamp in self._stamps.items() if _stamp(p) == stamp}
            paths = [*(path for paths in named for path in paths), *self.known] if written else []
            folders = [*paths, *map(os.path.dirname, paths), os.curdir] if written else []
            for path, status in islice(_files_under(folders), _MOST_ENTRIES):
                is_new = status.st_mtime_ns >= self._since and path not in self.known
                if is_new and status.st_size <= min(written, LARGEST_COPY) and not _is_open(path):
                    with suppress(OSError):
                        shutil.copy2(path, self._saved.writing(path))
                        self._stamps[path] = status.st_mtime_ns, status.st_size

    @contextmanager
    def guard(self, disk: Overlay) -> Iterator[None]:
        """Around the turn of a copy, whose own files are on `disk`."""
        if not self._stamps:
            yield
            return
        since, before = time.time_ns() - _CLOCK_TICK_NS, _bytes_passed_to_write()
        try:
            yield
        finally:
            with unmuted():
                changed = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
                own = (status for _, status in _files_under([disk.root] if changed else []))
                explained = sum(status.st_size for status in own if status.st_mtime_ns >= since)
                unexplained = _bytes_passed_to_write() - before - explained
                # Another process may have changed one, so the bytes must make up the whole file.
                if changed := [p for p in changed if 0 < (_stamp(p) or (0, 0))[1] <= unexplained]:
                    for path in changed:
                        shutil.copy2(os.fsdecode(self._saved.reading(path)), path)
                    raise UnsupportedSetupError(
                        f"Training writes {changed[0]} through a compiled library that torchstab "
                        f"does not know, so a shadow can have no version of its own. The file is "
                        f"as the model left it. {ADVICE}"
                    )

    def close(self) -> None:
        """Delete the saved copies."""
        self._stamps = {}
        self._saved.close()


def _files_under(folders: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """The files in some folders, nearest first. A crowded folder holds data, and is cut short."""
    pending = deque(dict.fromkeys(filter(os.path.isdir, folders)))
    seen: set[str] = set()
    while pending and len(seen) < _MOST_ENTRIES // 10:
        if (folder := os.path.realpath(pending.popleft())) in seen or folder == os.sep:
            continue
        seen.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_ENTRIES // 4):
                if entry.is_file(follow_symlinks=False):
                    yield entry.path, entry.stat()
                elif entry.is_dir() and not entry.name.startswith((".", "torchstab-")):
                    pending.append(entry.path)


def _stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := os.stat(path)).st_mtime_ns, status.st_size
    return None


def _is_open(path: str) -> bool:
    """A file that stays open is a log, and what a copy gives such a writer is discarded."""
    return any(os.path.realpath(link) == path for link in Path("/proc/self/fd").iterdir())


def _bytes_sent_to_disks() -> int:
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_oublock * 512


def _bytes_passed_to_write() -> int:
    with unmuted(), suppress(OSError):
        return int(Path("/proc/thread-self/io").read_text().split()[3])
    return 0
