"""Keeping a loader's prefetching thread from reading while training runs.

Shadows and variants both rewind random generators. If a thread drew from one meanwhile, its draw
would be undone or repeated, and the model would train on other data than in a plain run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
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
        self._pause: object = None
        self._is_removed = False
        self._closings = self._openings = self._reads = 0

    def reader(self) -> Callable[[Callable[[], Any]], Any]:
        """For a new iterator: calls a function that reads a batch, once its thread may."""
        return partial(self._read, self._pause)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold back the passes that began earlier. The body may be waiting for any other."""
        self._pause = object()
        try:
            with self._counted(closings=1):
                yield
        finally:
            self._pause = None

    def opened(self) -> AbstractContextManager[None]:
        """Let other threads read, even while the gate is closed."""
        return self._counted(openings=1)

    def guarded(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """A pass over a loader, with the gate open only while it is asked for a batch."""
        batches = self._pass(iterator)
        next(batches)
        return batches

    def remove(self) -> None:
        """Let every thread go on."""
        self._is_removed = True
        self._count()

    def _read(self, pause: object, function: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        if thread == self._trainer or (pause is not None and pause is self._pause):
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
    def _counted(self, closings: int = 0, openings: int = 0) -> Iterator[None]:
        """A closing holds other threads back, once they have read the batch that they began."""
        self._count(closings, openings)
        try:
            yield
        finally:
            self._count(-closings, -openings)

    def _pass(self, iterator: Iterator[Any]) -> Iterator[Any]:
        batch = None
        with self._counted(closings=1):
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
