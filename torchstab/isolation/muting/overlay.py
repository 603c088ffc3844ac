"""A copy's own view of the disk: the real files, under those that it wrote itself."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import PurePath

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.muting.diversions import lifted

AnyPath = str | bytes | os.PathLike[str]

LARGEST_COPY = 2**28
"""A real file of more bytes than this is not copied for a shadow."""
_MOST_BYTES = 2**31
_FEWEST_FILES = 4


class Overlay:
    """Keeps what a copy writes in a temporary folder. Call its methods with muting lifted.

    Args:
        below: What lies under it, if that is not the real disk.
    """

    def __init__(self, below: Overlay | None = None) -> None:
        self._below = below
        self._root: str | None = None
        self._hidden: set[str] = set()
        self._sizes: dict[str, int] = {}  # The files that were written, oldest first.
        self._bytes = 0
        self.inodes: set[tuple[int, int]] = set()
        """The device and inode of each file that the copy opened for writing."""

    @property
    def root(self) -> str:
        """The temporary folder."""
        if self._root is None:
            self._root = os.path.realpath(tempfile.mkdtemp(prefix="torchstab-"))
            self._delete = weakref.finalize(self, _delete, self._root, os.getpid())
        return self._root

    @property
    def is_empty(self) -> bool:
        """Whether it shows the real disk as it is."""
        return not (self._root or self._hidden) and (self._below is None or self._below.is_empty)

    @property
    def has_files(self) -> bool:
        """Whether the copy has files of its own, which it may hold open."""
        return bool(self._sizes or self.inodes)

    def contains(self, path: AnyPath) -> bool:
        """Whether `path` lies in the temporary folder."""
        return self._root is not None and _resolved(path).startswith(self._root + os.sep)

    def has_version_of(self, path: AnyPath) -> bool:
        """Whether the copy has written or removed `path`."""
        path = _resolved(path)
        return path in self._sizes or self._hides(path)

    def reading(self, path: AnyPath) -> AnyPath:
        """Where the copy finds what it knows as `path`."""
        if self.is_empty or self.contains(path):
            return path
        resolved = _resolved(path)
        below = path if self._below is None else self._below.reading(path)
        if self._hides(resolved):
            return self._own(resolved)
        if self._root is None or not os.path.lexists(own := self._own(resolved)):
            return below
        return below if os.path.isdir(own) and os.path.isdir(below) else own

    def writing(self, path: AnyPath, *, keep: bool = False, whole: bool = False) -> str:
        """Where the copy writes what it knows as `path`.

        Args:
            path: A file.
            keep: Start from what the file holds, unless it is too large to copy.
            whole: Start from what it holds, or refuse.
        """
        if self.contains(path):
            return os.fsdecode(path)
        source, resolved = self.reading(path), _resolved(path)
        if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
            return os.devnull  # A terminal or a pipe.
        own = self._own(resolved)
        os.makedirs(os.path.dirname(own), exist_ok=True)
        if (keep or whole) and source != own and os.path.isfile(source):
            if os.path.getsize(source) <= LARGEST_COPY:
                shutil.copyfile(source, own)
            elif whole:
                raise UnsupportedSetupError(
                    f"Training opens {os.fsdecode(path)} to change it, and a shadow gets its own "
                    f"copy only of files up to {LARGEST_COPY >> 20} MB. Open it read-only, or "
                    f"write it from a callback, which shadows do not run."
                )
        self._make_room(resolved)
        return own

    def make_folder(self, path: AnyPath) -> None:
        """As `os.mkdir`. The model may just have made the same folder, so it may exist."""
        os.makedirs(path if self.contains(path) else self._own(_resolved(path)), exist_ok=True)

    def names(self, folder: AnyPath) -> list[str]:
        """As `os.listdir`."""
        if self.contains(folder):
            return os.listdir(os.fsdecode(folder))
        resolved, names = os.path.realpath(os.fsdecode(folder)), []
        if self._root is not None and os.path.isdir(own := self._own(resolved)):
            names = os.listdir(own)
        if not self._hides(resolved):
            with suppress(FileNotFoundError):
                below = self._below.names(resolved) if self._below else os.listdir(resolved)
                names += [n for n in below if os.path.join(resolved, n) not in self._hidden]
        os.stat(self.reading(folder))  # It raises if there is no such folder.
        return list(dict.fromkeys(names))

    def remove(self, path: AnyPath) -> None:
        """Remove a file or a tree. The model may just have removed it, so it may be missing."""
        own = resolved = _resolved(path)
        if not self.contains(resolved):
            self._hidden.add(resolved)
            self._bytes -= self._sizes.pop(resolved, 0)
            own = self._own(resolved)
        if os.path.isdir(own) and not os.path.islink(own):
            shutil.rmtree(own)
        elif os.path.lexists(own):
            os.remove(own)

    def copy(self, source: AnyPath, target: AnyPath, *, move: bool = False) -> None:
        """Copy or move a file or a tree. The model may just have moved it, so it may be missing."""
        if _resolved(source) == _resolved(target):
            return
        found = os.fsdecode(self.reading(source))
        if os.path.isdir(found):
            self.remove(target)
            self.make_folder(target)
            for name in self.names(source):
                inner = (os.path.join(os.fsdecode(each), name) for each in (source, target))
                self.copy(*inner, move=move)
        elif os.path.isfile(found) and move and self.contains(found):
            os.replace(found, self.writing(target))
        elif os.path.isfile(found) and os.path.getsize(found) <= LARGEST_COPY:
            shutil.copyfile(found, self.writing(target))
        elif os.path.isfile(found):
            self.remove(target)
        if move:
            self.remove(source)

    def preserve(self, path: AnyPath) -> None:
        """Go on showing a real file as it is now, or as missing, whatever happens to it."""
        if self.has_version_of(path) or (os.path.exists(path) and not os.path.isfile(path)):
            return
        if os.path.isfile(path) and os.path.getsize(path) <= LARGEST_COPY:
            self.writing(path, keep=True)
        else:
            self._hidden.add(_resolved(path))

    def adopt(self, other: Overlay) -> None:
        """Take over what `other` has preserved, for the files that have no version here."""
        self._hidden.update([path for path in other._hidden if not self.has_version_of(path)])
        for path in other._sizes:
            if not self.has_version_of(path):
                shutil.copyfile(other._own(path), self.writing(path))

    def close(self) -> None:
        """Delete the temporary folder."""
        if self._root is not None:
            self._delete()
        self._root, self._hidden, self._sizes, self._bytes = None, set(), {}, 0

    def _own(self, resolved: str) -> str:
        drive, rest = os.path.splitdrive(resolved)
        return os.path.join(self.root, "disk" + drive.replace(":", ""), rest.lstrip(os.sep))

    def _hides(self, resolved: str) -> bool:
        if not self._hidden or resolved in self._hidden:
            return bool(self._hidden)
        return not self._hidden.isdisjoint(map(str, PurePath(resolved).parents))

    def _make_room(self, resolved: str) -> None:
        """A checkpoint for each epoch and shadow would fill the disk, so old files give way."""
        if (last := next(reversed(self._sizes), None)) and os.path.isfile(self._own(last)):
            size = os.path.getsize(self._own(last))
            self._bytes += size - self._sizes[last]
            self._sizes[last] = size
        self._sizes[resolved] = self._sizes.pop(resolved, 0)
        while self._bytes > _MOST_BYTES and len(self._sizes) > _FEWEST_FILES:
            self.remove(next(iter(self._sizes)))


def _resolved(path: AnyPath) -> str:
    """One name for each file. A link is a file of its own."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _delete(root: str, process: int) -> None:
    if os.getpid() == process:  # A loader's forked worker must leave the folder alone.
        # The collector can call this in the middle of another copy's turn.
        with lifted():
            shutil.rmtree(root, ignore_errors=True)
