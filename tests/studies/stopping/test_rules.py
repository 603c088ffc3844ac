import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchstab.rules import CrossingRule, MinimumRule, WithinNoiseRule

readings = st.lists(st.tuples(st.floats(0, 10), st.floats(-10, 10)), min_size=1, max_size=30)


def follow(rule, errors, stabilities):
    for error, stability in zip(errors, stabilities, strict=True):
        rule.update(error + stability, stability)
    return rule


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=30))
def test_without_stability_the_first_least_value_is_the_best(values):
    assert follow(MinimumRule(), values, [0.0] * len(values)).best_check == np.argmin(values) + 1


@pytest.mark.parametrize(("best", "patience", "stop"), [(3, None, 13), (41, None, 62), (41, 2, 43)])
def test_patience_is_ten_checks_or_half_the_best_unless_given(best, patience, stop):
    rule = MinimumRule(patience)
    while not rule.should_stop:
        rule.update(abs(rule.checks + 1 - best))
    assert (rule.best_check, rule.checks) == (best, stop)


def test_stability_is_averaged_with_weights_that_grow_as_the_square_of_the_check():
    stabilities = np.random.default_rng(0).uniform(1, 1.5, 20)
    k = np.arange(1, 21)
    rule = follow(MinimumRule(), [0.25] * 20, stabilities)
    assert rule.smoothed_value == pytest.approx(0.25 + np.average(stabilities, weights=k * (k + 1)))


@pytest.mark.parametrize("checks", [50, 500])
def test_the_lag_is_a_quarter_of_the_run_at_any_rate_of_checks(checks):
    # Error 1/t plus stability t is least at t = 1. Lagged to 3t/4, it is least at sqrt(4/3).
    t = np.linspace(0, 2, checks + 1)[1:]
    rule = follow(MinimumRule(), 1 / t, t)
    assert t[rule.best_check - 1] == pytest.approx(math.sqrt(4 / 3), abs=2 / checks)


def test_one_lucky_check_of_the_shadow_is_not_kept():
    errors, stabilities = np.linspace(1.0, 0.8, 20), np.full(20, 0.5)
    stabilities[9] = 0.3
    assert np.argmin(errors + stabilities) == 9
    assert follow(MinimumRule(), errors, stabilities).best_check == 20


@pytest.mark.parametrize("spike", [1e9, -1e9])
def test_a_wild_first_check_does_not_outweigh_the_rest(spike):
    t = np.linspace(0, 3, 61)[1:]
    errors, stabilities = 1 / t, t.copy()
    calm = follow(MinimumRule(), errors, stabilities).best_check
    errors[0], stabilities[0] = 2e9, spike
    assert abs(follow(MinimumRule(), errors, stabilities).best_check - calm) <= 1


@given(readings)
def test_the_best_is_never_before_the_least_held_out_loss(pairs):
    rule = follow(MinimumRule(), *zip(*pairs, strict=True))
    assert rule.best_check >= np.argmin([error + stability for error, stability in pairs]) + 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_reading_that_is_not_finite_is_passed_over(bad):
    rule = follow(MinimumRule(), [3.0, 0.0, 2.0], [1.0, bad, 1.0])
    assert (rule.best_check, rule.smoothed_value) == (3, 3.0)


def test_warmup_checks_are_neither_kept_nor_averaged():
    rule = follow(MinimumRule(warmup=1), [0.0, 2.0], [0.6, 1.0])
    assert (rule.best_check, rule.smoothed_value) == (2, 3.0)


@given(readings, readings)
def test_a_resumed_rule_goes_on_as_an_unbroken_one(before, after):
    file = io.BytesIO()
    torch.save(follow(MinimumRule(), *zip(*before, strict=True)).state_dict(), file)
    file.seek(0)
    resumed = MinimumRule()
    resumed.load_state_dict(torch.load(file, weights_only=True))
    follow(resumed, *zip(*after, strict=True))
    assert vars(resumed) == vars(follow(MinimumRule(), *zip(*before, *after, strict=True)))


def test_crossing_keeps_the_first_check_of_the_streak_that_fires():
    rule = CrossingRule(patience=2)
    fired = []
    for stability in (0.5, 1.0, 0.5, 1.5, 2.0):
        rule.update(stability, optimization_error=1.0)
        fired.append(rule.should_stop)
    assert (fired, rule.best_check) == ([False, False, False, False, True], 4)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=1, max_size=30))
def test_the_kept_check_is_the_latest_within_its_margin_of_the_lowest(checks):
    rule = WithinNoiseRule()
    for score, margin in checks:
        rule.update(score, margin)
    scores, margins = np.array(checks).T
    lowest = scores.argmin()
    within = np.flatnonzero(scores < scores.min() + margins)
    assert (rule.lowest_check, rule.best_check) == (lowest + 1, max([lowest, *within]) + 1)


@pytest.mark.parametrize(
    ("lowest", "patience", "stop"), [(3, None, 13), (41, None, 82), (41, 2, 43)]
)
def test_a_flat_score_runs_out_of_patience_though_every_check_is_kept(lowest, patience, stop):
    rule = WithinNoiseRule(patience)
    while not rule.should_stop:
        rule.update(max(lowest - rule.checks - 1, 0), margin=0.1)
    assert rule.best_check == rule.checks == stop
