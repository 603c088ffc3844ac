"""Guarantees A to C with other libraries' loaders, under Lightning and in a loop of one's own."""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.projects import (
    SIZE,
    SPARE,
    Linear,
    Net,
    Project,
    X,
    Y,
    assert_same_weights,
    next_draws,
    seed_all,
    swapped_rows,
)
from torchstab import Audit, Monitor, StabilityLoop, Stopping, Swap, compare
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

pytestmark = [pytest.mark.libraries, pytest.mark.slow]
BY_POSITION = {"example_key": lambda example: int(example[2])}


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def slowly(example):
    time.sleep(0.001)
    return example


def monai_dataset(rows):
    from monai import data, transforms

    noise = transforms.RandGaussianNoised("x", prob=1.0)
    steps = [slowly, noise, lambda example: (example["x"].as_tensor(), example["y"])]
    examples = [{"x": X[row], "y": Y[row]} for row in rows]
    return data.Dataset(examples, transforms.Compose(steps).set_random_state(0))


def monai_loader(dataset, **options):
    from monai.data import ThreadDataLoader

    return ThreadDataLoader(dataset, batch_size=4, shuffle=True, **options)


def litdata_dataset(rows, start=0):
    from litdata import StreamingDataset
    from litdata.streaming import Cache

    folder = tempfile.mkdtemp(dir=scratch().name)
    cache = Cache(folder, chunk_size=4)
    for index, row in enumerate(rows):
        cache[index] = (X[row], int(Y[row]), start + index)
    cache.done()
    cache.merge()
    return StreamingDataset(folder, shuffle=True)


def litdata_joined(rows):
    from litdata import CombinedStreamingDataset

    return CombinedStreamingDataset([litdata_dataset(rows[:12]), litdata_dataset(rows[12:], 12)])


def litdata_loader(dataset, **options):
    from litdata import StreamingDataLoader

    return StreamingDataLoader(dataset, batch_size=4, **options)


def shards(rows):
    import webdataset as wds

    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    with wds.ShardWriter(str(folder / "%d.tar"), maxcount=SIZE // 2, verbose=0) as writer:
        for index, row in enumerate(rows):
            writer.write({"__key__": str(index), "npy": X[row].numpy(), "cls": int(Y[row])})
    dataset = wds.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=False)
    return dataset.shuffle(8, seed=0).decode().to_tuple("npy", "cls", "__key__")


def web_loader(dataset, **options):
    import webdataset as wds

    return wds.WebLoader(dataset, **options)


def rebatched(dataset):
    """webdataset's recommended way: batch in the workers, and mix their batches afterwards."""
    loader = web_loader(dataset.batched(4), batch_size=None, num_workers=2)
    loader = loader.unbatched().shuffle(8, seed=0).batched(6)
    return loader.map_tuple(torch.as_tensor, torch.as_tensor, np.array).with_epoch(4)


def project(dataset, loaders, options=BY_POSITION, trainer=(), **arguments):
    loaders = functools.partial(loaders, **arguments)
    return Project(dataset=dataset, loaders=loaders, options=options, trainer=dict(trainer))


LOADERS = {
    "monai": project(monai_dataset, monai_loader, {}),
    "monai_deep_buffer": project(monai_dataset, monai_loader, {}, buffer_size=12),
    "monai_repeats": project(monai_dataset, monai_loader, {}, repeats=2),
    "litdata": project(litdata_dataset, litdata_loader),
    "litdata_joined": project(litdata_joined, litdata_loader),
    "litdata_workers": project(litdata_dataset, litdata_loader, num_workers=2),
    "webdataset": project(shards, web_loader, batch_size=4),
    "webdataset_batched": project(
        shards, lambda data: web_loader(data.batched(4), batch_size=None)
    ),
    "webdataset_rebatched": project(shards, rebatched),
}


def studies(kinds, options):
    monitor, stopping, audit = kinds
    return [
        monitor([Swap(3, 3), Swap(17, 5)], **options),
        stopping(restore_best=False, train_to_end=True, **options),
        audit(folds=2, stack=False, **options),
    ]


def under_lightning(project, *callbacks, rows=range(SIZE)):
    return project.fit(*callbacks, rows=rows).lightning_module


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net().net


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model.net(batch[0]), batch[1])


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss(model, batch).backward()
    optimizer.step()


def in_own_loop(project, *added, rows=range(SIZE)):
    seed_all()
    model, loader = Plain(), project.loaders(project.dataset(rows))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if not added:
        for _ in range(3):
            for batch in loader:
                step(model, optimizer, batch)
        return model
    with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=added) as run:
        for _ in range(3):
            for batch in loader:
                run.step(step, batch)
            run.end_epoch()
    return model


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(
    ("fit", "kinds"),
    [
        (under_lightning, (StabilityMonitor, StabilityEarlyStopping, StabilityAudit)),
        (in_own_loop, (Monitor, Stopping, Audit)),
    ],
    ids=["lightning", "own_loop"],
)
def test_guarantees_hold(name, fit, kinds):
    project = LOADERS[name]
    if (name, fit) == ("monai_repeats", under_lightning):
        pytest.skip("Lightning ends the epoch halfway, so plain runs race with the thread too")
    plain, draws = fit(project), next_draws()
    added = studies(kinds, project.options)
    assert_same_weights(fit(project, *added), plain)
    assert next_draws() == draws
    assert len(added[2].examples()) == SIZE
    monitor, _, audit = added
    for swap, shadow in zip(monitor.swaps, monitor.shadows, strict=True):
        assert_same_weights(shadow, fit(project, rows=swapped_rows(swap)))
    changed = kinds[2](audit.splits(), stack=False, stratify=False, **project.options)
    fold = audit.swaps[0].indices
    fit(project, changed, rows=[SPARE[row] if row in fold else row for row in range(SIZE)])
    assert_same_weights(changed.shadows[0], audit.shadows[0])


def test_litdata_resumes_a_fit_inside_an_epoch(tmp_path):
    from litdata import StreamingDataset

    written = functools.cache(lambda rows: litdata_dataset(rows).input_dir.path)
    project = Project(
        Linear,
        lambda rows: StreamingDataset(written(tuple(rows)), shuffle=True),
        litdata_loader,
        options=BY_POSITION,
    )

    def resumed(without=None, callbacks=list):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=8, save_top_k=-1)
        project.fit(*callbacks(), saver, without=without, enable_checkpointing=True)
        return project.fit(*callbacks(), without=without, ckpt_path=folder / "step=8.ckpt")

    trainer = resumed(callbacks=lambda: [StabilityAudit(2, stack=False, **BY_POSITION)])
    audit = trainer.callbacks[0]
    assert_same_weights(trainer.lightning_module, resumed().lightning_module)
    assert_same_weights(audit.shadows[0], resumed(audit.swaps[0]).lightning_module)


def test_audits_of_a_stream_that_shuffles_by_the_clock_can_be_compared():
    def audited():
        audit = StabilityAudit(2, **BY_POSITION)
        project(lambda rows: shards(rows).shuffle(SIZE), web_loader, batch_size=4).fit(audit)
        return audit

    assert len(compare({"one": audited(), "other": audited()})) == 2
