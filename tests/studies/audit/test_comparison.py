from dataclasses import replace
from functools import cache

import pytest
from sklearn import metrics
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from tests.studies.audit.runs import CLASSES, MULTI_CLASS, X
from torchstab import Audit, Monitor, compare


@cache
def audited(lr=0.03, seed=0, scale=1, **options):
    audit = Audit(**{"folds": 5, "metric": MulticlassF1Score(3), "every_n_steps": 99} | options)
    replace(MULTI_CLASS, lr=lr, inputs=scale * X).train(audit, seed=seed)
    return audit


@pytest.mark.parametrize("by", ["loss", "accuracy", "metric"])
def test_a_run_that_learnt_beats_one_that_did_not(by):
    audits = {"slow": audited(lr=1e-5), "fast": audited()}
    table = compare(audits, by=by)
    assert list(table) == ["value", "difference", "low", "high"]
    values = {name: audit.estimates()[by].value for name, audit in audits.items()}
    assert table["value"].to_dict() == pytest.approx(values)
    assert table.loc["fast"].tolist()[1:] == [0, 0, 0]
    _, difference, low, high = table.loc["slow"]
    assert low < difference == pytest.approx(values["slow"] - values["fast"])
    assert low * high > 0


def test_the_gap_is_compared_example_by_example():
    slow, fast = audited(lr=1e-5), audited()
    differences = fast.examples()["memorization"] - slow.examples()["memorization"]
    row = compare({"slow": slow, "fast": fast}).loc["fast"]
    assert row["difference"] == pytest.approx(differences.mean())
    by_fold = differences.groupby(fast.examples()["fold"]).mean()
    reach = 2.776 * (differences.sem() ** 2 + by_fold.sem() ** 2) ** 0.5
    assert row["high"] - row["difference"] == pytest.approx(reach, rel=1e-3)


def test_two_seeds_of_one_setup_are_not_told_apart():
    table = compare({"one": audited(), "other": audited(seed=1)}, by="gap")
    assert ((table["low"] <= 0) & (table["high"] >= 0)).all()


def test_beside_the_gap_stands_the_loss_and_the_table_says_what_it_compares():
    table = compare({"slow": audited(lr=1e-5), "fast": audited()})
    assert table["loss"]["fast"] == pytest.approx(audited().estimates()["loss"].value)
    assert table["loss"].idxmin() != table["value"].idxmin()
    assert str(table).startswith("gap")


def test_any_metric_can_be_compared_after_the_fit_and_shows_what_is_better():
    audits = {"slow": audited(lr=1e-5), "fast": audited()}
    for metric in (metrics.balanced_accuracy_score, metrics.log_loss):
        assert compare(audits, by=metric).loc["fast", "difference"] == 0
    with pytest.raises(ValueError, match='Pass mode="min" or "max"'):
        compare(audits, by=lambda outputs, targets: outputs.std())
    assert compare(audits, by=metrics.log_loss, mode="max").loc["slow", "difference"] == 0


def test_a_torchmetrics_metric_for_which_higher_is_better_makes_the_highest_the_best():
    audits = {"slow": audited(lr=1e-5), "fast": audited()}
    table = compare(audits, by=MulticlassAccuracy(audits["fast"].probabilities().shape[1]))
    assert table.loc["slow", "difference"] < table.loc["fast", "difference"] == 0
    assert "loss" not in table


def test_audits_of_other_inputs_are_paired_and_of_other_targets_are_not():
    assert compare({"one": audited(), "other": audited(scale=2)}, by="loss")["high"].max() > 0
    other = Audit(audited().splits(), every_n_steps=99)
    replace(MULTI_CLASS, targets=CLASSES).train(other, epochs=1)
    with pytest.raises(ValueError, match="different targets"):
        compare({"one": audited(), "other": other})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: audited(folds=3), "different folds"),
        (lambda: audited(stratify=False), "different folds"),
        (audited, "are one audit"),
        (Audit, "has no results"),
        (Monitor, "is a Monitor, not an audit"),
    ],
)
def test_what_cannot_be_paired_is_refused(other, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare({"one": audited(), "other": other()})


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="two or more audits by name"):
        compare([audited(), audited(seed=1)])
    with pytest.raises(ValueError, match="has no 'f1'"):
        compare({"one": audited(), "other": audited(seed=1)}, by="f1")
