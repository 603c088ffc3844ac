"""What a shadow gets in the place of a batch that holds examples which it leaves out."""

import gc
import random
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as tud

from tests.callbacks.data_setups import BatchesItself, Dicts, Stream, position
from tests.callbacks.projects import SIZE, Augmented, Points, X, next_draws, seed_all
from tests.data.test_tap import Made, assert_equal
from torchstab import LeaveOut
from torchstab.data.edits import Demand
from torchstab.data.tap import Tap
from torchstab.data.training import TrainingData

OUT = [1, 2, 9, 20]


def versions(loader, out=OUT, keeps_size=False, example_key=None, data=None):
    """For one epoch, each of the model's batches, the shadow's, and its variant."""
    data = data or TrainingData(loader, example_key)
    seed_all()
    tap = Tap(loader, [LeaveOut(out)], data, demand=Demand(keeps_size))
    try:
        found = [(batch, tap.variants(batch).get(0)) for batch in loader]
    finally:
        tap.remove()
    assert not any(variant and variant.fault for _, variant in found)
    return [(batch, variant.of(batch) if variant else batch, variant) for batch, variant in found]


def numbered(row):
    return X[row] + torch.randn(6), row


LOADERS = {
    "tensors": lambda size, **options: tud.DataLoader(
        tud.TensorDataset(X[:size], torch.arange(size)), **options
    ),
    "augmented": lambda size, **options: tud.DataLoader(
        tud.Subset(Made(numbered), range(size)), **options
    ),
    "own_collate": lambda size, **options: tud.DataLoader(
        tud.Subset(Made(numbered), range(size)),
        collate_fn=lambda examples: tud.default_collate(examples),
        **options,
    ),
}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    kind=st.sampled_from(sorted(LOADERS)),
    batch_size=st.integers(1, SIZE),
    shuffle=st.booleans(),
    keeps_size=st.booleans(),
    out=st.sets(st.integers(0, SIZE - 1), min_size=1, max_size=SIZE - 1),
)
def test_a_shadow_gets_every_remaining_row_and_none_that_it_leaves_out(
    kind, batch_size, shuffle, keeps_size, out
):
    loader = LOADERS[kind](SIZE, batch_size=batch_size, shuffle=shuffle)
    seed_all()
    plain, draws = list(loader), next_draws()
    found = versions(loader, out, keeps_size)
    assert next_draws() == draws
    assert_equal([batch for batch, _, _ in found], plain)
    for (x, keys), (own_x, own_keys), variant in found:
        kept = [key for key in keys.tolist() if key not in out]
        assert out.isdisjoint(own_keys.tolist())
        assert all((own_x == row).all(1).any() for row in x[torch.isin(keys, torch.tensor(kept))])
        if len(kept) < max(2, len(keys) // 8):
            assert len(own_keys) == len(keys)
        elif keeps_size:
            assert (len(own_keys), set(own_keys.tolist())) == (len(keys), set(kept))
        else:
            assert own_keys.tolist() == kept
        if variant and variant.rows is not None:
            assert_equal(own_x, x[variant.rows])


class Padded(Points):
    """Pads whatever is read together, as a tokenizer in a transform of `datasets` does."""

    def example(self, row):
        return torch.ones(9 if row in OUT else 2)

    def __getitems__(self, indices):
        return list(pad_sequence([self[index] for index in indices], batch_first=True))


@pytest.mark.parametrize(
    "loader",
    [
        tud.DataLoader(Padded(), 8),
        tud.DataLoader(list(Padded()), 8, collate_fn=lambda b: pad_sequence(b, batch_first=True)),
    ],
)
def test_no_batch_is_padded_to_the_length_of_an_example_that_is_left_out(loader):
    shapes = [(batch.shape, own.shape) for batch, own, _ in versions(loader)]
    assert shapes == [((8, 9), (6, 2)), ((8, 9), (7, 2)), ((8, 9), (7, 2))]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_what_fills_a_batch_does_not_depend_on_the_draws_of_what_was_left_out(batch_size):
    def shadows_batches(draws):
        def example(row):
            return X[row] + torch.randn(draws if row < 8 else 1).sum() + random.random()

        found = versions(tud.DataLoader(Made(example), batch_size), range(8))
        return [own for _, own, variant in found if variant]

    assert len(shadows_batches(1)) == 8 // batch_size
    assert_equal(shadows_batches(1), shadows_batches(5))


def test_what_fills_a_batch_is_drawn_with_the_samplers_weights():
    weights = [1.0] * 360 + [9.0] * 40
    sampler = tud.WeightedRandomSampler(weights, 1000)
    loader = tud.DataLoader(tud.TensorDataset(torch.arange(400)), sampler=sampler)
    filled = [int(own[0]) >= 360 for _, own, one in versions(loader, range(0, 400, 2)) if one]
    assert sum(filled) / len(filled) == pytest.approx(0.5, abs=0.15)  # It is 0.1 unweighted.


def test_a_batch_of_one_shape_is_not_filled_with_examples_of_others():
    loader = tud.DataLoader(Made(lambda row: torch.full((1 + row // 4,), row)), 4)
    first, second = (own[:, 0].tolist() for _, own, _ in versions(loader, range(7))[:2])
    assert (len(set(first)), second) == (1, [7] * 4)
    assert min(first) >= 7


@pytest.mark.parametrize(
    "dataset",
    [Dicts(), Augmented(), Made(lambda row: X[row : row + 6].reshape(3, 4, 3).permute(2, 0, 1))],
)
def test_rows_of_the_models_batch_are_what_collating_them_gives(dataset):
    seed_all()
    examples = next(iter(tud.DataLoader(dataset, 8, collate_fn=list)))
    expected = tud.default_collate([examples[row] for row in (0, 3, 4, 5, 6, 7)])
    _, own, variant = versions(tud.DataLoader(dataset, 8))[0]
    assert variant.batch is None  # No copy waits in the loader's queue.
    if isinstance(own, dict):
        assert own.pop("name") == expected.pop("name")
    assert_equal(own, expected, check_stride=True)


@pytest.mark.parametrize(
    "loader",
    [
        tud.DataLoader(Stream(range(SIZE)), 4),
        tud.DataLoader(Stream(range(SIZE))),
        tud.DataLoader(BatchesItself(range(SIZE)), None),
    ],
)
def test_a_streams_examples_are_left_out_by_their_keys(loader):
    found = versions(loader, range(12), example_key=position)
    assert {key for _, own, _ in found for key in own[2].tolist()} == set(range(12, SIZE))


@pytest.mark.parametrize("kept", [range(30), range(3, 24), range(23, -1, -1)], ids=str)
def test_examples_stay_left_out_of_a_reloaded_dataset(kept):
    rows = tud.TensorDataset(X[:30], torch.arange(30))
    data = TrainingData(tud.DataLoader(tud.Subset(rows, range(SIZE)), 2))
    found = versions(tud.DataLoader(tud.Subset(rows, kept), 2), data=data)
    assert {key for _, own, _ in found for key in own[1].tolist()} == set(kept) - set(OUT)


class ReadsInBatches(Points):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


@pytest.mark.parametrize("kind", [Points, ReadsInBatches])
def test_a_reloaded_dataset_is_freed_when_its_loader_is(kind):
    data = TrainingData(tud.DataLoader(kind(), 2))
    reloaded = kind(range(SIZE)[::-1])
    versions(tud.DataLoader(reloaded, 2), data=data)
    reference = weakref.ref(reloaded)
    del reloaded
    gc.collect()
    assert reference() is None


def test_examples_are_left_out_of_the_lists_that_any_sampler_yields():
    lists = [[0, 1, 2, 3], [8, 9, 10, 11]]
    found = versions(tud.DataLoader(tud.TensorDataset(torch.arange(SIZE)), None, sampler=lists))
    assert [own[0].tolist() for _, own, _ in found] == [[0, 3], [8, 10, 11]]


def test_leaving_out_everything_is_refused():
    with pytest.raises(ValueError, match="nothing to train on"):
        TrainingData(tud.DataLoader(Points())).validate(LeaveOut(range(SIZE)))
