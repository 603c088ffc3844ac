"""What a run does with related examples, from the arguments to the summary."""

import pytest
import torch
from sklearn.model_selection import TimeSeriesSplit

from tests.data.splitting import noise
from tests.studies.stopping.runs import mlp, squared_error, train, values
from torchstab import Audit, Stopping

PATIENTS = torch.arange(40).repeat_interleave(5)
DIAGNOSES = (noise(40, seed=2) > 0).long()[PATIENTS]
SCANS = noise(40, 10)[PATIENTS] + 0.05 * noise(200, 10, seed=1)
WINDOWS = noise(300).cumsum(0).unfold(0, 11, 1)


@pytest.mark.parametrize(
    ("described", "is_chance", "said"),
    [
        ({}, True, "near copies of each other, in 40 sets of up to 5"),
        ({"deduplicate": False, "groups": PATIENTS}, True, "in 40 groups"),
        ({"deduplicate": False}, False, "were not looked for"),
    ],
)
@pytest.mark.filterwarnings("ignore:The held-out loss only tracks")
def test_what_the_stopping_rule_is_told_holds_for_the_audit_beside_it(described, is_chance, said):
    audit, stopping = Audit(), Stopping(restore_best=False, **described)
    train([audit, stopping], mlp(), (SCANS, DIAGNOSES), epochs=8, lr=0.05)
    assert (audit.estimates()["accuracy"].value < 0.7) == is_chance
    assert stopping.shadows == []
    assert " ".join(audit.summary().split()).count(said) == 1


def test_studies_that_describe_the_data_differently_are_refused():
    with pytest.raises(ValueError, match="different gap="):
        train([Audit(gap=1), Stopping(gap=2)], mlp())


@pytest.mark.filterwarnings("ignore:The held-out loss only tracks")
def test_windows_are_named_in_the_summary_and_a_backtest_serves_both_studies():
    data = WINDOWS[:, :10].clone(), WINDOWS[:, 10].clone()
    alone, drawn, backtest, beside = (
        Stopping(),
        Audit(),
        Audit(TimeSeriesSplit(3, gap=10)),
        Stopping(),
    )
    for studies in ([alone], [drawn], [backtest, beside]):
        train(studies, mlp(outputs=1), data, squared_error, epochs=2)
    assert "gap=10" in alone.summary()
    assert "also train on the future" in " ".join(drawn.summary().split())
    assert "future" not in backtest.summary()
    assert beside.best_score in values(beside, "score")
    assert backtest.examples()["heldout_loss"].isna().sum() == 290 - 3 * (290 // 4)
