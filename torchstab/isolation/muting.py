"""Shadows run the user's own code. What that code does to the outside should happen only once."""

from __future__ import annotations

import builtins
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.utils.data import DataLoader

Function = Callable[..., Any]
LoaderChoice = Callable[[DataLoader[Any]], DataLoader[Any]]


@dataclass
class _Copy:
    """The copy whose code a thread is running."""

    choose_loader: LoaderChoice | None
    started: float = field(default_factory=time.time)

    def made(self, path: Any) -> bool:
        """The main model runs first, so its files are older. Newer ones are a compiler's."""
        return os.path.lexists(path) and os.lstat(path).st_ctime >= self.started


def _skip(copy: _Copy, function: Function, *args: Any, **kwargs: Any) -> None:
    pass


def _if_own_file(copy: _Copy, function: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    is_relative = any(name.endswith("dir_fd") for name in kwargs)
    return function(path, *args, **kwargs) if is_relative or copy.made(path) else None


def _open(copy: _Copy, function: Function, file: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
    writes = mode[:1] in "wa" and not isinstance(file, int)
    if writes and os.path.exists(file) and not copy.made(file):
        file = os.devnull
    return function(file, mode, *a, **k)


def _iterate(copy: _Copy, function: Function, loader: DataLoader[Any]) -> Any:
    return function(loader if copy.choose_loader is None else copy.choose_loader(loader))


_DIVERSIONS: list[tuple[Any, str, Function]] = [
    (builtins, "print", _skip),
    (torch, "save", _skip),
    (builtins, "open", _open),
    (io, "open", _open),
    *((os, name, _if_own_file) for name in ("remove", "unlink", "rename", "replace")),
    (shutil, "rmtree", _if_own_file),
    (DataLoader, "__iter__", _iterate),
]
_lock = threading.Lock()
_originals: list[Function] = []
_copies: dict[int, _Copy] = {}


@lru_cache(maxsize=2 * len(_DIVERSIONS))
def _diverted(function: Function, diversion: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (copy := _copies.get(threading.get_ident())) is None:
            return function(*args, **kwargs)
        return diversion(copy, function, *args, **kwargs)

    return call


@contextmanager
def muted(choose_loader: LoaderChoice | None = None) -> Iterator[None]:
    """Keep this thread from printing, from `torch.save`, and from changing existing files.

    Else a shadow's loss would be printed as the user's, and its weights saved over theirs.

    Args:
        choose_loader: Gives the loader to iterate in the place of one that the code asks for.
    """
    thread = threading.get_ident()
    if thread in _copies:
        yield
        return
    with _lock:
        if not _copies:
            _originals[:] = [getattr(owner, name) for owner, name, _ in _DIVERSIONS]
            for (owner, name, diversion), original in zip(_DIVERSIONS, _originals, strict=True):
                setattr(owner, name, _diverted(original, diversion))
        _copies[thread] = _Copy(choose_loader)
    try:
        yield
    finally:
        with _lock:
            del _copies[thread]
            if not _copies:
                for (owner, name, _), original in zip(_DIVERSIONS, _originals, strict=True):
                    setattr(owner, name, original)


class Sink:
    """Takes the place of a writer or an open file in a copy, and discards what it is given."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass


def is_output(item: object) -> bool:
    """Whether `item` exists to be written to."""
    if isinstance(item, io.TextIOWrapper | io.BufferedWriter):
        return not item.closed and item.writable()
    home = str(type(item).__module__).partition(".")[0]
    name = type(item).__name__
    return name == "SummaryWriter" or (home, name) in (("_csv", "writer"), ("wandb", "Run"))
