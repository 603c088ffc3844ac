"""A copy's own view of the disk: the real files, under those that it wrote itself."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.muting.temporary import TemporaryFolder

AnyPath = str | bytes | os.PathLike[str]

LARGEST_COPY = 2**28
"""A real file of more bytes than this is not copied for a shadow."""
_MOST_BYTES = 2**31
_FEWEST_FILES = 4


class EarlierFiles:
    """The real files that the model's code changed in one turn, as they were before.

    Attributes:
        files: For each path, a saved file or an empty folder. None if it was missing or too large.
    """

    def __init__(self) -> None:
        self.files: dict[str, str | None] = {}
        self._folder: TemporaryFolder | None = None
        self._attempted: set[str] = set()
        self._made: set[str] = set()

    def save(self, path: AnyPath, is_removed: bool, is_needed: Callable[[str], bool]) -> None:
        """Save a file or a tree, which the model is about to change. Call it unmuted.

        Args:
            path: It need not exist.
            is_removed: Whether the model is about to remove or move it, and not to write it.
            is_needed: Whether some copy still sees a given real file.
        """
        path = resolve(path)
        if not os.path.lexists(parent := os.path.dirname(path)) and parent != path:
            self.save(parent, True, is_needed)
        exists, is_folder = os.path.lexists(path), os.path.isdir(path)
        if is_removed and path in self._attempted:
            self._attempted.remove(path)
            self._made.update([path] * exists)
        if path not in self.files and is_needed(path):
            if not exists:
                self.files[path] = None
                self._attempted.update([path] * (not is_removed))
            elif os.path.isfile(path) and os.path.getsize(path) > LARGEST_COPY:
                self.files[path] = None
                self._made.add(path)
            elif os.path.isfile(path) or (is_folder and is_removed):
                self._folder = self._folder or TemporaryFolder()
                self.files[path] = saved = os.path.join(self._folder.path, str(len(self.files)))
                os.mkdir(saved) if is_folder else shutil.copyfile(path, saved)
        if is_folder and is_removed and not os.path.islink(path):
            for name in os.listdir(path):
                self.save(os.path.join(path, name), True, is_needed)

    def was_made(self, path: str) -> bool:
        """Whether the model has had a file at `path`, of which nothing is saved."""
        return path in self._made or (path in self._attempted and os.path.lexists(path))

    def close(self) -> None:
        """Delete what is saved."""
        if self._folder is not None:
            self._folder.delete()


class Overlay:
    """Keeps what a copy writes in a temporary folder. Use it unmuted, except to close it.

    What is about to change is first copied there, and the system then does the operation itself,
    or raises its own error. Only where the model alone made a file is that file not missed.

    Args:
        below: What lies under it, if that is not the real disk.

    Attributes:
        inodes: The device and inode of each file that the copy opened for writing.
    """

    def __init__(self, below: Overlay | None = None) -> None:
        self._below = below
        self._folder: TemporaryFolder | None = None
        self._hidden: set[str] = set()  # What lies below these paths does not show.
        self._models_only: set[str] = set()  # Those of them that the model made, and no copy.
        self._deferred: dict[str, Callable[[str], object]] = {}
        self._sizes: dict[str, int] = {}  # The files that were written, oldest first.
        self._bytes = 0
        self.inodes: set[tuple[int, int]] = set()

    @property
    def root(self) -> str:
        """The temporary folder."""
        self._folder = self._folder or TemporaryFolder()
        return self._folder.path

    @property
    def is_empty(self) -> bool:
        """Whether it shows the real disk as it is."""
        is_used = self._folder or self._hidden or self._deferred
        return not is_used and (self._below is None or self._below.is_empty)

    def contains(self, path: AnyPath) -> bool:
        """Whether `path` lies in the temporary folder."""
        return self._folder is not None and (resolve(path) + os.sep).startswith(self.root + os.sep)

    def has_version_of(self, path: AnyPath) -> bool:
        """Whether the real `path` no longer shows."""
        return resolve(path) in self._hidden

    def is_models_only(self, path: AnyPath) -> bool:
        """Whether `path` is missing because only the model made it, or it is too large to copy."""
        path = resolve(path)
        if self._below is not None and path not in self._hidden:
            return self._below.is_models_only(path)
        return path in self._models_only and not os.path.lexists(self._own(path))

    def reading(self, path: AnyPath) -> AnyPath:
        """Where the copy finds what it knows as `path`."""
        if self.is_empty or self.contains(path):
            return path
        resolved = resolve(path)
        if write := self._deferred.pop(resolved, None):
            write(self.writing(resolved))
        below = path if self._below is None else self._below.reading(path)
        # A file may have taken the place of a folder on the way, or a folder that of a file.
        is_cut_off = not self._hidden.isdisjoint(map(str, PurePath(resolved).parents))
        is_own = resolved in self._hidden or (is_cut_off and not os.path.lexists(below))
        return self._own(resolved) if is_own else below

    def writing(self, path: AnyPath, *, keep: bool = False, whole: bool = False) -> str:
        """Where the copy changes what it knows as `path`.

        Args:
            path: A file or a folder, which need not exist.
            keep: Start from what the file holds, unless it is too large to copy.
            whole: Start from what it holds, or refuse.
        """
        if self.contains(path):
            return os.fsdecode(path)
        resolved = resolve(path)
        if not (keep or whole):
            self._deferred.pop(resolved, None)
        source, own = self.reading(path), self._own(resolved)
        if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
            return os.devnull  # A terminal or a pipe.
        self._make_parent(resolved)
        if os.path.isdir(source):
            os.makedirs(own, exist_ok=True)
            return own
        if (keep or whole) and source != own and os.path.isfile(source):
            if os.path.getsize(source) <= LARGEST_COPY:
                shutil.copyfile(source, own)
            elif whole:
                raise UnsupportedSetupError(
                    f"Training opens {os.fsdecode(path)} to change it, and a shadow gets its own "
                    f"copy only of files up to {LARGEST_COPY >> 20} MB. Open it read-only, or "
                    f"write it from a callback, which shadows do not run."
                )
        self._hidden.add(resolved)
        self._make_room(resolved)
        return own

    def defer(self, path: AnyPath, write: Callable[[str], object]) -> None:
        """Have `write` make the copy's version of `path`, once the copy looks for it."""
        self._deferred[resolve(path)] = write

    def names(self, folder: AnyPath) -> list[str]:
        """As `os.listdir`."""
        if self.contains(folder):
            return os.listdir(os.fsdecode(folder))
        os.scandir(self.reading(folder)).close()  # It raises if there is no such folder.
        resolved, names = os.path.realpath(os.fsdecode(folder)), []
        if self._folder is not None and os.path.isdir(own := self._own(resolved)):
            names = os.listdir(own)
        with suppress(FileNotFoundError, NotADirectoryError):
            below = self._below.names(resolved) if self._below else os.listdir(resolved)
            names += [name for name in below if os.path.join(resolved, name) not in self._hidden]
        return list(dict.fromkeys(names))

    def make_folder(self, path: AnyPath) -> None:
        """As `os.mkdir`."""
        if os.path.lexists(self.reading(path)):
            raise _error(errno.EEXIST, path)
        os.mkdir(self.writing(path))

    def remove(self, path: AnyPath, delete: Callable[[AnyPath], None] = os.remove) -> None:
        """As `os.remove`, or as `os.rmdir` if that is `delete`."""
        if self.is_models_only(path):
            return self._hide(path)
        found = self.reading(path)
        os.lstat(found)
        if os.path.isdir(found) and not os.path.islink(found):
            if delete == os.rmdir and self.names(path):
                raise _error(errno.ENOTEMPTY, path)
            delete(self.writing(path))
        elif delete == os.rmdir:
            raise _error(errno.ENOTDIR, path)
        elif self.contains(found):
            delete(found)
        return self._hide(path)

    def remove_tree(self, path: AnyPath) -> None:
        """As `shutil.rmtree`."""
        if not self.is_models_only(path):
            self.names(path)
        for inner in reversed(list(self._tree(path))):
            found = self.reading(inner)
            is_folder = os.path.isdir(found) and not os.path.islink(found)
            self.remove(inner, os.rmdir if is_folder else os.remove)

    def rename(self, source: AnyPath, target: AnyPath) -> None:
        """As `os.replace`."""
        if self.cannot_copy(source):
            self.leave_to_model(target)
            return self.remove(source)
        source, target = resolve(source), resolve(target)
        self._make_parent(source)
        self._make_parent(target)
        os.lstat(self.reading(source))
        if os.path.isdir(self.reading(target)):
            for name in self.names(target)[:1]:  # So that the system sees that it is not empty.
                self.writing(os.path.join(target, name), keep=True)
        moved = list(self._tree(source))
        for path in moved:
            self.writing(path, keep=True)
        os.replace(self.writing(source, keep=True), self.writing(target, keep=True))
        for path in moved if source != target else ():
            self._hide(path)
            self._hide(target + path[len(source) :])
            self._make_room(target + path[len(source) :])
        return None

    def cannot_copy(self, path: AnyPath) -> bool:
        """Whether `path` is a file of the model's that the copy can have no version of."""
        found = self.reading(path)
        is_large = os.path.isfile(found) and os.path.getsize(found) > LARGEST_COPY
        return self.is_models_only(path) or (is_large and not self.contains(found))

    def leave_to_model(self, path: AnyPath) -> None:
        """Make `path` a file that only the model has."""
        if os.path.isfile(self.reading(path)):
            self.remove(path)
        self._hide(path)
        self._models_only.add(resolve(path))

    def adopt(self, earlier: EarlierFiles) -> None:
        """Show files as they were before the model's turn, unless the copy has its own version."""
        for path, saved in earlier.files.items():
            if path in self._hidden or path in self._deferred:
                continue
            self._hidden.add(path)
            if saved is None and earlier.was_made(path):
                self._models_only.add(path)
            elif saved is not None:
                os.makedirs(os.path.dirname(own := self._own(path)), exist_ok=True)
                if os.path.isdir(saved):
                    os.makedirs(own, exist_ok=True)
                else:
                    shutil.copyfile(saved, own)
                    self._make_room(path)

    def end_turn(self, earlier: EarlierFiles) -> None:
        """Show the folders that the model made in its turn, and the copy did not."""
        for path in earlier.files:
            if self.is_models_only(path) and os.path.isdir(path):
                self._hidden.discard(path)
                self._models_only.discard(path)

    def close(self) -> None:
        """Delete the temporary folder."""
        if self._folder is not None:
            self._folder.delete()
        Overlay.__init__(self, self._below)

    def _own(self, resolved: str) -> str:
        drive, rest = os.path.splitdrive(resolved)
        return os.path.join(self.root, "disk" + drive.replace(":", ""), rest.lstrip(os.sep))

    def _make_parent(self, resolved: str) -> None:
        parent = os.path.dirname(resolved)
        if not self.contains(resolved):
            if not self.is_models_only(parent):
                os.scandir(self.reading(parent)).close()  # It raises if there is no such folder.
            os.makedirs(self._own(parent), exist_ok=True)

    def _tree(self, path: AnyPath) -> Iterator[str]:
        """`path` and all that is in it, each folder before its contents."""
        yield (path := resolve(path))
        if os.path.isdir(found := self.reading(path)) and not os.path.islink(found):
            for name in self.names(path):
                yield from self._tree(os.path.join(path, name))

    def _hide(self, path: AnyPath) -> None:
        if not self.contains(path):
            self._hidden.add(resolved := resolve(path))
            self._models_only.discard(resolved)
            self._bytes -= self._sizes.pop(resolved, 0)

    def _make_room(self, resolved: str) -> None:
        """A checkpoint for each epoch and shadow would fill the disk, so old files give way."""
        if (last := next(reversed(self._sizes), None)) and os.path.isfile(self._own(last)):
            size = os.path.getsize(self._own(last))
            self._bytes += size - self._sizes[last]
            self._sizes[last] = size
        self._sizes[resolved] = self._sizes.pop(resolved, 0)
        while self._bytes > _MOST_BYTES and len(self._sizes) > _FEWEST_FILES:
            # A small file frees nothing, and may be one that training keeps up to date.
            least = self._bytes / len(self._sizes) / 2
            self.leave_to_model(next(path for path, size in self._sizes.items() if size >= least))


def resolve(path: AnyPath) -> str:
    """One name for each file. A link is a file of its own."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _error(number: int, path: AnyPath) -> OSError:
    return OSError(number, os.strerror(number), path)
