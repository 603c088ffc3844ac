"""What the tests of guarantee F share, under every trainer."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

FOLD = [0, 1, 2, 3, 9, 14, 16, 19]
"""It holds a whole batch of a loader that does not shuffle."""


def two_folds(size):
    """The arguments of an audit. Classes are ignored, as so few examples may lack one."""
    rest = [key for key in range(size) if key not in FOLD]
    return {"folds": [(rest, FOLD), (FOLD, rest)], "stratify": False}


def random_labels():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 100, generator=generator)
    return TensorDataset(x, torch.randperm(200, generator=generator) % 2)


def memorizer():
    return nn.Sequential(nn.Linear(100, 64), nn.ReLU(), nn.Linear(64, 2))


def assert_at_chance(audit, model):
    """`model` has learnt `random_labels` by heart, and the audit is not taken in."""
    x, y = random_labels().tensors
    assert (model(x).argmax(1) == y).float().mean() > 0.95
    assert abs(audit.estimates()["accuracy"].value - 0.5) < 0.11  # Three standard errors.
