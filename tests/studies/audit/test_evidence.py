import math

import pytest
import torch

from torchstab.studies.audit.flags import Evidence
from torchstab.studies.audit.record import Record


def test_evidence_counts_up_to_twice_the_best_check_and_again_after_a_new_best():
    evidence = Evidence()
    counted = [evidence.admits(loss) for loss in (3, 2, 2.5, 2.6, 2.7, 2.8, 1, 4)]
    assert counted == [True] * 4 + [False] * 2 + [True] * 2


def test_evidence_weighs_the_checks_that_scored_an_example_by_their_number():
    evidence = Evidence()
    evidence.admits(1.0)
    evidence.add(torch.tensor([4.0, math.nan, math.nan]), torch.tensor([0.0, 0.0, 0.0]))
    stored = Record(evidence=evidence).state_dict()
    evidence.admits(1.0)
    evidence.add(torch.tensor([1.0, 8.0, math.nan]), torch.tensor([3.0, 4.0, 0.0]))
    expected = [2, 8, math.nan, 2, 4, math.nan]
    assert evidence.means().flatten().tolist() == pytest.approx(expected, nan_ok=True)
    assert stored["evidence"]["totals"][0, 0] == 4
