"""Finding the test images that are training images over again."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchstab.recipes.train.images import ImageSet, LabelledImage, read_each
from torchstab.recipes.train.pixels import read_image

_SIDE = 16
_SHARE_OF_CONTRAST = 0.1
_NEARER_BY = 4


def find_copies(test: ImageSet, training: ImageSet) -> dict[str, str]:
    """The name of each copy's original, also where it was renamed, converted or resized.

    A copy's thumbnail differs from its original's by little, for its contrast. As all the images
    of one fixed camera do that, it must also be several times nearer to it than to any other.
    """
    distinct, firsts = np.unique(_thumbnails(training), axis=0, return_index=True)
    known = torch.from_numpy(distinct).float()
    parts = torch.from_numpy(_thumbnails(test)).split(256)
    originals = [index for part in parts for index in _originals(part.float(), known)]
    return {
        image.name: training.images[firsts[index]].name
        for image, index in zip(test.images, originals, strict=True)
        if index >= 0
    }


def _originals(thumbnails: Tensor, known: Tensor) -> list[int]:
    """For each thumbnail, the index of the known one that it copies, or -1."""
    # cdist takes a matrix product, which is inexact near 0. It only draws up a short list.
    near = torch.cdist(thumbnails, known).topk(min(8, len(known)), largest=False).indices
    distances, order = (known[near] - thumbnails[:, None]).square().mean(2).sqrt().sort()
    nearest, next_nearest = distances[:, 0], distances[:, :2][:, -1]
    contrast = thumbnails.view(len(thumbnails), -1, 3).std(1).mean(1)
    is_copy = nearest <= torch.minimum(_SHARE_OF_CONTRAST * contrast, next_nearest / _NEARER_BY)
    return torch.where(is_copy, near.gather(1, order)[:, 0], -1).tolist()


def _thumbnails(data: ImageSet) -> np.ndarray:
    def shrink(image: LabelledImage) -> np.ndarray:
        whole = read_image(image.source, 4 * _SIDE, data.ranges)
        return np.asarray(whole.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)).ravel()

    return np.stack(list(read_each(shrink, data.images, "Looking for copies")))
