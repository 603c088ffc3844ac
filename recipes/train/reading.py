"""Reading the training and test images, and finding all that is wrong with them.

They come from a folder with one sub-folder for each class, or from torchvision's data sets.
"""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
from PIL import Image
from torchvision.datasets import CIFAR10, FashionMNIST

from torchstab.recipes.train.command import MIN_IMAGES, Options
from torchstab.recipes.train.copies import find_copies
from torchstab.recipes.train.images import ImageSet, LabelledImage, read_each
from torchstab.recipes.train.layout import (
    class_folders,
    files_under,
    is_image,
    name_in,
    refuse_splits,
    visible,
)
from torchstab.recipes.train.pixels import (
    DeepImage,
    Extent,
    Ranges,
    common_ranges,
    decode,
    read_image,
)

_SMALL = 32
_DATA_SETS = {
    "fashionmnist": (FashionMNIST, "FashionMNIST/raw"),
    "cifar10": (CIFAR10, CIFAR10.base_folder),
}
"""By lower-case name: the class, and where it keeps its files."""


class _Facts(NamedTuple):
    shorter_side: int
    digest: bytes
    extent: Extent | None


def read_images(options: Options) -> tuple[ImageSet, ImageSet | None, dict[str, str]]:
    """The images to train on, those to test on, and the copies that were left out of the test."""
    folder, test, outputs = options.folder, options.test, (options.logdir, options.data_dir)
    if is_named := str(folder).lower() in _DATA_SETS and not folder.is_dir():
        data = _read_named(str(folder), options.data_dir, "train")
    else:
        if test is not None and test.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"--test {test} would be trained on. Move it out of {folder}.")
        if options.split_check:
            refuse_splits(folder, class_folders(folder, outputs), options.group_subfolders)
        data = read_folder(folder, outputs=outputs)
    if len(data.images) < MIN_IMAGES:
        raise ValueError(
            f"{folder} has {len(data.images)} images. Training and choosing the stop take at "
            f"least {MIN_IMAGES}."
        )
    chosen = np.random.default_rng(options.seed).permutation(len(data.images))[: options.limit]
    data = replace(data, images=[data.images[i] for i in sorted(chosen)])
    if test is None:
        return data, _read_named(str(folder), options.data_dir, "test") if is_named else None, {}
    offered = read_folder(test, data, outputs)
    copies = find_copies(offered, data)
    unseen = [image for image in offered.images if image.name not in copies]
    if not unseen:
        copy, original = next(iter(copies.items()))
        raise ValueError(
            f"Every image in --test {test} is a copy of a training image, as {copy} is of "
            f"{original}. Pass images that the model will not see, or leave out --test."
        )
    return data, replace(offered, images=unseen), copies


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


def _read_named(name: str, data_dir: Path, split: str) -> ImageSet:
    """The "train" or "test" split, downloaded into `data_dir` unless it is there."""
    kind, place = _DATA_SETS[name.lower()]
    try:
        data = kind(data_dir, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"{kind.__name__} is not in {data_dir / place}, and could not be downloaded "
            f"({' '.join(str(error).split())}). Copy its files there, or pass --data-dir."
        ) from error
    pixels, labels = np.asarray(data.data), np.asarray(data.targets).tolist()
    images = [
        LabelledImage(f"{split}[{i}] ({data.classes[label]})", label, pixels[i], group=str(i))
        for i, label in enumerate(labels)
    ]
    return ImageSet(images, list(data.classes), pixels.shape[1], digest=kind.__name__)
