import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.data.splitting import folds_of, leaks, noise, pairs_of, seeds, table
from torchstab.data import neighbours
from torchstab.data.survey import survey
from torchstab.data.training import TrainingData
from torchstab.recipes.datasets.small_data import load_sequence

ROWS = torch.randn(60, 5, generator=torch.Generator().manual_seed(0))
SIZE = 120


@dataclass(slots=True)
class Record:
    features: torch.Tensor
    source: Path


class Made:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.make(index % 60, index)


def surveyed(dataset):
    return survey(TrainingData(DataLoader(dataset, 4)), dataset)


WITH_NAMES = {
    "index": lambda row, index: (ROWS[row], row % 2, index),
    "index_first": lambda row, index: (np.int64(index), ROWS[row].numpy()),
    "float_index": lambda row, index: (ROWS[row], torch.tensor([float(index)])),
    "index_and_path": lambda row, index: {
        "x": ROWS[row],
        "meta": {"id": index, "file": f"{index}"},
    },
    "ids_of_two_joined_sets": lambda row, index: (ROWS[row], index % 70),
    "text": lambda row, index: {"text": f"review {row}", "label": row % 2, "idx": index},
    "tokens": lambda row, index: {"input_ids": [1, row, *[7] * (row % 5)], "idx": index},
    "picture": lambda row, index: (Image.new("L", (2, 2), row), f"{index}.png"),
    "dataclass": lambda row, index: Record(ROWS[row], Path(f"{index}.npy")),
    "other_labels": lambda row, index: (ROWS[row], index // 60),
    "other_targets": lambda row, index: (ROWS[row], noise(8, seed=index)),
    "weights": lambda row, index: (ROWS[row], 0, 1 / (index + 2)),
    "masks": lambda row, index: {
        "mask": [1] * (2 + row % 3),
        "ids": [row, 3 * row, row % 7, 2][: 2 + row % 3],
    },
    "molecules": lambda row, index: {"id": f"m{index}", "smiles": f"C{row}O", "label": index % 7},
    "columns": lambda row, index: {"id": index, "a": ROWS[row, 0], "b": ROWS[row, 1], "y": index},
    "augmented": lambda row, index: (ROWS[row] + torch.randn(5), index),
}


@pytest.mark.parametrize("name", WITH_NAMES)
def test_copies_are_found_whatever_names_they_carry(name):
    copies = surveyed(Made(WITH_NAMES[name])).copies
    assert np.array_equal(copies[:60], copies[60:])
    assert len(set(copies)) == 60


@pytest.mark.parametrize(
    "make",
    [
        lambda _, index: (f"review {index}", index % 2),
        lambda _, index: (f"review {index}", ["good", "bad", "fair"][index % 3]),
        lambda _, index: (f"{index}.png", torch.eye(12)[index % 12]),
        lambda _, index: (index, index % 7, index % 5 + 0.5),
        lambda _, index: (f"review {index}", f"intent_{index % 30}"),
        lambda _, index: {"text": f"a b {index}", "intent": f"to do {index % 11}", "lang": "en"},
        lambda _, index: {"path": f"{index}.png", "species": f"grey heron {index % 11}"},
        lambda _, index: (f"{index}.png", ROWS[index % 11]),
        lambda _, index: index,
    ],
)
def test_an_example_that_looks_like_a_name_is_no_copy_of_others_with_its_label(make):
    assert len(set(surveyed(Made(make)).copies)) == SIZE


def test_tensors_are_surveyed_at_once_as_they_would_be_one_by_one():
    tensors = TensorDataset(ROWS.repeat(3, 1), torch.arange(180) % 3, torch.arange(180))
    at_once = surveyed(Subset(tensors, range(SIZE)))
    one_by_one = surveyed(Made(lambda _, index: tensors[index]))
    assert at_once.labels == one_by_one.labels == [0, 1, 2] * 40
    assert np.array_equal(at_once.identities, one_by_one.identities)
    assert np.array_equal(at_once.copies, one_by_one.copies)


PARTS = st.sampled_from(
    [
        st.text(max_size=20),
        st.lists(st.integers(), max_size=12),
        st.lists(st.text(max_size=2), max_size=3),
        st.none() | st.floats() | st.integers() | st.binary(max_size=3),
        st.floats(),
        arrays.arrays(
            st.sampled_from(["f2", "f8", "?", "u1", "c8"]),
            arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9),
        ),
        arrays.arrays("f4", (8, 9)).map(torch.tensor),
        arrays.arrays("f8", 12),
    ]
)


