import random

import lightning as L
import torch
from torch.utils.data import ConcatDataset, DataLoader, Sampler, Subset, default_collate

from tests.callbacks.data_setups import Stream, prepared
from tests.callbacks.projects import SIZE, Net, Points, Project, assert_same_weights, shuffled
from torchstab import Swap
from torchstab.callbacks import StabilityMonitor
from torchstab.data.samples import Sample
from torchstab.data.training import TrainingData


class Folder(Points):
    def __init__(self, name):
        super().__init__()
        self.samples = [(f"{name}/{index}.png", 0) for index in range(SIZE)]


def test_file_names_are_found_through_subsets_and_joined_sets():
    joined = ConcatDataset([Folder("a"), Points(), Folder("b")])
    data = TrainingData(shuffled(Subset(joined, torch.tensor([3, 30, 48]))))
    assert list(map(data.name_of, range(3))) == ["a/3.png", None, "b/0.png"]


class WithReplacement(Sampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.choices(range(200), k=200))


class Around(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def test_all_that_a_sampler_can_draw_is_found_without_advancing_it():
    sampler = Around(WithReplacement())
    data = TrainingData(DataLoader(Points(range(210)), 4, sampler=sampler))
    assert (list(data.candidates), sampler.inner.passes) == (list(range(200)), 0)


def test_the_batch_size_is_one_that_training_uses():
    batches = [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9, 10]]
    assert TrainingData(DataLoader(Points(), batch_sampler=batches)).batch_size == 3
    halves = prepared(shuffled(Points()), num_processes=2, process_index=0, split_batches=True)
    assert TrainingData(halves).batch_size == 2


class DrawsForOne(Points):
    def example(self, row):
        return torch.rand(()) if row == 5 else torch.tensor(float(row))


def test_an_example_has_the_same_draws_in_any_batch():
    data = TrainingData(shuffled(DrawsForOne()))
    sample = Sample(data, data.examples, range(SIZE))
    assert sample.batch([0, 1]).tolist() == [0, 1]
    assert sample.batch([4, 5])[1] == sample.batch([5, 6])[0]


class CollatesItself(L.LightningDataModule):
    def __init__(self, data, context):
        super().__init__()
        self.data, self.context = data, context

    def collate(self, examples):
        return default_collate(examples)

    def train_dataloader(self):
        workers = {"num_workers": 1, "multiprocessing_context": self.context}
        return DataLoader(self.data, 4, collate_fn=self.collate, **workers)


def test_spawned_workers_take_a_lambda_key_and_a_method_of_the_datamodule():
    def fit(context, *callbacks, **options):
        project = Project(Net, Stream, lambda data: CollatesItself(data, context))
        return project.fit(*callbacks, max_epochs=1, **options).lightning_module

    monitor = StabilityMonitor(Swap(0, 5), example_key=lambda example: example[2])
    assert_same_weights(fit("spawn", monitor), fit("fork"))
    assert_same_weights(monitor.shadows[0], fit("fork", rows=[5, *range(1, SIZE)]))
