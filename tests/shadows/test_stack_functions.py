import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.func import vmap

from torchstab.shadows.stack_functions import StackFunctions


@given(st.lists(st.sampled_from([-100, 0, 1, 2]), min_size=8, max_size=8))
def test_cross_entropy_is_torchs_with_ignored_labels_too(labels):
    logits = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(labels).view(2, 4)
    with StackFunctions():
        found = vmap(F.cross_entropy)(logits, labels)
    expected = torch.stack(list(map(F.cross_entropy, logits, labels)))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("function", [F.linear, lambda *both: F.mse_loss(*both[:2])])
def test_autocast_gives_the_type_that_it_gives_alone(function):
    inputs = torch.ones(2, 3, 3), torch.ones(2, 3, 3), torch.ones(2, 3)
    with torch.autocast("cpu"):
        alone = function(*(each[0] for each in inputs))
        with StackFunctions():
            assert vmap(function)(*inputs).dtype == alone.dtype
