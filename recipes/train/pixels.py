"""From an image file to the tensor that a network takes.

Pixels of more than 8 bits go down to 8 on one scale for the whole data set. A camera or scanner
seldom fills the range of its file format. Scaling by that range turns the images black, and scaling
each by its own loses which of them are the bright ones.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torchvision.transforms import InterpolationMode, v2

from torchstab.recipes.train.command import Augmentation

Source = Path | Image.Image | np.ndarray
Ranges = Mapping[str, tuple[float, float]]
"""The values that become black and white, for "integer" and for "float" pixels."""

_USUAL_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
_STRAY_FACTOR = 8
_MAX_ASPECT = 4
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Extent(NamedTuple):
    """The values that one image uses."""

    kind: str
    darkest: float
    brightest: float


@dataclass(frozen=True)
class DeepImage:
    """Grey or RGB values as the file holds them, and their opacity if it has any."""

    values: np.ndarray
    alpha: Image.Image | None = None

    def __post_init__(self) -> None:
        if not np.isfinite(self.values).all():
            raise ValueError("some of its pixels are NaN or infinite")

    @property
    def extent(self) -> Extent:
        """A value counts if two neighbours reach it, which a hot or dead pixel does not."""
        padded = self.values.repeat(2, axis=1) if self.values.shape[1] == 1 else self.values
        pairs = [(padded[:, 1:], padded[:, :-1]), (padded[1:], padded[:-1])]
        darkest = min(np.maximum(*pair).min() for pair in pairs if pair[0].size)
        brightest = max(np.minimum(*pair).max() for pair in pairs if pair[0].size)
        return Extent(self._kind, *sorted((float(darkest), float(brightest))))

    def to_8_bits(self, ranges: Ranges) -> Image.Image:
        """Scale by `ranges`, or if they know no such pixels, by the bits that are in use."""
        black, white = ranges.get(self._kind) or _usual_range(self.values.min(), self.values.max())
        scaled = (self.values.astype(np.float32) - black) / (white - black)
        if np.mean((scaled < -1) | (scaled > 2)) > 0.5:
            raise ValueError(
                f"its pixels, from {self.values.min():g} to {self.values.max():g}, lie far outside "
                f"those of the training images, from {black:g} to {white:g}"
            )
        image = Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))
        if self.alpha is not None:
            image.putalpha(self.alpha)
        return image

    @property
    def _kind(self) -> str:
        return "float" if self.values.dtype.kind == "f" else "integer"


def common_ranges(extents: Iterable[Extent]) -> dict[str, tuple[float, float]]:
    """The ranges that hold all of these images, but for a few on a far larger scale."""
    by_kind: dict[str, list[tuple[float, float]]] = {}
    for kind, darkest, brightest in extents:
        by_kind.setdefault(kind, []).append((darkest, brightest))
    return {kind: _common_range(*np.transpose(ends)) for kind, ends in by_kind.items()}


def _common_range(darkest: np.ndarray, brightest: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(darkest, 0.1), np.quantile(brightest, 0.9)
    reach = _STRAY_FACTOR * (high - low) or np.inf
    black = darkest[darkest >= high - reach].min()
    white = brightest[brightest <= low + reach].max()
    return (float(black), float(white)) if black < white else _usual_range(black, white)


def _usual_range(darkest: float, brightest: float) -> tuple[float, float]:
    white = next((white for white in _USUAL_WHITES if white >= brightest), brightest)
    return min(float(darkest), 0.0), float(white)


def read_image(source: Source, shortest_side: int, ranges: Ranges | None = None) -> Image.Image:
    """An image as a viewer shows it: upright, 8-bit RGB, and white where it is transparent.

    Args:
        source: The file, or its pixels.
        shortest_side: The size that it is wanted at. A much larger JPEG is decoded smaller.
        ranges: The scale for pixels of more than 8 bits.
    """
    image = decode(source, shortest_side)
    if isinstance(image, DeepImage):
        image = image.to_8_bits(ranges or {})
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    # No crop reaches the ends of a long strip, and resizing it whole could take gigabytes.
    limit = _MAX_ASPECT * min(image.size)
    left, top = (max(side - limit, 0) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)).convert("RGB")


def decode(source: Source, shortest_side: int) -> Image.Image | DeepImage:
    """The upright pixels, with all of their bits."""
    if isinstance(source, np.ndarray):
        image = Image.fromarray(source)
    elif isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
    else:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
        with source.open("rb") as file, Image.open(file) as stored:
            if tiles := _deep_colour_tiles(stored):
                return _read_deep_colour(file, tiles)
            stored.draft(None, (2 * shortest_side, 2 * shortest_side))
            image = ImageOps.exif_transpose(stored)
    return DeepImage(np.asarray(image)) if image.mode.startswith(("I", "F")) else image


def why_unreadable(error: Exception) -> str:
    """What `read_image` raised, as the end of a line that names the file."""
    if isinstance(error, UnidentifiedImageError):
        return "not an image that Pillow can read"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _deep_colour_tiles(stored: ImageFile.ImageFile) -> list[Any]:
    """How Pillow takes the high bytes of a file of 16-bit colour. Empty for any other file."""
    tiles = stored.tile
    if tiles and (tiles[0].codec_name, tiles[0].args) == ("ppm", ("RGB", 65535)):
        return [tiles[0]._replace(codec_name="raw", args="RGB;16B")]
    return [tile for tile in tiles if _DEEP_COLOUR.search(str(tile.args))]


def _read_deep_colour(file: IO[bytes], tiles: list[Any]) -> DeepImage:
    """Pillow keeps one byte of two. Told the other byte order, it keeps the other one."""

    def reorder(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return reorder(arguments[0]), *arguments[1:]
        return _DEEP_COLOUR.sub(lambda mode: mode[1] + _OTHER_BYTE_ORDER[mode[2]], arguments)

    def read(tiles: list[Any]) -> Image.Image:
        with Image.open(file) as stored:
            stored.tile = tiles
            return ImageOps.exif_transpose(stored)

    low, high = read([tile._replace(args=reorder(tile.args)) for tile in tiles]), read(tiles)
    values = np.asarray(high, np.uint16) << 8 | np.asarray(low)
    return DeepImage(values[..., :3], high.getchannel("A") if high.mode == "RGBA" else None)


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `resize`, take the central square of `size`, and normalize.

    Before that, `ranges` takes pixels of more than 8 bits down to 8.
    """

    size: int
    resize: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    ranges: Ranges = field(default_factory=dict)

    def at(self, size: int | None) -> Self:
        """The same view of an image, at another size if one is given."""
        size = size or self.size
        return replace(self, size=size, resize=round(self.resize * size / self.size))

    def read(self, source: Source) -> Image.Image:
        """The image as `transform` takes it."""
        return read_image(source, self.resize, self.ranges)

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
