from pathlib import Path
from urllib.error import URLError

import pytest
from PIL import Image
from torch import nn

from tests.recipes.train.results import CLASSES
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.train import classifier as classifier_module
from torchstab.recipes.train import fitting, steps


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setattr("torch.hub.urlopen", refuse)
    # Drawing takes longer than these fits do, and has tests of its own.
    monkeypatch.setattr("torchstab.dashboard.figures.figures", lambda *args, **kwargs: {})


@pytest.fixture
def clothes():
    images, labels = load_fashion_mnist("train")
    for label, name in CLASSES.items():
        for i, image in enumerate(images[labels == label][:15]):
            folder = Path("clothes" if i < 11 else "unseen", name)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(folder / f"photo {i}.PNG")
    return Path("clothes")


@pytest.fixture
def tiny(monkeypatch):
    """A quick network in the place of ResNet-18, with BatchNorm and dropout."""

    def get_model(name, num_classes):
        body = [nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)]
        return nn.Sequential(*body, nn.Linear(64, num_classes))

    monkeypatch.setattr(classifier_module, "get_model", get_model)


@pytest.fixture
def fits(monkeypatch):
    """The callbacks of every finished fit."""
    found = []

    def fit(*args):
        found.append(fitting.fit(*args))
        return found[-1]

    monkeypatch.setattr(steps, "fit", fit)
    return found
