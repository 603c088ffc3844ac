"""Keeping a loader's prefetching thread from reading while training runs.

Shadows and variants both rewind random generators. If a thread drew from one meanwhile, its draw
would be undone or repeated, and the model would train on other data than in a plain run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_IDLE_SECONDS = 0.05
_END = object()


class Gate:
    """Lets other threads read only while the thread that trains is waiting for a batch.

    Attributes:
        lead: How many batches other threads have read, and not handed over yet.
    """

    def __init__(self) -> None:
        self.lead = 0
        self._changed = threading.Condition()
        self._trainer = threading.get_ident()
        self._readers: set[int] = set()
        self._is_removed = False
        self._closings = self._openings = self._reads = 0

    def read(self, function: Callable[[], Any]) -> Any:
        """Call `function`, which reads a batch, once this thread may."""
        thread = threading.get_ident()
        if thread == self._trainer:
            return function()
        with self._changed:
            self._changed.wait_for(lambda: self._openings or not self._closings or self._is_removed)
            self._readers.add(thread)
            self._reads += 1
            self.lead += 1
        try:
            return function()
        finally:
            with self._changed:
                self._readers.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Hold other threads back, once they have finished the batch that they are reading."""
        self._count(closings=1)
        try:
            yield
        finally:
            self._count(closings=-1)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Let other threads read, even inside `closed`."""
        self._count(openings=1)
        try:
            yield
        finally:
            self._count(openings=-1)

    def guarded(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """A pass over a loader, with the gate open only while it is asked for a batch."""
        batches = self._pass(iterator)
        next(batches)
        return batches

    def remove(self) -> None:
        """Let every thread go on."""
        self._is_removed = True
        self._count()

    def _pass(self, iterator: Iterator[Any]) -> Iterator[Any]:
        batch = None
        with self.closed():
            try:
                while batch is not _END:
                    yield batch
                    with self.opened():
                        batch = next(iterator, _END)
                    self.lead = max(self.lead - 1, 0)
            finally:
                # A pass that is left early waits for its thread, which the gate must not hold.
                with self.opened():
                    self._let_catch_up()
                    del iterator
                self.lead *= self._closings > 1

    def _count(self, closings: int = 0, openings: int = 0) -> None:
        with self._changed:
            self._closings += closings
            self._openings += openings
            self._changed.notify_all()
            if self._closings and not self._openings and not self._is_removed:
                self._changed.wait_for(self._is_quiet)

    def _is_quiet(self) -> bool:
        return self._readers <= {threading.get_ident()}

    def _let_catch_up(self) -> None:
        """Wait until the threads have read as far ahead as they would have with no gate."""
        seen = 0
        with self._changed:
            while self._reads != seen and not self._is_removed:
                seen = self._reads
                self._changed.wait_for(self._is_quiet)
                self._changed.wait_for(lambda: self._reads != seen, _IDLE_SECONDS)  # noqa: B023
