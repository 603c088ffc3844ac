import os
import pickle
import re
import shutil
import struct
from hashlib import md5
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchvision
import typer
from PIL import Image
from torch import nn
from torchvision.datasets import CIFAR10, FashionMNIST
from typer.testing import CliRunner

from tests.recipes.train.results import CLASSES, FIRST, assert_same, saved
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.train import ImageClassifier, train
from torchstab.recipes.train import classifier as classifier_module
from torchstab.recipes.train.learner import Learner, take_statistics


@pytest.fixture
def unlearning(monkeypatch):
    """From the third epoch on, training gets wrong labels, so an early check is the best."""
    step = Learner.training_step

    def misled(self, batch, batch_idx):
        return step(self, (batch[0], batch[1] * (self.current_epoch < 2)), batch_idx)

    monkeypatch.setattr(Learner, "training_step", misled)


def test_the_command_fine_tunes_a_torchvision_network(clothes):
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "start.pth")
    app = typer.Typer()
    app.command()(train)
    options = "--model squeezenet1_1 --weights start.pth --image-size 32 --epochs 1 --patience 1"
    result = CliRunner().invoke(app, f"clothes {options} --no-chaos-floor", catch_exceptions=False)

    model = saved()
    assert model["classes"] == sorted(CLASSES.values())
    assert model["preprocessing"]["size"] == 32
    network = torchvision.models.get_model(model["architecture"], **model["arguments"])
    network.load_state_dict(model["state_dict"])
    start = torch.load("start.pth")["features.0.weight"]
    assert 0 < (network.features[0].weight - start).abs().max() < 1e-3
    assert str(FIRST / "model.pt") in result.output
    assert list(FIRST.glob("events.out.tfevents*"))


