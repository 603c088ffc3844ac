"""A data set that mixes other examples into each one is noticed, and left as it was."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from tests.callbacks.projects import Augmented, X, Y, next_draws, seed_all
from torchstab.data.partners import mixes_examples
from torchstab.data.training import TrainingData

N = 100


class Reads(Dataset):
    def __init__(self, read):
        self.read, self.x, self.y, self.base = read, X[:N], Y[:N].numpy(), Augmented(range(N))
        self.table = pd.DataFrame({"row": range(N)})
        self.words = list(range(1000))

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.read(self, index)


def triplet(data, index):
    same, other = np.flatnonzero(data.y == data.y[index]), np.flatnonzero(data.y < 9)
    return data.x[index], data.x[np.random.choice(same)], data.x[np.random.choice(other)]


MIXING = {
    "inner_data_set": lambda data, i: data.base[i][0] + data.base[random.randrange(N)][0],
    "sometimes": lambda data, i: data.x[i] + data.x[i if i % 4 else torch.randint(N, ())],
    "mosaic": lambda data, i: data.x[[i, *random.sample(range(N), 3)]],
    "fixed_partner": lambda data, i: data.x[i] - data.x[N - 1 - i],
    "pandas": lambda data, i: X[data.table.iloc[i].row] + X[data.table.iloc[i * 7 % N, 0]],
    "triplet": triplet,
}
SOUND = {
    "augmented": lambda data, i: data.base[i],
    "window": lambda data, i: (
        data.x[max(i - 30, 0) : i + 1].mean(0),
        data.x[(i + 1) // 2 * 2 - 1],
    ),
    "vocabulary": lambda data, i: (data.x[i], data.words[i], data.words[999 - i], data.y[i]),
    "whole_table": lambda data, i: data.x[i] - torch.mean(data.x, 0),
}


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: ConcatDataset([Subset(data, range(5, 95))])]
)
@pytest.mark.parametrize("name", MIXING | SOUND)
def test_only_data_sets_that_look_up_other_examples_are_reported(name, wrap):
    dataset = Reads((MIXING | SOUND)[name])
    attributes, data = dict(vars(dataset)), TrainingData(DataLoader(wrap(dataset), 4))
    seed_all()
    draws = next_draws()
    seed_all()
    assert mixes_examples(data) == (name in MIXING)
    assert next_draws() == draws
    assert all(value is attributes[name] for name, value in vars(dataset).items())
