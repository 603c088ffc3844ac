"""Each folder holds a run by the release of its format, and what that release computed from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.recipes.running import run
from tests.recipes.train.results import FIRST, saved
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.train import ImageClassifier, train


@pytest.fixture(params=[1, 2, 3])
def stored(request):
    return Path(__file__).parent / f"format_{request.param}"


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture
def old():
    images, labels = load_fashion_mnist("train")
    for label, name in ((1, "trouser"), (8, "bag")):
        Path("old", name).mkdir(parents=True)
        for i, image in enumerate(images[labels == label][:12]):
            Image.fromarray(image[0].numpy()).save(f"old/{name}/{i}.pgm")
    Image.fromarray(images[0, 0].numpy().astype("uint16") * 100).save("deep.png")
    return Path("old")


def test_a_model_predicts_as_it_did(stored, expected, old, tiny):
    files = [old / "bag/0.pgm", old / "trouser/0.pgm", "deep.png"]
    files = files[: len(expected["probabilities"])]  # Only format 1 has a scale for any deep image.
    probabilities = ImageClassifier.load(stored / "model.pt").probabilities(files)
    torch.testing.assert_close(probabilities, torch.tensor(expected["probabilities"]))


def test_a_model_with_no_calibration_says_how_to_get_sets(old, tiny):
    model = Path(__file__).parent / "format_2"
    assert "Train it again" in run("predict", model, old, "--coverage", 0.9)


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
def test_a_run_resumes_with_its_shadows(stored, expected, old, tiny, fits):
    shutil.copytree(stored, FIRST, ignore=shutil.ignore_patterns("model.pt"))
    train(old, epochs=3, batch_size=8, patience=5, chaos_floor=False, resume=True)
    head = torch.load(FIRST / "checkpoint.ckpt")["state_dict"]["network.5.weight"][0, :4]
    torch.testing.assert_close(head, torch.tensor(expected["head_after_3_epochs"]))
    assert len(fits[0].stopping.history["early_stopping/heldout_loss"]) == 3
    assert saved()["format_version"] == 3
