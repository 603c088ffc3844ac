from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from torchstab.data.blocks import BlockPlan
from torchstab.data.training import TrainingData

seeds = st.integers(0, 1000)


def draw(features, labels=None, **options):
    features = torch.as_tensor(features).float()
    dataset = TensorDataset(features, features / 7 if labels is None else torch.tensor(labels))
    return BlockPlan(**options).draw(TrainingData(DataLoader(dataset, 4)), dataset)


def test_the_default_block_is_a_third_and_at_most_5000():
    assert len(draw(range(210))[0].scored) == 70
    assert len(draw(range(30_000), deduplicate=False, stratify=False)[0].scored) == 5000


@given(seeds, st.integers(1, 5))
def test_blocks_are_disjoint_and_filled_from_distinct_examples_outside(seed, count):
    blocks = draw(range(50), seed=seed, block=10, blocks=count)
    scored = [index for block in blocks for index in block.scored]
    assert len(set(scored)) == len(scored) == 10 * count
    for block in blocks:
        assert len(set(block.swap.replacements) - set(block.swap.indices)) == 10


@given(seeds)
def test_class_labels_are_balanced_by_default(seed):
    labels = [0] * 85 + [1] * 10 + [2] * 5
    for block in draw(range(100), labels, seed=seed, block=0.2, blocks=2):
        for indices in (block.scored, block.swap.replacements):
            counts = Counter(labels[index] for index in indices)
            assert counts[1] == pytest.approx(2, abs=1)
            assert counts[2] == pytest.approx(1, abs=1)


@given(seeds, st.lists(st.integers(0, 59), min_size=60, max_size=60))
def test_no_chain_of_groups_and_duplicates_crosses_the_block(seed, groups):
    groups = [(group + index) % 60 for index, group in enumerate(groups)]
    features = [*range(55), *range(5)]
    (block,) = draw(features, block=0.2, groups=groups, seed=seed)
    kept = set(range(60)) - set(block.swap.indices)
    for relation in (groups, features):
        assert {relation[i] for i in kept}.isdisjoint(relation[i] for i in block.scored)


@given(seeds, st.integers(0, 6))
def test_a_gap_surrounds_a_contiguous_block_and_is_not_scored(seed, gap):
    (block,) = draw(range(100), block=20, gap=gap, seed=seed)
    start = block.scored[0]
    assert block.scored == list(range(start, start + 20))
    assert list(block.swap.indices) == list(range(max(start - gap, 0), min(start + 20 + gap, 100)))


@given(seeds)
def test_rows_of_a_few_categories_are_separate_draws_and_not_duplicates(seed):
    categories = torch.randint(12, (300,), generator=torch.Generator().manual_seed(seed))
    (block,) = draw(torch.eye(12)[categories], (categories % 2).tolist(), seed=seed)
    kept = set(range(300)) - set(block.swap.indices)
    assert len(block.swap.indices) == 100
    assert len({int(categories[index]) for index in kept}) == 12


@pytest.mark.parametrize(("groups", "sizes"), [(3, [1, 1, 1]), (4, [1, 2, 1]), (7, [2, 3, 2])])
def test_a_few_large_groups_are_shared_out_over_the_blocks(groups, sizes):
    blocks = draw(range(12 * groups), groups=list(range(groups)) * 12, blocks=3)
    assert [len(block.scored) / 12 for block in blocks] == sizes


def test_duplicates_of_a_named_block_go_out_unscored():
    (block,) = draw([*range(20), 3], block=[3, 4])
    assert (block.scored, block.swap.indices) == ([3, 4], (3, 4, 20))
