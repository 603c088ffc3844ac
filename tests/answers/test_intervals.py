import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.answers.tables import scores
from torchstab.answers.intervals import (
    Measurement,
    Widening,
    dominant_units,
    of_difference,
    of_gap,
)

SIZE = 200
FOLD_OF = torch.arange(SIZE) % 5
STABLE = Widening()


def test_a_figure_without_limits_gets_students_interval():
    values = np.random.default_rng(0).normal(size=SIZE)
    found = Measurement(scores(values)).estimate(STABLE)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected)


def test_intervals_cover_the_risk_of_least_squares():
    """With 30 features the shadows' risk is well above the model's. Both have closed forms."""
    rng, covered, gaps = np.random.default_rng(0), [], []
    for _ in range(150):
        x, y = rng.normal(size=(SIZE, 30)), rng.normal(size=SIZE)
        weights, heldout = np.linalg.lstsq(x, y)[0], np.empty(SIZE)
        for fold in range(5):
            out = FOLD_OF.numpy() == fold
            heldout[out] = (x[out] @ np.linalg.lstsq(x[~out], y[~out])[0] - y[out]) ** 2
        losses = scores(heldout), scores((x @ weights - y) ** 2)
        widening = Widening.of(*losses, 5)
        found, gap = Measurement.of_loss(*losses).estimate(widening), of_gap(*losses, widening)
        covered.append(found.low <= 1 + weights @ weights <= found.high)
        gaps.append(gap.low <= 30 / (SIZE - 31) + 30 / SIZE <= gap.high)
    assert 0.92 <= np.mean(covered) < 1
    assert np.mean(gaps) >= 0.85


def test_a_loss_with_a_heavy_tail_is_covered_far_more_often_than_by_student():
    samples, mean = np.random.default_rng(0).lognormal(0, 2, (300, SIZE)), np.exp(2)
    ours = [Measurement.of_loss(scores(each)).estimate(STABLE) for each in samples]
    student = stats.ttest_1samp(samples, mean, axis=1).pvalue > 0.05
    assert np.mean([e.low <= mean <= e.high for e in ours]) > 0.87 > 0.8 > student.mean()


def test_a_squared_error_on_log_normal_targets_is_covered():
    targets = stats.lognorm(1.1)
    samples = (targets.rvs((400, SIZE), random_state=0) - targets.mean()) ** 2
    found = [Measurement.of_loss(scores(each)).estimate(STABLE) for each in samples]
    assert np.mean([each.low <= targets.var() <= each.high for each in found]) > 0.85


def test_a_tail_so_heavy_that_few_losses_pass_their_mean_is_allowed_for():
    targets = stats.lognorm(1.1)
    samples = (targets.rvs((400, 60), random_state=0) - targets.mean()) ** 2
    found = [Measurement.of_loss(scores(each)).estimate(STABLE) for each in samples]
    assert np.mean([each.low <= targets.var() <= each.high for each in found]) > 0.82


@pytest.mark.parametrize(
    ("residuals", "least", "most"),
    [(stats.norm, 0, 0), (stats.laplace, 0, 0.1), (stats.lognorm(1.1), 0.9, 1)],
    ids=["normal", "Laplace", "log-normal"],
)
def test_only_a_heavy_tail_has_dominant_examples(residuals, least, most):
    samples = (residuals.rvs(size=(200, SIZE), random_state=0) - residuals.mean()) ** 2
    assert least <= np.mean([dominant_units(scores(each)) > 0 for each in samples]) <= most


@pytest.mark.parametrize("constant", [0, -7, 100])
def test_dominant_examples_are_counted_by_group_whatever_the_floor(constant):
    losses = np.r_[[30.0] * 4, [1.0] * 95, [0.0] * 101] + constant  # 120 of 215 is over half.
    assert dominant_units(scores(losses)) == 4
    assert dominant_units(scores(losses, torch.arange(SIZE) // 2)) == 2
    assert dominant_units(scores(np.full(SIZE, constant))) == 0


def test_a_constant_in_the_loss_only_shifts_its_interval():
    losses = np.random.default_rng(0).exponential(size=SIZE)
    first, second = (Measurement.of_loss(scores(losses + c)).estimate(STABLE) for c in (0, -7))
    assert (second.low + 7, second.high + 7) == pytest.approx((first.low, first.high))


@given(st.integers(10, 300), st.floats(0, 1))
def test_a_share_gets_about_the_exact_binomial_interval(size, share):
    right = round(share * size)
    found = Measurement.of_share(scores(np.arange(size) < right)).estimate(STABLE)
    exact = stats.binomtest(right, size).proportion_ci()
    assert 0 <= found.low <= found.value <= found.high <= 1
    assert (found.low, found.high) == pytest.approx(exact, abs=0.16 * (exact.high - exact.low))


def test_copies_in_a_group_add_no_certainty_to_a_share():
    alone = Measurement.of_share(scores(np.ones(13))).estimate(STABLE)
    copied = Measurement.of_share(scores(np.ones(130), torch.arange(130) % 13)).estimate(STABLE)
    assert copied.low == pytest.approx(alone.low) == pytest.approx(0.025 ** (1 / 13))


def test_groups_that_each_err_a_little_do_not_lead_to_expect_one_that_errs_throughout():
    right = np.random.default_rng(0).random((60, 100)) < 0.95
    each = scores(right.flatten(), torch.arange(60).repeat_interleave(100))
    found = Measurement.of_share(each).estimate(STABLE)
    low, high = stats.ttest_1samp(right.mean(1), 0).confidence_interval()
    assert high - low < found.high - found.low < 1.8 * (high - low)


def test_uneven_groups_are_covered():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        units = np.repeat(np.arange(15), rng.lognormal(2, 1.2, 15).astype(int) + 1)
        values = rng.normal(size=15)[units] + 0.3 * rng.normal(size=len(units))
        found = Measurement(scores(values, torch.tensor(units))).estimate(STABLE)
        covered.append(found.low <= 0 <= found.high)
    assert np.mean(covered) > 0.92


def test_chance_in_training_is_not_taken_for_a_difference_and_a_real_one_is_found():
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        first, second = (rng.normal(size=SIZE) + 0.5 * rng.normal(size=5)[FOLD_OF] for _ in "12")
        same, apart = (
            of_difference(scores(first + shift), scores(second), FOLD_OF, 5) for shift in (0, 2)
        )
        paired = stats.ttest_rel(first, second).pvalue < 0.05
        found.append((paired, same.low * same.high > 0, apart.low > 0))
    by_pairing, false, true = np.mean(found, 0)
    assert by_pairing > 0.4
    assert false <= 0.07
    assert true > 0.95


def test_intervals_hold_where_each_training_run_ends_at_another_accuracy():
    rng, fold_of, held = np.random.default_rng(0), torch.arange(2000) % 5, []
    for _ in range(600):
        *shadows, model = rng.normal(0.8, 0.05, 6)
        found = Measurement.of_share(scores(rng.random(2000) < np.array(shadows)[fold_of]))
        both = found.estimate(STABLE), found.estimate(STABLE, fold_of)
        held.append([each.low <= model <= each.high for each in both])
    by_examples, by_folds = np.mean(held, 0)
    assert by_examples < 0.4 < 0.8 < by_folds


def test_a_model_that_is_behind_its_shadows_on_its_own_examples_is_in_the_interval():
    right = scores((torch.arange(1000) % 10 > 0).double())
    found = Measurement.of_share(right, trained=0.7).estimate(Widening(1.0, 1 / 9))
    assert found.low < 0.7 < 0.9 < found.high < 0.93
