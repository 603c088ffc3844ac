import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from scipy import stats
from sklearn import metrics as sk

from tests.answers.tables import binary, classifier, multi_label, regression, scores, tagger
from torchstab.answers.baselines import baseline_accuracy, baseline_loss
from torchstab.answers.by_class import by_class
from torchstab.answers.intervals import Widening
from torchstab.answers.metrics import measure

THREE = classifier(150, [0.6, 0.3, 0.1])
NAMES = ["cat", "dog", "fox"]


def estimates(metrics, predictions, names=None):
    found = measure(metrics, predictions, class_names=names)
    return {key: each.estimate(Widening()) for key, each in found.items()}


def test_each_form_of_metric_gets_its_keys():
    three = {"task": "multiclass", "num_classes": 3}
    metrics = {
        "recall": tm.Recall(**three, average=None),
        "f1": partial(sk.f1_score, average=None),
        "all": tm.MetricCollection({"auroc": tm.AUROC(**three)}),
        "loss": F.cross_entropy,
    }
    found = {key: each.value for key, each in estimates(metrics, THREE, NAMES).items()}
    y, chances = THREE.targets, THREE.outputs.double().softmax(1)
    recalls, f1s = (f(y, chances.argmax(1), average=None) for f in (sk.recall_score, sk.f1_score))
    assert found == pytest.approx(
        {f"recall/{name}": value for name, value in zip(NAMES, recalls, strict=True)}
        | {f"f1/{name}": value for name, value in zip(NAMES, f1s, strict=True)}
        | {"all/auroc": sk.roc_auc_score(y, chances, multi_class="ovr")}
        | {"metric/loss": sk.log_loss(y, chances)},
        rel=1e-5,
    )
    assert list(estimates(tm.AUROC(**three), THREE)) == ["auroc"]


@pytest.mark.parametrize("p", [binary(80, 0.3), classifier(80, [0.7, 0.3])], ids=["one", "two"])
def test_binary_metrics_take_one_logit_or_two(p):
    y, chance = p.targets.flatten().long(), p.probabilities()[:, 1]

    def own(y_true, y_pred):
        return np.mean(y_true == y_pred)

    metrics = {"tm": tm.AUROC("binary"), "sk": sk.roc_auc_score, "own": own, "log": sk.log_loss}
    found = [each.value for each in estimates(metrics, p).values()]
    area, right = sk.roc_auc_score(y, chance), sk.accuracy_score(y, chance > 0.5)
    assert found == pytest.approx([area, area, right, sk.log_loss(y, chance)], rel=1e-5)


def test_scikit_learn_gets_the_truth_first():
    p = regression(200, [1.0])
    found = estimates({"r2": sk.r2_score, "mse": tm.MeanSquaredError()}, p)
    assert found["r2"].value == pytest.approx(sk.r2_score(p.targets, p.outputs), rel=1e-5)
    assert found["r2"].baseline == pytest.approx(0, abs=1e-6)
    assert found["mse"].baseline == pytest.approx(float(p.targets.var(correction=0)), rel=1e-5)


def test_compute_metrics_gets_padded_arrays_as_from_the_trainer():
    def compute_metrics(result):
        logits, labels = result
        assert logits.shape == (*result.label_ids.shape, 3)
        return {"right": (logits.argmax(-1) == labels)[labels != -100].mean(), "note": "text"}

    p = tagger(40, 6, [0.8, 0.1, 0.1])
    (found,) = estimates(compute_metrics, p).values()
    words = p.targets >= 0
    assert found.value == pytest.approx((p.outputs.argmax(1) == p.targets)[words].double().mean())
    assert found.baseline == pytest.approx((p.targets[words] == 0).double().mean())
    assert found.baseline == pytest.approx(baseline_accuracy(p))


def test_a_baseline_logit_between_0_and_1_is_not_taken_for_a_probability():
    p = binary(300, 0.58)
    found = estimates(tm.Accuracy("binary"), p)["accuracy"]
    assert found.baseline == pytest.approx(float(p.targets.mean()))


