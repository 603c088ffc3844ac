import copy
import types

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torchstab.isolation.equality import are_equal

nested = st.recursive(
    st.integers(0, 2) | st.sampled_from("ab") | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(nested, nested)
def test_plain_values_are_equal_when_python_says_so(first, second):
    assert are_equal(first, second) == (first == second)
    assert are_equal(first, copy.deepcopy(first))


class Holder:
    def __init__(self, value):
        self.value, self.again = value, self


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.tensor([x, torch.nan]),
        lambda x: torch.eye(3)[int(x)].to_sparse(),
        lambda x: np.array([x, np.nan]),
        lambda x: np.array([[x], "text"], dtype=object),
        lambda x: pd.DataFrame({"x": [x, np.nan]}),
        lambda x: types.SimpleNamespace(x=x),
        lambda x: (x, float("nan")),
        lambda x: lambda: x,
        lambda x: {x},
        Holder,
    ],
)
def test_a_value_is_compared_however_it_is_held(make):
    assert are_equal(make(1.0), make(1.0))
    assert not are_equal(make(1.0), make(2.0))


def test_types_and_shapes_count():
    assert not are_equal([1, 2], [1.0, 2])
    assert not are_equal(torch.zeros(1), torch.zeros(1, 1))
    assert not are_equal([nn.Linear(1, 1)], [nn.Linear(1, 1)])
