import numpy as np
import pytest
import torch
from scipy import stats

from torchstab.answers.estimates import Scores
from torchstab.studies.audit import intervals

SIZE = 200
FOLD_OF = torch.arange(SIZE) % 5


def scores(values):
    return Scores(torch.as_tensor(values), torch.ones(len(values)), torch.arange(len(values)))


def test_a_stable_run_gets_students_interval():
    losses = np.random.default_rng(0).exponential(size=SIZE)
    found = intervals.of_loss(scores(losses), scores(losses), 5)
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(losses, 0).confidence_interval()
    )


def test_a_run_that_memorizes_gets_nadeau_and_bengios_error_and_room_to_be_better():
    losses = np.random.default_rng(0).exponential(size=SIZE)
    found = intervals.of_loss(scores(losses), scores(0 * losses), 5)
    assert found.error == pytest.approx(stats.sem(losses) * np.sqrt((1 / 5 + 1 / 4) / (1 / 5)))
    assert (found.value - found.low) - (found.high - found.value) == pytest.approx(
        losses.mean() / 6
    )


def test_intervals_cover_the_risk_of_least_squares():
    """With 30 features the shadows' risk is well above the model's. Both have closed forms."""
    rng, covered, gaps = np.random.default_rng(0), [], []
    for _ in range(150):
        x, y = rng.normal(size=(SIZE, 30)), rng.normal(size=SIZE)
        weights, heldout = np.linalg.lstsq(x, y)[0], np.empty(SIZE)
        for fold in range(5):
            out = np.flatnonzero(FOLD_OF.numpy() == fold)
            rows = np.arange(SIZE)
            rows[out] = (out + 1) % SIZE
            heldout[out] = (x[out] @ np.linalg.lstsq(x[rows], y[rows])[0] - y[out]) ** 2
        arguments = scores(heldout), scores((x @ weights - y) ** 2), 5
        found, gap = intervals.of_loss(*arguments), intervals.of_gap(*arguments)
        covered.append(found.low <= 1 + weights @ weights <= found.high)
        gaps.append(gap.low <= 30 / (SIZE - 31) + 30 / SIZE <= gap.high)
    assert 0.92 <= np.mean(covered) < 1
    assert np.mean(gaps) >= 0.85


def test_an_accuracy_with_no_errors_is_not_certain():
    found = intervals.of_share(scores(np.ones(SIZE)), scores(np.ones(SIZE)), 5)
    exact = stats.binomtest(SIZE, SIZE, alternative="greater").proportion_ci()
    assert (found.low, found.high) == pytest.approx((exact.low, 1), abs=1e-3)


def test_chance_in_training_is_not_taken_for_a_difference_and_a_real_one_is_found():
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        first, second = (rng.normal(size=SIZE) + 0.5 * rng.normal(size=5)[FOLD_OF] for _ in "12")
        same, apart = (
            intervals.of_difference(scores(first + shift), scores(second), FOLD_OF, 5)
            for shift in (0, 2)
        )
        paired = stats.ttest_rel(first, second).pvalue < 0.05
        found.append((paired, same.low * same.high > 0, apart.low > 0))
    by_pairing, false, true = np.mean(found, 0)
    assert by_pairing > 0.4
    assert false <= 0.07
    assert true > 0.95