@pytest.mark.filterwarnings("error")
@given(
    st.lists(PARTS, min_size=1, max_size=3).flatmap(
        lambda parts: st.lists(st.tuples(*parts), min_size=9, max_size=9)
    )
)
def test_examples_of_any_form_can_be_divided(examples):
    split = folds_of(examples, 2, stratify=False)
    assert sorted(key for block in split.blocks for key in block.scored) == list(range(9))


def test_copies_whose_labels_disagree_are_listed():
    split = folds_of(table([*range(40), 3, 5], [0] * 40 + [0, 1]))
    assert split.conflicts == [[5, 41]]
    assert (
        "4 examples are related: they are copies of each other, in 2 sets" in split.observations[0]
    )


def test_copies_that_raise_a_rare_classes_share_get_a_caveat_and_others_none():
    rows = [*range(100), *list(range(20)) * 3]
    (caveat,) = folds_of(table(rows, [int(row < 20) for row in rows])).caveats
    assert "from 20% to 50%" in caveat
    assert not folds_of(table(rows, [row % 2 for row in rows])).caveats


def test_oversampled_rows_of_a_one_hot_table_are_copies():
    codes = torch.randint(40, (660, 3), generator=torch.Generator().manual_seed(0))
    sources = torch.cat([torch.arange(660), torch.arange(60).repeat(9)])
    rows = torch.eye(40)[codes].flatten(1)[sources]
    assert leaks(folds_of(TensorDataset(rows, (sources < 60).long())), sources) == 0


@pytest.mark.parametrize(("columns", "values"), [(1, 100), (2, 10), (3, 8), (10, 2)])
def test_equal_rows_of_a_small_space_are_separate_draws(columns, values):
    codes = torch.randint(values, (900, columns), generator=torch.Generator().manual_seed(0))
    for rows in (codes, torch.eye(values)[codes].flatten(1)):
        assert len(set(folds_of(TensorDataset(rows, noise(900))).related)) == 900


@pytest.mark.parametrize(("width", "jitter"), [(3, 1e-3), (30, 0.05), (30, 0.3), (1000, 0.3)])
def test_a_patients_similar_rows_stay_together_whatever_the_units_of_a_column(width, jitter):
    patients = torch.arange(200) % 40
    rows = noise(40, width)[patients] + jitter * noise(200, width, seed=1)
    rows[:, 0] *= 1000
    split = folds_of(TensorDataset(rows, patients % 2))
    assert leaks(split, patients) == 0
    assert len(set(split.related)) >= 35


def recoded(picture):
    picture.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


@pytest.mark.parametrize(
    "change",
    [
        recoded,
        lambda picture: picture.resize((25, 31)),
        lambda picture: picture.convert("L").point(lambda level: 0.8 * level + 30),
        lambda picture: recoded(Image.fromarray(np.roll(picture, (4, -6), (0, 1)))),
        lambda picture: picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    ],
)
def test_a_picture_stays_with_its_altered_copy(change):
    coarse = np.random.default_rng(0).integers(256, size=(60, 6, 6, 3), dtype=np.uint8)
    pictures = [Image.fromarray(each).resize((48, 48)) for each in coarse]
    split = folds_of([(each, 0) for each in [*pictures, *map(change, pictures)]])
    assert split.related == [*range(60)] * 2


def test_a_shifted_picture_is_no_copy_if_its_target_is_the_shift():
    coarse = np.random.default_rng(0).integers(256, size=(60, 6, 6, 3), dtype=np.uint8)
    pictures = [np.array(Image.fromarray(each).resize((48, 48))) for each in coarse]
    rolled = [(np.roll(each, shift, 0), shift) for shift in (0, 9) for each in pictures]
    split = folds_of([(recoded(Image.fromarray(each)), shift) for each, shift in rolled])
    assert len(set(split.related)) == 120


def test_a_text_stays_with_its_edited_copy():
    words = np.random.default_rng(0).integers(5000, size=(60, 30)).tolist()
    tokens = [*words, *([*each[:9], 7, *each[9:]] for each in words)]
    for examples in (tokens, [" ".join(map(str, each)) for each in tokens]):
        assert folds_of([{"text": each} for each in examples]).related == [*range(60)] * 2


