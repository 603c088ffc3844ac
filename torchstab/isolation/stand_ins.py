"""What a copy gets in the place of an object that it must not use."""

from __future__ import annotations

import copy
import io
import mmap
import os
import queue
import socket
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.code import package_of
from torchstab.isolation.muting.diversions import Muting, state
from torchstab.isolation.walk import SCALARS

TRACKERS = (
    *("aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "neptune_scale", "swanlab"),
    *("trackio", "wandb"),
)
"""Packages whose every function and object records something."""

ADVICE = (
    "Do that from a callback or outside the step, where shadows do not follow, or only if "
    "trainer.is_global_zero."
)

_OUTPUT_MODULES = (
    *TRACKERS,
    *("torch.utils.tensorboard", "tensorboardX", "tensorboard.summary", "optuna.trial"),
    *("lightning.fabric.loggers", "lightning_fabric.loggers", "loguru", "sacred.run"),
    *("matplotlib.artist", "tqdm", "rich.console", "rich.live", "rich.progress"),
    *("sqlite3", "sqlalchemy.engine", "sqlalchemy.orm.session", "shelve", "dbm", "_dbm", "_gdbm"),
    *("psycopg", "psycopg2", "pymongo", "pymysql", "redis", "botocore.client", "_duckdb"),
    *("multiprocessing.queues", "multiprocessing.connection", "multiprocessing.managers"),
    *("multiprocessing.sharedctypes", "_queue", "subprocess", "prometheus_client", "zmq"),
)
_OUTPUT_NAMES = ("Writer", "writer")
_READING_METHODS = ("get", "items", "keys", "values")
_REPORTS = ("get_last_lr", "is_set", "state_dict")
_SPARE_ITEMS = 16


def refuse(message: str, muting: Muting | None) -> NoReturn:
    """Raise a refusal that ends the turn of `muting`'s copy, even if its own code catches it."""
    error = UnsupportedSetupError(message)
    if muting is not None:
        muting.refusal = error
    raise error


def is_output(item: Any) -> bool:
    """Whether `item` exists to be written to: a file, a tracker, a database, a progress bar."""
    cls: Any = type(item)
    if cls is FunctionType:
        return package_of(item.__module__) in TRACKERS
    if cls is MethodType or cls is BuiltinMethodType:
        return is_output(item.__self__)
    if issubclass(cls, io.IOBase):
        return cls not in (io.StringIO, io.BytesIO) and not item.closed and item.writable()
    if package_of(cls.__module__) == "h5py" and hasattr(cls, "file"):
        return bool(item) and item.file.mode != "r"
    if cls is mmap.mmap:
        return not item.closed and not memoryview(item).readonly
    if package_of(cls.__module__) == "tempfile" and hasattr(cls, "__iter__"):
        return True
    return _is_output_class(cls)


@lru_cache(maxsize=1024)
def _is_output_class(cls: Any) -> bool:
    modules = [f"{base.__module__}." for base in cls.__mro__]
    is_listed = any(name.startswith(f"{home}.") for name in modules for home in _OUTPUT_MODULES)
    is_native_writer = cls.__name__.endswith(_OUTPUT_NAMES) and not cls.__dictoffset__
    is_log = cls.__name__ == "SummaryWriter" or issubclass(cls, socket.socket)
    return (is_listed or is_native_writer or is_log) and not issubclass(cls, nn.Module | type)


class StandIn:
    """Lets a copy read an object's settings, and keeps it from calling or changing the object.

    Args:
        original: The object.
        name: What messages call it.
        refusal: Completes a sentence about it. With it a use is refused, and without it discarded.
        is_mask: It stands where other threads look too, and they get the object itself.
    """

    __slots__ = ("__is_mask", "__name", "__original", "__refusal", "__root", "__was_used")

    def __init__(
        self,
        original: Any = None,
        name: str = "",
        refusal: str | None = None,
        *,
        is_mask: bool = False,
        root: StandIn | None = None,
    ) -> None:
        name = name or f"a {type(original).__name__}"
        values = (is_mask, name, original, refusal, root, False)
        for slot, value in zip(StandIn.__slots__, values, strict=True):
            object.__setattr__(self, f"_StandIn{slot}", value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_StandIn")):
            raise AttributeError(name)
        if self.__original is None:
            return self
        value = getattr(self.__original, name)
        is_reading = name in _READING_METHODS and hasattr(type(self.__original), "keys")
        return value if is_reading or name in _REPORTS else self.__shown(value)

    def __getitem__(self, key: Any) -> Any:
        if self.__original is None:
            return self
        return self.__shown(self.__original[key])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__use("__call__", *args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        self.__use("__setattr__", name, value)

    def __setitem__(self, key: object, value: object) -> None:
        self.__use("__setitem__", key, value)

    def __delitem__(self, key: object) -> None:
        self.__use("__delitem__", key)

    def __enter__(self) -> Any:
        entered = self.__use("__enter__")
        return entered if self.__is_open() else self

    def __exit__(self, *details: object) -> None:
        self.__use("__exit__", *details)

    def __iter__(self) -> Any:
        return iter(self.__original) if self.__is_open() else self.__refuse()

    def __next__(self) -> Any:
        return next(self.__original) if self.__is_open() else self.__refuse()

    def __float__(self, *_: object) -> Any:
        self.__refuse()

    __int__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __float__
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __float__

    def __bool__(self) -> bool:
        return self.__original is not None

    def __len__(self) -> int:
        return 0 if self.__original is None else len(self.__original)

    def __contains__(self, key: object) -> bool:
        return self.__original is not None and key in self.__original

    def __format__(self, specification: str) -> str:
        return ""

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (None, self.__name, self.__refusal)

    def __is_open(self) -> bool:
        return self.__is_mask and state.muting is None

    def __use(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.__is_open():
            return getattr(self.__original, method)(*args, **kwargs)
        if self.__refusal is not None:
            self.__refuse()
        object.__setattr__(self if self.__root is None else self.__root, "_StandIn__was_used", True)
        return StandIn(None, self.__name)

    def __shown(self, value: Any) -> Any:
        if self.__is_open():
            return value
        if _is_plain(value):
            return copy.deepcopy(value)
        root = self if self.__root is None else self.__root
        if type(value) in (np.ndarray, Tensor) or isinstance(value, np.generic):
            # It would read the model's values where it has just written its own.
            return self.__refuse() if root.__was_used or self.__refusal else value
        return StandIn(value, self.__name, self.__refusal, root=root)

    def __refuse(self) -> NoReturn:
        reason = self.__refusal or (
            "and reads from it, but a shadow's writes to it are discarded. Keep what training "
            "needs on the module, or use it from a callback, which shadows do not run."
        )
        refuse(f"Training uses {self.__name}, {reason}", state.muting)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return type(value) in SCALARS or isinstance(
        value, os.PathLike | torch.device | torch.dtype | torch.Size
    )


def own_queue(original: queue.Queue[Any], copy_items: Callable[[Any], Any]) -> Any:
    """A copy of a queue, which neither fills up nor waits for a thread that serves the original."""
    own: Any = queue.Queue.__new__(type(original))
    queue.Queue.__init__(own, original.maxsize)
    own.queue.extend(copy_items(list(original.queue)))
    own.unfinished_tasks = len(own.queue)
    put, get = own.put, own.get
    has_dropped = False

    def put_or_drop(item: object, *args: Any, **kwargs: Any) -> None:
        nonlocal has_dropped
        is_served = bool(own.not_empty._waiters)
        if not is_served and (own.full() or own.qsize() > original.qsize() + _SPARE_ITEMS):
            has_dropped = True
            get(block=False)
        put(item, *args, **kwargs)

    def get_or_refuse(block: bool = True, timeout: float | None = None) -> Any:
        muting = state.muting
        has_no_peer = muting is not None and not muting.threads
        if has_no_peer and (has_dropped or (block and own.empty())):
            refuse(
                "Training takes items from a queue that another thread fills, and a shadow would "
                "take the model's. Pass that data as a training loader.",
                muting,
            )
        return get(block, timeout)

    own.put, own.get, own.join = put_or_drop, get_or_refuse, lambda: None
    return own
