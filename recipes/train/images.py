"""Labelled images, wherever they come from, and the batches made of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import lightning as L
import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torchstab.recipes.train.command import Augmentation
from torchstab.recipes.train.layout import printable
from torchstab.recipes.train.pixels import Preprocessing, Ranges, why_unreadable

Example = tuple[Tensor, int]
Item = TypeVar("Item")
Found = TypeVar("Found")

_READ_AHEAD = 64


@dataclass(frozen=True)
class LabelledImage:
    """One example: a file, or the pixels of a data set that has no files."""

    name: str
    label: int
    source: Path | np.ndarray
    group: str
    """Shared by the images in one sub-folder of a class."""

    @property
    def file(self) -> str:
        """`name` as the disk spells it, whose accents may be decomposed."""
        if not isinstance(self.source, Path):
            return self.name
        return printable("/".join(self.source.parts[-len(self.name.split("/")) :]))


@dataclass(frozen=True)
class ImageSet:
    """Images that are all known to be readable."""

    images: list[LabelledImage]
    classes: list[str]
    typical_side: int
    """The median of the images' shorter sides."""
    digest: str
    """Changes when an image does."""
    skipped: list[str] = field(default_factory=list)
    ranges: Ranges = field(default_factory=dict)


class Inputs(Dataset[Example]):
    """Images as a network takes them. Reports read `names` and `classes`."""

    def __init__(
        self, data: ImageSet, preprocessing: Preprocessing, augmentation: Augmentation = "none"
    ) -> None:
        self.names = [image.file for image in data.images]
        self.classes = data.classes
        self._images = data.images
        self._read = preprocessing.read
        self._transform = preprocessing.transform(augmentation)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Example:
        image = self._images[index]
        return self._transform(self._read(image.source)), image.label


class SeededEpochs(L.LightningDataModule):
    """Batches whose order depends only on the seed and the epoch, so that a resume is exact.

    The trainer must reload its loaders at every epoch.
    """

    def __init__(self, examples: Inputs, batch_size: int, workers: int, seed: int) -> None:
        super().__init__()
        self._examples, self._workers, self._seed = examples, workers, seed
        self._batch_size = min(batch_size, len(examples))
        whole, rest = divmod(len(examples), self._batch_size)
        # BatchNorm fails on a batch of one image, and is thrown off by one of a few.
        self._drop_last = rest < max(self._batch_size // 4, 2)
        self.steps = whole + (not self._drop_last)
        """In each epoch."""

    def train_dataloader(self) -> DataLoader[Example]:
        assert self.trainer is not None
        # Not drawn by the loader: Lightning starts it once after a resume, and otherwise twice.
        rng = np.random.default_rng([self._seed, self.trainer.current_epoch, 1])
        return DataLoader(
            self._examples,
            self._batch_size,
            sampler=rng.permutation(len(self._examples)).tolist(),
            num_workers=self._workers,
            drop_last=self._drop_last,
            worker_init_fn=partial(_seed_worker, int(rng.integers(2**31))),
            generator=torch.Generator(),
        )


def read_each(
    read: Callable[[Item], Found], items: Sequence[Item], title: str
) -> Iterable[Found | str]:
    """In order and on all cores: what `read` returns for each image, or why it failed."""

    def attempt(item: Item) -> Found | str:
        try:
            return read(item)
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            return why_unreadable(error)

    def results() -> Iterator[Found | str]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(items), _READ_AHEAD):
                yield from pool.map(attempt, items[start : start + _READ_AHEAD])

    return with_progress(results(), title, len(items))


def with_progress(items: Iterable[Item], title: str, total: int) -> Iterable[Item]:
    """Show a bar in a terminal, on standard error, as standard output may be a table."""
    console = Console(stderr=True)
    return track(
        items, title, total, console=console, transient=True, disable=not console.is_terminal
    )


def _seed_worker(seed: int, worker: int) -> None:
    torch.manual_seed(seed + worker)
