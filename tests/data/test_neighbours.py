"""Related examples that show only in their nearest neighbours, and data that merely seems so."""

import pytest
import torch
from hypothesis import given, settings
from sklearn.model_selection import KFold
from torch.utils.data import TensorDataset

from tests.data.splitting import folds_of, leaks, noise, pairs_of, seeds
from torchstab.recipes.datasets.small_data import load_table

SIZE = 600


def frames(seed=0):
    rows = noise(SIZE, 16, seed=seed)
    for time in range(1, SIZE):
        rows[time] = 0.9 * rows[time - 1] + 0.19**0.5 * rows[time]
    return rows


def least_distance(split):
    return min(abs(torch.tensor(a)[:, None] - torch.tensor(b)).min() for a, b in pairs_of(split))


def assert_plain(split):
    assert all(len(train) + len(test) == len(split.keys) for train, test in pairs_of(split))
    assert len(set(split.related)) > 0.85 * len(split.keys)
    assert not split.caveats


@pytest.mark.parametrize(("width", "jitter"), [(12, 0.35), (30, 0.6), (100, 0.9)])
def test_noisy_visits_stay_together_in_any_order(width, jitter):
    patients = torch.arange(SIZE) % 100
    rows = noise(100, width)[patients] + jitter * noise(SIZE, width, seed=1)
    assert leaks(folds_of(TensorDataset(rows, patients % 2)), patients) < 0.1 * SIZE


def test_a_guess_at_the_patients_does_not_join_those_that_the_user_named():
    patients = torch.arange(SIZE) % 100
    dataset = TensorDataset(noise(100, 12)[patients] + 0.4 * noise(SIZE, 12, seed=1), patients % 2)
    assert len(set(folds_of(dataset).related[:100])) < 95
    assert len(set(folds_of(dataset, groups=patients).related)) == 100


@pytest.mark.parametrize("targets", [lambda p: p % 2, lambda p: noise(SIZE) + p % 3])
def test_visits_that_share_only_some_columns_stay_together_if_stored_so(targets):
    patients = torch.arange(SIZE) // 6
    rows = torch.cat([noise(100, 8)[patients], noise(SIZE, 6, seed=1)], 1)
    assert leaks(folds_of(TensorDataset(rows, targets(patients))), patients) < 0.02 * SIZE


@pytest.mark.parametrize("stretch", [20, 200], ids=["mixed classes", "class after class"])
def test_frames_are_held_out_until_they_have_lost_most_of_their_likeness(stretch):
    labels = torch.arange(SIZE) // stretch % 3
    split = folds_of(TensorDataset(frames(), labels))
    assert 0.9 ** least_distance(split) < 0.3
    assert all(len(labels[train].unique()) == 3 for train, _ in pairs_of(split))
    assert "places apart" in " ".join(split.observations)


def test_what_the_user_says_of_frames_holds():
    dataset = TensorDataset(frames(), torch.arange(SIZE) // 20 % 3)
    assert least_distance(folds_of(dataset, deduplicate=False)) == 1
    assert least_distance(folds_of(dataset, groups=torch.arange(SIZE) // 50)) == 1
    assert least_distance(folds_of(dataset, gap=2)) == 3
    assert "neighbour in time" in folds_of(dataset, KFold(5, shuffle=True)).caveats[0]


def test_runs_that_may_be_kinds_of_example_are_named_and_not_held_out_whole():
    sites = torch.arange(SIZE) // 50
    rows = noise(12, 30)[sites] + 0.8 * noise(SIZE, 30, seed=1)
    for dataset in (TensorDataset(rows, sites % 2), TensorDataset(frames())):
        split = folds_of(dataset)
        assert least_distance(split) == 1
        assert "no gap was left" in split.caveats[0]


@pytest.mark.parametrize("added", [30, 400])
def test_rows_that_smote_made_get_a_caveat(added):
    rows, generator = noise(400, 10), torch.Generator().manual_seed(0)
    first, rank = (torch.randint(n, (added,), generator=generator) for n in (40, 5))
    second = torch.cdist(rows[:40], rows[:40]).argsort(1)[first, rank + 1]
    made = torch.lerp(rows[first], rows[second], torch.rand(added, 1, generator=generator))
    labels = torch.cat([torch.arange(400) < 40, torch.ones(added)]).long()
    assert "SMOTE" in folds_of(TensorDataset(torch.cat([rows, made]), labels)).caveats[0]


@pytest.mark.parametrize("name", ["letters", "satellite", "dna", "vehicle", "ames", "biomass"])
@settings(max_examples=2)
@given(seed=seeds)
def test_sorting_a_real_table_relates_nothing(name, seed):
    rows, targets = load_table(name)
    chosen = noise(len(rows), seed=seed).argsort()[:400]
    for key in (targets[chosen], rows[chosen, 0], torch.arange(400)):
        order = chosen[key.argsort(stable=True)]
        assert_plain(folds_of(TensorDataset(rows[order].float(), targets[order])))


@pytest.mark.parametrize("size", [10, 40, 100])
def test_classes_that_are_stored_one_after_another_relate_nothing(size):
    labels = torch.arange(SIZE) // size
    rows = noise(60, 30)[labels] + noise(SIZE, 30, seed=1)
    assert_plain(folds_of(TensorDataset(rows, labels)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [8, 9, 200])
def test_pictures_with_nothing_to_compare_can_be_divided(size):
    flat = torch.arange(size).float().view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    unknown = noise(size, 1, 8, 8).index_fill(2, torch.tensor([0]), torch.nan)
    for pictures in (flat, unknown, 1e30 * noise(size, 1, 8, 8)):
        split = folds_of(TensorDataset(pictures, torch.arange(size) % 2), 2)
        assert sorted(key for _, test in pairs_of(split) for key in test) == [*range(size)]


def test_the_points_of_a_grid_or_of_a_curve_are_separate_draws():
    line = torch.linspace(0, 6, SIZE)[:, None]
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 25)] * 2)
    for rows in (grid, line, noise(SIZE, 1).sort(0).values, torch.cat([line, line.sin()], 1)):
        assert_plain(folds_of(TensorDataset(rows, rows.sum(1).cos())))
