"""What an audit and a stopping block say of rare classes, tokens and values, in real runs."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.model_selection import TimeSeriesSplit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchmetrics import Recall

from tests.studies.audit.runs import KINDS, MULTI_CLASS, SIZE, Kind, X
from tests.studies.audit.test_study import audited, run_on, stored
from torchstab import Audit, Calibration, StabilityWarning, Stopping


def patients(size, seed, shift=2.0):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(size, generator=generator) < 0.1).long()
    return torch.randn(size, 6, generator=generator) + shift * F.one_hot(labels, 6), labels


INPUTS, LABELS = patients(400, 0)
NEW_INPUTS, NEW_LABELS = patients(5000, 1)
PLAIN = Kind(LABELS, lambda: nn.Linear(6, 2), F.cross_entropy, INPUTS, 0.1)
WEIGHTED = replace(PLAIN, terms=nn.CrossEntropyLoss(torch.tensor([1.0, 9.0])))


def loader(**options):
    return DataLoader(TensorDataset(INPUTS, LABELS), 100, **options or {"shuffle": True})


@pytest.mark.parametrize("aid", ["weights", "sampler"])
def test_balancing_changes_neither_the_flags_nor_the_risks(aid):
    sampler = WeightedRandomSampler(1 + 8 * LABELS, len(LABELS))
    kind, data = (WEIGHTED, loader()) if aid == "weights" else (PLAIN, loader(sampler=sampler))
    logits = kind.train(audit := Audit(3), loader=data, epochs=6)(NEW_INPUTS).detach()
    assert audit.examples()["is_label_issue"].mean() < 0.02
    risk = audit.calibration().probabilities(logits)[:, 1]
    assert logits.softmax(1)[:, 1].mean() > 0.14
    assert risk.mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("outputs", "ending", "loss"),
    [
        (2, nn.Softmax(1), lambda out, y: F.nll_loss(out.log(), y)),
        (2, nn.LogSoftmax(1), F.nll_loss),
        (1, nn.Sigmoid(), lambda out, y: F.binary_cross_entropy(out[:, 0], y.float())),
        (1, nn.Identity(), lambda out, y: F.binary_cross_entropy(out[:, 0].sigmoid(), y.float())),
    ],
    ids=["softmax", "log-softmax", "sigmoid", "sigmoid in the step"],
)
def test_a_calibration_takes_the_models_outputs_whatever_it_ends_with(outputs, ending, loss):
    kind = replace(PLAIN, network=lambda: nn.Sequential(nn.Linear(6, outputs), ending), terms=loss)
    model = kind.train(audit := Audit(2), loader=loader(), epochs=6)
    risk = audit.calibration().probabilities(model(NEW_INPUTS).detach())[:, 1]
    truth = (2 * (NEW_INPUTS[:, 1] - NEW_INPUTS[:, 0]) - np.log(9)).sigmoid()
    assert (risk - truth).abs().mean() < 0.04
    own = audit.calibration().probabilities(audit.predictions())[:, 1]
    assert own.mean() == pytest.approx(LABELS.numpy().mean(), abs=0.01)


def test_a_stopping_block_calibrates_the_kept_weights_and_its_checkpoint_does_too():
    stopping = Stopping(patience=2, metric="loss", smooth=False)
    model = replace(WEIGHTED, lr=0.5).train(stopping, loader=loader(), epochs=40)
    assert stopping.best_epoch < stopping.stopped_epoch
    found, logits = stopping.calibration(), model(NEW_INPUTS).detach()
    assert found.probabilities(logits)[:, 1].mean() == pytest.approx(0.1, abs=0.03)
    ended = Stopping(patience=99, metric="loss", restore_best=False)
    replace(WEIGHTED, lr=0.5).train(ended, loader=loader(), epochs=stopping.best_epoch + 1)
    assert ended.calibration() == found
    (loaded := Stopping()).load_state_dict(stored(stopping.state_dict())[0])
    assert loaded.calibration() == found


@pytest.mark.parametrize("study", [lambda: Audit(3), Stopping], ids=["audit", "stopping"])
def test_a_calibration_survives_a_resume(study):
    whole, resumed = study(), study()
    run_on(whole, None, 3)
    run_on(resumed, run_on(study(), None, 2), 1)
    assert resumed.calibration() == whole.calibration()


def test_the_calibration_is_written_beside_the_report(tmp_path):
    audit, stopping = Audit(3), Stopping()
    KINDS["regression"].train(stopping, audit, logdir=tmp_path, epochs=2)
    (path,) = tmp_path.rglob("calibration.json")
    assert path.with_name("report.html").exists()
    assert Calibration.load(path) == audit.calibration() == stopping.calibration()


def test_a_model_that_is_no_better_than_the_baseline_judges_no_label():
    replace(PLAIN, inputs=patients(400, 0, shift=0)[0]).train(audit := Audit(3), loader=None)
    assert audit.examples()["label_score"].isna().all()
    assert not audit.examples()["is_label_issue"].any()
    assert "No labels were judged" in audit.summary()
    assert audit.estimates()["accuracy"].baseline == pytest.approx(1 - LABELS.numpy().mean())


def test_a_regression_has_predictions_and_any_metric_after_the_fit():
    audit, targets = audited("regression")[0], KINDS["regression"].targets
    table, predictions = audit.examples(), audit.predictions()
    np.testing.assert_allclose(table[["label", "predicted"]], np.hstack([targets, predictions]))
    np.testing.assert_allclose(
        (predictions - targets.numpy())[:, 0] ** 2, table["heldout_loss"], 1e-4
    )
    found = audit.estimates(metrics.r2_score)
    assert found["r2_score"].value == pytest.approx(metrics.r2_score(targets, predictions))
    assert found["loss"].baseline == pytest.approx(float(targets.var(correction=0)), rel=1e-4)


def test_a_loss_that_rests_on_a_few_huge_errors_says_so_beside_its_estimate():
    targets = X[:, :1].clone()
    targets[[4, 30]] += 50
    replace(KINDS["regression"], targets=targets).train(audit := Audit(3))
    said = "Half of the held-out loss comes from 2 of the 90 examples"
    with pytest.warns(StabilityWarning, match=said):
        audit.estimates()
    assert said in " ".join(str(audit.summary()).split())


def in_batch_negatives(outputs, _):
    return F.cross_entropy(outputs @ outputs.T / 1e6, torch.arange(len(outputs)))


@pytest.mark.parametrize(("folds", "size"), [(2, 30), (5, 18)])
def test_a_contrastive_loss_is_for_batches_of_training_or_says_of_which(folds, size, recwarn):
    replace(MULTI_CLASS, terms=in_batch_negatives, lr=1e-3).train(audit := Audit(folds), epochs=1)
    assert audit.estimates()["loss"].value == pytest.approx(np.log(size), abs=1e-3)
    assert any(f"has only {size} examples" in str(w.message) for w in recwarn) == (size < 30)


@pytest.mark.filterwarnings("ignore:This loss depends on the size of its batch")
def test_unequal_folds_below_the_batch_size_get_a_contrastive_loss_and_a_metric_of_one_size():
    folds = [(np.setdiff1d(range(SIZE), test), test) for test in (range(12), range(12, 29))]
    audit = Audit(folds, metric=lambda scores, _: scores.shape[1])
    replace(MULTI_CLASS, terms=in_batch_negatives, lr=1e-3).train(audit, epochs=1)
    assert audit.estimates()["loss"].value == pytest.approx(np.log(12), abs=1e-3)
    assert audit.estimates()["metric"].value == 12


def test_a_poisson_model_that_learns_is_not_said_to_have_failed():
    counts = torch.poisson((4 * X[:, :1] / 3).exp(), torch.Generator().manual_seed(0))
    counts[7] = 1500
    kind = Kind(counts, lambda: nn.Linear(6, 1), F.poisson_nll_loss, lr=0.1)
    kind.train(audit := Audit(3), epochs=6)
    assert audit.to_dict()["verdict"] not in ("did not learn", "exploded")


def test_a_mean_loss_below_most_examples_own_gets_no_verdict_and_says_why():
    counts = torch.poisson((X[:, :1] / 3).exp(), torch.Generator().manual_seed(0))
    counts[::9] *= 40
    Kind(counts, lambda: nn.Linear(6, 1), F.poisson_nll_loss).train(audit := Audit(3), epochs=6)
    assert audit.summary().startswith("No clear verdict: this loss has no zero")


@pytest.mark.parametrize("study", [Audit, Stopping])
def test_a_calibration_says_so_if_it_does_not_take_the_models_output(study):
    def in_dollars(outputs, targets):
        return F.mse_loss(500 + 100 * outputs, targets)

    kind = Kind(500 + 30 * X[:, :1], lambda: nn.Linear(6, 1), in_dollars, lr=0.1)
    kind.train(unaided := study())
    with pytest.warns(StabilityWarning, match="must be given the loss function's input"):
        unaided.calibration()
    kind.train(told := study(predict=lambda model, batch: 500 + 100 * model(batch[0])))
    with warnings.catch_warnings(action="error"):
        found = told.calibration()
    with warnings.catch_warnings(action="ignore"):
        assert found.separate == unaided.calibration().separate


def test_classes_go_by_the_names_in_the_models_config():
    def network():
        model = MULTI_CLASS.network()
        model.config = SimpleNamespace(id2label={0: "cat", 1: "dog", 2: "fox"})
        return model

    audit = Audit(3, metric={"recall": Recall("multiclass", num_classes=3, average=None)})
    replace(MULTI_CLASS, network=network).train(audit, epochs=2)
    table, found = audit.examples(), audit.estimates()
    expected = metrics.recall_score(table["label"], table["predicted"], average=None)
    assert [found[f"recall/{name}"].value for name in ("cat", "dog", "fox")] == pytest.approx(
        expected
    )


def test_a_sentence_with_one_missed_entity_is_flagged_with_its_position():
    generator = torch.Generator().manual_seed(0)
    words = torch.randint(10, (SIZE, 16), generator=generator)
    words[:, [3, 6]] = torch.randint(10, 14, (SIZE, 2), generator=generator)
    tags = (words - 9).clamp(min=0)
    missed, tags[::10, 6] = tags[::10, 6].clone(), 0
    kind = Kind(
        tags, lambda: nn.Embedding(14, 5), lambda out, y: F.cross_entropy(out.mT, y), words, 0.3
    )
    kind.train(audit := Audit(3), epochs=6)
    flagged = audit.examples().query("is_label_issue")
    assert flagged.index.tolist() == list(range(0, SIZE, 10))
    assert flagged[["worst_part", "label"]].drop_duplicates().values.tolist() == [[6, 0]]
    assert flagged["predicted"].tolist() == missed.tolist()
    assert audit.predictions().shape == (SIZE, 16, 5)
    assert "share of tokens" in audit.summary()


def test_a_checkpoint_holds_no_token_of_a_text():
    kind = replace(KINDS["language model"], network=lambda: nn.Embedding(100, 100))
    kind.train(audit := Audit(3, metric=lambda out, y: (out.argmax(1) == y).sum()), epochs=1)
    assert stored(audit.state_dict()["progress"])[0]["latest"]["predictions"] is None
    with pytest.raises(ValueError, match="up to 64 classes"):
        audit.predictions()
    assert audit.calibration().bias == []


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_an_example_in_no_test_fold_has_no_held_out_figures():
    MULTI_CLASS.train(audit := Audit(splitter := TimeSeriesSplit(2)))
    for found, expected in zip(audit.splits(), splitter.split(X), strict=True):
        assert [part.tolist() for part in found] == [part.tolist() for part in expected]
    table = audit.examples()
    assert table["fold"].tolist() == [-1] * 30 + [0] * 30 + [1] * 30
    assert table["heldout_loss"].isna().tolist() == (table["fold"] < 0).tolist()
    assert np.isnan(audit.predictions()[:, 0]).tolist() == (table["fold"] < 0).tolist()
    assert table["label"][30:].tolist() == MULTI_CLASS.targets[30:].tolist()
    assert "60 examples in 2 folds" in audit.summary()
