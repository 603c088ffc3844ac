"""Noticing that compiled code wrote to a disk, which no Python hook can see. Linux only."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch


class WriteMeter:
    """Counts what this thread writes from now on, less what has a known cause.

    It takes two counts to tell. Blocks also grow when a read updates a file's access time, and
    bytes also when they go to a pipe.
    """

    def __init__(self) -> None:
        self._is_excused = False
        self._expected = _counts()
        self._console = _console_sizes()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """The body's writes have a known cause."""
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def pause(self) -> None:
        """Stop counting."""
        self._expected = [a - b for a, b in zip(self._expected, _counts(), strict=True)]

    def resume(self) -> None:
        """Count again."""
        self._expected = [a + b for a, b in zip(self._expected, _counts(), strict=True)]

    def excuse(self) -> None:
        """Something that may write is at work, so the counts say nothing."""
        self._is_excused = True

    def has_unexplained_writes(self) -> bool:
        """Whether both counts have grown."""
        pairs = zip(_counts(), self._expected, strict=True)
        if self._is_excused or any(count <= expected for count, expected in pairs):
            return False
        # CUDA's driver fills a cache, ranks write to each other, and a console may be a file.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        has_writers = is_distributed or torch.cuda.is_initialized()
        return not has_writers and _console_sizes() == self._console


def _counts() -> list[int]:
    """The bytes that this thread has passed to `write`, and those of the blocks that it dirtied."""
    is_counted = sys.platform == "linux" and threading.get_native_id() == os.getpid()
    if not is_counted or (descriptor := _accounts(os.getpid())) is None:
        return [0, 0]
    fields = os.pread(descriptor, 256, 0).split()
    return [int(fields[3]), int(fields[11])]


@cache
def _accounts(process: int) -> int | None:
    """A descriptor of the main thread's counts, which is where training runs."""
    import posix  # Muting diverts `os.open`, and counts while it does.

    with suppress(OSError):
        return posix.open(f"/proc/self/task/{process}/io", os.O_RDONLY)
    return None


def _console_sizes() -> tuple[int, int] | None:
    with suppress(OSError):
        return os.fstat(1).st_size, os.fstat(2).st_size
    return None
