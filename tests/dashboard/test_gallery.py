import pickle

import numpy as np
import PIL.Image
import pytest
import torch

from tests.dashboard.reports import Files, gallery_of
from torchstab.dashboard.gallery import MAX_TEXT, Preview, preview


@pytest.mark.parametrize(
    ("example", "size"),
    [
        ({"image": torch.rand(3, 300, 150), "mask": torch.zeros(1, 20, 20)}, (48, 96)),
        ((torch.rand(1, 28, 28), 4), (28, 28)),
        ((np.zeros((20, 30, 3), np.uint8), 4), (30, 20)),
        ([PIL.Image.new("P", (192, 96))], (96, 48)),
    ],
)
def test_the_first_image_becomes_a_thumbnail(example, size):
    assert preview(example).image().size == size


def test_other_examples_become_text():
    class Tokenizer:
        def decode(self, ids, skip_special_tokens):
            return " ".join("abc"[i] for i in ids)

    assert preview({"premise": "one", "hypothesis": "two", "label": 1}).text == "one | two"
    assert preview({"input_ids": [2, 0]}, tokenizer=Tokenizer()).text == "c a"
    assert preview((torch.tensor([1234.0, 0.25]), 1)) == Preview(text="1234, 0.25")
    assert len(preview("x" * 10_000).text) == MAX_TEXT


def test_a_pickle_has_the_kept_examples_and_not_the_dataset():
    gallery = gallery_of(Files(1000))
    gallery.keep([7])
    stored = pickle.dumps(gallery)
    assert b"photos/8.png" not in stored
    assert pickle.loads(stored)[7] == gallery[7] != Preview("photos/7.png")
    assert pickle.loads(stored)[8] == Preview()


def test_reading_an_example_draws_none_of_the_users_random_numbers():
    class Augmented(Files):
        def __getitem__(self, index):
            return torch.rand(3, 12, 12)

    gallery, before = gallery_of(Augmented(5)), torch.get_rng_state()
    assert gallery[1].picture
    assert torch.equal(torch.get_rng_state(), before)
