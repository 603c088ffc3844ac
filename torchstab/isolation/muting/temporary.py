"""Temporary folders that the next run removes if this one is killed."""

import glob
import os
import shutil
import tempfile
import weakref
from contextlib import suppress

from filelock import FileLock

from torchstab.isolation.muting.diversions import unmuted

_PREFIX = "torchstab-"


class TemporaryFolder:
    """A folder that is locked while it is in use. The system frees the lock when a process ends.

    Attributes:
        path: Where to put files.
        delete: Removes it, as the collector and the interpreter's exit also do.
    """

    def __init__(self) -> None:
        top = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        lock = _lock_of(top)
        lock.acquire()
        self.path = os.path.join(top, "files")
        os.mkdir(self.path)
        self.delete = weakref.finalize(self, _delete, top, lock, os.getpid())


def remove_abandoned_folders() -> None:
    """Remove the folders of this user's runs that were killed."""
    # `files` is made only once the lock is held.
    pattern = os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*", "files")
    for top in map(os.path.dirname, glob.glob(pattern)):
        if not os.path.islink(top):
            with suppress(OSError):  # It is in use, or another user's.
                (lock := _lock_of(top)).acquire()
                _delete(top, lock, os.getpid())


def _lock_of(top: str) -> FileLock:
    return FileLock(os.path.join(top, "lock"), timeout=0, thread_local=False)


def _delete(top: str, lock: FileLock, process: int) -> None:
    if os.getpid() == process:  # A loader's forked worker must leave the folder alone.
        with unmuted():  # The collector can call this in the middle of another copy's turn.
            lock.release()
            shutil.rmtree(top, ignore_errors=True)
