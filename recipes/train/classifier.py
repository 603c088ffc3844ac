"""A network together with all that it takes to use it, and the file that holds them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, overload

import torch
from PIL import Image
from torch import Tensor
from torchvision.models import get_model

from torchstab.recipes.train.pixels import Preprocessing

FORMAT_VERSION = 2

OneImage = str | os.PathLike[str] | Image.Image

_BATCH_SIZE = 32
_RANGES_OF_FORMAT_1 = {"integer": (0.0, 65535.0), "float": (0.0, 1.0)}


@dataclass
class ImageClassifier:
    """A torchvision classifier, as `torchstab train` saves it.

    Attributes:
        architecture: Its name for `torchvision.models.get_model`.
        arguments: That function's other arguments.
        classes: The name of each output.
        preprocessing: How an image becomes its input.
        temperature: Dividing the network's outputs by it calibrates them.
        network: The module.
    """

    architecture: str
    arguments: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    temperature: float = 1.0
    network: torch.nn.Module = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.network = get_model(self.architecture, **self.arguments)

    @classmethod
    def load(cls, path: str | Path) -> ImageClassifier:
        """Open a `model.pt`, on the CPU and in eval mode."""
        with open(path, "rb") as file:
            try:
                saved = dict(torch.load(file, map_location="cpu", weights_only=True))
            except Exception as error:  # Unpickling a file of another kind can raise anything.
                raise ValueError(
                    f"{path} is damaged, or is no model. Pass a model.pt from `torchstab train`."
                ) from error
        classifier = cls.from_description(saved)
        classifier.network.load_state_dict(saved["state_dict"])
        classifier.network.eval()
        return classifier

    @classmethod
    def from_description(cls, saved: Mapping[str, Any]) -> ImageClassifier:
        """What `describe` described, with fresh weights."""
        saved = upgraded(saved)
        return cls(
            saved["architecture"],
            saved["arguments"],
            saved["classes"],
            Preprocessing(**saved["preprocessing"]),
            saved["temperature"],
        )

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as plain values."""
        return {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "arguments": self.arguments,
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
            "temperature": self.temperature,
        }

    def save(self, path: Path) -> None:
        """Write a file that opens with `weights_only=True`, without torchstab too."""
        torch.save(self.describe() | {"state_dict": self.network.cpu().state_dict()}, path)

    @overload
    def predict(self, images: OneImage) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: Iterable[OneImage]) -> list[str]: ...
    def predict(self, images: OneImage | Iterable[OneImage]) -> str | list[str]:
        """The most likely class of one path or PIL image, or a list of them for several."""
        best = self.probabilities(images).argmax(-1)
        return [self.classes[i] for i in best] if best.ndim else self.classes[best]

    def probabilities(self, images: OneImage | Iterable[OneImage]) -> Tensor:
        """The calibrated probability of each class: for several images, one row for each."""
        if isinstance(images, str | os.PathLike | Image.Image):
            return self.probabilities([images])[0]
        return self.logits(map(self.prepare, images)).softmax(1)

    def prepare(self, image: OneImage) -> Tensor:
        """One image as the network takes it."""
        source = image if isinstance(image, Image.Image) else Path(image)
        tensor: Tensor = self.preprocessing.transform()(self.preprocessing.read(source))
        return tensor

    @torch.no_grad()
    def logits(self, prepared: Iterable[Tensor]) -> Tensor:
        """The calibrated outputs, on the CPU."""
        network, inputs = self.network.eval(), iter(prepared)
        device = next(network.parameters()).device
        outputs = [torch.empty(0, len(self.classes))]
        while batch := list(islice(inputs, _BATCH_SIZE)):
            outputs.append(network(torch.stack(batch).to(device)).cpu())
        return torch.cat(outputs) / self.temperature


def best_device() -> str:
    """Where the commands run a network."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def upgraded(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A description, or a whole `model.pt`, in the present format."""
    version = saved.get("format_version")
    if version not in (1, FORMAT_VERSION) or "architecture" not in saved:
        raise ValueError(
            f"This is not a model of format 1 to {FORMAT_VERSION} from `torchstab train` (its "
            f"format is {version}). Pass a run's model.pt, or upgrade torchstab."
        )
    if version == 1:
        preprocessing = saved["preprocessing"] | {"ranges": _RANGES_OF_FORMAT_1}
        return {**saved, "preprocessing": preprocessing, "temperature": 1.0}
    return saved
