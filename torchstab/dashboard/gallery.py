"""How examples look to a person: a name, a picture, some text."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from torchstab.data.samples import Sample
from torchstab.data.training import TrainingData
from torchstab.swaps import Key

THUMBNAIL = 96
MAX_TEXT = 300
_SMALLEST_PICTURE = 8
_SHOWN_NUMBERS = 8


@dataclass(frozen=True)
class Preview:
    """What can be shown of one example. `picture` is a PNG in base64."""

    name: str | None = None
    picture: str | None = None
    text: str | None = None

    def image(self) -> PIL.Image.Image | None:
        """The picture, decoded."""
        if self.picture is None:
            return None
        return PIL.Image.open(io.BytesIO(base64.b64decode(self.picture)))


class Gallery:
    """Previews by key, read when first asked for. A copy or a pickle keeps only those read.

    Args:
        data: The run's data. Without it the gallery is empty.
        dataset: The training examples in another form, such as without augmentation.
        probe: Other examples for the keys to index.
    """

    def __init__(
        self, data: TrainingData | None = None, dataset: Any = None, probe: Any = None
    ) -> None:
        self._data, self._is_probe = data, probe is not None
        self._dataset = probe if self._is_probe else dataset
        self._kept: dict[Key, Preview] = {}

    def __getitem__(self, key: Key) -> Preview:
        return self._kept.get(key) or self._read(key)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data": None, "_dataset": None}

    def keep(self, keys: Iterable[Key]) -> None:
        """Read these examples now, so that they can be shown without the dataset."""
        self._kept = {key: self[key] for key in keys}

    def release(self) -> None:
        """Let go of the dataset."""
        self._data = self._dataset = None

    def name(self, key: Key) -> str | None:
        """An example's name, which takes no reading."""
        if key in self._kept:
            return self._kept[key].name
        if self._data is None:
            return None
        return self._data.name_of(key, self._dataset if self._is_probe else None)

    def state_dict(self) -> dict[Key, dict[str, str | None]]:
        """The kept previews, as plain values."""
        return {key: asdict(preview) for key, preview in self._kept.items()}

    def load_state_dict(self, state: Mapping[Key, Mapping[str, str | None]]) -> None:
        """Take up previews that were kept elsewhere."""
        self._kept = {key: Preview(**fields) for key, fields in state.items()}

    def _read(self, key: Key) -> Preview:
        if (data := self._data) is not None:
            dataset = data.examples if self._dataset is None else self._dataset
            with suppress(Exception):  # Its file may be closed or gone once training is over.
                example = Sample(data, dataset, [key]).example(0)
                tokenizer = getattr(data.loader.collate_fn, "tokenizer", None)
                return preview(example, self.name(key), tokenizer)
        return Preview(self.name(key))


def preview(example: Any, name: str | None = None, tokenizer: Any = None) -> Preview:
    """An example's first image; or else its strings, its decoded tokens or its first numbers."""
    parts = list(_parts(example))
    image = next(filter(None, map(_as_image, parts)), None)
    if image is not None:
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(file := io.BytesIO(), "png")
        return Preview(name, picture=base64.b64encode(file.getvalue()).decode())
    text = " | ".join(part for part in parts if isinstance(part, str) and part != name)
    if tokenizer is not None and isinstance(example, Mapping) and "input_ids" in example:
        text = tokenizer.decode(example["input_ids"], skip_special_tokens=True)
    text = text or _first_numbers(parts)
    return Preview(name, text=(text[: MAX_TEXT - 1] + "…" if text[MAX_TEXT:] else text) or None)


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(part)
    elif hasattr(item, "__dataclass_fields__"):
        yield from _parts(vars(item))
    elif isinstance(item, np.ndarray) and item.dtype.kind in "buif":
        yield torch.from_numpy(item.astype(np.float32))
    else:
        yield item


def _as_image(part: Any) -> PIL.Image.Image | None:
    if isinstance(part, PIL.Image.Image):
        return part.convert("RGB")
    if not isinstance(part, Tensor) or part.ndim not in (2, 3) or part.is_sparse:
        return None
    pixels = part.detach().cpu().float()
    if pixels.ndim == 3 and len(pixels) in (1, 3):
        pixels = pixels.permute(1, 2, 0)
    pixels = pixels.squeeze(-1)
    if pixels.shape[2:] not in ((), (3,)) or pixels.ndim < 2:
        return None
    if min(pixels.shape[:2]) < _SMALLEST_PICTURE:
        return None
    pixels = pixels.nan_to_num(0, 0, 0)
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    return PIL.Image.fromarray((255 * pixels).round().byte().numpy())


def _first_numbers(parts: list[Any]) -> str:
    row = next((part for part in parts if isinstance(part, Tensor) and part.ndim), None)
    if row is None:
        return ""
    numbers = row.flatten()[:_SHOWN_NUMBERS].tolist()
    shown = [f"{number:.3g}" if number % 1 else f"{number:.0f}" for number in numbers]
    return ", ".join(shown + ["…"] * (row.numel() > _SHOWN_NUMBERS))
