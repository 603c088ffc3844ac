"""Small data sets, and the blocks and folds that are drawn from them."""

import torch
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from torchstab.data.blocks import BlockPlan
from torchstab.data.description import DataDescription
from torchstab.data.folds import FoldPlan
from torchstab.data.training import TrainingData

seeds = st.integers(0, 1000)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def table(rows, labels=None):
    """Row i of a fixed random table for each i of `rows`, so that equal numbers give copies."""
    rows = torch.tensor(list(rows))
    inputs = noise(int(rows.max()) + 1, 16)[rows]
    return TensorDataset(inputs, inputs[:, 0].clone() if labels is None else torch.tensor(labels))


def training(dataset, **described):
    return TrainingData(DataLoader(dataset, 4), description=DataDescription(**described))


def folds_of(dataset, folds=5, seed=0, **described):
    return FoldPlan(folds, seed).draw(training(dataset, **described))


def blocks_of(dataset, block=None, blocks=1, seed=0, **described):
    return BlockPlan(block, blocks, seed=seed).draw(training(dataset, **described)).blocks


def pairs_of(split):
    """For each block, the examples that its shadow trains on and those that it is scored on."""
    return [
        (sorted(set(split.keys) - set(block.swap.indices)), block.scored) for block in split.blocks
    ]


def leaks(split, sources):
    """How many scored examples have a source that their shadow trains on."""
    sources = torch.as_tensor(sources).reshape(len(sources), -1)
    shared = (torch.isin(sources[test], sources[train]) for train, test in pairs_of(split))
    return sum(int(each.any(1).sum()) for each in shared)