def test_a_perfect_score_on_few_positives_is_not_certain():
    p = classifier(200, [0.94, 0.06], distance=20)

    def sensitivity(logits, labels):
        return (logits.argmax(1)[labels == 1] == 1).float().mean()

    found, positives = estimates({"s": sensitivity, "a": tm.AUROC("binary")}, p), p.targets.sum()
    exact = stats.binomtest(int(positives), int(positives)).proportion_ci()
    assert (found["s"].low, found["s"].high) == pytest.approx(tuple(exact))
    assert found["s"].low <= found["a"].low < 0.95 < found["a"].high == 1
    never = estimates(sensitivity, replace(p, outputs=torch.tensor([[5.0, 0]]).expand(200, 2)))
    assert never["sensitivity"].high == pytest.approx(1 - exact.low, abs=0.03)


def test_the_area_under_the_curve_of_a_rare_class_is_covered():
    def area(logits, labels):
        ranks, count = stats.rankdata(logits.diff()[:, 0]), int(labels.sum())
        return (ranks[labels == 1].mean() - (count + 1) / 2) / (len(labels) - count)

    found = [estimates(area, classifier(300, [0.96, 0.04], seed))["area"] for seed in range(40)]
    assert np.mean([e.low <= stats.norm.cdf(2) <= e.high <= 1 for e in found]) >= 0.92
    assert np.mean([e.high - e.low for e in found]) < 0.25


def test_a_signed_error_is_not_cut_off_at_zero():
    found = estimates(lambda out, y: (out - y).mean(), regression(200, [1.0], seed=1))["metric"]
    assert found.low < 0 < found.high


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("f1", "must be a torchmetrics Metric"),
        (tm.AUROC, "must be a torchmetrics Metric"),
        (sk.confusion_matrix, "one number, or one for each class"),
        (lambda outputs, targets: {}, "must give numbers"),
    ],
)
def test_what_is_no_metric_is_refused(metric, message):
    with pytest.raises((TypeError, ValueError), match=message):
        measure(metric, THREE)


@pytest.mark.parametrize("p", [THREE, multi_label(90, [0.5, 0.2, 0.1])], ids=["one", "several"])
def test_the_table_by_class_is_scikit_learns(p):
    table = by_class(p, Widening(), NAMES)
    precision, recall, _, support = sk.precision_recall_fscore_support(p.labels, p.predicted)
    assert table.index.tolist() == NAMES
    np.testing.assert_allclose(
        table[["precision", "recall", "examples"]].T, [precision, recall, support]
    )
    assert (table["recall_low"] < table["recall"]).all()


def least_over_constants(loss, outputs):
    constant = torch.zeros(1, *outputs.shape[1:], requires_grad=True)
    optimizer = torch.optim.LBFGS([constant], max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (value := loss(constant.expand_as(outputs)).mean()).backward()
        return value

    optimizer.step(closure)
    return closure().item()


@pytest.mark.parametrize(
    ("p", "function"),
    [
        (THREE, partial(F.cross_entropy, label_smoothing=0.2)),
        (binary(90, 0.2), partial(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(4))),
        (multi_label(90, [0.5, 0.2]), F.binary_cross_entropy_with_logits),
        (regression(90, [1.0, 2.0]), F.mse_loss),
    ],
)
def test_the_baseline_loss_is_the_least_that_a_constant_reaches(p, function):
    def loss(outputs):
        return 3 * function(outputs, p.targets, reduction="none").view(len(outputs), -1).mean(1) - 1

    found = baseline_loss(p, scores(loss(p.outputs)))
    assert found == pytest.approx(least_over_constants(loss, p.outputs), abs=1e-3)


def test_a_loss_of_unknown_form_has_no_baseline():
    plain = F.cross_entropy(THREE.outputs, THREE.targets, reduction="none")
    assert math.isnan(baseline_loss(THREE, scores(plain * (1 - (-plain).exp()) ** 2)))
