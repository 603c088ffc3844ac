"""What a run has found, as plain data for the figures and the summary."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.isolation.walk import reachable
from torchstab.swaps import Key

LAYER_PREFIX = "stability_layers/"
_THUMBNAIL = 96


@dataclass
class Example:
    """An example worth showing."""

    role: str
    key: Key
    loss_change: float | None
    picture: np.ndarray | None


@dataclass
class Report:
    """The findings of a run's monitor and early stopping together."""

    history: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reason: str | None = None
    best_step: int | None = None

    def last(self, tag: str) -> float | None:
        """The latest reading of `tag`, if it has one."""
        return self.history[tag][-1][1] if self.history.get(tag) else None

    @property
    def layers(self) -> dict[str, list[tuple[int, float]]]:
        """The history of each layer, by its name."""
        return {
            tag.removeprefix(LAYER_PREFIX): points
            for tag, points in self.history.items()
            if tag.startswith(LAYER_PREFIX)
        }


def picture_in(example: Any) -> np.ndarray | None:
    """A thumbnail (height x width x 3, from 0 to 1) of an example's image, if it has one."""
    parts = reversed(list(reachable(example)))  # The walk takes the last item first.
    for part in parts:
        if isinstance(part, PIL.Image.Image):
            part = torch.from_numpy(np.array(part.convert("RGB"))).permute(2, 0, 1)
        is_image = isinstance(part, Tensor) and part.ndim == 3 and len(part) in (1, 3)
        if is_image and min(part.shape[1:]) >= 8:
            image = part.detach().cpu().float()
            if (scale := _THUMBNAIL / max(image.shape)) < 1:
                size = [max(round(side * scale), 1) for side in image.shape[1:]]
                image = F.adaptive_avg_pool2d(image, (size[0], size[1]))
            image = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
            return np.asarray(image.expand(3, -1, -1).permute(1, 2, 0))
    return None
