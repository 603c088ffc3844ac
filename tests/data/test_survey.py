from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

from torchstab.data.survey import survey
from torchstab.data.training import TrainingData

ROWS = torch.randn(60, 5, generator=torch.Generator().manual_seed(0))
SIZE = 120


@dataclass
class Record:
    features: torch.Tensor
    source: Path


class Made:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.make(index % 60, index)


def surveyed(dataset):
    return survey(TrainingData(DataLoader(dataset, 4)), dataset)


WITH_NAMES = {
    "index": lambda row, index: (ROWS[row], row % 2, index),
    "index_first": lambda row, index: (np.int64(index), ROWS[row].numpy()),
    "float_index": lambda row, index: (ROWS[row], torch.tensor([float(index)])),
    "index_and_path": lambda row, index: {
        "x": ROWS[row],
        "meta": {"id": index, "file": f"{index}"},
    },
    "ids_of_two_joined_sets": lambda row, index: (ROWS[row], index % 70),
    "text": lambda row, index: {"text": f"review {row}", "label": row % 2, "idx": index},
    "tokens": lambda row, index: {"input_ids": [1, row, *[7] * (row % 5)], "idx": index},
    "picture": lambda row, index: (Image.new("L", (2, 2), row), f"{index}.png"),
    "dataclass": lambda row, index: Record(ROWS[row], Path(f"{index}.npy")),
    "augmented": lambda row, index: (ROWS[row] + torch.randn(5), index),
}


@pytest.mark.parametrize("name", WITH_NAMES)
def test_copies_are_found_whatever_names_they_carry(name):
    copies = surveyed(Made(WITH_NAMES[name])).copies
    assert np.array_equal(copies[:60], copies[60:])
    assert len(set(copies)) == 60


@pytest.mark.parametrize(
    "make",
    [
        lambda _, index: (f"review {index}", index % 2),
        lambda _, index: (f"review {index}", ["good", "bad", "fair"][index % 3]),
        lambda _, index: (f"{index}.png", torch.eye(12)[index % 12]),
        lambda _, index: (index, index % 7, index % 5 + 0.5),
        lambda _, index: index,
    ],
)
def test_an_example_that_looks_like_a_name_is_no_copy_of_others_with_its_label(make):
    assert surveyed(Made(make)).copies is None


def test_tensors_are_surveyed_at_once_as_they_would_be_one_by_one():
    tensors = TensorDataset(ROWS.repeat(3, 1), torch.arange(180) % 3, torch.arange(180))
    at_once = surveyed(Subset(tensors, range(SIZE)))
    one_by_one = surveyed(Made(lambda _, index: tensors[index]))
    assert (at_once.digest, at_once.labels) == (one_by_one.digest, [0, 1, 2] * 40)
    assert np.array_equal(at_once.copies, one_by_one.copies)


def test_the_digest_changes_with_one_label():
    one = surveyed(Made(lambda row, index: (ROWS[row], 0)))
    assert one.digest != surveyed(Made(lambda row, index: (ROWS[row], int(index == 77)))).digest
