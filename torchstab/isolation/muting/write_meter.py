"""Noticing that compiled code wrote to a disk, which no Python hook can see. Linux only."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

if sys.platform == "linux":
    from resource import RUSAGE_THREAD, getrusage

    def _blocks() -> int:
        return getrusage(RUSAGE_THREAD).ru_oublock
else:

    def _blocks() -> int:
        return 0


class WriteMeter:
    """Counts the blocks that this thread writes from now on, less those with a known cause."""

    def __init__(self) -> None:
        self._expected: float = _blocks()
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
        self._expected -= _blocks()

    def resume(self) -> None:
        """Count again."""
        self._expected += _blocks()

    def excuse(self) -> None:
        """Something that may write is at work, so the count says nothing."""
        self._expected = float("inf")

    def has_unexplained_writes(self) -> bool:
        """Whether the count has grown."""
        if _blocks() <= self._expected:
            return False
        # CUDA's driver fills a cache of its own, and compiled code may print to a redirected log.
        return not torch.cuda.is_initialized() and _console_sizes() == self._console


def _console_sizes() -> tuple[int, int] | None:
    with suppress(OSError):
        return os.fstat(1).st_size, os.fstat(2).st_size
    return None
