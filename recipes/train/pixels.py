"""From an image file to the tensor that a network takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode, v2

Augmentation = Literal["none", "crop", "crop-flip"]

_MAX_ASPECT = 4
_WHITE_OF_16_BITS = 65535


def read_image(path: Path, shortest_side: int) -> Image.Image:
    """Decode a file as a viewer shows it: upright, RGB, and white where it is transparent.

    Args:
        path: The file.
        shortest_side: The size that it is wanted at. A much larger JPEG is decoded smaller.
    """
    # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
    with path.open("rb") as file, Image.open(file) as stored:
        stored.draft(None, (2 * shortest_side, 2 * shortest_side))
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    # No crop reaches the ends of a long strip, and resizing it whole could take gigabytes.
    limit = _MAX_ASPECT * min(image.size)
    left, top = (max(side - limit, 0) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)).convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of such an image white."""
    white = 1 if image.mode == "F" else _WHITE_OF_16_BITS
    values = np.asarray(image) / white
    if not (values.min() >= 0 and values.max() <= 1):
        raise ValueError(f"its pixels are not between 0 and {white}")
    return Image.fromarray((values * 255).round().astype(np.uint8))


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `resize`, take the central square of `size`, and normalize."""

    size: int
    resize: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"

    def at(self, size: int | None) -> Preprocessing:
        """The same view of an image, at another size if one is given."""
        size = size or self.size
        return replace(self, size=size, resize=round(self.resize * size / self.size))

    def transform(self, augmentation: Augmentation = "none") -> Any:
        """A torchvision transform for RGB images from Pillow."""
        interpolation = InterpolationMode(self.interpolation)
        if augmentation == "none":
            steps = [v2.Resize(self.resize, interpolation), v2.CenterCrop(self.size)]
        else:
            steps = [v2.RandomResizedCrop(self.size, (0.7, 1.0), interpolation=interpolation)]
        if augmentation == "crop-flip":
            steps.append(v2.RandomHorizontalFlip())
        to_tensor = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
        return v2.Compose([*steps, *to_tensor, v2.Normalize(self.mean, self.std)])
