"""Pools of examples, from which each trial draws its training and its test set.

Where a source has a `half`, it is 0 for the development tasks and 1 for the evaluation tasks.
"""

import gzip
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchstab.recipes.datasets.small_data import load_sequence, load_table


class Folders(NamedTuple):
    """Where the data lies that does not ship with torchstab. The defaults are Debian's."""

    images: Path = Path("/usr/share/datasets/fashion-mnist")
    fortunes: Path = Path("/usr/share/games/fortunes")
    wordnet: Path = Path("/usr/share/wordnet")


class Examples(NamedTuple):
    """Inputs, and targets that are classes (int64), values (float32) or sets of labels (bool)."""

    inputs: Tensor
    targets: Tensor

    def take(self, rows: Tensor) -> "Examples":
        return Examples(self.inputs[rows], self.targets[rows])


class Pool(NamedTuple):
    """All the examples of a source.

    Attributes:
        groups: For each example, a number that it shares with those that are related to it.
        gap: For windows: how many neighbours on each side an example overlaps.
        is_text: Whether the targets are the text's own next tokens, which no one has labelled.
    """

    examples: Examples
    groups: Tensor | None = None
    gap: int | None = None
    is_text: bool = False


class DataSource(Hashable, Protocol):
    def pool(self, folders: Folders) -> Pool: ...


@dataclass(frozen=True)
class Images:
    """One half of Fashion-MNIST's training images, at 14 x 14."""

    half: int

    def pool(self, folders: Folders) -> Pool:
        return Pool(Examples(*(part.chunk(2)[self.half] for part in _small_images(folders.images))))


@dataclass(frozen=True)
class Table:
    """A table, or one half of it, standardized.

    Attributes:
        relabel: Makes the targets from the table's own.
        group_columns: Rows that agree in this many first columns are one group.
    """

    name: str
    half: int | None = None
    relabel: Callable[[Tensor], Tensor] = torch.clone
    group_columns: int = 0

    def pool(self, folders: Folders) -> Pool:
        inputs, targets = load_table(self.name)
        if self.half is not None:
            inputs, targets = inputs.chunk(2)[self.half], targets.chunk(2)[self.half]
        targets, groups = self.relabel(targets), None
        targets = _standardized(targets)[:, None] if targets.is_floating_point() else targets.long()
        if self.group_columns:
            groups = inputs[:, : self.group_columns].unique(dim=0, return_inverse=True)[1]
        # Clamped, because one value far outside a sparse column's range would be most of a loss.
        return Pool(Examples(_standardized(inputs).clamp(-5, 5), targets), groups)


@dataclass(frozen=True)
class Series:
    """Windows of a series, one step apart: `past` values in, the next `future` values out."""

    name: str
    past: int
    future: int

    def pool(self, folders: Folders) -> Pool:
        windows = load_sequence(self.name).unfold(0, self.past + self.future, 1)
        # Each window is taken relative to its own past, which removes the trend.
        windows = windows - windows[:, : self.past].mean(1, keepdim=True)
        parts = (windows / windows.std()).split([self.past, self.future], 1)
        return Pool(Examples(*parts), gap=self.past + self.future - 1)


@dataclass(frozen=True)
class Text:
    """Passages of 13 characters, `stride` apart. Each position predicts the next character."""

    name: str
    stride: int = 4

    def pool(self, folders: Folders) -> Pool:
        passages = load_sequence(self.name).unfold(0, 13, self.stride)
        text = Examples(passages[:, :-1], passages[:, 1:])
        return Pool(text, gap=12 // self.stride or None, is_text=True)


@dataclass(frozen=True)
class RareClass:
    """One class of `source` against the rest, thinned out to at most `share` of the examples."""

    source: DataSource
    positive: int
    share: float

    def pool(self, folders: Folders) -> Pool:
        inputs, classes = self.source.pool(folders).examples
        is_positive = classes == self.positive
        most = self.share / (1 - self.share) * (~is_positive).sum()
        is_kept = ~is_positive | (is_positive.cumsum(0) <= most)
        return Pool(Examples(inputs, is_positive.long()).take(is_kept))


@dataclass(frozen=True)
class Views:
    """Groups of uneven size, like a patient's scans: each image in 1 to 20 shifted noisy views."""

    source: Images

    def pool(self, folders: Folders) -> Pool:
        generator = torch.Generator().manual_seed(0)
        sizes = torch.empty(6000).geometric_(0.25, generator=generator).clamp(max=20)
        groups = torch.repeat_interleave(sizes.long())
        images, classes = self.source.pool(folders).examples.take(groups)
        shifts = torch.randint(-1, 2, (len(groups), 1, 1, 1), generator=generator)
        for shift in (-1, 1):
            images = torch.where(shifts == shift, images.roll(shift, 3), images)
        noise = 0.3 * torch.randn(len(groups), 1, 14, 14, generator=generator)
        return Pool(Examples(images + noise, classes), groups)


@dataclass(frozen=True)
class Tagged:
    """Runs of `length` examples of `source`. Those of the classes `tags` get tags 1, 2 and so on.

    The others get tag 0. With `as_set` the target is which tags a run holds, and not where.
    """

    source: DataSource
    length: int
    tags: tuple[int, ...]
    as_set: bool = False

    def pool(self, folders: Folders) -> Pool:
        inputs, classes = self.source.pool(folders).examples
        runs = torch.arange(len(inputs)).unfold(0, self.length, self.length)
        has_tag = classes[runs, None] == torch.tensor(self.tags)
        tags = (has_tag * torch.arange(1, len(self.tags) + 1)).sum(2)
        return Pool(Examples(inputs[runs].flatten(2), has_tag.any(1) if self.as_set else tags))


def read_fashion_mnist(folder: Path) -> Examples:
    """Read the training images, as Debian packages them or torchvision downloads them."""
    arrays = []
    for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8)):
        found = [
            path for path in (folder / name, folder / "FashionMNIST/raw" / name) if path.exists()
        ]
        if not found:
            raise ValueError(
                f"{folder} does not hold Fashion-MNIST's {name}. Install Debian's "
                f"dataset-fashion-mnist, or pass --data with the root folder of "
                f"torchvision.datasets.FashionMNIST(root, download=True)."
            )
        content = bytearray(gzip.decompress(found[0].read_bytes()))
        arrays.append(torch.from_numpy(np.frombuffer(content, np.uint8, offset=header)))
    return Examples(arrays[0].view(-1, 1, 28, 28), arrays[1].long())


@cache
def _small_images(folder: Path) -> Examples:
    images, labels = read_fashion_mnist(folder)
    return Examples((F.avg_pool2d(images.float(), 2) - 73) / 82, labels)


def _standardized(values: Tensor) -> Tensor:
    spread = values.std(0)
    return (values - values.mean(0)) / torch.where(spread > 0, spread, 1)
