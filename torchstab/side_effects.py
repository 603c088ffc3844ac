"""Shadows run the user's own code. What that code prints or saves should happen only once."""

import builtins
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_ONCE_ONLY: list[tuple[Any, str]] = [(builtins, "print"), (torch, "save")]
_lock = threading.Lock()
_originals: list[Callable[..., Any]] = []
_muted_threads: list[int] = []


def _unless_muted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() in _muted_threads else function(*args, **kwargs)

    return call


@contextmanager
def muted() -> Iterator[None]:
    """Make `print` and `torch.save` do nothing in this thread.

    Else a shadow's loss would be printed as the user's, and its weights saved over theirs.
    """
    with _lock:
        if not _muted_threads:
            _originals[:] = [getattr(owner, name) for owner, name in _ONCE_ONLY]
            for (owner, name), original in zip(_ONCE_ONLY, _originals, strict=True):
                setattr(owner, name, _unless_muted(original))
        _muted_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _muted_threads.remove(threading.get_ident())
            if not _muted_threads:
                for (owner, name), original in zip(_ONCE_ONLY, _originals, strict=True):
                    setattr(owner, name, original)
