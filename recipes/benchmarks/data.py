"""The benchmarks' data: each source draws a training and a test set from a seed."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchstab.recipes.datasets.small_data import load_sequence, load_table

TEST_SIZE = 2000
PROBE_SIZE = 128


class Folders(NamedTuple):
    """Where the data lies that does not ship with torchstab. The defaults are Debian's."""

    images: Path = Path("/usr/share/datasets/fashion-mnist")
    fortunes: Path = Path("/usr/share/games/fortunes")


class Examples(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def take(self, indices: Tensor) -> "Examples":
        return Examples(self.inputs[indices], self.targets[indices])


class Draw(NamedTuple):
    """Three disjoint samples. `spare` is small, and serves only as the crossing rule's probes.

    `noise` is the share of training labels that were redrawn. The other labels are clean.
    """

    train: Examples
    test: Examples
    spare: Examples
    outputs: int
    noise: float = 0.0


class Source(Protocol):
    @property
    def gap(self) -> int | None:
        """How many neighbours on each side an example overlaps; None for independent examples."""

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw: ...


@dataclass(frozen=True)
class Images:
    """One half of Fashion-MNIST, at 14 x 14. `noise` is the share of training labels redrawn."""

    half: int
    noise: float = 0.0
    gap = None

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        train, test = (
            Examples(*(part.chunk(2)[self.half] for part in whole))
            for whole in (halved_fashion_mnist(folders.images, name) for name in ("train", "t10k"))
        )
        train = train.take(torch.randperm(len(train.inputs), generator=generator)[:size])
        redrawn = torch.rand(size, generator=generator) < self.noise
        labels = torch.where(
            redrawn, torch.randint(10, (size,), generator=generator), train.targets
        )
        order = torch.randperm(len(test.inputs), generator=generator)
        return Draw(Examples(train.inputs, labels), *divide_unseen(test, order), 10, self.noise)


@dataclass(frozen=True)
class Table:
    """Rows of a table, standardized on the training rows. `relabel` makes the targets."""

    name: str
    relabel: Callable[[Tensor], Tensor] = torch.clone
    gap = None

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        inputs, targets = load_table(self.name)
        order = torch.randperm(len(inputs), generator=generator)
        rows = order[:size]
        table = standardize_table(inputs, self.relabel(targets), rows)
        outputs = 1 if table.targets.is_floating_point() else int(table.targets.max()) + 1
        return Draw(table.take(rows), *divide_unseen(table, order[size:]), outputs)


@dataclass(frozen=True)
class Series:
    """Windows of a series, one step apart: `past` values in, the next `future` values out."""

    name: str
    past: int
    future: int

    @property
    def gap(self) -> int:
        return self.past + self.future - 1

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        windows = load_sequence(self.name).unfold(0, self.past + self.future, 1)
        # Each window is taken relative to its own past, which removes the trend.
        windows = windows - windows[:, : self.past].mean(1, keepdim=True)
        rows, rest = _stretch(len(windows), size, self.gap, generator)
        windows = windows / windows[rows].std()
        series = Examples(windows[:, : self.past], windows[:, self.past :])
        return Draw(series.take(rows), *divide_unseen(series, rest), self.future)


@dataclass(frozen=True)
class Text:
    """Windows of a text, `stride` apart. Each position predicts the next character."""

    name: str
    length: int = 12
    stride: int = 4

    @property
    def gap(self) -> int:
        return self.length // self.stride

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        windows = load_sequence(self.name).unfold(0, self.length + 1, self.stride)
        rows, rest = _stretch(len(windows), size, self.gap, generator)
        text = Examples(windows[:, :-1], windows[:, 1:])
        return Draw(text.take(rows), *divide_unseen(text, rest[: TEST_SIZE // 2]), 27)


def read_fashion_mnist(folder: Path, prefix: str) -> Examples:
    """Read the `train` or `t10k` files, as Debian packages them or torchvision downloads them."""
    arrays = []
    for kind, header in (("images-idx3", 16), ("labels-idx1", 8)):
        name = f"{prefix}-{kind}-ubyte.gz"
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
def halved_fashion_mnist(folder: Path, prefix: str) -> Examples:
    images, labels = read_fashion_mnist(folder, prefix)
    return Examples((F.avg_pool2d(images.float(), 2) - 73) / 82, labels)


def standardize_table(inputs: Tensor, targets: Tensor, rows: Tensor | slice) -> Examples:
    """Standardize the inputs, and targets that are not classes, on the given rows."""
    if targets.is_floating_point():
        targets = standardize(targets, targets[rows]).unsqueeze(1)
    else:
        targets = targets.long()
    # Clamped, because one value far outside a sparse column's range would be most of a loss.
    return Examples(standardize(inputs, inputs[rows]).clamp(-5, 5), targets)


def standardize(values: Tensor, sample: Tensor) -> Tensor:
    spread = sample.std(0)
    return (values - sample.mean(0)) / torch.where(spread > 0, spread, 1)


def _stretch(count: int, size: int, gap: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `size` consecutive windows, and in random order those that overlap none of them."""
    start = int(torch.randint(count - size + 1, (), generator=generator))
    order = torch.randperm(count, generator=generator)
    rest = order[(order < start - gap) | (order >= start + size + gap)]
    return torch.arange(start, start + size), rest


def divide_unseen(examples: Examples, order: Tensor) -> tuple[Examples, Examples]:
    """Divide the examples in `order` into a test set and a few spare ones."""
    spare = min(PROBE_SIZE, len(order) // 5)
    return examples.take(order[spare:][:TEST_SIZE]), examples.take(order[:spare])