def test_the_saved_model_is_the_best_one_and_the_report_names_files(
    clothes, tiny, unlearning, fits, monkeypatch
):
    by_epoch = []

    def keep(self):
        if self.trainer.logger is not None and self.network is networks[0]:
            by_epoch.append({k: v.clone() for k, v in self.network.state_dict().items()})

    networks, make = [], classifier_module.get_model
    monkeypatch.setattr(
        classifier_module,
        "get_model",
        lambda *a, **k: networks.append(make(*a, **k)) or networks[-1],
    )
    monkeypatch.setattr(Learner, "on_train_epoch_end", keep)
    train(clothes, lr=0.03, batch_size=8, patience=1, test=Path("unseen"))

    monitor, stopping, _ = fits[0]
    assert stopping.best_epoch < stopping.stopped_epoch
    assert_same(saved()["state_dict"], by_epoch[stopping.best_epoch])
    assert saved()["temperature"] == stopping.calibration(bias=False).temperature != 1

    report = (FIRST / "report.txt").read_text(encoding="utf-8")
    names = sorted(path.relative_to(clothes).as_posix() for path in clothes.glob("*/*"))
    ((old, new),) = monitor.swaps[0].pairs.items()
    assert f"{names[old]} replaced by {names[new]}" in report

    classifier = ImageClassifier.load(FIRST / "model.pt")
    unseen = torchvision.datasets.ImageFolder("unseen", classifier.preprocessing.transform())
    logits = classifier.network(torch.stack([image for image, _ in unseen]))
    loss = F.cross_entropy(logits / classifier.temperature, torch.tensor(unseen.targets))
    assert f"loss {loss:.3f}" in report
    guesses = classifier.predict(path for path, _ in unseen.samples)
    assert guesses == [unseen.classes[i] for i in logits.argmax(1)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_run_equals_an_unbroken_one(clothes, tiny, fits, monkeypatch, workers):
    options = {"epochs": 3, "batch_size": 16, "patience": 5, "workers": workers}
    options["chaos_floor"] = not workers
    train(clothes, logdir=Path("unbroken"), **options)

    def interrupt(self, outputs, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (1, 0):
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "on_train_batch_end", interrupt)
        with pytest.raises(SystemExit):
            train(clothes, **options)
    assert not (FIRST / "model.pt").exists()
    train(clothes, resume=True, **options)

    for unbroken, resumed in zip(*(each[:2] for each in fits), strict=True):
        assert resumed.history == unbroken.history
        assert_same(resumed.shadows[0].state_dict(), unbroken.shadows[0].state_dict())
    assert_same(saved()["state_dict"], saved(Path("unbroken/train/version_0"))["state_dict"])


@pytest.mark.parametrize("patience", [1, 9])
def test_a_run_killed_after_its_last_epoch_still_gives_its_result(
    clothes, tiny, unlearning, fits, patience
):
    options = {"lr": 0.03, "batch_size": 8, "epochs": 5, "chaos_floor": False, "patience": patience}
    train(clothes, **options)
    stopping = fits[0][1]
    assert stopping.best_epoch < 4
    assert (stopping.stopped_epoch is None) == (patience == 9)
    model, report = saved(), (FIRST / "report.txt").read_text(encoding="utf-8")
    (FIRST / "model.pt").unlink()
    train(clothes, resume=True, **options)
    assert_same(saved()["state_dict"], model["state_dict"])
    assert saved()["temperature"] == model["temperature"]
    assert set(report.splitlines()[1:]) < set(
        (FIRST / "report.txt").read_text("utf-8").splitlines()
    )


def test_a_run_resumed_with_no_epoch_left_reports_what_the_unbroken_one_did(clothes, tiny):
    os.rename(clothes / "bottine à lacets/photo 0.PNG", clothes / "[red]trousers/boot.png")
    options = {"audit": True, "epochs": 4, "batch_size": 16, "lr": 0.02, "chaos_floor": False}
    train(clothes, **options)
    pictures = (FIRST / "report.html").read_text("utf-8").count("data:image")
    (FIRST / "model.pt").unlink()
    train(clothes, resume=True, **options)
    report = (FIRST / "report.txt").read_text("utf-8")
    assert "The most suspect is [red]trousers/boot.png" in report
    assert "never met" not in report
    assert (FIRST / "report.html").read_text("utf-8").count("data:image") == pictures


def test_earlier_results_stay_and_a_resume_must_match(clothes, tiny, fits):
    with pytest.raises(ValueError, match="nothing to resume"):
        train(clothes, resume=True)
    train(clothes, epochs=1)
    before = {path: path.read_bytes() for path in FIRST.rglob("*.*")}
    with pytest.raises(ValueError, match="more --epochs"):
        train(clothes, epochs=1, resume=True)
    with pytest.raises(ValueError, match="--optimizer was adamw"):
        train(clothes, optimizer="nag", resume=True)

    train(clothes, epochs=2, resume=True)
    first, longer = (stopping.history["early_stopping/heldout_loss"] for _, stopping, _ in fits)
    assert longer[:-1] == first
    assert Path("runs/train/version_1/model.pt").exists()
    assert before == {path: path.read_bytes() for path in FIRST.rglob("*.*")}

    Image.new("L", (28, 28)).save(clothes / "T-shirt/photo 0.PNG")
    with pytest.raises(ValueError, match="other images"):
        train(clothes, resume=True)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("adam", "Adam"),
        ("sgd", "SGD"),
        ("heavy-ball", "HeavyBall"),
        ("nag", "NAG"),
        ("sgld", "SGLD"),
        ("proximal-point", "ProximalPoint"),
    ],
)
def test_each_optimizer_trains(clothes, tiny, fits, monkeypatch, name, kind):
    used = set()
    monkeypatch.setattr(
        Learner, "on_train_end", lambda self: used.add(type(self.trainer.optimizers[0]))
    )
    train(clothes, optimizer=name, epochs=2, batch_size=16, patience=5, chaos_floor=False)
    assert [each.__name__ for each in used] == [kind]
    (_, first), (_, last) = fits[0][1].history["early_stopping/optimization_error"]
    assert last < first


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.filterwarnings("error:.*A hook loaded weights")
def test_a_run_that_goes_nan_saves_no_model(clothes, tiny):
    with pytest.raises(ValueError, match="--lr below"):
        train(clothes, optimizer="sgd", lr=1e30, batch_size=8, epochs=1, patience=1)
    assert not (FIRST / "model.pt").exists()


