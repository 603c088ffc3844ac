import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.train.copies import find_copies
from torchstab.recipes.train.images import ImageSet, LabelledImage


def images_of(arrays):
    images = [LabelledImage(str(i), 0, np.asarray(each), "") for i, each in enumerate(arrays)]
    return ImageSet(images, ["a"], typical_side=28, digest="")


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


def test_converted_and_resized_copies_are_found_among_real_images():
    training, unseen = (load_fashion_mnist(split)[0][:300, 0] for split in ("train", "test"))
    first, second, third = (Image.fromarray(each.numpy()) for each in training[5:8])
    copies = [first.convert("RGB"), as_jpeg(second), third.resize((56, 56))]
    found = find_copies(images_of([*copies, *unseen]), images_of([*training, training[5]]))
    assert found == {"0": "5", "1": "6", "2": "7"}


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 10, 40]), st.integers(0, 1))
def test_new_shots_of_one_scene_are_no_copies(seed, noise, contrast):
    rng = np.random.default_rng(seed)
    scene = 128 + contrast * (load_fashion_mnist("train")[0][0, 0].numpy() - 128.0) / 2
    shots = (scene + rng.normal(0, noise, (12, 28, 28))).clip(0, 255).astype(np.uint8)
    assert find_copies(images_of(shots[5:]), images_of(shots[:6])) == {"0": "5"}
