import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.answers.tables import overlapping
from torchstab.answers.labels import (
    FLAGGED,
    class_scores,
    outlier_scores,
    relative_losses,
    worst_parts,
)


def judged(probabilities, labels):
    scores, unlearnt = class_scores(probabilities[:, None], probabilities[:, None], labels[:, None])
    return scores[:, 0], unlearnt[0].tolist()


def scored(probabilities, labels):
    return judged(probabilities, labels)[0]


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
    rare = (torch.arange(400) % 20 == 0).long()
    assert (scored(torch.tensor([0.95, 0.05]).repeat(400, 1), rare) > FLAGGED).all()


def test_a_rare_class_that_was_not_learnt_is_told_from_wrong_labels():
    logits, labels = overlapping(1500, [0.48, 0.48, 0.04], distance=4)
    logits[labels == 2] = logits[labels < 2][: (labels == 2).sum()]
    assert judged(logits.softmax(1), labels)[1] == [False, False, True]
    probabilities, labels, _ = noisy_problem(0.6 * torch.eye(2) + 0.2)
    assert judged(probabilities, labels)[1] == [False, False]


def test_specks_in_a_mask_are_not_flagged_beside_missing_objects():
    scores = torch.ones(20, 400).double()
    scores[:6, :2], scores[[7, 12], :50] = 0.2, 0.1
    found, _ = worst_parts(scores.flatten(), torch.arange(20).repeat_interleave(400), 20)
    assert (found < FLAGGED).nonzero().tolist() == [[7], [12]]


def test_right_labels_of_a_rare_class_that_overlaps_are_seldom_flagged():
    logits, labels = overlapping(3000, [0.9, 0.1], distance=1.1)
    assert (logits.argmax(1)[labels == 1] == 0).double().mean() > 0.6
    assert (scored(logits.softmax(1), labels)[labels == 1] < FLAGGED).double().mean() < 0.12


def test_class_weights_and_smoothing_change_no_flag():
    logits, labels = overlapping(1000, [0.9, 0.1])
    labels[:20] = 1 - labels[:20]
    aided = 0.6 * (logits + torch.tensor([1.0, 9.0]).log())
    plain, found = (scored(each.softmax(1), labels) < FLAGGED for each in (logits, aided))
    assert plain[:20].sum() >= 15
    assert (plain != found).sum() <= 3


def test_an_example_is_as_suspect_as_its_worst_part():
    scores = torch.tensor([0.9, 0.1, 0.8, 0.7, math.nan, 0.9, 0.95]).double()
    found, worst = worst_parts(scores, torch.tensor([0, 0, 0, 1, 2, 3, 3]), 5)
    assert found.tolist() == pytest.approx([0.1, 0.7, math.nan, 0.9, math.nan], nan_ok=True)
    assert worst.tolist() == [1, 3, -1, 5, -1]


def test_doubts_that_every_mask_has_along_its_outline_flag_none():
    scores = torch.ones(10, 100).double()
    scores[:, :4], scores[7, :30] = 0.2, 0.1
    found, _ = worst_parts(scores.flatten(), torch.arange(10).repeat_interleave(100), 10)
    assert (found < FLAGGED).nonzero().tolist() == [[7]]


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(1, 40), st.integers(2, 6), st.floats(0.1, 100))
def test_scores_are_chances_whatever_the_classes_are_called(seed, size, classes, scale):
    generator = torch.Generator().manual_seed(seed)
    probabilities = (scale * torch.randn(size, classes, generator=generator)).softmax(1)
    labels = torch.randint(classes, (size,), generator=generator)
    scores = scored(probabilities, labels)
    assert ((scores >= 0) & (scores <= 1)).all()
    renamed = scored(probabilities.roll(1, 1), (labels + 1) % classes)
    torch.testing.assert_close(renamed, scores, atol=0.01, rtol=0)


def test_examples_without_a_label_or_probabilities_get_no_score():
    probabilities = torch.tensor([[0.9, 0.1], [math.nan, math.nan], [0.9, 0.1]])
    assert scored(probabilities, torch.tensor([0, 0, -1])).isnan().tolist() == [0, 1, 1]


def test_normal_residuals_are_flagged_from_about_three_deviations():
    residuals = torch.from_numpy(stats.norm.ppf((torch.arange(20_000) + 0.5) / 20_000))
    median, upper = stats.halfnorm.ppf([0.5, 0.75])
    flagged = outlier_scores(7 * residuals.square()) < FLAGGED
    assert residuals[flagged].abs().min() == pytest.approx(upper + 4 * (upper - median), abs=0.02)


def test_an_error_is_judged_beside_those_of_like_predictions():
    predicted = torch.linspace(1, 20, 1000)
    errors = 0.1 * predicted * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    errors[50] = 3  # An ordinary error for the largest values.
    plain, relative = errors**2, relative_losses(errors**2, predicted)
    assert outlier_scores(relative)[50] < FLAGGED < outlier_scores(plain)[50]
    assert (outlier_scores(relative) < FLAGGED).sum() < 8 < (outlier_scores(plain) < FLAGGED).sum()


def test_outlier_scores_take_negative_equal_and_missing_losses():
    scores = outlier_scores(torch.tensor([-3.0] * 8 + [math.nan, 5.0]))
    assert (scores < FLAGGED).tolist() == [False] * 9 + [True]
    assert scores.isnan().sum() == 1
    assert (outlier_scores(torch.tensor([1e-4] * 9 + [0.1]), least=0.5) > FLAGGED).all()
