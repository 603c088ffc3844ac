"""A tapped loader yields what it always did, and its variants are a separate loader's batches."""

import contextlib
import copy
import functools
import inspect
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from tests.callbacks.data_setups import (
    Batch,
    Dicts,
    Stream,
    position,
    prepared,
    stateful,
    tensors,
)
from tests.callbacks.projects import (
    SIZE,
    Augmented,
    Points,
    X,
    Y,
    next_draws,
    seed_all,
    shuffled,
    swapped_rows,
)
from torchstab import Swap, UnsupportedSetupError
from torchstab.data.loaders import require_tappable
from torchstab.data.tap import Tap
from torchstab.data.training import TrainingData

SWAP = Swap([2, 9, 17, 20], [11, 4, 5, 6])
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def tapped(loader, example_key=None, swap=SWAP, data=None):
    require_tappable(loader, "Monitor", example_key is not None)
    tap = Tap(loader, [swap], data or TrainingData(loader, example_key))
    stack = contextlib.ExitStack()
    stack.callback(tap.remove)
    return tap, stack


def shadows_batch(tap, batch):
    variant = tap.variants(batch).get(0)
    assert variant is None or variant.fault is None
    return batch if variant is None else variant.batch


def assert_follows(make_loader, consume=iter, dataset=Augmented, example_key=None):
    """`consume` yields the batches that training takes from a loader."""
    expected = []
    for rows in (swapped_rows(SWAP), range(SIZE)):
        seed_all()
        expected.append(list(consume(make_loader(dataset(rows)))))
    draws = next_draws()
    seed_all()
    loader = make_loader(dataset(range(SIZE)))
    tap, removal = tapped(loader, example_key)
    with removal:
        pairs = [(shadows_batch(tap, batch), batch) for batch in consume(loader)]
    assert next_draws() == draws
    for actual, batches in zip(zip(*pairs, strict=True), expected, strict=True):
        assert [type(batch) for batch in actual] == [type(batch) for batch in batches]
        assert_equal(list(map(parts, actual)), list(map(parts, batches)))


def parts(batch):
    return vars(batch) if isinstance(batch, Batch) else batch


def two_epochs(loader):
    return itertools.chain(loader, loader)


def evaluating(loader):
    for batch in two_epochs(loader):
        list(loader)
        yield batch


CONSUMERS = {
    "prefetched": lambda loader: iter(list(loader)),
    "skipped": lambda loader: itertools.islice(loader, 2, None, 2),
    "left_early": lambda loader: (next(iter(loader)) for _ in range(9)),
    "evaluated_between_steps": evaluating,
    "copied": lambda loader: map(copy.deepcopy, evaluating(loader)),
    "cast": lambda loader: ((x.double(), y.float()) for x, y in loader),
    "repacked": lambda loader: ({"label": y, "x": x.clone()} for x, y in loader),
    "in_an_object": lambda loader: (Batch(*batch) for batch in loader),
    "a_part": lambda loader: (x for x, _ in loader),
    "repeated": lambda loader: (batch for batch in loader for _ in range(2)),
}


@pytest.mark.parametrize("name", CONSUMERS)
@pytest.mark.parametrize("dataset", [Augmented, tensors])
def test_variants_follow_a_batch_on_its_way_to_the_step(name, dataset):
    assert_follows(shuffled, CONSUMERS[name], dataset)


def scale_in_place(batch):
    batch["x"].mul_(2)
    return batch


def scale_one_value(batch):
    batch["x"] = batch["x"].clone()
    batch["x"][3, 5] += 1e-3
    return batch


def rename_in_place(batch):
    batch["name"][0] = "another"
    return batch


@pytest.mark.parametrize(
    "change",
    [
        scale_in_place,
        scale_one_value,
        rename_in_place,
        lambda batch: batch | {"weight": torch.rand(4)},
        lambda batch: batch | {"x": batch["x"].flip(0)},
    ],
)
def test_a_batch_that_was_changed_is_refused(change):
    loader = shuffled(Dicts())
    tap, removal = tapped(loader)
    with removal, pytest.raises(UnsupportedSetupError, match="not between the loader and the step"):
        tap.variants(change(next(iter(loader))))


def test_equal_batches_are_told_apart_by_their_position():
    loader = DataLoader(Points([0] * 12 + [1] * 12), batch_size=2)
    tap, removal = tapped(loader, swap=Swap(5, 20))
    with removal:
        hits = [
            bool(tap.variants(copy.deepcopy(batch))) for batch in list(itertools.islice(loader, 6))
        ]
    assert hits == [False, False, True, False, False, False]


def test_the_loader_and_its_class_are_left_as_they_were():
    loader = shuffled(Points())
    attributes, methods = dict(vars(loader)), inspect.getmembers(DataLoader, inspect.isfunction)
    with tapped(loader)[1]:
        list(loader)
        assert vars(loader) == attributes
        assert len(list(pickle.loads(pickle.dumps(loader)))) == 6
    assert inspect.getmembers(DataLoader, inspect.isfunction) == methods


class SometimesAugmented(Points):
    def example(self, row):
        return X[row] + (torch.randn(6) if row in (12, 13) else 0), Y[row]


