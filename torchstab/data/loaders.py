"""Finding the DataLoader inside whatever training iterates, and refusing what cannot be tapped."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

from torchstab.errors import Problems, UnsupportedSetupError
from torchstab.isolation.torch_internals import forget_loader_iterator

_MAX_DEPTH = 3
_UNTAPPED = "_torchstab_untapped"


def source_of(loader: object) -> DataLoader[Any]:
    """The DataLoader that builds the batches: `loader`, or the one that it wraps."""
    sources = _sources(loader)
    if len(sources) != 1:
        raise UnsupportedSetupError(
            f"torchstab cannot swap an example in a {type(loader).__name__}, which does not say "
            f"which examples a batch holds. Train from a torch.utils.data.DataLoader, or from a "
            f"wrapper around exactly one."
        )
    return sources[0][0]


def dataset_of(loader: object) -> Any:
    """The data set behind `loader`, or None if it has no single DataLoader."""
    sources = _sources(loader)
    return sources[0][0].dataset if len(sources) == 1 else None


def has_stages(loader: object) -> bool:
    """Whether `loader` is a stream of its own, in which more stages follow its DataLoader."""
    is_stream = isinstance(dataset_of(loader), IterableDataset)
    return is_stream and isinstance(loader, IterableDataset) and _sources(loader)[0][1]


def untapped_copy(source: DataLoader[Any]) -> DataLoader[Any]:
    """A copy of `source` that no tap touches, and whose workers end with each pass."""
    own = copy.copy(source)
    forget_loader_iterator(own)
    vars(own).update({_UNTAPPED: True, "persistent_workers": False})
    return own


def is_untapped_copy(source: DataLoader[Any]) -> bool:
    """Whether `source` came from `untapped_copy`."""
    return _UNTAPPED in vars(source)


def _sources(loader: object) -> list[tuple[DataLoader[Any], bool]]:
    return list({id(found[0]): found for found in _search(loader, _MAX_DEPTH)}.values())


def _search(item: Any, depth: int, is_followed: bool = False) -> Iterator[Any]:
    # Not isinstance: accelerate's wrappers give their DataLoader's class as their own.
    if issubclass(type(item), DataLoader):
        yield item, is_followed
    elif depth and hasattr(type(item), "__iter__"):
        for value in getattr(item, "__dict__", {}).values():
            if isinstance(value, list | tuple) and value:
                yield from _search(value[0], depth - 1, is_followed or len(value) > 1)
            else:
                yield from _search(value, depth - 1, is_followed)


def require_tappable(loader: object, who: str, has_example_key: bool) -> None:
    """Raise unless examples can be swapped in what `loader` yields."""
    source = source_of(loader)
    with Problems() as problems:
        if isinstance(source.dataset, IterableDataset) and not has_example_key:
            problems.refuse(
                f"{who} cannot swap an example in an IterableDataset, which has no indices. "
                f"Pass example_key= to say how an example is identified, or use a map-style "
                f"Dataset."
            )
        if _has_thread_workers(source):
            problems.refuse(
                f"{who} cannot build shadows' batches in workers that are threads, which draw from "
                f"the model's own random streams while it trains. Use worker processes, or "
                f"num_workers=0."
            )
        if type(loader).__name__ == "DataLoaderDispatcher" and _processes() > 1:
            problems.refuse(
                f"{who} needs each process to build its own batches, but this loader builds all of "
                f"them in the first. Pass dispatch_batches=False to accelerate."
            )


def _has_thread_workers(source: DataLoader[Any]) -> bool:
    worker = getattr(source.multiprocessing_context, "Process", object)
    is_thread = issubclass(worker, threading.Thread) or getattr(source, "backend", "") == "thread"
    return is_thread and source.num_workers > 0


def _processes() -> int:
    is_running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_running else 1
