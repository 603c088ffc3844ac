import os
import pickle
import re
import struct
from hashlib import md5
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import typer
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.datasets import CIFAR10, FashionMNIST
from typer.testing import CliRunner

from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.train import ImageClassifier, command, fitting, train
from torchstab.recipes.train import classifier as classifier_module
from torchstab.recipes.train.folder import read_folder
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.networks import build_classifier
from torchstab.recipes.train.pixels import Preprocessing, read_image
from torchstab.recipes.train.weights import Start, find_start

CLASSES = {0: "T-shirt", 1: "[red]trousers", 9: "bottine à lacets"}
FIRST = Path("runs/train/version_0")
THREE_CLASSES = ImageSet([], ["a", "b", "c"], typical_side=28, digest="")


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setattr("torch.hub.urlopen", refuse)
    # Drawing takes longer than these fits do, and has tests of its own.
    monkeypatch.setattr("torchstab.dashboard.figures.figures", lambda report: {})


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

    monkeypatch.setattr(command, "fit", fit)
    return found


def saved(run=FIRST):
    return torch.load(run / "model.pt", weights_only=True)


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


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
    clothes, tiny, fits, monkeypatch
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
    monkeypatch.setattr(fitting.Learner, "on_train_epoch_end", keep)
    train(clothes, lr=0.1, batch_size=8, patience=1, test=Path("unseen"))

    monitor, stopping = fits[0]
    assert stopping.best_epoch < stopping.stopped_epoch
    assert_same(saved()["state_dict"], by_epoch[stopping.best_epoch])

    report = (FIRST / "report.txt").read_text(encoding="utf-8")
    names = sorted(path.relative_to(clothes).as_posix() for path in clothes.glob("*/*"))
    ((old, new),) = monitor.swaps[0].pairs.items()
    assert f"{names[old]} replaced by {names[new]}" in report
    index, change = monitor.most_affected[0]
    assert f"{change:.3g}  {names[index]}" in report

    classifier = ImageClassifier.load(FIRST / "model.pt")
    unseen = torchvision.datasets.ImageFolder("unseen", classifier.preprocessing.transform())
    logits = classifier.network(torch.stack([image for image, _ in unseen]))
    assert f"loss {F.cross_entropy(logits, torch.tensor(unseen.targets)):.3f}" in report
    guesses = classifier.predict(path for path, _ in unseen.samples)
    assert guesses == [unseen.classes[i] for i in logits.argmax(1)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_run_equals_an_unbroken_one(clothes, tiny, fits, monkeypatch, workers):
    options = {"epochs": 3, "batch_size": 16, "patience": 5, "workers": workers}
    options["chaos_floor"] = not workers
    train(clothes, logdir=Path("unbroken"), **options)

    def interrupt(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (1, 1):
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(fitting.Learner, "on_train_batch_start", interrupt)
        with pytest.raises(SystemExit):
            train(clothes, **options)
    assert not (FIRST / "model.pt").exists()
    train(clothes, resume=True, **options)

    for unbroken, resumed in zip(*fits, strict=True):
        assert resumed.history == unbroken.history
        assert_same(resumed.shadows[0].state_dict(), unbroken.shadows[0].state_dict())
    assert_same(saved()["state_dict"], saved(Path("unbroken/train/version_0"))["state_dict"])


@pytest.mark.parametrize("patience", [1, 9])
def test_a_run_killed_after_its_last_epoch_still_gives_its_result(clothes, tiny, fits, patience):
    options = {"lr": 0.1, "batch_size": 16, "epochs": 5, "chaos_floor": False, "patience": patience}
    train(clothes, **options)
    stopping = fits[0][1]
    assert stopping.best_epoch < 4
    assert (stopping.stopped_epoch is None) == (patience == 9)
    model, report = saved(), (FIRST / "report.txt").read_text(encoding="utf-8")
    (FIRST / "model.pt").unlink()
    train(clothes, resume=True, **options)
    assert_same(saved()["state_dict"], model["state_dict"])
    assert set(report.splitlines()) < set((FIRST / "report.txt").read_text("utf-8").splitlines())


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
    first, longer = (stopping.history["early_stopping/heldout_loss"] for _, stopping in fits)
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
        fitting.Learner, "on_train_end", lambda self: used.add(type(self.trainer.optimizers[0]))
    )
    train(clothes, optimizer=name, epochs=2, batch_size=16, patience=5, chaos_floor=False)
    assert [each.__name__ for each in used] == [kind]
    (_, first), (_, last) = fits[0][1].history["early_stopping/optimization_error"]
    assert last < first


@pytest.mark.filterwarnings("ignore:.*NaN")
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
    index, name = re.search(r"train\[(\d+)\] \((.*?)\) replaced", output).groups()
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


def test_every_corrupt_image_and_empty_class_is_named_at_once(clothes):
    whole = (clothes / "T-shirt/photo 0.PNG").read_bytes()
    (clothes / "T-shirt/cut.png").write_bytes(whole[: len(whole) // 2])
    (clothes / "T-shirt/empty.JPG").touch()
    (clothes / "T-shirt/dangling.jpg").symlink_to("gone.jpg")
    Image.new("F", (8, 8), 900.0).save(clothes / "T-shirt/depth.tif")
    (clothes / "hats").mkdir()
    (clothes / "hats/notes.txt").touch()
    with pytest.raises(ValueError, match="5 fault") as error:
        train(clothes)
    for name in ("cut.png", "empty.JPG", "dangling.jpg", "depth.tif", "hats: this class has no"):
        assert name in str(error.value)


def test_stray_and_hidden_files_are_left_out_and_nested_ones_found():
    pictures = ["b/2020/may/x.JPEG", "cafe\u0301/y z.WebP", os.fsdecode(b"b/\xe9.png")]
    for name in [*pictures, "b/._x.jpg", ".cache/x.png", "__MACOSX/b/x.png", "cover.png"]:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 12)).save(Path("set", name))
    Path("set/b/Thumbs.db").touch()
    Path("set/b/2020/up").symlink_to(Path("set").resolve())
    data = read_folder(Path("set"))
    assert data.classes == ["b", "café"]
    found = [(image.name, image.label) for image in data.images]
    assert found == [("b/2020/may/x.JPEG", 0), ("b/\\xe9.png", 0), ("café/y z.WebP", 1)]
    assert data.skipped == ["cover.png", "b/Thumbs.db"]


def test_splits_are_not_taken_for_classes(clothes):
    os.renames("clothes", "all/Train")
    os.renames("unseen", "all/val")
    with pytest.raises(ValueError, match=r"--test all.val"):
        train(Path("all"))


def test_a_test_folder_takes_the_training_labels(clothes):
    data = read_folder(Path("unseen"), ["0 absent", *sorted(CLASSES.values())])
    assert {image.label for image in data.images} == {1, 2, 3}
    with pytest.raises(ValueError, match="T-shirt: the training images have no such class"):
        read_folder(Path("unseen"), ["a", "b"])


@pytest.mark.parametrize(
    ("mode", "color", "name", "expected"),
    [
        ("L", 100, "x.png", (100, 100, 100)),
        ("1", 1, "x.bmp", (255, 255, 255)),
        ("P", (10, 200, 30), "x.gif", (10, 200, 30)),
        ("I;16", 100 * 257, "x.png", (100, 100, 100)),
        ("I;16B", 100 * 257, "x.tif", (100, 100, 100)),
        ("I;16", 100 * 257, "x.pgm", (100, 100, 100)),
        ("F", 0.2, "x.tif", (51, 51, 51)),
        ("CMYK", (255, 0, 0, 0), "x.jpg", (0, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "x.png", (204, 204, 255)),
        ("LA", (0, 0), "x.png", (255, 255, 255)),
    ],
)
def test_images_are_read_as_a_viewer_shows_them(mode, color, name, expected):
    Image.new(mode, (8, 8), color).save(name)
    assert read_image(Path(name), 8).getpixel((4, 4)) == expected


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif"])
def test_exif_rotation_is_applied(name):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # The stored left side is the top.
    image.save(name, exif=exif)
    upright = read_image(Path(name), 32)
    assert upright.size == (16, 32)
    assert (upright.getpixel((8, 4))[0], upright.getpixel((8, 28))[0]) == (255, 0)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(["none", "crop", "crop-flip"]))
def test_any_shape_gives_the_networks_input(width, height, augmentation):
    image = Image.new("RGB", (width, height), "white")
    tensor = Preprocessing(16, 18, (0.5,) * 3, (0.25,) * 3).transform(augmentation)(image)
    assert torch.equal(tensor, torch.full((3, 16, 16), 2.0))


def test_pretrained_weights_come_with_their_own_preprocessing():
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    state = torchvision.models.shufflenet_v2_x0_5().state_dict()
    Path("torch/hub/checkpoints").mkdir(parents=True)
    torch.save(state, Path("torch/hub/checkpoints", Path(weights.url).name))
    built = build_classifier(find_start("shufflenet_v2_x0_5", "default"), THREE_CLASSES, None)
    assert torch.equal(built.network.conv5[0].weight, state["conv5.0.weight"])
    assert built.network.fc.out_features == 3
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    torch.testing.assert_close(built.preprocessing.transform()(image), weights.transforms()(image))


@pytest.mark.parametrize(("classes", "keeps_head"), [("abc", True), ("xyz", False)])
def test_a_saved_model_keeps_its_head_only_for_the_same_classes(classes, keeps_head):
    first = build_classifier(Start("squeezenet1_1"), THREE_CLASSES, None)
    first.save(Path("model.pt"))
    data = ImageSet([], list(classes), typical_side=100, digest="")
    second = build_classifier(find_start(None, "model.pt"), data, None)
    assert second.preprocessing == first.preprocessing
    old, new = first.network.state_dict(), second.network.state_dict()
    assert torch.equal(old["features.0.weight"], new["features.0.weight"])
    assert torch.equal(old["classifier.1.weight"], new["classifier.1.weight"]) == keeps_head


def test_a_training_scripts_checkpoint_loads_and_only_into_its_own_network():
    state = torchvision.models.mnasnet0_5().state_dict()
    torch.save({"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, "last.pth")
    built = build_classifier(find_start("mnasnet0_5", "last.pth"), THREE_CLASSES, 32)
    assert torch.equal(built.network.layers[0].weight, state["layers.0.weight"])
    with pytest.raises(ValueError, match="does not fit squeezenet1_1"):
        build_classifier(find_start("squeezenet1_1", "last.pth"), THREE_CLASSES, 32)


def test_auxiliary_heads_are_replaced_and_trained():
    torch.save(torchvision.models.googlenet(init_weights=False).state_dict(), "start.pth")
    network = build_classifier(find_start("googlenet", "start.pth"), THREE_CLASSES, 32).network
    learner = fitting.Learner(network, settings=None)
    learner.log = lambda *args, **kwargs: None
    learner.training_step((torch.randn(2, 3, 32, 32), torch.tensor([0, 2])), 0).backward()
    for head in (network.fc, network.aux1.fc2, network.aux2.fc2):
        assert head.bias.grad.count_nonzero() == 3


def test_a_vision_transformer_takes_its_weights_to_another_size(monkeypatch):
    def small(name, image_size, num_classes):
        return torchvision.models.VisionTransformer(
            image_size, 16, 1, 1, 8, 8, num_classes=num_classes
        )

    monkeypatch.setattr(classifier_module, "get_model", small)
    state = small("", 224, 1000).state_dict()
    state["encoder.pos_embedding"].fill_(0.5)
    torch.save(state, "start.pth")
    network = build_classifier(find_start("vit_b_16", "start.pth"), THREE_CLASSES, 32).network
    torch.testing.assert_close(network.encoder.pos_embedding.data, torch.full((1, 5, 8), 0.5))
    with pytest.raises(ValueError, match="cannot take images of 40 pixels"):
        build_classifier(Start("vit_b_16"), THREE_CLASSES, 40)
