from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import model_selection
from torch.utils.data import DataLoader, IterableDataset

from tests.data.splitting import folds_of, leaks, pairs_of, seeds, table, training
from torchstab import Swap, UnsupportedSetupError
from torchstab.data import streams
from torchstab.data.folds import FoldPlan, folds_digest
from torchstab.data.training import TrainingData


def draw(size, labels=None, **options):
    return folds_of(table(range(size), labels), **options).blocks


def assert_partition(folds, size):
    assert sorted(key for fold in folds for key in fold.scored) == list(range(size))
    for fold in folds:
        assert fold.scored
        assert set(fold.scored) <= set(fold.swap.indices)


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


LABELS, GROUPS = np.arange(60) % 3, np.arange(60) ** 2 // 300


@pytest.mark.filterwarnings("ignore:The groups parameter")
@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.StratifiedKFold(3, shuffle=True, random_state=1),
        model_selection.GroupKFold(4),
        model_selection.LeaveOneGroupOut(),
        model_selection.TimeSeriesSplit(4, gap=3, max_train_size=20),
        model_selection.PredefinedSplit(np.arange(60) // 20 - 1),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_the_folds_of_a_splitter_and_its_pairs_are_used_as_they_are(splitter):
    pairs = list(splitter.split(LABELS, LABELS, GROUPS))
    masks = [[np.isin(range(60), side) for side in pair] for pair in pairs]
    for given_folds in (splitter, iter(pairs), masks):
        found = pairs_of(folds_of(table(range(60), LABELS), given_folds, groups=GROUPS))
        assert found == [(train.tolist(), test.tolist()) for train, test in pairs]


def test_a_splitter_with_no_seed_gives_the_same_folds_again_and_leaves_numpys_stream_alone():
    splitter, before = model_selection.KFold(3, shuffle=True), np.random.get_state()[1:3]
    first = pairs_of(folds_of(table(range(30)), splitter))
    np.testing.assert_equal(np.random.get_state()[1:3], before)
    np.random.rand()
    assert pairs_of(folds_of(table(range(30)), splitter)) == first


def test_given_folds_that_part_copies_say_how_many():
    (caveat,) = folds_of(table([*range(27), 0, 1, 2]), model_selection.KFold(3)).caveats
    assert caveat.startswith("6 of the 30 held-out examples have a copy")


@pytest.mark.parametrize("gap", [None, 2])
def test_a_resumed_run_keeps_the_folds_of_its_stored_swaps(gap):
    tests = np.array_split(np.arange(31) if gap else np.arange(31)[::-1], 3)
    taken = [
        np.flatnonzero(abs(np.arange(31)[:, None] - own).min(1) <= (gap or 0)) for own in tests
    ]
    stored = [Swap(own, np.setdiff1d(range(31), own)[:1].repeat(len(own))) for own in taken]
    split = FoldPlan(3).draw(training(table(range(31)), gap=gap), stored)
    assert [block.swap for block in split.blocks] == stored
    assert [block.scored for block in split.blocks] == [sorted(own) for own in tests]


def test_with_a_gap_each_shadow_still_sees_classes_that_are_stored_one_after_another():
    labels = np.arange(10).repeat(80)
    for train, test in pairs_of(folds_of(table(range(800), labels), gap=4)):
        assert np.bincount(labels[train], minlength=10).min() >= 80 - 16 - 8
        assert abs(np.subtract.outer(train, test)).min() > 4


def test_with_a_gap_and_groups_a_group_stays_whole_and_is_one_draw():
    groups = np.arange(10).repeat(30)
    split = folds_of(table(range(300)), groups=groups, gap=4)
    assert leaks(split, groups) == 0
    assert [len(set(block.units)) for block in split.blocks] == [2] * 5
    assert all(abs(np.subtract.outer(*pair)).min() > 4 for pair in pairs_of(split))


PATIENTS = np.arange(40).repeat(5)
IDS = pd.Series(PATIENTS).where(PATIENTS >= 6)


@pytest.mark.parametrize(
    "groups",
    [
        IDS,
        IDS.to_numpy(),
        torch.tensor(IDS.to_numpy()),
        IDS.astype("Int64"),
        IDS.astype("string"),
        pd.to_datetime(IDS),
        pd.DataFrame({"patient": IDS, "site": None}, index=IDS.index)[::-1][::-1],
    ],
)
def test_examples_with_no_group_id_are_held_out_together_and_counted(groups):
    split = folds_of(table(range(200)), groups=groups)
    assert leaks(split, PATIENTS) == 0
    assert split.caveats[0].startswith("30 examples have no id")


def test_a_table_of_group_columns_has_a_group_for_each_distinct_row():
    frame = pd.DataFrame({"site": np.where(PATIENTS < 20, np.nan, 1), "number": PATIENTS % 20})
    split = folds_of(table(range(200)), groups=frame)
    assert (leaks(split, PATIENTS), len(set(split.related))) == (0, 40)


def test_copies_that_chain_all_groups_together_go_out_unscored():
    rows = np.arange(200)
    rows[5::5] = rows[4:-1:5]
    split = folds_of(table(rows), groups=PATIENTS)
    assert leaks(split, PATIENTS) == leaks(split, rows) == 0
    assert [len(block.scored) for block in split.blocks] == [40] * 5


def test_with_a_gap_folds_are_stretches_and_their_neighbours_go_out_too():
    folds = draw(31, folds=3, gap=2)
    assert_partition(folds, 31)
    assert folds[1].scored == list(range(10, 21))
    assert folds[1].swap.indices == tuple(range(8, 23))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 13}, "only 12"),
        ({"groups": [0, 1] * 6}, "2 unit"),
        ({"folds": 2, "gap": 6}, "smaller gap"),
        ({"groups": [0] * 11}, "11 entries"),
        ({"groups": "patient"}, "is a str"),
        ({"folds": 3, "labels": [0, 1, 2] * 4, "groups": [0, 1, 2] * 4}, "hardly see"),
        ({"folds": model_selection.KFold(3), "labels": np.arange(3).repeat(4)}, "hardly see"),
        ({"folds": model_selection.RepeatedKFold(n_splits=2)}, "in two folds"),
        ({"folds": model_selection.GroupKFold(2)}, "groups="),
        ({"folds": [([0, 1], [1, 2])]}, "both trains and tests on example 1"),
        ({"folds": [([0], [12])]}, "out of range"),
        ({"folds": [([], [1])]}, "needs training examples"),
        ({"folds": iter([])}, "no fold"),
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
    return FoldPlan().draw(data).blocks


@pytest.mark.parametrize("endless", [False, True])
def test_folds_cover_a_stream_beyond_its_head(endless):
    size = streams.STREAM_HEAD + 100
    assert_partition(draw_from(Counting(size, endless)), size)


def test_a_stream_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAM_EXAMPLES", 50)
    with pytest.raises(UnsupportedSetupError, match="up to 50 examples"):
        draw_from(Counting(51))
