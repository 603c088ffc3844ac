import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchstab import Swap
from torchstab.swaps import draw_swaps


@given(
    st.integers(2, 40).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n))), st.integers(0)
)
def test_drawn_swaps_are_distinct_and_none_is_null(sizes, seed):
    size, count = sizes
    candidates = range(100, 100 + size)
    swaps = draw_swaps(count, candidates, seed=seed)
    taken, fresh = ({getattr(s, part)[0] for s in swaps} for part in ("indices", "replacements"))
    assert len(taken) == len(fresh) == count
    assert taken | fresh <= set(candidates)
    assert not any(swap.is_null for swap in swaps)
    assert swaps == draw_swaps(count, candidates, seed=seed)


def test_arrays_and_tensors_give_plain_indices():
    assert Swap(torch.tensor([3, 8]), np.array([7, 1])) == Swap([3, 8], [7, 1])
    assert type(Swap(np.int64(3), torch.tensor(7)).indices[0]) is int


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [3]), "one replacement for each"),
        (([], []), "at least one"),
        (([1, 1], [2, 3]), "twice"),
        (([1, 2], [2, 3]), "inside the block"),
        ((1.5, 2), "integer"),
        ((torch.tensor([True, False]), [2, 3]), "integer"),
    ],
)
def test_bad_swaps(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Swap(*arguments)
