import pickle

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from torch.utils.data import TensorDataset

from tests.dashboard.reports import Files, gallery_of
from torchstab.dashboard.gallery import MAX_TEXT, Preview, preview
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist


@pytest.mark.parametrize(
    ("example", "size"),
    [
        ({"image": torch.rand(3, 300, 150), "mask": torch.zeros(1, 20, 20)}, (112, 224)),
        ((torch.rand(1, 28, 28), 4), (28, 28)),
        ((np.zeros((20, 30, 3), np.uint8), 4), (30, 20)),
        ([PIL.Image.new("P", (192, 96))], (192, 96)),
    ],
)
def test_the_first_image_becomes_a_thumbnail(example, size):
    assert preview(example).picture.size == size


def test_other_examples_become_text():
    class Tokenizer:
        def decode(self, ids, skip_special_tokens):
            return " ".join("abc"[i] for i in ids)

    assert preview({"premise": "one", "hypothesis": "two", "label": 1}).text == "one | two"
    assert preview({"input_ids": [2, 0]}, tokenizer=Tokenizer()).text == "c a"
    assert preview((torch.tensor([1234.0, 0.25]), 1)) == Preview(text="1234, 0.25", is_raw=True)
    assert preview((torch.zeros(784), 1)).text.endswith("0, … (784 numbers)")
    assert len(preview("x" * 20_000).text) == MAX_TEXT


def test_a_pickle_has_the_kept_examples_and_not_the_dataset():
    gallery = gallery_of(Files(1000))
    gallery.keep([7])
    stored = pickle.dumps(gallery)
    assert b"photos/8.png" not in stored
    assert pickle.loads(stored)[7] == gallery[7] != Preview("photos/7.png")
    assert pickle.loads(stored)[8].picture is None


def test_reading_an_example_draws_none_of_the_users_random_numbers():
    class Augmented(Files):
        def __getitem__(self, index):
            return torch.rand(3, 12, 12)

    gallery, before = gallery_of(Augmented(5)), torch.get_rng_state()
    assert gallery[1].picture
    assert torch.equal(torch.get_rng_state(), before)


def test_a_window_of_numbers_is_no_picture_and_a_grey_image_is():
    series = torch.randn(200, 12, generator=torch.Generator().manual_seed(0)).cumsum(0)
    windows = gallery_of(TensorDataset(series.unfold(0, 24, 1).mT))
    assert (windows[3].picture, windows[3].is_raw) == (None, True)
    images = gallery_of(TensorDataset(load_fashion_mnist("train")[0][:50]))
    assert {images[key].picture.size for key in range(50)} == {(28, 28)}


@pytest.mark.parametrize(
    ("chosen", "size", "text"),
    [
        ("some words", None, "some words"),
        (np.random.default_rng(0).random((10, 20)), (20, 10), None),
        ((PIL.Image.new("L", (9, 9)), "a caption"), (9, 9), "a caption"),
        (
            pd.Series({"rooms": 3, "area": 72.5, "town": "Oslo"}),
            None,
            "rooms: 3 | area: 72.5 | town: Oslo",
        ),
        ({"scan": torch.rand(1, 8, 8), "age": torch.tensor(61)}, (8, 8), "age: 61"),
    ],
)
def test_show_gives_a_picture_text_or_both(chosen, size, text):
    found = gallery_of(Files(5), show=lambda index: chosen)[2]
    assert (found.picture and found.picture.size, found.text, found.is_raw) == (size, text, False)


def test_a_broken_show_is_refused_at_once_and_a_late_failure_is_told():
    with pytest.raises(ValueError, match=r"show= failed on example 0 \(KeyError"):
        gallery_of(Files(5), show={}.__getitem__)
    assert gallery_of(Files(5), show=["only one"].__getitem__)[3].failure.startswith("IndexError")
