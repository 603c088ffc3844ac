"""How examples look to a person: a name, a picture, some text."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from torchstab.data.fetching import DataState
from torchstab.data.training import TrainingData
from torchstab.errors import describe
from torchstab.swaps import Key

MAX_PIXELS, MAX_TEXT = 224, 10_000
"""The longest side of a preview's picture, and the most characters of its text."""
_BRIEF_PIXELS, _BRIEF_TEXT = 96, 300
_SMALLEST_PICTURE = _SHOWN_NUMBERS = _TRIED = 8
_SMOOTH = 0.35
"""The least correlation of neighbouring pixels in a picture, both across and down."""


@dataclass(frozen=True)
class Preview:
    """What can be shown of one example.

    Attributes:
        is_raw: Whether `text` is only the example's first numbers, whose meaning is unknown.
        failure: Why the example could not be read.
    """

    name: str | None = None
    picture: PIL.Image.Image | None = None
    text: str | None = None
    is_raw: bool = False
    failure: str | None = None

    def brief(self) -> Preview:
        """As much as goes into logs, which get shared."""
        picture = self.picture and _shrunk(self.picture, _BRIEF_PIXELS)
        return replace(self, picture=picture, text=self.text and shortened(self.text, _BRIEF_TEXT))

    @property
    def url(self) -> str | None:
        """The picture as a data URL."""
        if self.picture is None:
            return None
        kind = "jpeg" if max(self.picture.size) > _BRIEF_PIXELS else "png"
        self.picture.save(file := io.BytesIO(), kind)
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class Gallery:
    """Previews by key, read when asked for. A copy or a pickle has only those that were kept.

    Args:
        data: The run's data. Without it the gallery is empty.
        probe: Other examples than the training set's, for the keys to index.
    """

    def __init__(self, data: TrainingData | None = None, probe: Any = None) -> None:
        self._reader = None if data is None else _PreviewReader(data, probe)
        self._kept: dict[Key, Preview] = {}

    def __getitem__(self, key: Key) -> Preview:
        if key in self._kept or self._reader is None:
            return self._kept.get(key, Preview(failure="the data set is no longer held"))
        return self._reader.preview(key)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def keep(self, keys: Iterable[Key]) -> None:
        """Read these examples now, so that they can be shown without the data set."""
        self._kept = {key: self[key] for key in keys}

    def release(self) -> None:
        """Let go of the data set."""
        self._reader = None

    def name(self, key: Key) -> str | None:
        """An example's name, which takes no reading."""
        return self[key].name if key in self._kept or not self._reader else self._reader.name(key)


class _PreviewReader:
    """Reads examples for previews, and leaves the random streams and the data set as they were."""

    def __init__(self, data: TrainingData, probe: Any) -> None:
        self.name = partial(data.name_of, dataset=probe)
        self._dataset = data.scored if probe is None else probe
        self._show = data.description.show if probe is None else None
        self._tried = data.spread(_TRIED) if probe is None else range(len(probe))[:_TRIED]
        # Hugging Face's collator has it only while training lasts.
        self._tokenizer = getattr(data.loader.collate_fn, "tokenizer", None)
        if self._show is not None and (failure := self.preview(self._tried[0]).failure):
            raise ValueError(
                f"show= failed on example {self._tried[0]!r} ({failure}). It must take an "
                f"example's index, and return a picture, text, a dict, or a tuple of these."
            )

    def preview(self, key: Key) -> Preview:
        try:
            with self._state.preserved(seed=0):
                if self._show is not None:
                    return preview_of_choice(self._show(key), self.name(key))
                example = self._dataset[key]
                return preview(example, self.name(key), self._tokenizer, lambda: self._is_smooth)
        except Exception as error:  # Its file may be closed or gone once training is over.
            return Preview(self.name(key), failure=describe(error))

    @cached_property
    def _state(self) -> DataState:
        return DataState(self._dataset)

    @cached_property
    def _is_smooth(self) -> bool:
        """A 2-D array may be a grey picture, or a window of a series. Only a picture is smooth."""
        parts = (part for key in self._tried for part in _parts(self._dataset[key]))
        grids = [part.float() for part in parts if _is_grid(part)]
        spread = sum(grid.var() for grid in grids)
        jumps = (sum(grid.diff(dim=dim).square().mean() for grid in grids) for dim in (0, 1))
        return all(jump < 2 * (1 - _SMOOTH) * spread for jump in jumps)


