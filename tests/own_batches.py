"""The means to repeat, in a run without shadows, what a shadow that leaves rows out has done."""

import torch

from torchstab.data.edits import Demand
from torchstab.data.swapped import swap_loader
from torchstab.data.training import TrainingData
from torchstab.isolation.patches import Patches


def own_batches(loader, change, model, example_key=None):
    """`loader`, which now yields the batches of `model`'s shadow for `change`.

    `tests/data/test_leaving_out.py` checks those against batches that are made by hand.
    """
    swap_loader(loader, change, TrainingData(loader, example_key), Patches(), Demand(False, model))
    return loader


def with_one_draw(function):
    """`function`, whose dropout takes one draw from torch's stream whatever the batch's size."""

    def call(*args, **kwargs):
        is_training = kwargs.get("training", len(args) > 2 and args[2] is True)
        if not (is_training or kwargs.get("dropout_p")):
            return function(*args, **kwargs)
        seed, state = int(torch.randint(2**31, ())), torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_rng_state(state)

    return call
