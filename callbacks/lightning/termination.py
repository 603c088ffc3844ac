"""Ending every process of a DDP fit when one of them gets SIGTERM.

Lightning's handler broadcasts to the other processes from wherever the signal finds it. They may be
in a shadow's step by then, and would wait for ever. So the handler is held back until the next
batch, and then runs in all the processes at once.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from torchstab.callbacks.lightning.internals import Internals, Method, Part
from torchstab.isolation.patches import Patches
from torchstab.isolation.signals import DeferredSignals


@contextmanager
def sigterm_agreed(internals: Internals, patches: Patches) -> Iterator[None]:
    """During the block, SIGTERM to any process is handled by all, between two batches."""
    trainer, handler = internals.trainer, signal.getsignal(signal.SIGTERM)
    if trainer.world_size == 1 or not internals.has(Part.CHECK_SIGTERM) or not callable(handler):
        yield
        return

    def handle_together() -> bool:
        was_sent = trainer.strategy.reduce_boolean_decision(bool(deferred.received), all=False)
        if was_sent:
            handler(signal.SIGTERM, None)
        return was_sent

    def before_batch(check: Method) -> None:
        if handle_together():
            check()  # It raises.

    def before_end(end: Method) -> None:
        handle_together()
        end()

    with DeferredSignals([signal.SIGTERM]) as deferred:
        internals.wrap(Part.CHECK_SIGTERM, before_batch, patches)
        internals.wrap(Part.TRAIN_END, before_end, patches)
        try:
            yield
        finally:
            deferred.received.clear()  # The fit is ending anyway, and no process would answer.