def test_a_sub_folder_stays_on_one_side_of_the_block(clothes, tiny, fits):
    for i, path in enumerate(sorted(clothes.glob("*/*"))):
        os.renames(path, path.parent / f"patient {i // 2}" / path.name)
    train(clothes, epochs=1, group_subfolders=True)
    patients = [path.parent.name for path in sorted(clothes.glob("*/*/*"), key=str)]
    block = fits[0][1].swaps[0].indices
    kept = {patient for i, patient in enumerate(patients) if i not in block}
    assert kept.isdisjoint(patients[i] for i in block)


def test_fashion_mnist_by_name(tiny, capsys):
    raw = Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = (part[:60].byte().numpy().tobytes() for part in load_fashion_mnist(split))
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 60, 28, 28) + images
        )
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 60) + labels)
    train(Path("FashionMNIST"), epochs=1, limit=40, rule="crossing", loss_floor=0)
    assert saved()["classes"] == FashionMNIST.classes
    output = capsys.readouterr().out
    assert "on 40 images" in output
    assert "On 60 test images" in output
    report = (FIRST / "report.txt").read_text(encoding="utf-8")
    index, name = re.search(r"train\[(\d+)\] \((.*?)\) replaced", report).groups()
    assert name == FashionMNIST.classes[load_fashion_mnist("train")[1][int(index)]]


def test_cifar10_by_name(tiny, monkeypatch):
    def write(name, content):
        path = Path("data", CIFAR10.base_folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(content))
        return md5(path.read_bytes()).hexdigest()

    pixels = np.random.default_rng(0).integers(256, size=(20, 3072), dtype=np.uint8)
    batch = {"data": pixels, "labels": [0, 1] * 10}
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", write("data_batch_1", batch)]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", write("test_batch", batch)]])
    monkeypatch.setitem(CIFAR10.meta, "md5", write("batches.meta", {"label_names": ["cat", "dog"]}))
    train(Path("cifar10"), epochs=1)
    assert saved()["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": Path("CIFAR10")}, r"could not be downloaded.*--data-dir"),
        ({"folder": Path("FashionMNIST")}, r"FashionMNIST.raw, and could not be downloaded"),
        ({"folder": Path("nowhere")}, "not a folder"),
        ({"folder": Path("clothes/T-shirt")}, "two or more classes"),
        ({"test": Path("clothes")}, "would be trained on"),
        ({"model": "resnet-18"}, "Try resnet18"),
        ({"weights": "DEFAULT"}, r"could not be fetched.*resnet18-\w+\.pth"),
        ({"weights": "lost.pt"}, "neither a file nor.*IMAGENET1K_V1"),
        ({"weights": "clothes/T-shirt/photo 0.PNG"}, "damaged"),
        ({"model": "squeezenet1_1", "image_size": 8}, "cannot take images of 8 pixels"),
        ({"rule": "crossing"}, "--loss-floor"),
        ({"lr": 0.0}, "positive"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(clothes, options, message):
    with pytest.raises(ValueError, match=message):
        train(**{"folder": clothes} | options)
    assert not Path("runs").exists()


def test_model_and_shadows_are_judged_with_the_statistics_of_their_own_batches(clothes, tiny, fits):
    train(clothes, epochs=2, batch_size=64, augment="none", lr=0.05, chaos_floor=False)
    classifier, stopping = ImageClassifier.load(FIRST / "model.pt"), fits[0].stopping
    files = sorted(clothes.glob("*/*"), key=str)
    rest = [file for i, file in enumerate(files) if i not in stopping.swaps[0].indices]
    for network, seen in ((classifier.network, files), (stopping.shadows[0].network, rest)):
        features = network[0](torch.stack([classifier.prepare(file) for file in seen]))
        torch.testing.assert_close(network[1].running_mean, features.mean((0, 2, 3)))
        torch.testing.assert_close(network[1].running_var, features.var((0, 2, 3)))
    assert [step for step, _ in stopping.history["early_stopping/heldout_loss"]] == [0, 1]


def test_statistics_weigh_images_alike_and_are_taken_without_dropout():
    network = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm2d(2, momentum=0.01))
    images = torch.randn(10, 2, 3, 3) + torch.arange(10.0).view(-1, 1, 1, 1)
    take_statistics(network, images.split(8))
    torch.testing.assert_close(network[1].running_mean, images.mean((0, 2, 3)))
    assert network[1].momentum == 0.01
    assert all(layer.training for layer in network.modules())


