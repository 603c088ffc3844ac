"""Reading a folder with one sub-folder for each class, and finding all that is wrong with it."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from PIL import Image

from torchstab.recipes.train.depth import DeepImage, Extent, Ranges, common_ranges
from torchstab.recipes.train.files import files_under, is_image, name_in, visible
from torchstab.recipes.train.images import ImageSet, LabelledImage, read_each
from torchstab.recipes.train.layout import is_output
from torchstab.recipes.train.pixels import decode, read_image

_SMALL = 32


class _Facts(NamedTuple):
    shorter_side: int
    digest: bytes
    extent: Extent | None


def class_folders(root: Path, outputs: Collection[Path] = ()) -> list[Path]:
    """The sub-folders, but for those that hold `outputs` or earlier results."""
    if not root.is_dir():
        raise ValueError(
            f"{root} is not a folder. Pass one with a sub-folder of images for each class."
        )
    return [entry for entry in visible(root) if entry.is_dir() and not is_output(entry, outputs)]


def read_folder(
    root: Path, training: ImageSet | None = None, outputs: Collection[Path] = ()
) -> ImageSet:
    """Decode every image, and raise one ValueError that names every fault.

    Args:
        root: Holds one folder for each class, with its images at any depth.
        training: For a test set: gives the classes, of which it may lack some, and the scale.
        outputs: Where the command writes.
    """
    folders = class_folders(root, outputs)
    known = training.classes if training else sorted({name_in(root, each) for each in folders})
    if not folders or len(known) < 2:
        raise ValueError(
            f"{root} has {len(folders)} sub-folder(s), and a classifier needs two or more classes. "
            f"Put each class's images in a sub-folder of its own."
        )
    skipped = [name_in(root, entry) for entry in visible(root) if not entry.is_dir()]
    images, faults = [], []
    for folder in folders:
        name, files = name_in(root, folder), list(files_under(folder))
        skipped += [name_in(root, file) for file in files if not is_image(file)]
        if name not in known:
            faults.append(f"{name}: the training images have no such class")
            continue
        if not any(map(is_image, files)):
            faults.append(f"{name}: this class has no images")
        label = known.index(name)
        for file in filter(is_image, files):
            first, *deeper = file.relative_to(folder).parts
            group = first if deeper else name_in(root, file)
            images.append(LabelledImage(name_in(root, file), label, file, group))

    digest, sides, deep = hashlib.sha256(), [], []
    for found, image in zip(read_each(_inspect, images, "Checking images"), images, strict=True):
        if isinstance(found, str):
            faults.append(f"{image.name}: {found}")
            continue
        sides.append(found.shorter_side)
        digest.update(image.name.encode() + found.digest)
        if found.extent:
            deep.append((image, found.extent))
    ranges = training.ranges if training else common_ranges(extent for _, extent in deep)
    faults += _off_the_scale(deep, ranges)
    if faults:
        raise ValueError(
            f"{root} has {len(faults)} fault(s). Repair, convert or remove these, and run again:"
            + "".join(f"\n  {fault}" for fault in faults)
        )
    return ImageSet(images, known, median_low(sides), digest.hexdigest(), skipped, ranges)


def _inspect(image: LabelledImage) -> _Facts:
    assert isinstance(image.source, Path)
    pixels = decode(image.source, _SMALL)
    extent = None
    if isinstance(pixels, DeepImage):
        extent = pixels.extent
    else:
        read_image(pixels, _SMALL)
    with image.source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
        with Image.open(file) as header:
            return _Facts(min(header.size), digest, extent)


def _off_the_scale(deep: list[tuple[LabelledImage, Extent]], ranges: Ranges) -> list[str]:
    """The faults of the images that would come out blank."""
    beyond = [
        image
        for image, (kind, darkest, brightest) in deep
        if kind in ranges and not ranges[kind][0] <= darkest <= brightest <= ranges[kind][1]
    ]
    found = read_each(
        lambda image: read_image(image.source, _SMALL, ranges).size, beyond, "Scaling"
    )
    return [
        f"{i.name}: {why}" for why, i in zip(found, beyond, strict=True) if isinstance(why, str)
    ]
