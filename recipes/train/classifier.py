"""A network together with all that it takes to use it, and the file that holds them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torchvision.models import get_model

from torchstab.recipes.train.pixels import Preprocessing, read_image

FORMAT_VERSION = 1


@dataclass
class ImageClassifier:
    """A torchvision classifier, as `torchstab train` saves it.

    Attributes:
        architecture: Its name for `torchvision.models.get_model`.
        arguments: That function's other arguments.
        classes: The name of each output.
        preprocessing: How an image becomes its input.
        network: The module.
    """

    architecture: str
    arguments: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    network: torch.nn.Module = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.network = get_model(self.architecture, **self.arguments)

    @classmethod
    def load(cls, path: str | Path) -> ImageClassifier:
        """Open a `model.pt`, on the CPU and in eval mode."""
        saved = torch.load(path, map_location="cpu", weights_only=True)
        classifier = cls.from_description(saved)
        classifier.network.load_state_dict(saved["state_dict"])
        classifier.network.eval()
        return classifier

    @classmethod
    def from_description(cls, saved: Mapping[str, Any]) -> ImageClassifier:
        """What `describe` described, with fresh weights."""
        require_format(saved)
        preprocessing = Preprocessing(**saved["preprocessing"])
        return cls(saved["architecture"], saved["arguments"], saved["classes"], preprocessing)

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as plain values."""
        return {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "arguments": self.arguments,
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
        }

    def save(self, path: Path) -> None:
        """Write a file that opens with `weights_only=True`, without torchstab too."""
        torch.save(self.describe() | {"state_dict": self.network.cpu().state_dict()}, path)

    @torch.no_grad()
    def predict(self, files: Iterable[str | Path]) -> list[str]:
        """The most likely class of each image file."""
        transform, side = self.preprocessing.transform(), self.preprocessing.resize
        network = self.network.eval()
        device = next(network.parameters()).device
        inputs = (transform(read_image(Path(file), side)).to(device) for file in files)
        return [self.classes[network(image[None]).argmax()] for image in inputs]


def require_format(saved: Mapping[str, Any]) -> None:
    """Raise unless this version of `ImageClassifier` wrote `saved`."""
    if saved.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"This is not a model of format {FORMAT_VERSION} from `torchstab train` (its format "
            f"is {saved.get('format_version')}). Pass a run's model.pt, or upgrade torchstab."
        )
