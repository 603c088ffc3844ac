"""What cannot be measured is refused before the first step, with the cause and the remedy."""

import itertools
import time
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.data_setups import Stream, position
from tests.callbacks.projects import SIZE, Net, Points, Project, X, shuffled
from tests.callbacks.training_setups import Shrinks
from torchstab import StabilityWarning, Swap, UnsupportedSetupError
from torchstab.callbacks import StabilityEarlyStopping as Stopping
from torchstab.callbacks import StabilityMonitor as Monitor
from torchstab.callbacks.lightning.refusals import check_trainer
from torchstab.errors import Problems


class NeverSteps(Net):
    def optimizer_step(self, *args, **kwargs):
        pytest.fail("A step was taken.")


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: Monitor(Swap(SIZE, 0)), "out of range.*0 to 23"),
        (lambda: Monitor(Swap(-1, 0)), "out of range"),
        (lambda: Monitor(Swap(0, SIZE)), "out of range"),
        (lambda: Monitor(Swap(0, 3, source=Points(range(3)))), "its source has 3"),
        (lambda: Monitor(0), "at least 1"),
        (lambda: Monitor([]), "a count, a Swap or a list"),
        (lambda: Monitor(SIZE + 1), "fewer swaps"),
        (lambda: Monitor(SIZE), "probe empty.*probe="),
        (lambda: Monitor(3, replacements=Points(range(2))), "need 3 replacements"),
        (lambda: Monitor(probe=Points([])), "probe= is empty"),
        (lambda: Monitor(probe=shuffled(Points())), r"\.dataset"),
        (lambda: Monitor(probe=TensorDataset(X)), "probe=.*form of the training examples"),
        (lambda: Monitor(replacements=TensorDataset(X)), "form of the training examples"),
        (lambda: Monitor(every_n_steps=0), "every_n_steps"),
        (lambda: Monitor(loader=1), "1 loader"),
        (lambda: Monitor(mirror=[Shrinks]), "not among"),
        (lambda: Stopping("maximum"), 'Unknown rule.*"minimum"'),
        (lambda: Stopping("crossing"), "needs loss_floor"),
        (lambda: Stopping("crossing", loss_floor=0, block=3), "would ignore block="),
        (lambda: Stopping(probe=Points()), "would ignore probe="),
        (lambda: Stopping(block=1.0), "between 0 and 1"),
        (lambda: Stopping(block=100), "too little data"),
        (lambda: Stopping(block=[]), "empty"),
        (lambda: Stopping(block=[0, 99]), "out of range"),
        (lambda: Stopping(block=Swap([0, 1], [1, 5])), "inside the block"),
        (lambda: Stopping(block=10, blocks=3), "fewer blocks"),
        (lambda: Stopping(groups=[0, 1]), "2 entries.*24"),
        (lambda: Stopping(groups=[0] * SIZE), "finer groups"),
        (lambda: Stopping(patience=0), "patience"),
        (lambda: Stopping(metric=lambda p, t: 0), "mode="),
        (lambda: Stopping(metric=lambda p, t: p, mode="min"), "one number"),
        (lambda: Stopping(eval_dataset=Points(range(5))), "same examples"),
    ],
)
def test_bad_arguments(callback, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Project(NeverSteps).fit(callback())


class TakesIterator(NeverSteps):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class HoldsIterator(NeverSteps):
    def __init__(self):
        super().__init__()
        self.extra = itertools.cycle(row for row in X)


class LoadsEarly(L.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def setup(self, stage):
        self.steps = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return shuffled(self.data)


class Rewraps(DataLoader):
    def __iter__(self):
        return ((x * 2, y) for x, y in super().__iter__())


def already_started(data):
    loader = shuffled(data, num_workers=1, persistent_workers=True)
    next(iter(loader))
    return loader


class RandomPatches(Points):
    def __getitem__(self, index):
        return self.example(int(torch.randint(100, ())))


class OneShot(Stream):
    def __init__(self, rows):
        super().__init__(rows)
        self.examples = super().__iter__()


@pytest.mark.parametrize(
    ("project", "message"),
    [
        (Project(NeverSteps, Stream, DataLoader), "IterableDataset.*example_key="),
        (Project(NeverSteps, OneShot, DataLoader, options={"example_key": position}), "__iter__"),
        (Project(NeverSteps, loaders=lambda d: iter(shuffled(d))), "Train from a torch"),
        (Project(NeverSteps, loaders=lambda d: Rewraps(d, 4)), "Rewraps.*collate_fn"),
        (Project(NeverSteps, loaders=already_started), "persistent workers"),
        (Project(NeverSteps, loaders=LoadsEarly), "estimated_stepping_batches"),
        (Project(NeverSteps, RandomPatches), "same example for every index"),
        (Project(TakesIterator), "dataloader_iter"),
        (Project(HoldsIterator), "running iterator.*on_train_start"),
    ],
)
def test_unsupported_setups(project, message):
    with pytest.raises(UnsupportedSetupError, match=message):
        project.fit(Monitor(**project.options))


def test_sharded_strategies_are_refused():
    # Lightning builds them only on a GPU, so the check gets a stand-in for the trainer.
    trainer = SimpleNamespace(
        strategy=FSDPStrategy(), lightning_module=Net(), train_dataloader=None
    )
    with pytest.raises(UnsupportedSetupError, match=r"FSDPStrategy.*ddp"), Problems() as problems:
        check_trainer(trainer, "StabilityMonitor", problems)


class ReadsTheClock(Net):
    def on_before_optimizer_step(self, optimizer):
        self.net[4].bias.grad *= 1 + time.perf_counter_ns() % 10**6 / 10**5


def test_data_that_only_workers_can_read_is_refused_by_early_stopping():
    class OpenedInWorker(Points):
        def example(self, row):
            return self.file[row]

    with pytest.raises(UnsupportedSetupError, match="outside the loader's workers"):
        Project(dataset=OpenedInWorker).fit(Stopping())


def test_what_a_copy_cannot_repeat_is_caught_by_the_control():
    project = Project(ReadsTheClock, loaders=lambda data: shuffled(data, shuffle=False))
    with pytest.raises(UnsupportedSetupError, match=r"differs from the model in 'net\.4\.bias'"):
        project.fit(Monitor(Swap(20, 0)))


def test_a_step_that_draws_only_on_rank_zero_is_reported():
    class Samples(Net):
        def loss(self, batch):
            if self.global_step == 8 and self.trainer.is_global_zero:
                torch.randn(3)
            return super().loss(batch)

    with pytest.warns(StabilityWarning, match="only on the first process"):
        Project(Samples).fit(Monitor())


@pytest.mark.parametrize("callback", [Stopping, lambda: Monitor(Swap(range(8), range(8, 16)))])
def test_the_control_runs_even_if_the_first_batch_meets_the_swap(callback):
    with pytest.raises(UnsupportedSetupError, match="differs from the model"):
        Project(ReadsTheClock, loaders=lambda d: shuffled(d, batch_size=SIZE)).fit(callback())
