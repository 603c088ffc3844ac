import numpy as np
import pytest
import torch

from torchstab.data.description import DataDescription


def test_what_one_study_says_holds_for_the_run():
    merged = DataDescription.merged(
        [DataDescription(gap=0, groups=[1, 2]), DataDescription(deduplicate=False)]
    )
    assert (merged.gap, merged.groups, merged.deduplicate) == (0, [1, 2], False)


def test_equal_groups_agree_whatever_holds_them():
    given = [[1, 2], np.array([1, 2]), torch.tensor([1, 2])]
    assert DataDescription.merged([DataDescription(each) for each in given]).groups == [1, 2]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("groups", [1, 2], [1, 1]),
        ("gap", 0, 3),
        ("stratify", False, [0, 1]),
        ("deduplicate", True, False),
        ("eval_dataset", [torch.ones(2)], [torch.zeros(2)]),
        ("example_key", str, repr),
        ("predict", max, min),
    ],
)
def test_two_that_disagree_are_refused(name, first, second):
    with pytest.raises(ValueError, match=f"different {name}="):
        DataDescription.merged([DataDescription(**{name: each}) for each in (first, second)])
