"""Temporary folders that the next run removes if this one is killed."""

import glob
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress

from torchstab.isolation.muting.diversions import unmuted

if sys.platform != "win32":  # Not `filelock`, which adds an audit hook that slows all Python.
    import fcntl

_PREFIX = "torchstab-"


class TemporaryFolder:
    """A folder that is locked while it is in use. The system frees the lock when a process ends.

    Attributes:
        path: Where to put files.
        delete: Removes it, as the collector and the interpreter's exit also do.
    """

    def __init__(self) -> None:
        top = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        self.delete = weakref.finalize(self, _delete, top, _lock(top), os.getpid())
        self.path = os.path.join(top, "files")
        os.mkdir(self.path)


def remove_abandoned_folders() -> None:
    """Remove the folders of this user's runs that were killed."""
    # `files` is made only once the lock is held.
    pattern = os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*", "files")
    for top in map(os.path.dirname, glob.glob(pattern)):
        if os.path.isfile(os.path.join(top, "lock")) and not os.path.islink(top):
            with suppress(OSError):  # It is in use, or another user's.
                _delete(top, _lock(top), os.getpid())


def _lock(top: str) -> int:
    """Return the descriptor that holds the lock. Raise `OSError` if another has it."""
    path = os.path.join(top, "lock")
    if sys.platform == "win32" and os.path.exists(path):
        os.remove(path)  # Windows refuses while the file is open.
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
    return descriptor


def _delete(top: str, lock: int, process: int) -> None:
    if os.getpid() == process:  # A loader's forked worker must leave the folder alone.
        with unmuted():  # The collector can call this in the middle of another copy's turn.
            os.close(lock)
            shutil.rmtree(top, ignore_errors=True)
