from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from torchstab import UnsupportedSetupError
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


@pytest.mark.parametrize(("size", "count"), [(103, 5), (18_001, 3)])
@pytest.mark.parametrize("gap", [None, 2])
def test_three_or_more_blocks_divide_all_the_data(size, count, gap):
    blocks = draw(range(size), blocks=count, gap=gap)
    assert sorted(index for block in blocks for index in block.scored) == list(range(size))
    assert np.ptp([len(block.scored) for block in blocks]) <= 1


@pytest.mark.parametrize("stratify", [None, False])
def test_under_a_weighted_sampler_the_shadow_draws_the_models_mix_of_classes(stratify):
    labels = torch.tensor([0] * 180 + [1] * 20)
    weights = 1 / torch.bincount(labels)[labels]
    dataset = TensorDataset(torch.arange(200) + 0.5, labels)
    data = TrainingData(DataLoader(dataset, 4, sampler=WeightedRandomSampler(weights, 200)))
    (block,) = BlockPlan(stratify=stratify).draw(data, dataset)
    assert torch.equal(labels[list(block.swap.replacements)], labels[list(block.swap.indices)])
    assert block.weights == pytest.approx((100 * weights[block.scored]).tolist())


def test_under_a_sampler_that_groups_by_length_a_replacement_is_as_long_as_its_example():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    lengths = [1 + index % 7 for index in range(140)]
    dataset = TensorDataset(torch.arange(140) + 0.5)
    data = TrainingData(DataLoader(dataset, 4, sampler=LengthGroupedSampler(4, lengths=lengths)))
    (block,) = BlockPlan().draw(data, dataset)
    assert all(lengths[old] == lengths[new] for old, new in block.swap.pairs.items())


@given(seeds, st.sampled_from([{}, {"gap": 3}, {"gap": 3, "block": 50}, {"block": [3, 4]}]))
def test_blocks_are_rebuilt_from_their_swaps(seed, options):
    features = torch.tensor([*range(119), *([119] if "gap" in options else [3])]) + 0.5
    dataset = TensorDataset(features, features)
    data, plan = TrainingData(DataLoader(dataset, 4)), BlockPlan(seed=seed, **options)
    (block,) = plan.draw(data, dataset)
    (rebuilt,) = plan.around([block.swap], data, dataset)
    assert rebuilt == block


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
        draw([[1, 2, 3]])
