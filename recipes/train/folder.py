"""Reading a folder with one sub-folder for each class, and finding all that is wrong with it."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median_low

import torch
from PIL import Image, UnidentifiedImageError
from rich.progress import track

from torchstab.recipes.train.images import ImageSet, LabelledImage
from torchstab.recipes.train.pixels import read_image

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    # Pillow cannot read these. They are pictures all the same, and must not be dropped quietly.
    *(".dcm", ".heic", ".heif", ".jxl"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_HELD_OUT_SPLITS = {"test", "val", "valid", "validation"}


def read_folder(root: Path, classes: list[str] | None = None) -> ImageSet:
    """Decode every image once, and raise one ValueError that names every fault.

    Args:
        root: Holds one folder for each class, with its images at any depth.
        classes: For a test set: the classes of the training set, of which it may lack some.
    """
    if not root.is_dir():
        raise ValueError(
            f"{root} is not a folder. Pass one with a sub-folder of images for each class."
        )
    entries = _visible(root)
    folders = [entry for entry in entries if entry.is_dir()]
    _refuse_splits(root, folders)
    known = classes or sorted({_name(folder, root) for folder in folders})
    if not folders or len(known) < 2:
        raise ValueError(
            f"{root} has {len(folders)} sub-folder(s), and a classifier needs two or more classes. "
            f"Put each class's images in a sub-folder of its own."
        )
    skipped = [_name(entry, root) for entry in entries if not entry.is_dir()]
    images, faults = [], []
    for folder in folders:
        name, files = _name(folder, root), list(_files(folder))
        skipped += [_name(file, root) for file in files if file.suffix.lower() not in _SUFFIXES]
        files = [file for file in files if file.suffix.lower() in _SUFFIXES]
        if name not in known:
            faults.append(f"{name}: the training images have no such class")
            continue
        if not files:
            faults.append(f"{name}: this class has no images")
        label = known.index(name)
        for file in files:
            first, *deeper = file.relative_to(folder).parts
            group = first if deeper else _name(file, root)
            images.append(LabelledImage(_name(file, root), label, file, group))

    digest, sides = hashlib.sha256(), []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        results = track(pool.map(_inspect, images), "Checking images", len(images), transient=True)
        for found, image in zip(results, images, strict=True):
            if isinstance(found, str):
                faults.append(f"{image.name}: {found}")
            else:
                sides.append(found[0])
                digest.update(image.name.encode() + found[1])
    if faults:
        raise ValueError(
            f"{root} has {len(faults)} fault(s). Repair, convert or remove these, and run again:"
            + "".join(f"\n  {fault}" for fault in faults)
        )
    return ImageSet(images, known, median_low(sides), digest.hexdigest(), skipped)


def _inspect(image: LabelledImage) -> tuple[int, bytes] | str:
    """The shorter side and a hash of the file, or why it cannot be read."""
    assert isinstance(image.source, Path)
    try:
        read_image(image.source, shortest_side=32)
        with image.source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            with Image.open(file) as header:
                return min(header.size), digest
    except UnidentifiedImageError:
        return "not an image that Pillow can read"
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        return str(error) or type(error).__name__


def _refuse_splits(root: Path, folders: list[Path]) -> None:
    """The splits of a data set would otherwise be learnt as if they were its classes."""
    by_name = {folder.name.lower(): folder for folder in folders}
    held_out = sorted(by_name.keys() & _HELD_OUT_SPLITS)
    if "train" in by_name and held_out:
        raise ValueError(
            f"{root} holds splits, not classes. Train on {by_name['train']}, and pass "
            f"--test {by_name[held_out[0]]}."
        )


def _visible(folder: Path) -> list[Path]:
    entries = (e for e in folder.iterdir() if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS)
    return sorted(entries, key=lambda entry: _name(entry, folder))


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if any(seen.is_relative_to(real) for seen in above):  # A link that leads back up.
        return
    for entry in _visible(folder):
        yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]


def _name(path: Path, root: Path) -> str:
    """Printable whatever its bytes, and the same on macOS, which stores accents apart."""
    text = os.fsencode(path.relative_to(root).as_posix()).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)
