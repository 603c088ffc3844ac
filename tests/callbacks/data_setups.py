"""Ways of loading data, for the guarantee matrix."""

import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as tud

from tests.callbacks.projects import SIZE, Augmented, Linear, Net, Points, Project, X, Y, shuffled


class OwnGenerators(Points):
    def __init__(self, rows):
        super().__init__(rows)
        self.torch_rng = torch.Generator().manual_seed(1)
        self.numpy_rng = np.random.default_rng(1)
        self.python_rng = random.Random(1)
        self.reads = 0

    def example(self, row):
        self.reads += 1
        noise = torch.randn(6, generator=self.torch_rng) + float(self.numpy_rng.normal())
        return X[row] + 0.1 * (noise + self.python_rng.random() + self.reads % 3), Y[row]


MODULE_LEVEL_RNG = np.random.RandomState()


class GlobalGenerator(Points):
    def __init__(self, rows):
        super().__init__(rows)
        MODULE_LEVEL_RNG.seed(0)

    def example(self, row):
        return X[row] + 0.1 * float(MODULE_LEVEL_RNG.normal()), Y[row]


class SeededInWorker(Points):
    rng = None

    def example(self, row):
        return X[row] + (0.1 * float(self.rng.normal()) if self.rng else 0), Y[row]


def seed_workers_dataset(worker_id):
    dataset = tud.get_worker_info().dataset
    if isinstance(dataset, SeededInWorker):
        dataset.rng = np.random.default_rng(worker_id)


class Sequences(Points):
    def example(self, row):
        return [X[row + offset] for offset in range(1 + row % 3)], Y[row]


def pad_in_place(examples):
    longest = max(len(tokens) for tokens, _ in examples)
    for tokens, _ in examples:
        tokens += [torch.zeros(6)] * (longest - len(tokens))
    padded = pad_sequence([torch.stack(tokens) for tokens, _ in examples], batch_first=True)
    return padded.mean(1), torch.stack([label for _, label in examples])


def mixup(examples):
    x, y = tud.default_collate(examples)
    share, order = float(np.random.beta(2, 2)), torch.randperm(len(y))
    targets = F.one_hot(y, 3).float()
    return share * x + (1 - share) * x[order], share * targets + (1 - share) * targets[order]


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


class ScalesItsBatch(Net):
    def loss(self, batch):
        batch.x = batch.x.mul_(2)
        return super().loss((batch.x, batch.y))


class TakesDicts(Net):
    def loss(self, batch):
        return super().loss((batch["x"], batch["label"]))


class Dicts(Points):
    def example(self, row):
        return {"x": X[row], "label": Y[row], "name": f"row {row}"}


def hugging_face(rows):
    import datasets

    columns = {"x": X[list(rows)].tolist(), "label": Y[list(rows)].tolist()}
    return datasets.Dataset.from_dict(columns).with_format("torch")


class ReadsWholeBatches(Points):
    def __getitems__(self, indices):
        rows = [self.rows[index] for index in indices]
        return X[rows] + 0.1 * torch.randn(len(rows), 6), Y[rows]


class ReadyBatches(Points):
    def example(self, row):
        return X[row : row + 4] + 0.1 * torch.randn(4, 6), Y[row : row + 4]


def tensors(rows):
    return tud.TensorDataset(X[list(rows)], Y[list(rows)])


class EvenBatches(tud.Sampler):
    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return 5

    def __iter__(self):
        order = self.rng.sample(range(20), 20)
        return (order[start : start + 4] for start in range(0, 20, 4))


class TwoLoaders(Net):
    def loss(self, batch):
        return sum(Net.loss(self, part) for part in batch.values() if part is not None)

    def per_example_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="none")


def other_loader():
    return shuffled(Augmented(range(200, 208)))


