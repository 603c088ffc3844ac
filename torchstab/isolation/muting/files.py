"""The functions that open, list and move files, diverted to a copy's `Overlay`."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakMethod

from torchstab.isolation.muting.diversions import SKIPPED, Diversion, Function, Muting, unmuted
from torchstab.isolation.muting.overlay import LARGEST_COPY, AnyPath, Overlay, resolve
from torchstab.isolation.stand_ins import ADVICE, refuse
from torchstab.isolation.torch_internals import NATIVE_READERS, NATIVE_WRITERS

watchers: list[WeakMethod[Function]] = []
"""Each is told of a file before any code but a copy's changes it, and whether that removes it."""

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_PATH_ARGUMENTS = ("file", "path", "name", "filename", "f", "where", "dest", "sink", "source")


def is_path(item: object) -> bool:
    """Whether `item` names a file, unlike a descriptor or an open file."""
    return isinstance(item, str | bytes | os.PathLike)


def _announce(path: Any, is_removed: bool = False) -> None:
    """Tell the watchers of a file that this thread is about to change."""
    if watchers and is_path(path):
        with unmuted(), suppress(OSError, ValueError):  # The caller is about to meet that too.
            for watcher in filter(None, [reference() for reference in list(watchers)]):
                watcher(path, is_removed)


def refused(muting: Muting, function: Function, *args: Any, **kwargs: Any) -> Any:
    """In the place of a function that cannot be made harmless."""
    call = f"{function.__name__}({', '.join(map(repr, args[:1]))})"
    refuse(f"Training calls {call}, which a shadow would repeat. {ADVICE}", muting)


def _is_own(disk: Overlay, descriptor: int) -> bool:
    """Whether a descriptor is a copy's own, or no file at all."""
    status = os.fstat(descriptor)
    is_file = stat.S_ISREG(status.st_mode) or descriptor in (1, 2)
    return not is_file or (status.st_dev, status.st_ino) in disk.inodes


def _note_own(disk: Overlay, descriptor: int) -> None:
    status = os.fstat(descriptor)
    disk.inodes.add((status.st_dev, status.st_ino))


def _located(disk: Overlay, path: AnyPath, mode: str) -> AnyPath:
    if not _writes(mode):
        return disk.reading(path)
    return disk.writing(path, keep="w" not in mode, whole="r" in mode)


def _writes(mode: str) -> bool:
    return not set(mode).isdisjoint("wxa+")


def _notice_open(file: Any = None, mode: Any = "r", *args: Any, **kwargs: Any) -> None:
    if isinstance(mode, str) and _writes(mode):
        _announce(file)


def _notice_os_open(path: Any = None, flags: int = 0, *args: Any, **kwargs: Any) -> None:
    if flags & _WRITE_FLAGS and kwargs.get("dir_fd") is None:
        _announce(path)


def _open(muting: Muting, open_: Function, file: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
    disk, writes = muting.disk, _writes(mode)
    if not is_path(file):
        is_harmless = not writes or _is_own(disk, file)
        return open_(file if is_harmless else os.open(os.devnull, os.O_RDWR), mode, *a, **k)
    if k.get("opener") is not None:  # It chooses the file, and opens that with `os.open`.
        return open_(file, mode, *a, **k | {"opener": muting.resumed(k["opener"])})
    opened = open_(_located(disk, file, mode), mode, *a, **k)
    if writes:
        _note_own(disk, opened.fileno())
    return opened


def _os_open(muting: Muting, open_: Function, path: Any, flags: int, *a: Any, **k: Any) -> Any:
    disk = muting.disk
    if k.get("dir_fd") is not None:
        return refused(muting, open_, path) if flags & _WRITE_FLAGS else open_(path, flags, *a, **k)
    if not flags & _WRITE_FLAGS:
        return open_(disk.reading(path), flags, *a, **k)
    is_replaced = flags & (os.O_CREAT | os.O_TRUNC | os.O_EXCL) == os.O_CREAT | os.O_TRUNC
    descriptor = open_(disk.writing(path, keep=not is_replaced), flags, *a, **k)
    _note_own(disk, descriptor)
    return descriptor


def _write(muting: Muting, write: Function, descriptor: int, data: bytes) -> Any:
    return write(descriptor, data) if _is_own(muting.disk, descriptor) else len(data)


def _truncate(muting: Muting, truncate: Function, path: Any, length: int) -> None:
    if is_path(path) or _is_own(muting.disk, path):
        truncate(muting.disk.writing(path, keep=True) if is_path(path) else path, length)


def _on_disk(operation: Function, *removes: bool | None) -> Diversion:
    """Do `operation` to the overlay, with the paths that come first among the arguments.

    Args:
        operation: Takes the overlay and those paths.
        removes: For each path, whether it is removed or written. None if it is only read.
    """

    def paths_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
            return []
        named = [kwargs[name] for name in ("path", "src", "dst") if name in kwargs]
        return [*args, *named][: len(removes)]

    def instead(muting: Muting, function: Function, *args: Any, **kwargs: Any) -> Any:
        if not (paths := paths_in(args, kwargs)):
            return refused(muting, function, *args)
        return operation(muting.disk, *paths)

    def notice(*args: Any, **kwargs: Any) -> None:
        paths = paths_in(args, kwargs)
        for path, is_removed in zip(paths, removes, strict=False):
            if is_removed is not None or not os.path.lexists(path):
                _announce(path, is_removed is not False)
        if operation is Overlay.rename and len(paths) == 2:  # A folder brings its files along.
            for folder, folders, names in os.walk(paths[0]):
                for name in (*folders, *names):
                    inner = os.path.relpath(os.path.join(folder, name), paths[0])
                    _announce(os.path.join(paths[1], inner))

    return Diversion(instead, notice)


def _copy(disk: Overlay, source: str, target: str) -> str:
    if disk.cannot_copy(source):
        disk.leave_to_model(target)
    elif os.path.isdir(disk.reading(source)):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), source)
    else:
        os.stat(disk.reading(source))
        own = disk.writing(target, keep=resolve(source) == resolve(target))
        shutil.copyfile(disk.reading(source), own)
    return target


