"""Guarantees A, C and F for an audit in a plain loop."""

import pytest
import torch

from tests.callbacks.data_setups import DATA
from tests.callbacks.projects import (
    SIZE,
    SPARE,
    assert_same_weights,
    next_draws,
    seed_all,
    shuffled,
)
from tests.data.test_loaders import loss, step
from tests.leaks import FOLD, assert_at_chance, memorizer, random_labels, two_folds
from tests.own_batches import own_batches
from torchstab import Audit, StabilityLoop

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")

LOADERS = ["batch_size_one", "padding_collate", "stream", "accelerate"]


def train(model, loader, audit=None, epochs=2):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    if audit is None:
        for _ in range(epochs):
            for batch in loader:
                step(model, optimizer, batch)
        return model
    with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=audit) as loop:
        for _ in range(epochs):
            for batch in loader:
                loop.step(step, batch)
            loop.end_epoch()
    return model


@pytest.mark.parametrize("name", LOADERS)
def test_guarantees_hold_for_folds(name, steady_dropout):
    project = DATA[name]

    def run(audit=None, rows=range(SIZE), without=None):
        seed_all()
        model, loader = project.module().net, project.loaders(project.dataset(rows))
        loader = own_batches(loader, without, model, **project.options) if without else loader
        return train(model, loader, audit)

    audit, changed = (Audit(**two_folds(SIZE), **project.options) for _ in range(2))
    plain, draws = run(), next_draws()
    assert_same_weights(run(audit), plain)
    assert next_draws() == draws
    assert_same_weights(audit.shadows[0], run(without=audit.swaps[0]))

    run(changed, [SPARE[row] if row in FOLD else row for row in range(SIZE)])
    assert_same_weights(changed.shadows[0], audit.shadows[0])
    with pytest.raises(AssertionError):
        assert_same_weights(changed.shadows[1], audit.shadows[1])


def test_random_labels_give_chance():
    seed_all()
    audit = Audit(2)
    assert_at_chance(audit, train(memorizer(), shuffled(random_labels(), batch_size=50), audit, 8))