class Reloading(L.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        return shuffled(self.data, batch_size=random.choice([3, 4, 6]))


class AugmentsOnTransfer(Reloading):
    def __init__(self, data):
        super().__init__(data)
        self.transfers = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        batch[0].add_(torch.randn(6), alpha=0.01 * self.transfers)
        return batch


class AugmentsBeforeTransfer(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        batch[0].mul_(1 + random.random())
        return batch


class Stream(tud.IterableDataset):
    """Each example carries its position, by which `position` recognises it."""

    def __init__(self, rows):
        self.rows = list(rows)

    def __getitem__(self, index):
        return X[self.rows[index]], Y[self.rows[index]], index

    def __iter__(self):
        worker = tud.get_worker_info()
        own = list(range(len(self.rows)))[slice(worker.id, None, 2) if worker else slice(None)]
        return (self[index] for index in random.sample(own, len(own)))


def position(example):
    return example[2]


class BatchesItself(Stream):
    def __iter__(self):
        examples = list(super().__iter__())
        return (tud.default_collate(examples[at : at + 4]) for at in range(0, len(examples), 4))


def centred(batch):
    return [batch[0] - batch[0].mean(0), *batch[1:]]


class Pipeline(tud.IterableDataset):
    """Has stages after its DataLoader, as webdataset's WebLoader has."""

    def __init__(self, data):
        self.stages = [tud.DataLoader(data, batch_size=None), in_batches_of_six]

    def __iter__(self):
        return self.stages[1](self.stages[0])


def in_batches_of_six(examples):
    examples = list(examples)
    return (tud.default_collate(examples[at : at + 6]) for at in range(0, len(examples), 6))


class SlowlyAugmented(Points):
    """Reading outlasts a step, so that a prefetching thread is always in the middle of it."""

    def __init__(self, rows):
        super().__init__(rows)
        self.rng = np.random.RandomState(0)

    def example(self, row):
        time.sleep(0.001)
        return X[row] + 0.1 * float(self.rng.normal()), Y[row]


class ThreadLoader(tud.DataLoader):
    """Reads ahead in a thread, as MONAI's ThreadDataLoader does."""

    def __iter__(self):
        batches = super().__iter__()
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(next, batches, None)
            while (batch := ahead.result()) is not None:
                ahead = thread.submit(next, batches, None)
                yield batch


def stateful(data, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(data, **{"batch_size": 4, "shuffle": True} | options)


def prepared(loader, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, **options)


def loader_with(**options):
    return functools.partial(shuffled, **options)


def sampled_by(sampler):
    return lambda data: tud.DataLoader(data, batch_size=4, sampler=sampler())


TWO_EPOCHS = {"max_epochs": 2}
DATA = {
    "in_order": Project(loaders=loader_with(shuffle=False)),
    "batch_size_one": Project(Linear, Augmented, loader_with(batch_size=1), trainer=TWO_EPOCHS),
    "augmentation": Project(dataset=Augmented),
    "workers": Project(dataset=Augmented, loaders=loader_with(num_workers=2)),
    "persistent_workers": Project(
        dataset=Augmented, loaders=loader_with(num_workers=2, persistent_workers=True)
    ),
    "worker_init_fn": Project(
        dataset=SeededInWorker,
        loaders=loader_with(num_workers=1, worker_init_fn=seed_workers_dataset),
        has_source=False,
    ),
    "loader_generator": Project(
        loaders=lambda data: shuffled(data, generator=torch.Generator().manual_seed(3))
    ),
    "datasets_own_generators": Project(dataset=OwnGenerators, has_source=False),
    "module_level_generator": Project(dataset=GlobalGenerator, has_source=False),
    "padding_collate": Project(dataset=Sequences, loaders=loader_with(collate_fn=pad_in_place)),
    "mixing_collate": Project(loaders=loader_with(collate_fn=mixup)),
    "dict_batches": Project(TakesDicts, Dicts),
    "custom_batches": Project(
        ScalesItsBatch, loaders=loader_with(collate_fn=lambda b: Batch(*tud.default_collate(b)))
    ),
    "getitems": Project(
        dataset=ReadsWholeBatches, loaders=loader_with(collate_fn=lambda b: b), has_source=False
    ),
    "hugging_face": Project(TakesDicts, hugging_face),
    "subset": Project(dataset=lambda rows: tud.Subset(Augmented(range(400)), list(rows))),
    "batch_size_none": Project(dataset=ReadyBatches, loaders=loader_with(batch_size=None)),
    "sampler_of_batches": Project(
        dataset=tensors,
        loaders=lambda data: tud.DataLoader(
            data, batch_size=None, sampler=tud.BatchSampler(tud.RandomSampler(data), 4, False)
        ),
        has_source=False,
    ),
    "weighted_sampler": Project(
        loaders=sampled_by(lambda: tud.WeightedRandomSampler([1.0] * 20 + [0.0] * 4, 2 * SIZE))
    ),
    "subset_sampler": Project(loaders=sampled_by(lambda: tud.SubsetRandomSampler(range(20)))),
    "custom_batch_sampler": Project(
        loaders=lambda data: tud.DataLoader(data, batch_sampler=EvenBatches())
    ),
    "several_loaders": Project(
        TwoLoaders,
        loaders=lambda data: {"a": other_loader(), "b": shuffled(data)},
        options={"loader": 1},
    ),
    "one_dataset_in_two_loaders": Project(
        TwoLoaders, loaders=lambda data: {"a": shuffled(data), "b": shuffled(data, batch_size=8)}
    ),
    "combined_loader": Project(
        TwoLoaders,
        loaders=lambda data: CombinedLoader({"a": shuffled(data), "b": other_loader()}, "max_size"),
    ),
    "reloaded_loaders": Project(
        loaders=Reloading, trainer={"reload_dataloaders_every_n_epochs": 1}
    ),
    "datamodule_transfer_hook": Project(loaders=AugmentsOnTransfer),
    "module_transfer_hook": Project(AugmentsBeforeTransfer),
    "limit_train_batches": Project(trainer={"limit_train_batches": 4, "max_epochs": 6}),
    "overfit_batches": Project(trainer={"overfit_batches": 5}),
    "stream": Project(
        dataset=Stream,
        loaders=loader_with(shuffle=False),
        options={"example_key": position},
        has_source=False,
    ),
    "stream_with_workers": Project(
        dataset=Stream,
        loaders=loader_with(shuffle=False, num_workers=2),
        options={"example_key": position},
        has_source=False,
    ),
    "stream_of_batches": Project(
        dataset=BatchesItself,
        loaders=loader_with(shuffle=False, batch_size=None, collate_fn=centred),
        options={"example_key": position},
        has_source=False,
    ),
    "pipeline": Project(
        dataset=Stream, loaders=Pipeline, options={"example_key": position}, has_source=False
    ),
    "prefetching_thread": Project(
        dataset=SlowlyAugmented,
        loaders=lambda data: ThreadLoader(data, batch_size=4, shuffle=True),
        has_source=False,
    ),
    "stateful_loader": Project(dataset=Augmented, loaders=stateful),
    "accelerate": Project(
        dataset=Augmented,
        loaders=lambda data: prepared(shuffled(data), use_seedable_sampler=True),
    ),
}