@pytest.mark.slow
def test_a_saved_mobilenet_has_learnt(clothes):
    train(clothes, model="mobilenet_v3_small", epochs=25, batch_size=16, chaos_floor=False)
    files = list(Path("unseen").glob("*/*"))
    guesses = ImageClassifier.load(FIRST / "model.pt").predict(files)
    assert sum(guess == file.parent.name for guess, file in zip(guesses, files, strict=True)) >= 9


def test_copies_are_left_out_of_the_test_and_named(clothes, tiny, capsys):
    shutil.copy(clothes / "T-shirt/photo 3.PNG", "unseen/T-shirt/new.png")
    train(clothes, epochs=1, test=Path("unseen"), chaos_floor=False)
    assert "On 12 test images" in capsys.readouterr().out
    report = (FIRST / "report.txt").read_text(encoding="utf-8")
    assert "T-shirt/new.png is a copy of T-shirt/photo 3.PNG" in report


def test_a_test_folder_of_nothing_but_copies_is_refused_before_training(clothes):
    shutil.copytree(clothes, "again")
    with pytest.raises(ValueError, match=r"Every image .* is a copy"):
        train(clothes, test=Path("again"))
    assert not Path("runs").exists()


def test_a_run_inside_its_own_folder_resumes(clothes, tiny, monkeypatch):
    monkeypatch.chdir(clothes)
    train(Path(), epochs=1, chaos_floor=False)
    train(Path(), epochs=2, chaos_floor=False, resume=True)
    assert saved(Path("runs/train/version_1"))["classes"] == sorted(CLASSES.values())


def test_the_scale_of_deep_images_stays_with_the_model(clothes, tiny):
    shallow = Image.open(clothes / "T-shirt/photo 0.PNG").copy()
    for path in clothes.glob("*/*"):
        Image.fromarray(np.asarray(Image.open(path), np.uint16) * 4 + 500).save(path)
    train(clothes, epochs=1, chaos_floor=False)
    classifier = ImageClassifier.load(FIRST / "model.pt")
    assert classifier.preprocessing.ranges == {"integer": (500, 1520)}
    assert torch.equal(
        classifier.prepare(clothes / "T-shirt/photo 0.PNG"), classifier.prepare(shallow)
    )


def test_an_audit_names_the_file_in_the_wrong_folder(clothes, tiny, fits):
    os.renames(clothes / "[red]trousers", clothes / "=trousers")
    os.rename(clothes / "bottine à lacets/photo 0.PNG", clothes / "=trousers/<b>boot.png")
    os.rename(clothes / "T-shirt/photo 0.PNG", clothes / "T-shirt/cafe\u0301.png")
    train(clothes, audit=True, epochs=4, batch_size=16, lr=0.02, chaos_floor=False)
    table, audit = pd.read_csv(FIRST / "examples.csv"), fits[0].audit
    assert list(table) == ["file", *audit.examples()]
    assert {clothes / file for file in table["file"]} == set(clothes.glob("*/*"))
    assert list(table.loc[0, ["file", "label", "predicted"]]) == [
        "./=trousers/<b>boot.png",
        "'=trousers",
        "bottine à lacets",
    ]
    classifier = ImageClassifier.load(FIRST / "model.pt")
    logits = classifier.network(classifier.prepare(clothes / table.loc[0, "file"])[None])
    loss = F.cross_entropy(logits, torch.tensor([0])).item()
    assert table.loc[0, "train_loss"] == pytest.approx(loss, rel=1e-4)
    page = (FIRST / "report.html").read_text(encoding="utf-8")
    assert "boot.png" in page
    assert "<b>boot" not in page
    for path in ("report.html", "torchstab/report.html", "report.txt"):
        prose = re.sub(
            r"(?s)<(script|style).*?</\1>|<[^>]*>", "", (FIRST / path).read_text("utf-8")
        )
        assert "--chaos-floor" in prose
        assert not re.findall(r"\w+\(\w*\)|\w+=|Stability[A-Z]", prose)
