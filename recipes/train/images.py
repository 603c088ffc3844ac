"""Labelled images, wherever they come from, and the batches made of them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torchstab.recipes.train.pixels import Augmentation, Preprocessing, read_image

Example = tuple[Tensor, int]


@dataclass(frozen=True)
class LabelledImage:
    """One example: a file, or the pixels of a data set that has no files."""

    name: str
    label: int
    source: Path | np.ndarray
    group: str
    """Shared by the images in one sub-folder of a class."""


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

    def sample(self, count: int | None, seed: int) -> ImageSet:
        """At most `count` of the images, drawn at random."""
        chosen = sorted(np.random.default_rng(seed).permutation(len(self.images))[:count])
        return replace(self, images=[self.images[i] for i in chosen])


class Examples(Dataset[Example]):
    """Images as a network takes them."""

    def __init__(
        self, data: ImageSet, preprocessing: Preprocessing, augmentation: Augmentation = "none"
    ) -> None:
        self._images = data.images
        self._side = preprocessing.resize
        self._transform = preprocessing.transform(augmentation)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Example:
        image = self._images[index]
        if isinstance(image.source, Path):
            return self._transform(read_image(image.source, self._side)), image.label
        return self._transform(Image.fromarray(image.source).convert("RGB")), image.label


class SeededEpochs(L.LightningDataModule):
    """Batches whose order depends only on the seed and the epoch, so that a resume is exact.

    The trainer must reload its loaders at every epoch.
    """

    def __init__(self, examples: Examples, batch_size: int, workers: int, seed: int) -> None:
        super().__init__()
        self._examples, self._workers, self._seed = examples, workers, seed
        self._batch_size = min(batch_size, len(examples))

    def train_dataloader(self) -> DataLoader[Example]:
        assert self.trainer is not None
        # Not drawn by the loader: Lightning starts it once after a resume, and otherwise twice.
        rng = np.random.default_rng([self._seed, self.trainer.current_epoch, 1])
        return DataLoader(
            self._examples,
            self._batch_size,
            sampler=rng.permutation(len(self._examples)).tolist(),
            num_workers=self._workers,
            # BatchNorm fails on a batch of one image, and is thrown off by one of a few.
            drop_last=len(self._examples) % self._batch_size < max(self._batch_size // 4, 2),
            worker_init_fn=partial(_seed_worker, int(rng.integers(2**31))),
            generator=torch.Generator(),
        )


def _seed_worker(seed: int, worker: int) -> None:
    torch.manual_seed(seed + worker)
