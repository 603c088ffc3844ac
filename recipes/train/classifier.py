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

from torchstab import Calibration
from torchstab.recipes.train.pixels import Preprocessing

FORMAT_VERSION = 3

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
        calibration: What sets of classes are worked out from, if the run held any images out.
        network: The module.
    """

    architecture: str
    arguments: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    temperature: float = 1.0
    calibration: Calibration | None = None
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
            saved["calibration"] and Calibration.from_dict(saved["calibration"]),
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
            "calibration": self.calibration and self.calibration.to_dict(),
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

    def sets(self, logits: Tensor, coverage: float) -> list[list[str]]:
        """For each row of `logits`, classes that hold the true one with probability `coverage`.

        The most likely class comes first. An image that resembles no class may get none.
        """
        if self.calibration is None:
            raise ValueError(
                "This model holds no calibration for --coverage: it was trained by torchstab 0.2 "
                "or earlier, or by --rule crossing without --audit. Train it again."
            )
        held = self.calibration.sets(logits * self.temperature, coverage)
        orders = logits.argsort(dim=1, descending=True).tolist()
        return [
            [self.classes[i] for i in order if is_held[i]]
            for order, is_held in zip(orders, held.tolist(), strict=True)
        ]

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


def best_device() -> torch.device:
    """Where the commands predict: on any GPU, a Mac's too, or else on the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def upgraded(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A description, or a whole `model.pt`, in the present format."""
    version = saved.get("format_version", 0)
    if version not in range(1, FORMAT_VERSION + 1) or "architecture" not in saved:
        raise ValueError(
            f"This is not a model of format 1 to {FORMAT_VERSION} from `torchstab train` (its "
            f"format is {version}). Pass a run's model.pt, or upgrade torchstab."
        )
    if version == 1:
        preprocessing = saved["preprocessing"] | {"ranges": _RANGES_OF_FORMAT_1}
        saved = {**saved, "preprocessing": preprocessing, "temperature": 1.0}
    return {**saved, "calibration": None} if version < 3 else saved
