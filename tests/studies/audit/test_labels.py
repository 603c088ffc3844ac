import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from torchstab.studies.audit.labels import FLAGGED, Evidence, class_scores, outlier_scores, unlearnt


def scored(probabilities, labels):
    return class_scores(probabilities, probabilities, labels)


def noisy_problem(noise, size=3000, seed=0):
    """Probabilities as a perfect model of the noisy labels would give them, with those labels."""
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(len(noise), (size,), generator=generator)
    labels = torch.multinomial(noise[classes], 1, generator=generator)[:, 0]
    return noise[classes], labels, labels != classes


@pytest.mark.parametrize(
    "noise",
    [0.7 * torch.eye(4) + 0.075, 0.75 * torch.eye(4) + 0.25 * torch.eye(4).roll(1, 1)],
    ids=["uniform", "confused"],
)
def test_exactly_the_wrong_labels_are_flagged_where_classes_are_separable(noise):
    probabilities, labels, is_wrong = noisy_problem(noise)
    assert torch.equal(scored(probabilities, labels) < FLAGGED, is_wrong)


def test_a_common_confusion_is_doubted_more_than_a_rare_one():
    noise = torch.tensor([[0.8, 0.2, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]])
    probabilities, labels, _ = noisy_problem(noise)
    probabilities[:2], labels[:2] = torch.tensor([0.6, 0.2, 0.2]), torch.tensor([1, 2])
    scores = scored(probabilities, labels)
    assert scores[0] < FLAGGED < scores[1]


def test_a_model_that_knows_nothing_flags_nothing():
    assert (scored(torch.full((200, 5), 0.2), torch.arange(200) % 5) > FLAGGED).all()


def test_a_rare_class_that_was_not_learnt_is_told_from_wrong_labels():
    labels = (torch.arange(400) % 20 == 0).long()
    scores = scored(torch.tensor([0.95, 0.05]).repeat(400, 1), labels)
    assert torch.equal(unlearnt(scores, labels), labels == 1)
    probabilities, labels, _ = noisy_problem(0.6 * torch.eye(2) + 0.2)
    assert not unlearnt(scored(probabilities, labels), labels).any()


@given(st.integers(0, 99), st.integers(1, 40), st.integers(2, 6), st.floats(0.1, 100))
def test_scores_are_chances_whatever_the_classes_are_called(seed, size, classes, scale):
    generator = torch.Generator().manual_seed(seed)
    probabilities = (scale * torch.randn(size, classes, generator=generator)).softmax(1)
    labels = torch.randint(classes, (size,), generator=generator)
    scores = scored(probabilities, labels)
    assert ((scores >= 0) & (scores <= 1)).all()
    renamed = scored(probabilities.roll(1, 1), (labels + 1) % classes)
    torch.testing.assert_close(renamed, scores)


def test_examples_without_a_label_or_probabilities_get_no_score():
    probabilities = torch.tensor([[0.9, 0.1], [math.nan, math.nan], [0.9, 0.1]])
    assert scored(probabilities, torch.tensor([0, 0, -1])).isnan().tolist() == [0, 1, 1]


def test_normal_residuals_are_flagged_from_about_three_deviations():
    residuals = torch.from_numpy(stats.norm.ppf((torch.arange(20_000) + 0.5) / 20_000))
    median, upper = stats.halfnorm.ppf([0.5, 0.75])
    flagged = outlier_scores(7 * residuals.square()) < FLAGGED
    assert residuals[flagged].abs().min() == pytest.approx(upper + 4 * (upper - median), abs=0.02)


def test_outlier_scores_take_negative_equal_and_missing_losses():
    scores = outlier_scores(torch.tensor([-3.0] * 8 + [math.nan, 5.0]))
    assert (scores < FLAGGED).tolist() == [False] * 9 + [True]
    assert scores.isnan().sum() == 1
    assert (outlier_scores(torch.tensor([1e-4] * 9 + [0.1]), least=0.5) > FLAGGED).all()


def test_evidence_counts_up_to_twice_the_best_check_and_again_after_a_new_best():
    evidence = Evidence()
    counted = [evidence.admits(loss) for loss in (3, 2, 2.5, 2.6, 2.7, 2.8, 1, 4)]
    assert counted == [True] * 4 + [False] * 2 + [True] * 2


def test_evidence_weighs_the_checks_that_scored_an_example_by_their_number():
    evidence = Evidence()
    evidence.admits(1.0)
    evidence.add(torch.tensor([4.0, math.nan, math.nan]), torch.tensor([0.0, 0.0, 0.0]))
    first = evidence.totals
    evidence.admits(1.0)
    evidence.add(torch.tensor([1.0, 8.0, math.nan]), torch.tensor([3.0, 4.0, 0.0]))
    expected = [2, 8, math.nan, 2, 4, math.nan]
    assert evidence.means().flatten().tolist() == pytest.approx(expected, nan_ok=True)
    assert first[0, 0] == 4
