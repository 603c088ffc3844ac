from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from tests.data.splitting import blocks_of, seeds, table, training
from torchstab import Swap, UnsupportedSetupError
from torchstab.data.blocks import BlockPlan
from torchstab.data.training import TrainingData


def draw(rows, labels=None, **options):
    return blocks_of(table(rows, labels), **options)


def test_the_default_block_is_a_third_and_at_most_5000():
    assert len(draw(range(210))[0].scored) == 70
    assert len(draw(range(30_000), deduplicate=False, stratify=False)[0].scored) == 5000


@given(seeds, st.integers(1, 5))
def test_blocks_are_disjoint_and_left_out(seed, count):
    blocks = draw(range(50), seed=seed, block=10, blocks=count)
    scored = [index for block in blocks for index in block.scored]
    assert len(set(scored)) == len(scored) == 10 * count
    for block in blocks:
        assert list(block.swap.indices) == block.scored


@given(seeds)
def test_class_labels_are_balanced_by_default(seed):
    labels = [0] * 85 + [1] * 10 + [2] * 5
    for block in draw(range(100), labels, seed=seed, block=0.2, blocks=2):
        counts = Counter(labels[index] for index in block.scored)
        assert (counts[1], counts[2]) == (2, 1)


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
    (block,) = blocks_of(TensorDataset(torch.eye(12)[categories], categories % 2), seed=seed)
    kept = set(range(300)) - set(block.swap.indices)
    assert len(block.swap.indices) == 100
    assert len({int(categories[index]) for index in kept}) == 12


@pytest.mark.parametrize(("groups", "sizes"), [(3, [1, 1, 1]), (4, [1, 1, 2]), (7, [2, 2, 3])])
def test_a_few_large_groups_are_shared_out_over_the_blocks(groups, sizes):
    blocks = draw(range(12 * groups), groups=list(range(groups)) * 12, blocks=3)
    assert sorted(len(block.scored) / 12 for block in blocks) == sizes


def test_duplicates_of_a_named_block_go_out_unscored():
    (block,) = draw([*range(20), 3], block=[3, 4])
    assert (block.scored, block.swap.indices) == ([3, 4], (3, 4, 20))


@pytest.mark.parametrize(("size", "count"), [(103, 5), (18_001, 3)])
@pytest.mark.parametrize("gap", [None, 2])
def test_three_or_more_blocks_divide_all_the_data(size, count, gap):
    blocks = draw(range(size), blocks=count, gap=gap, deduplicate=False)
    assert sorted(index for block in blocks for index in block.scored) == list(range(size))
    assert np.ptp([len(block.scored) for block in blocks]) <= 1


def test_a_block_carries_the_weights_of_its_sampler():
    labels = torch.tensor([0] * 180 + [1] * 20)
    weights = 1 / torch.bincount(labels)[labels]
    dataset = TensorDataset(torch.arange(200) + 0.5, labels)
    data = TrainingData(DataLoader(dataset, 4, sampler=WeightedRandomSampler(weights, 200)))
    (block,) = BlockPlan().draw(data).blocks
    assert block.weights == pytest.approx((100 * weights[block.scored]).tolist())


@given(seeds, st.sampled_from([(None, None), (None, 3), (50, 3), ([3, 4], None)]))
def test_a_resumed_run_scores_what_its_stored_swap_was_drawn_for(seed, options):
    block, gap = options
    data = training(table([*range(119), 119 if gap else 3]), gap=gap)
    (drawn,) = BlockPlan(block, seed=seed).draw(data).blocks
    taken = drawn.swap.indices
    stored = Swap(taken, [min(set(range(120)) - set(taken))] * len(taken))
    (resumed,) = BlockPlan(block, seed=seed + 1).draw(data, [stored]).blocks
    assert (resumed.swap, resumed.scored) == (stored, drawn.scored)


def test_a_block_holds_some_of_every_class_that_is_stored_in_one_stretch():
    labels = np.arange(10).repeat(80)
    (block,) = draw(range(800), labels, gap=4)
    assert np.bincount(np.delete(labels, block.swap.indices), minlength=10).min() >= 30
    assert len(set(labels[block.scored])) == 10


def test_numpy_and_torch_values_draw_what_pythons_do():
    groups = [index // 2 for index in range(40)]
    expected = draw(range(40), block=8, blocks=2, groups=groups, stratify=False, seed=3)
    numbers = {"block": np.int32(8), "blocks": np.int64(2), "seed": np.uint8(3)}
    for same in (np.array(groups), list(torch.tensor(groups)), np.array([groups, groups]).T):
        assert draw(range(40), groups=same, stratify=np.False_, **numbers) == expected
    (named,) = draw(range(40), block=list(np.arange(3)))
    assert [type(index) for index in named.swap.indices] == [int] * 3


def test_a_single_example_is_refused_as_a_whole_series():
    with pytest.raises(UnsupportedSetupError, match="whole series"):
        draw([1])