def preview(
    example: Any,
    name: str | None = None,
    tokenizer: Any = None,
    are_grids_pictures: Callable[[], bool] = lambda: True,
) -> Preview:
    """An example's first picture; or else its decoded tokens, its strings or its first numbers."""
    parts = list(_parts(example))
    pictures = (_as_picture(part) for part in parts if not _is_grid(part) or are_grids_pictures())
    if picture := next(filter(None, pictures), None):
        return Preview(name, picture)
    text = " | ".join(part for part in parts if isinstance(part, str) and part != name)
    if tokenizer is not None and isinstance(example, Mapping) and "input_ids" in example:
        text = tokenizer.decode(example["input_ids"], skip_special_tokens=True)
    if text:
        return Preview(name, text=shortened(text, MAX_TEXT))
    numbers = next((part for part in parts if isinstance(part, Tensor) and part.ndim), parts)
    return Preview(name, text=_first_numbers(numbers), is_raw=True)


def preview_of_choice(chosen: Any, name: str | None = None) -> Preview:
    """All that the user's `show=` returned: its first picture, and the rest as text."""
    picture, texts = None, []
    for part in chosen if isinstance(chosen, tuple) else [chosen]:
        for title, value in part.items() if hasattr(part, "items") else [(None, part)]:
            if picture is None and (picture := _as_picture(_as_tensor(value))):
                continue
            value = value.tolist() if hasattr(value, "tolist") else value
            text = f"{value:.6g}" if isinstance(value, float) else str(value)
            texts.append(text if title is None else f"{title}: {text}")
    return Preview(name, picture, shortened(" | ".join(texts), MAX_TEXT) or None)


def shortened(text: str, length: int) -> str:
    """`text`, cut to `length` characters if it is longer."""
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(part)
    elif hasattr(item, "__dataclass_fields__"):
        yield from _parts(vars(item))
    else:
        yield _as_tensor(item)


def _as_tensor(part: Any) -> Any:
    is_numeric = isinstance(part, np.ndarray) and part.dtype.kind in "buif"
    return torch.from_numpy(part.astype(np.float64)) if is_numeric else part


def _is_grid(part: Any) -> bool:
    is_dense = isinstance(part, Tensor) and not part.is_sparse
    return is_dense and part.ndim == 2 and min(part.shape) >= _SMALLEST_PICTURE


def _as_picture(part: Any) -> PIL.Image.Image | None:
    if isinstance(part, PIL.Image.Image):
        return _shrunk(part.convert("RGB"), MAX_PIXELS)
    if not isinstance(part, Tensor) or part.ndim not in (2, 3) or part.is_sparse:
        return None
    pixels = part.detach().cpu().float().nan_to_num(0, 0, 0)
    if pixels.ndim == 3 and len(pixels) in (1, 3):
        pixels = pixels.permute(1, 2, 0)
    pixels = pixels.squeeze(-1)
    if not _is_grid(pixels[..., 0] if pixels.shape[2:] == (3,) else pixels):
        return None
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    return _shrunk(PIL.Image.fromarray((255 * pixels).round().byte().numpy()), MAX_PIXELS)


def _shrunk(picture: PIL.Image.Image, side: int) -> PIL.Image.Image:
    (picture := picture.copy()).thumbnail((side, side))
    return picture


def _first_numbers(found: Any) -> str | None:
    if not isinstance(found, Tensor):
        found = torch.tensor([part for part in found if isinstance(part, int | float)])
    values = found.to_dense().flatten()
    shown = [f"{x:.3g}" if x % 1 else f"{x:.0f}" for x in values[:_SHOWN_NUMBERS].tolist()]
    more = f", … ({' x '.join(map(str, found.shape))} numbers)" * (len(values) > len(shown))
    return ", ".join(shown) + more or None
