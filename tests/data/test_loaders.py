"""Loaders with an iterator of their own, in whole runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.data_setups import SlowlyAugmented, prepared, stateful
from tests.callbacks.projects import (
    SIZE,
    Linear,
    Points,
    Project,
    assert_same_weights,
    seed_all,
    shuffled,
    swapped_rows,
)
from torchstab import Monitor, StabilityLoop, Swap
from torchstab.callbacks import StabilityMonitor

SWAP = Swap([2, 9, 17, 20], [11, 4, 5, 6])


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
def test_a_stateful_loader_resumes_a_fit_inside_an_epoch(tmp_path):
    project = Project(Linear, loaders=stateful, trainer={"max_epochs": 1})
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    project.fit(StabilityMonitor(SWAP), saver, enable_checkpointing=True)
    monitor = StabilityMonitor(SWAP)
    resumed = project.fit(monitor, ckpt_path=tmp_path / "step=2.ckpt")
    assert_same_weights(resumed.lightning_module, project.fit().lightning_module)
    assert_same_weights(monitor.shadows[0], project.fit(rows=swapped_rows(SWAP)).lightning_module)


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss(model, batch).backward()
    optimizer.step()


def in_a_thread(loader):
    batches = iter(loader)
    with ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(next, batches, None)
        while (batch := ahead.result()) is not None:
            ahead = thread.submit(next, batches, None)
            yield batch


@pytest.mark.parametrize(
    ("dataset", "make_loader", "consume"),
    [
        (Points, lambda data: prepared(shuffled(data)), iter),
        (Points, stateful, iter),
        (SlowlyAugmented, shuffled, in_a_thread),
    ],
    ids=["accelerate", "stateful", "own_thread"],
)
def test_a_loop_of_ones_own_equals_separate_runs(dataset, make_loader, consume):
    def train(rows, monitor=None):
        seed_all()
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(6, 3))
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), make_loader(dataset(rows))
        if monitor is None:
            for batch in consume(loader):
                step(model, optimizer, batch)
            return model
        with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=monitor) as run:
            for x, y in consume(loader):
                run.step(step, (x.to("cpu", copy=True), y))
            run.end_epoch()
        return model

    monitor = Monitor(SWAP)
    assert_same_weights(train(range(SIZE), monitor), train(range(SIZE)))
    assert_same_weights(monitor.shadows[0], train(swapped_rows(SWAP)))
