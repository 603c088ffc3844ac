"""Means, errors, temperatures and metrics of tables that no model made."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy

from tests.measures.harness import seeded
from torchstab.answers.estimates import Scores
from torchstab.measures import classes
from torchstab.measures.metrics import metric_scores
from torchstab.measures.table import TEMPERATURES, ClassLoss, LossTable, Task


def scores(values, weights=None, units=None):
    values = torch.as_tensor(values, dtype=torch.float64)
    weights = torch.ones_like(values) if weights is None else torch.as_tensor(weights)
    return Scores(values, weights, torch.arange(len(values)) if units is None else units)


def table_of(outputs, targets, task=Task.MULTI_CLASS, keys=None, **loss):
    size, is_binary = len(outputs), task is not Task.MULTI_CLASS
    ones = torch.ones(size, dtype=torch.float64)
    return LossTable(
        keys or list(range(size)),
        torch.zeros(size, dtype=torch.long),
        torch.arange(size),
        ones,
        ones,
        ones,
        task,
        outputs=outputs,
        targets=targets,
        counted=torch.ones(targets.shape if is_binary else size, dtype=torch.bool),
        rows=torch.arange(size),
        class_loss=ClassLoss(is_binary, **loss),
    )


@given(st.integers(2, 40), st.integers(0, 99))
def test_a_paired_difference_is_students(size, seed):
    first, second = np.random.default_rng(seed).normal(size=(2, size))
    found = scores(first).minus(scores(second))
    assert [found.low, found.high] == pytest.approx(
        list(stats.ttest_rel(first, second).confidence_interval())
    )


@given(st.integers(2, 20), st.integers(1, 5), st.integers(0, 99))
def test_copies_in_one_unit_add_no_certainty(size, copies, seed):
    values = np.random.default_rng(seed).normal(size=size)
    units = 7 * torch.arange(size).repeat(copies)
    found = scores(np.tile(values, copies), units=units).estimate()
    assert (found.value, found.error) == pytest.approx((values.mean(), stats.sem(values)))


def test_the_error_of_a_weighted_mean_is_its_spread_over_samples():
    rng = np.random.default_rng(0)
    weights = rng.choice([1.0, 9.0], (500, 200))
    found = [scores(rng.normal(w / 4), w).estimate() for w in weights]
    spread = np.std([estimate.value for estimate in found])
    assert np.mean([estimate.error for estimate in found]) == pytest.approx(spread, rel=0.08)


def test_a_pair_counts_only_examples_that_count_in_both():
    first = scores([math.nan, 5, 7, 100], [0.0, 1, 1, 1])
    assert first.minus(scores([1, 2, 2, math.nan], [1.0, 1, 1, 0])).value == 4


@pytest.mark.parametrize("weights", [[0.0, 0.0], [0.0, 1.0]])
def test_fewer_than_two_units_have_no_interval(weights):
    found = scores([1, 2], weights).estimate()
    assert math.isnan(found.low)
    assert found.value == 2 if weights[1] else math.isnan(found.value)


@given(st.integers(11, 19), st.floats(0.2, 20))
def test_the_best_temperature_turns_a_fixed_margin_into_the_share_that_is_right(right, margin):
    targets = (torch.arange(20) < right).float()
    expected = margin / math.log(right / (20 - right))
    binary = table_of(torch.full((20,), margin), targets, Task.BINARY)
    assert classes.best_temperature(binary) == pytest.approx(expected, rel=2e-2)
    two = table_of(torch.tensor([0, margin]).expand(20, 2), targets.long())
    assert classes.best_temperature(two) == pytest.approx(expected, rel=2e-2)


def test_soft_labels_give_back_the_temperature_that_made_them():
    logits = 3 * torch.randn(30, 4, generator=seeded())
    soft = table_of(logits, (logits / 2.5).softmax(1))
    several = table_of(logits, (logits / 2.5).sigmoid(), Task.MULTI_LABEL)
    assert [classes.best_temperature(t) for t in (soft, several)] == pytest.approx([2.5] * 2, 5e-3)


def test_separable_examples_do_not_make_a_model_certain():
    table = table_of(torch.eye(2).repeat(9, 1), torch.arange(2).repeat(9))
    assert classes.tempered(table, classes.best_temperature(table)).mean == pytest.approx(
        0.05, 1e-3
    )
    table.outputs *= 30
    assert classes.best_temperature(table) == 1.0


def test_a_model_worse_than_chance_is_flattened_to_chance():
    table = table_of(-torch.eye(3), torch.arange(3))
    found = classes.tempered(table, classes.best_temperature(table)).mean
    assert found == pytest.approx(math.log(3), abs=0.01)


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_logits_that_say_nothing_have_temperature_one(value):
    assert classes.best_temperature(table_of(torch.full((3, 3), value), torch.arange(3))) == 1.0


@given(st.floats(0.25, 11), st.sampled_from([0.3, 3.0, 10.0]))
def test_losses_between_the_stored_temperatures_are_interpolated(temperature, scale):
    logits, targets = scale * torch.randn(50, 30, generator=seeded()), torch.arange(50) % 30
    logits[range(40), targets[:40]] += 3 * scale
    table = table_of(logits, targets)
    losses = [F.cross_entropy(logits / t, targets, reduction="none") for t in TEMPERATURES]
    table.summary = torch.stack([*losses, logits.argmax(1) == targets], 1)
    expected = F.cross_entropy(logits / temperature, targets).item()
    assert classes.tempered(table, temperature).mean == pytest.approx(expected, rel=2e-3)


def test_the_jackknife_of_accuracy_is_the_error_of_a_mean():
    targets = torch.arange(20) % 3
    tables = [table_of(torch.randn(20, 3, generator=seeded(i)), targets) for i in range(2)]
    first, second = (metric_scores(t, MulticlassAccuracy(3, average="micro")) for t in tables)
    right = [(t.outputs.argmax(1) == targets).double().numpy() for t in tables]
    assert first.mean == pytest.approx(right[0].mean())
    assert first.minus(second).error == pytest.approx(stats.sem(right[0] - right[1]), rel=1e-4)


def test_the_jackknife_of_an_area_under_the_curve_is_near_its_known_error():
    targets = (torch.arange(400) < 200).float()
    outputs = torch.randn(8, 400, generator=seeded())
    found = [metric_scores(table_of(x, targets, Task.BINARY), BinaryAUROC()) for x in outputs]
    errors = [one.estimate().error for one in found]
    assert np.mean(errors) == pytest.approx(math.sqrt(401 / 12 / 200**2), rel=0.15)
