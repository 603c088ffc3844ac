from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchstab import UnsupportedSetupError
from torchstab.data import streams
from torchstab.data.folds import FoldPlan, folds_digest
from torchstab.data.training import TrainingData

seeds = st.integers(0, 1000)


def draw(size, labels=None, **options):
    features = torch.arange(size) + 0.5
    dataset = TensorDataset(features, features if labels is None else torch.tensor(labels))
    return FoldPlan(**options).draw(TrainingData(DataLoader(dataset, 4)), dataset)


def assert_partition(folds, size):
    assert sorted(key for fold in folds for key in fold.scored) == list(range(size))
    for fold in folds:
        assert fold.scored
        assert set(fold.scored) <= set(fold.swap.indices)
        assert set(fold.swap.indices).isdisjoint(fold.swap.replacements)


@given(seeds, st.integers(2, 7), st.lists(st.integers(0, 3), min_size=8, max_size=60))
def test_folds_and_their_classes_differ_in_size_by_at_most_one(seed, count, labels):
    folds = draw(len(labels), labels, folds=count, seed=seed)
    assert_partition(folds, len(labels))
    assert np.ptp([len(fold.scored) for fold in folds]) <= 1
    counts = [Counter(labels[key] for key in fold.scored) for fold in folds]
    for label in set(labels):
        assert np.ptp([own[label] for own in counts]) <= 1


@given(seeds, st.integers(2, 4), st.lists(st.integers(1, 40), min_size=4, max_size=12))
def test_uneven_groups_stay_whole(seed, count, sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = [index % 2 for index in range(len(groups))]
    folds = draw(len(groups), labels, folds=count, groups=groups, seed=seed)
    assert len(folds) == count
    assert_partition(folds, len(groups))
    assert sum(len(set(groups[fold.scored])) for fold in folds) == len(sizes)


def test_a_replacement_has_the_class_of_its_example_and_serves_once():
    labels = [0] * 80 + [1] * 20
    for fold in draw(100, labels):
        assert all(labels[old] == labels[new] for old, new in fold.swap.pairs.items())
        assert len(set(fold.swap.replacements)) == 20


def test_with_a_gap_folds_are_stretches_and_their_neighbours_go_out_too():
    folds = draw(31, folds=3, gap=2)
    assert_partition(folds, 31)
    assert folds[1].scored == list(range(11, 21))
    assert folds[1].swap.indices == tuple(range(9, 23))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 13}, "only 12"),
        ({"groups": [0, 1] * 6}, "2 unit"),
        ({"folds": 2, "gap": 6}, "smaller gap"),
    ],
)
def test_folds_that_cannot_be_drawn_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        draw(12, **options)


def test_the_digest_tells_other_folds_apart():
    assert folds_digest(draw(30)) == folds_digest(draw(30, folds=np.int64(5), seed=np.int64(0)))
    assert folds_digest(draw(30)) != folds_digest(draw(30, seed=1))


class Counting(IterableDataset):
    def __init__(self, size, endless=False):
        self.size, self.endless = size, endless

    def __iter__(self):
        yield from ((index + 0.5, index % 2, index) for index in range(self.size))
        while self.endless:
            yield from Counting(self.size)


def draw_from(stream):
    data = TrainingData(DataLoader(stream, 4), lambda example: example[2])
    return FoldPlan().draw(data, data.examples)


@pytest.mark.parametrize("endless", [False, True])
def test_folds_cover_a_stream_beyond_its_head(endless):
    size = streams.STREAM_HEAD + 100
    assert_partition(draw_from(Counting(size, endless)), size)


def test_a_stream_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAM_EXAMPLES", 50)
    with pytest.raises(UnsupportedSetupError, match="up to 50 examples"):
        draw_from(Counting(51))
