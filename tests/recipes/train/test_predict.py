import csv
import io
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from tests.recipes.running import run
from tests.recipes.train.results import FIRST, saved
from torchstab.recipes.train import ImageClassifier
from torchstab.recipes.train.classifier import best_device
from torchstab.recipes.train.pixels import Preprocessing
from torchstab.recipes.train.tables import as_csv

CLASSES = ["-1", "=SUM(A1)", "file"]


@pytest.fixture
def classifier(tiny):
    torch.manual_seed(0)
    built = ImageClassifier("tiny", {"num_classes": 3}, CLASSES, Preprocessing(32, 32), 2.5)
    built.save(Path("model.pt"))
    return ImageClassifier.load("model.pt")


def test_probabilities_are_those_of_the_logits_over_the_temperature(clothes, classifier, capsys):
    assert run("predict", "model.pt", clothes, "--output", "new/table.csv") == 0
    assert "Predicted 33 image(s). Wrote new/table.csv" in capsys.readouterr().out
    table = pd.read_csv("new/table.csv", dtype={"predicted": str})
    assert list(table) == ["file", "predicted", "p_-1", "p_=SUM(A1)", "p_file"]
    assert set(map(Path, table["file"])) == set(clothes.glob("*/*"))
    transform = classifier.preprocessing.transform()
    inputs = torch.stack([transform(Image.open(file).convert("RGB")) for file in table["file"]])
    expected = (classifier.network(inputs) / 2.5).softmax(1).detach()
    np.testing.assert_allclose(table.iloc[:, 2:], expected, atol=1e-5)
    assert list(table["predicted"]) == [["-1", "'=SUM(A1)", "file"][i] for i in expected.argmax(1)]


def test_bad_files_are_named_and_the_rest_are_printed(classifier, capsys):
    good = ["=1+1.png", "no extension", os.fsdecode(b"\xe9.png")]
    for name in good:
        Image.new("L", (9, 9)).save(name, "PNG")
    Path("cut.jpg").write_bytes(b"\xff\xd8")
    Path("empty").mkdir()
    assert run("predict", ".", "cut.jpg", *good, good[0], "gone.png", "empty") == 1
    printed = capsys.readouterr()
    files = list(pd.read_csv(io.StringIO(printed.out))["file"])
    assert files == ["./=1+1.png", "no extension", "\\xe9.png"]
    for fault in ("cut.jpg: not an image", "gone.png: No such file", "empty: this folder has no"):
        assert fault in printed.err


@pytest.mark.parametrize("output", ["model.pt", "clothes/T-shirt/photo 0.PNG"])
def test_the_table_is_not_written_over_an_image_or_a_model(clothes, classifier, output):
    before = Path(output).read_bytes()
    assert "name of a CSV file" in run("predict", "model.pt", "unseen", "--output", output)
    assert Path(output).read_bytes() == before


def test_a_file_that_is_no_model_is_refused(clothes):
    torch.save(nn.Linear(1, 1).state_dict(), "weights.pt")
    assert "not a model" in run("predict", "weights.pt", clothes)
    assert "is no model" in run("predict", clothes / "T-shirt/photo 0.PNG", clothes)


def test_one_path_or_image_gives_one_answer(clothes, classifier):
    path = clothes / "T-shirt/photo 0.PNG"
    (expected,) = classifier.probabilities([path])
    for image in (path, str(path), Image.open(path)):
        assert torch.equal(classifier.probabilities(image), expected)
        assert classifier.predict(image) == CLASSES[expected.argmax()]
    assert classifier.predict([]) == []


@given(st.text("=+-@\t\r\n ;,\"'a1", min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula(name, separator):
    text = as_csv(pd.DataFrame({"file": [name], "predicted": ["="]}))
    _, (file, predicted) = csv.reader(io.StringIO(text, newline=""))
    assert file.removeprefix("./") == name
    assert predicted == "'="
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator):
        assert not any(re.match(r"\s*([=@]|[+-](?!\d+(,|$)))", cell) for cell in row)


def test_sets_hold_the_classes_whose_probability_reaches_the_held_out_quantile(clothes, tiny, fits):
    assert run("train", clothes, "--audit", "--epochs", 3, "--batch-size", 11) == 0
    assert run("predict", FIRST, "unseen", "--coverage", 0.8, "--output", "sets.csv") == 0
    table, audit = pd.read_csv("sets.csv", keep_default_na=False), fits[0].audit
    heldout = (torch.as_tensor(audit.predictions()) / saved()["temperature"]).softmax(1)
    own = heldout[range(33), audit.examples()["label"].tolist()]
    limit = np.exp(np.quantile(own.log(), 0.2, method="weibull"))
    for found, row in zip(table["set"], table.filter(like="p_").to_dict("records"), strict=True):
        expected = [name[2:] for name in sorted(row, key=row.get)[::-1] if row[name] >= limit]
        assert found == "|".join(expected)
    assert "99" in run("predict", FIRST, "unseen", "--coverage", 0.99)


def test_it_predicts_on_a_macs_gpu(monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: mps)
    assert best_device() == mps
