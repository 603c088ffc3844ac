"""A progress bar that appears only if a pass turns out to be long."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed
from tqdm import tqdm

QUIET_SECONDS = 10.0


@contextmanager
def progress(examples: int) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with the number of examples that have just been scored."""
    is_first = not torch.distributed.is_available() or not (
        torch.distributed.is_initialized() and torch.distributed.get_rank()
    )
    with tqdm(
        desc="torchstab: scoring",
        total=examples,
        unit=" examples",
        delay=QUIET_SECONDS,
        mininterval=1.0,
        leave=False,
        disable=not is_first,
    ) as bar:
        yield bar.update
