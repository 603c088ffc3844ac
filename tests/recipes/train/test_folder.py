import os
import shlex
from pathlib import Path

import pytest
from PIL import Image

from tests.recipes.train.results import CLASSES
from torchstab.recipes.train import train
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.reading import read_folder


def test_every_corrupt_image_and_empty_class_is_named_at_once(clothes):
    whole = (clothes / "T-shirt/photo 0.PNG").read_bytes()
    (clothes / "T-shirt/cut.png").write_bytes(whole[: len(whole) // 2])
    (clothes / "T-shirt/empty.JPG").touch()
    (clothes / "T-shirt/dangling.jpg").symlink_to("gone.jpg")
    Image.new("F", (8, 8), float("nan")).save(clothes / "T-shirt/depth.tif")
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


def test_a_test_folder_takes_the_training_labels(clothes):
    data = read_folder(
        Path("unseen"), ImageSet([], ["0 absent", *sorted(CLASSES.values())], 28, "")
    )
    assert {image.label for image in data.images} == {1, 2, 3}
    with pytest.raises(ValueError, match="T-shirt: the training images have no such class"):
        read_folder(Path("unseen"), ImageSet([], ["a", "b"], 28, ""))


def lay_out(folders):
    for folder in folders.split():
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(Path("set", folder, "x.png"))
    return Path("set")


@pytest.mark.parametrize(
    ("folders", "grouped", "training", "test"),
    [
        ("Testing/a Testing/b Training/a Training/b", False, "Training", "Testing"),
        ("essai/A essai/B modèle/a modèle/b modèle/c", False, "modèle", "essai"),
        ("1/1/a 1/1/b 1/1/c 2/2/a 2/2/b 3/3", False, "1/1", "2/2"),
        ("x/a x/b y/b", False, "x", "y"),
        ("x/a/p1 x/b/p2 y/a/p3 y/b/p4", True, "x", "y"),
        ("train_set val2017", False, "train_set", "val2017"),
    ],
)
def test_splits_are_not_taken_for_classes(folders, grouped, training, test):
    with pytest.raises(ValueError, match="splits") as error:
        train(lay_out(folders), group_subfolders=grouped)
    training, test = (shlex.quote(f"set/{name}") for name in (training, test))
    assert f"Train on {training}, and pass --test {test}." in str(error.value)


@pytest.mark.parametrize(
    ("folders", "grouped"),
    [
        ("train valley bus", False),
        ("cat/tabby cat/siamese dog/pug dog/collie", False),
        ("cat/images dog/images", False),
        ("a/x a/y b/x b/y c d e", False),
        ("ill/p1 ill/p2 well/p1 well/p2", True),
    ],
)
def test_classes_are_not_taken_for_splits(folders, grouped):
    with pytest.raises(ValueError, match="least 10"):  # The check after that of the layout.
        train(lay_out(folders), group_subfolders=grouped)


def test_the_user_can_say_that_folders_are_classes():
    with pytest.raises(ValueError, match="least 10"):
        train(lay_out("cat/day cat/night dog/day dog/night"), split_check=False)


def test_results_are_no_class_but_a_class_with_results_in_it_is():
    root = lay_out("a/version_1 runs old/growth/version_0")
    for log in ("old/growth/version_0/events.out.tfevents.1", "runs/train/version_0/run.json"):
        (root / log).parent.mkdir(parents=True, exist_ok=True)
        (root / log).touch()
    (root / "out/new").mkdir(parents=True)
    assert read_folder(root, outputs=[root / "out/new", root / "runs"]).classes == ["a", "runs"]