def test_a_dataset_that_seldom_draws_gets_the_draws_of_a_separate_run():
    assert_follows(functools.partial(shuffled, shuffle=False), two_epochs, SometimesAugmented)


class Resumable(Points):
    reads = 0

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]

    def example(self, row):
        self.reads += 1
        return X[row] + self.reads, Y[row]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_resumes_inside_an_epoch(workers):
    def resumed(loader):
        yield from itertools.islice(loader, 2)
        state = copy.deepcopy(loader.state_dict())
        list(loader)
        loader.load_state_dict(state)
        yield from loader

    assert_follows(functools.partial(stateful, num_workers=workers), resumed, Resumable)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_seedable_sampler": True},
        {"num_processes": 2, "process_index": 1},
        {"num_processes": 2, "process_index": 0, "split_batches": True},
        {"use_stateful_dataloader": True},
        {"dispatch_batches": True},
    ],
    ids=str,
)
def test_a_loader_that_accelerate_prepared_can_skip_its_first_batches(options):
    from accelerate import skip_first_batches

    def resumed(loader):
        yield from loader
        yield from skip_first_batches(loader, 1)
        yield from loader

    assert_follows(lambda data: prepared(shuffled(data), **options), resumed)


def test_a_stream_that_accelerate_prepared_can_skip_its_first_batches():
    from accelerate import skip_first_batches

    def resumed(loader):
        return (batch[:2] for batch in skip_first_batches(loader, 2))

    assert_follows(lambda data: prepared(DataLoader(data, 4)), resumed, Stream, position)


@pytest.mark.parametrize("kept", [range(21), range(30), range(3, 24), range(23, -1, -1)], ids=str)
def test_a_swap_follows_its_examples_into_a_reloaded_dataset(kept):
    swap = Swap([2, 9, 17, 23], [11, 22, 1, 6])
    rows = TensorDataset(X[:30], torch.arange(30))
    data = TrainingData(DataLoader(Subset(rows, range(SIZE)), 4))
    loader = DataLoader(Subset(rows, kept), 4)
    tap, removal = tapped(loader, swap=swap, data=data)
    with removal:
        seen = torch.cat([shadows_batch(tap, batch)[1] for batch in loader]).tolist()
    for old, new in zip(kept, seen, strict=True):
        if old not in swap.pairs or swap.pairs[old] in kept:
            assert new == swap.pairs.get(old, old)
        else:
            assert new in set(swap.replacements) & set(kept)


def test_rows_of_tensors_are_what_collating_them_gives():
    images = torch.randn(SIZE, 3, 4, 4).to(memory_format=torch.channels_last)
    for dataset in (TensorDataset(images), Subset(TensorDataset(X, Y), torch.arange(5, 29))):
        loader = DataLoader(dataset, 4)
        with tapped(loader)[1]:
            batch = next(iter(loader))
        expected = default_collate([dataset[index] for index in range(4)])
        assert_equal(batch, expected, check_stride=True)


class Made(Points):
    def __init__(self, make):
        super().__init__()
        self.example = make


@pytest.mark.parametrize(
    "make",
    [
        lambda row: (X[row], int(Y[row]), row / 2),
        lambda row: {"x": X[row].numpy(), "y": Y[row].numpy()[()]},
        lambda row: [X[row], row / 2 if row % 4 else row],
        lambda row: (X[row], (Y[row], row)),
        lambda row: (X[row : row + 4].reshape(2, 3, 4).permute(2, 0, 1),),
    ],
)
def test_the_variants_of_several_swaps_are_what_collating_each_gives(make):
    loader, swaps = DataLoader(Made(make), 8), [SWAP, Swap([0, 8, 16], [1, 1, 3]), Swap(3, 3)]
    tap = Tap(loader, swaps, TrainingData(loader))
    try:
        found = [(batch, tap.variants(batch)) for batch in loader]
    finally:
        tap.remove()
    for at, swap in enumerate(swaps):
        expected = list(DataLoader(list(map(make, swapped_rows(swap))), 8))
        actual = [variants[at].batch if at in variants else batch for batch, variants in found]
        assert_equal(actual, expected, check_stride=True)


def test_a_pass_that_begins_in_a_pause_is_not_held_back():
    loader = shuffled(Points())
    tap, removal = tapped(loader)
    with ThreadPoolExecutor(2) as threads, removal:
        earlier = iter(loader)
        with tap.paused():
            held = threads.submit(next, earlier)
            assert len(threads.submit(list, loader).result(timeout=60)) == 6
            assert not held.done()
        assert len(held.result(timeout=60)) == 2


def test_every_problem_of_a_loader_is_reported():
    from multiprocessing.context import SpawnContext
    from threading import Thread

    context = type("Threads", (SpawnContext,), {"Process": Thread})()
    loader = DataLoader(Stream(range(4)), num_workers=1, multiprocessing_context=context)
    with pytest.raises(UnsupportedSetupError, match=r"(?s)example_key=.*workers that are threads"):
        require_tappable(loader, "Monitor", False)
    with pytest.raises(UnsupportedSetupError, match="in a list"):
        require_tappable([X], "Monitor", False)