@settings(max_examples=5)
@given(seed=seeds)
@pytest.mark.parametrize("shape", [(1,), (2,), (5,), (50,), (3, 8, 8)])
def test_independent_examples_are_hardly_ever_tied(shape, seed):
    split = folds_of(TensorDataset(noise(500, *shape, seed=seed), noise(500)))
    assert len(set(split.related)) >= 485
    assert all(len(train) + len(test) == 500 for train, test in pairs_of(split))


def test_a_small_class_in_a_tight_cluster_is_not_a_set_of_copies():
    labels = torch.arange(200) % 20
    rows = noise(20, 30)[labels] + 0.1 * noise(200, 30, seed=1)
    assert len(set(folds_of(TensorDataset(rows, labels), stratify=False).related)) == 200
    assert len(set(folds_of(TensorDataset(rows, torch.eye(20)[labels])).related)) == 200


def test_copies_with_whole_numbers_as_targets_are_not_classes_that_shadows_lack():
    split = folds_of(table([*range(40)] * 3, [*range(40)] * 3))
    assert (split.related, split.caveats) == ([*range(40)] * 3, [])


def test_past_the_limit_the_summary_says_what_was_not_searched(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_SEARCHED", 49)
    split = folds_of(table([*range(49), 0]))
    assert split.related[0] == split.related[49]
    assert "Near copies were not looked for, as there are over 49" in split.observations[1]
    assert "hold no arrays" in folds_of([(f"{i}.png", i % 2) for i in range(20)]).observations[1]


def standardized(windows):
    return (windows - windows.mean(1, keepdim=True)) / windows.std(1, keepdim=True)


SERIES = noise(3, 400).cumsum(1)
WINDOWS = {
    "plain": lambda rows: rows,
    "each_with_its_scale": standardized,
    "channels_last": lambda rows: torch.stack([rows, rows.sin()], 2),
    "channels_first": lambda rows: torch.stack([rows, rows.sin()], 1),
    "tokens": lambda rows: (1000 * rows).long() % 50,
}


@pytest.mark.parametrize("form", WINDOWS)
@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize("order", ["forward", "backward", "a random part"])
def test_no_shadow_trains_on_a_window_that_overlaps_one_that_it_is_scored_on(form, stride, order):
    steps = torch.arange(1200).view(3, 400).unfold(1, 30, stride).flatten(0, 1)
    if order != "forward":
        shuffled = noise(len(steps)).argsort()[: int(0.9 * len(steps))]
        steps = steps.flip(0) if order == "backward" else steps[shuffled]
    rows = SERIES.flatten()[steps]
    split = folds_of(TensorDataset(WINDOWS[form](rows[:, :24]), rows[:, 24:].clone()))
    assert leaks(split, steps) == 0
    for train, _ in pairs_of(split):
        assert len(train) > len(steps) / 2
        assert len((steps[train] // 400).unique()) == 3
    assert f"TimeSeriesSplit(5, gap={29 // stride})" in split.observations[-1]


@pytest.mark.parametrize(
    "rows",
    [
        torch.arange(4000.0).view(200, 20),
        torch.eye(200),
        torch.ones(200, 200).tril(),
        torch.randint(10, (5000, 8), generator=torch.Generator().manual_seed(0)),
        torch.stack(
            [
                torch.cat([torch.zeros(i % 9), SERIES[0, :20], noise(20 - i % 9, seed=i)])
                for i in range(200)
            ]
        ),
        load_sequence("emma").view(-1, 32),
    ],
    ids=["ramps", "one_hot", "masks", "digits", "padded_prompts", "text"],
)
def test_rows_that_only_resemble_shifted_ones_are_not_windows(rows):
    assert "windows" not in folds_of(TensorDataset(rows, noise(len(rows)))).observations[0]


def test_a_series_too_short_for_its_gap_gets_a_smaller_one_and_a_caveat():
    rows = SERIES[0, :108].unfold(0, 36, 1)
    split = folds_of(TensorDataset(rows[:, :24].clone(), rows[:, 24:].clone()))
    assert "need gap=35" in split.observations[0]
    assert "gap=14 was used" in split.caveats[0]
    assert all(abs(np.subtract.outer(*pair)).min() == 15 for pair in pairs_of(split))