def _copy_into(disk: Overlay, source: str, target: str) -> str:
    if os.path.isdir(disk.reading(target)):
        target = os.path.join(target, os.path.basename(source))
    return _copy(disk, source, target)


def _symlink(disk: Overlay, source: str, link: str) -> None:
    """A link to a real file would let a write reach it, so it leads to the copy's own version."""
    target = os.path.join(os.path.dirname(link), source)
    os.symlink(disk.writing(target, keep=True), disk.writing(link, keep=True))


def _rmtree(muting: Muting, _: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    with suppress(OSError) if any([*args, *kwargs.values()]) else nullcontext():
        muting.disk.remove_tree(path)


def _utime(muting: Muting, _: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    if is_path(path):
        os.stat(muting.disk.reading(path))  # `Path.touch` makes a file only if this fails.


def _listdir(muting: Muting, listdir: Function, path: Any = ".") -> Any:
    is_plain = muting.disk.is_empty or not isinstance(path, str | os.PathLike)
    return listdir(path) if is_plain else muting.disk.names(path)


def _scandir(muting: Muting, scandir: Function, path: Any = ".") -> Any:
    if muting.disk.is_empty or not isinstance(path, str | os.PathLike):
        return scandir(path)
    return _Entries([_Entry(muting.disk, path, name) for name in muting.disk.names(path)])


class _Entry:
    """As `os.DirEntry`."""

    def __init__(self, disk: Overlay, folder: Any, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)
        self._found = Path(os.fsdecode(disk.reading(self.path)))

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._found, name)
        return lambda follow_symlinks=True: method()


class _Entries(chain[_Entry], AbstractContextManager[Any]):
    """As the iterator that `os.scandir` returns."""

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _in_own_folder(muting: Muting, sanitize: Function, *args: Any, **kwargs: Any) -> Any:
    """Every kind of temporary file gets its folder from this function."""
    prefix, suffix, _, kind = sanitize(*args, **kwargs)
    return prefix, suffix, muting.disk.root if kind is str else os.fsencode(muting.disk.root), kind


def _opener(muting: Muting, look_up: Function, openers: object, suffix: str | None) -> Any:
    """NumPy's text files keep the real `open` in a table."""
    return open if suffix is None else look_up(openers, suffix)


def _database(database: Any, uri: bool = False) -> str | None:
    """The file behind an SQLite database that may be written to."""
    name = os.fsdecode(database)
    if uri and name.startswith("file:"):
        parts = urlsplit(name)
        is_harmless = "mode=ro" in parts.query or "mode=memory" in parts.query
        name = "" if is_harmless else unquote(parts.path)
    return None if name in ("", ":memory:") else name


def _connect(muting: Muting, connect: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
    disk, path = muting.disk, _database(database, kwargs.get("uri", False))
    if path is None:
        return connect(database, *args, **kwargs)
    source = os.fsdecode(disk.reading(path))
    read_only = f"{Path(source).absolute().as_uri()}?mode=ro"
    if os.path.isfile(source) and os.path.getsize(source) > LARGEST_COPY:
        muting.skipped = f"writing to the database {path}, which is too large to copy"
        return connect(read_only, *args, **kwargs | {"uri": True})
    own = disk.writing(path, keep=True)
    if source != own and os.path.exists(f"{source}-wal"):  # It holds the latest rows.
        with closing(connect(read_only, uri=True)) as real, closing(connect(own)) as copy:
            real.backup(copy)
    return connect(own, *args, **kwargs)


def _notice_connect(database: Any, *args: Any, uri: bool = False, **kwargs: Any) -> None:
    _announce(_database(database, uri))


def _native(default_mode: str, mode_at: int | None = None) -> Diversion:
    """For a function that opens its first path itself.

    Args:
        default_mode: How it opens the file, in the letters of `open`.
        mode_at: How many places after the path it takes such a mode, if it takes one.
    """

    def locate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str]:
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        places = (*range(min(len(args), 2)), *_PATH_ARGUMENTS)
        place = next((each for each in places if is_path(arguments.get(each))), None)
        mode = arguments.get(place + mode_at) if isinstance(place, int) and mode_at else None
        return place, (mode_at and kwargs.get("mode", mode)) or default_mode

    def instead(muting: Muting, function: Function, *args: Any, **kwargs: Any) -> Any:
        place, mode = locate(args, kwargs)
        if isinstance(place, int):
            args = (*args[:place], _located(muting.disk, args[place], mode), *args[place + 1 :])
        elif place is not None:
            kwargs[place] = _located(muting.disk, kwargs[place], mode)
        return function(*args, **kwargs)

    def notice(*args: Any, **kwargs: Any) -> None:
        place, mode = locate(args, kwargs)
        if place is not None and mode not in ("r", "rb"):
            _announce(args[place] if isinstance(place, int) else kwargs[place])

    return Diversion(instead, None if (default_mode, mode_at) == ("r", None) else notice)


_READER, _WRITER = _native("r"), _native("w")

FILES = {
    **dict.fromkeys(["builtins:open", "io:open", "io:FileIO"], Diversion(_open, _notice_open)),
    "os:open": Diversion(_os_open, _notice_os_open),
    "os:write": Diversion(_write),
    "os:truncate": Diversion(_truncate, lambda path, length: _announce(path)),
    "os:listdir": Diversion(_listdir),
    "os:scandir": Diversion(_scandir),
    "os:mkdir": _on_disk(Overlay.make_folder, False),
    "os:rmdir": _on_disk(partial(Overlay.remove, delete=os.rmdir), True),
    "os:symlink": _on_disk(_symlink, None, False),
    "shutil:rmtree": Diversion(_rmtree, _on_disk(Overlay.remove_tree, True).notice),
    **dict.fromkeys(["os:remove", "os:unlink"], _on_disk(Overlay.remove, True)),
    **dict.fromkeys(["os:rename", "os:replace"], _on_disk(Overlay.rename, True, False)),
    **dict.fromkeys(["os:link", "shutil:copyfile"], _on_disk(_copy, None, False)),
    **dict.fromkeys(["shutil:copy", "shutil:copy2"], _on_disk(_copy_into, None, False)),
    **{f"os:{name}": _READER for name in ("stat", "lstat", "access", "listxattr", "getxattr")},
    # On Windows these ask the system directly, from Python 3.12 on.
    **{f"os.path:{name}": _READER for name in ("exists", "lexists", "isfile", "isdir", "islink")},
    **dict.fromkeys(["os:chmod", "os:chown", "os:setxattr", "os:chflags"], SKIPPED),
    "os:utime": Diversion(_utime),
    "tempfile:_sanitize_params": Diversion(_in_own_folder),
    "numpy.lib._datasource:_FileOpeners.__getitem__": Diversion(_opener),
    "sqlite3:connect": Diversion(_connect, _notice_connect),
    **dict.fromkeys(NATIVE_READERS, _READER),
    **dict.fromkeys(["safetensors:safe_open", "cv2:imread", "faiss:read_index"], _READER),
    **dict.fromkeys(["pyarrow.parquet:read_table", "pyarrow.feather:read_table"], _READER),
    **dict.fromkeys(NATIVE_WRITERS, _WRITER),
    "h5py:File.__init__": _native("r", mode_at=1),
    **dict.fromkeys(["pyarrow:OSFile", "pyarrow:memory_map"], _native("r", mode_at=1)),
    "tables:open_file": _native("r", mode_at=1),
    "soundfile:SoundFile.__init__": _native("r", mode_at=1),
    **dict.fromkeys(
        [
            "safetensors._safetensors_rust:serialize_file",
            *("cv2:imwrite", "cv2:VideoWriter", "faiss:write_index"),
            *("pyarrow.parquet:ParquetWriter.__init__", "pyarrow.feather:write_feather"),
            *("pyarrow:output_stream", "pyarrow.ipc:new_file", "pyarrow.ipc:new_stream"),
            *("pyarrow.csv:write_csv", "torchvision.io:write_file"),
            *(f"polars:DataFrame.write_{kind}" for kind in ("csv", "ipc", "json", "parquet")),
            *("lightgbm:Booster.save_model", "xgboost:Booster.save_model"),
            "tokenizers:Tokenizer.save",
        ],
        _WRITER,
    ),
}
