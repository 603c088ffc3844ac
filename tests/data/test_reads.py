"""An audit reads each example once an epoch, and holds only the batches that are in use."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.callbacks.projects import Linear, Points, Project, X, Y, shared_by_all, shuffled
from torchstab.callbacks import StabilityAudit
from torchstab.data.samples import Sample
from torchstab.data.training import TrainingData

SIZE = 400


class Counted(Points):
    def example(self, row):
        torch.shared_by_all.append(row)
        return super().example(row)


@pytest.mark.parametrize("epochs", [1, 3])
def test_the_search_for_copies_and_all_the_scoring_share_one_read(epochs):
    project = Project(Linear, Counted, lambda data: shuffled(data, batch_size=40))
    with shared_by_all([]) as reads:
        project.fit(StabilityAudit(), rows=range(SIZE), max_epochs=epochs)
    assert epochs + 1 <= len(reads) / SIZE < epochs + 1.2


def test_an_example_that_a_scored_batch_repeats_is_read_once_and_collated_as_copies():
    def doubles_in_place(examples):
        return torch.stack([x.mul_(2) for x, _ in examples])

    data = TrainingData(shuffled(Counted(), collate_fn=doubles_in_place))
    with shared_by_all([]) as reads:
        batch = Sample(data, data.dataset, [5, 7]).batch([0, 1, 0, 0])
    assert reads == [5, 7]
    assert torch.equal(batch, 2 * X[[5, 7, 5, 5]])


def test_examples_are_scored_as_a_hook_left_them_and_not_as_they_were_first_read():
    class Scaled(Points):
        scale = 1

        def example(self, row):
            return X[row] * self.scale, Y[row]

    class Rescales(Linear):
        def on_train_start(self):
            self.trainer.train_dataloader.dataset.scale = 3

    audit = StabilityAudit(2)
    model = Project(Rescales, Scaled).fit(audit, max_epochs=1).lightning_module
    expected = F.cross_entropy(model(3 * X[:24]), Y[:24], reduction="none")
    assert audit.examples()["train_loss"].tolist() == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.mark.parametrize("collate", [default_collate, lambda rows: default_collate(rows)])
def test_a_batch_is_freed_after_its_step_without_the_garbage_collector(collate):
    class Watched(Linear):
        def training_step(self, batch, batch_idx):
            if self.training:
                alive, most = torch.shared_by_all
                alive.append(weakref.ref(batch[0]))
                most.append(sum(one() is not None for one in alive))
            return self.loss(batch)

    project = Project(
        Watched, loaders=lambda data: shuffled(data, batch_size=16, collate_fn=collate)
    )
    gc.disable()
    try:
        with shared_by_all(([], [])) as (_, most):
            project.fit(StabilityAudit(), rows=range(SIZE), max_epochs=1)
    finally:
        gc.enable()
    assert len(most) > 6 * 25
    assert max(most[60:]) <= max(most[:60]) <= 24
