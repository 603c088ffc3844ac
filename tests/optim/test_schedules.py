"""The step-size schedules and the batch samplers."""

from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.optim.harness import network, train
from torchstab.optim import (
    FixedBatchSampler,
    PowerDecayLR,
    ProximalLR,
    ProximalPoint,
    TwoPhaseBatchSampler,
)


def rates(model, optimizer, scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        train(model, optimizer, 1, scheduler)
    return seen


@pytest.mark.parametrize("power", [0, 0.3, 1])
def test_power_decay(power):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    found = rates(model, optimizer, PowerDecayLR(optimizer, power), 6)
    assert found == pytest.approx([0.1 * t**-power for t in range(1, 7)])


def test_power_decay_follows_a_warm_up():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stages = [lr_scheduler.ConstantLR(optimizer, 0.5, 2), PowerDecayLR(optimizer, 1)]
    found = rates(model, optimizer, lr_scheduler.SequentialLR(optimizer, stages, [2]), 5)
    assert found == pytest.approx([0.05, 0.05, 0.1, 0.1 / 2, 0.1 / 3])


@pytest.mark.parametrize(("restart", "weights"), [(None, [1, 2, 3, 4, 5]), (3, [1, 2, 3, 1, 2])])
def test_the_proximal_weight_grows_linearly_in_each_phase(restart, weights):
    model = network()
    optimizer = ProximalPoint(model.parameters(), 1, max_iter=1, restart_after=restart)
    assert [1 / lr for lr in rates(model, optimizer, ProximalLR(optimizer), 5)] == pytest.approx(
        weights
    )


def test_fixed_batches_keep_their_members_and_change_their_order():
    def epochs():
        generator = torch.Generator().manual_seed(0)
        sampler = FixedBatchSampler(range(23), 4, generator=generator)
        loader = DataLoader(range(23), batch_sampler=sampler)
        assert len(loader) == 6
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    first, second = epochs()
    assert first != second
    assert sorted(first) == sorted(second) == [list(range(23))[i : i + 4] for i in range(0, 23, 4)]
    assert epochs() == [first, second]


@given(st.integers(1, 5), st.integers(5, 10), st.integers(20, 40), st.booleans())
def test_two_phases_cut_up_only_the_first_batch(small, large, size, drop_last):
    sampler = TwoPhaseBatchSampler(range(size), large, small, drop_last)
    batches = list(sampler)
    first, second = batches[: sampler.first_phase_steps], batches[sampler.first_phase_steps :]
    assert len(batches) == len(sampler)
    assert list(chain(*batches)) == list(range(size - size % large * drop_last))
    assert max(map(len, first)) == small
    assert sum(map(len, first)) == len(second[0]) == large


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: TwoPhaseBatchSampler(range(9), 4, 5), "at most batch_size"),
        (lambda: TwoPhaseBatchSampler(range(9), 9, 3), "second phase"),
        (lambda: TwoPhaseBatchSampler(range(9), 4, 0), "small_batch_size"),
        (lambda: FixedBatchSampler(range(9), 0), "batch_size"),
        (lambda: PowerDecayLR(torch.optim.SGD(network().parameters()), -1), "power"),
    ],
)
def test_bad_arguments_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
