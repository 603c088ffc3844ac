"""Finding the image files in a folder."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    # Pillow cannot read these. They are pictures all the same, and must not be dropped quietly.
    *(".dcm", ".heic", ".heif", ".jxl"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def is_image(file: Path) -> bool:
    """Whether its name says so."""
    return file.suffix.lower() in _SUFFIXES


def visible(folder: Path) -> list[Path]:
    """What a person would see in a folder, in an order that is the same on every system."""
    entries = (e for e in folder.iterdir() if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS)
    return sorted(entries, key=lambda entry: name_in(folder, entry))


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files at any depth."""
    real = folder.resolve()
    if any(seen.is_relative_to(real) for seen in above):  # A link that leads back up.
        return
    for entry in visible(folder):
        yield from files_under(entry, (*above, real)) if entry.is_dir() else [entry]


def name_in(root: Path, path: Path) -> str:
    """The path below `root`, the same on macOS too, which stores accents apart."""
    return unicodedata.normalize("NFC", printable(path.relative_to(root).as_posix()))


def printable(path: str | Path) -> str:
    """A path as text, whatever its bytes."""
    return os.fsencode(path).decode(errors="backslashreplace")
