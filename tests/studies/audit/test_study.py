import io
import json
import math
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from tests.studies.audit.runs import CLASSES, KINDS, MULTI_CLASS, SIZE, WRONG, X
from torchstab import Audit, StabilityLoop, StabilityWarning, Stopping, UnsupportedSetupError

LOSSES = ["fold", "train_loss", "heldout_loss", "memorization"]
VERDICTS = ["label_score", "is_label_issue"]
ANSWERS = ["label", "predicted"]
EPOCHS = 8


@cache
def audited(name):
    audit = Audit(3, stack=False)
    return audit, KINDS[name].train(audit, epochs=EPOCHS)


def separate_losses(kind, audit, **options):
    folds = audit.examples()["fold"].to_numpy()
    each = torch.stack([kind.each(kind.train_without(swap, **options)) for swap in audit.swaps])
    return each[folds.tolist(), range(len(folds))].numpy()


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True), len(file.getvalue())


@pytest.mark.parametrize("name", KINDS)
def test_losses_are_those_of_separate_runs(name):
    kind, (audit, model) = KINDS[name], audited(name)
    table, plain = audit.examples(), kind.train(epochs=EPOCHS)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert table.index.tolist() == list(range(SIZE))
    assert sorted(key for swap in audit.swaps for key in swap.indices) == list(range(SIZE))
    heldout, trained = separate_losses(kind, audit, epochs=EPOCHS), kind.each(plain).numpy()
    np.testing.assert_allclose(table["heldout_loss"], heldout, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(table["train_loss"], trained, atol=1e-5, rtol=1e-5)
    weights = (kind.targets != -100).reshape(SIZE, -1).sum(1).numpy()
    found = audit.estimates()
    assert found["loss"].value == pytest.approx(np.average(heldout, weights=weights), rel=1e-4)
    gap = np.average(table["memorization"], weights=table.get("weight"))
    assert found["gap"].value == pytest.approx(gap)
    assert gap == pytest.approx(np.average(heldout - trained, weights=weights), abs=1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_planted_errors_are_flagged(name):
    table = audited(name)[0].examples()
    assert sorted(table.nsmallest(len(WRONG), "label_score").index) == WRONG
    assert table["is_label_issue"][WRONG].all()
    assert table["is_label_issue"].sum() <= len(WRONG) + 1
    assert table["label_score"].between(0, 1).all()


@pytest.mark.parametrize(
    ("name", "columns", "has_accuracy"),
    [
        ("multi-class", [*LOSSES, *VERDICTS, *ANSWERS], True),
        ("binary", [*LOSSES, *VERDICTS, *ANSWERS], True),
        ("multi-label", [*LOSSES, *VERDICTS, *ANSWERS, "worst_part"], True),
        ("regression", [*LOSSES, *VERDICTS, *ANSWERS], False),
        ("language model", [*LOSSES, "weight", *VERDICTS, *ANSWERS, "worst_part"], True),
    ],
)
def test_each_kind_of_task_has_its_columns(name, columns, has_accuracy):
    audit = audited(name)[0]
    assert list(audit.examples()) == [*columns, "related"]
    assert list(audit.estimates()) == ["loss", "gap"] + ["accuracy"] * has_accuracy
    json.dumps(audit.to_dict(), allow_nan=False)
    if name in ("regression", "language model"):
        with pytest.raises(ValueError, match="need a classifier of whole examples"):
            audit.probabilities()


@pytest.mark.parametrize("name", ["multi-class", "binary"])
def test_scikit_learn_gets_the_estimates_from_the_probabilities(name):
    audit, labels = audited(name)[0], KINDS[name].targets.flatten().long().numpy()
    probabilities, table, found = audit.probabilities(), audit.examples(), audit.estimates()
    assert table["label"].tolist() == labels.tolist()
    assert table["predicted"].tolist() == probabilities.argmax(1).tolist()
    assert found["loss"].value == pytest.approx(metrics.log_loss(labels, probabilities), rel=1e-4)
    assert found["accuracy"].value == pytest.approx(
        metrics.accuracy_score(labels, table["predicted"])
    )


def test_a_multi_label_row_lists_its_classes():
    audit = audited("multi-label")[0]
    assert audit.examples().loc[2, ["label", "predicted"]].tolist() == [(0, 2), (0, 2)]
    errors = metrics.hamming_loss(KINDS["multi-label"].targets, audit.probabilities() > 0.5)
    assert audit.estimates()["accuracy"].value == pytest.approx(1 - errors)


def test_a_metric_is_estimated_and_logged_with_its_band():
    audit = Audit(3, metric=MulticlassF1Score(3))
    MULTI_CLASS.train(audit, epochs=2)
    table, found = audit.examples(), audit.estimates()["metric"]
    expected = metrics.f1_score(table["label"], table["predicted"], average="macro")
    assert found.low < found.value == pytest.approx(expected)
    last = [audit.history[f"audit/metric{end}"][-1] for end in ("_low", "", "_high")]
    assert last == [(5, found.low), (5, found.value), (5, found.high)]


def test_results_are_the_callers_to_change():
    audit = audited("multi-class")[0]
    table, probabilities = audit.examples().copy(), audit.probabilities().copy()
    audit.probabilities()[:] = 0
    changed = audit.examples()
    changed.loc[:, ["fold", "heldout_loss", "label"]] = 0
    pd.testing.assert_frame_equal(audit.examples(), table)
    np.testing.assert_array_equal(audit.probabilities(), probabilities)


def test_training_on_into_memorization_changes_no_label_score_and_adds_no_state():
    kind, short, long = replace(MULTI_CLASS, lr=0.1), Audit(3), Audit(3)
    kind.train(short, epochs=20)
    kind.train(long, epochs=40)
    assert long.examples()["train_loss"][WRONG].max() < math.log(2)
    pd.testing.assert_frame_equal(long.examples()[VERDICTS], short.examples()[VERDICTS])
    assert long.examples()["is_label_issue"][WRONG].all()
    sizes = [stored(audit.state_dict()["progress"])[1] for audit in (short, long)]
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize("options", [{}, {"block": 0.3}], ids=["by the folds", "by its own block"])
def test_after_a_stop_the_results_describe_the_kept_weights(options):
    kind, audit = replace(MULTI_CLASS, lr=0.1), Audit(3, every_n_steps=7, stack=False)
    stopping = Stopping(patience=3, metric="loss", smooth=False, **options)
    model = kind.train(stopping, audit, epochs=60)
    assert stopping.best_epoch < stopping.stopped_epoch
    table = audit.examples()
    np.testing.assert_allclose(table["train_loss"], kind.each(model), atol=1e-5)
    heldout = separate_losses(kind, audit, epochs=stopping.best_epoch + 1)
    np.testing.assert_allclose(table["heldout_loss"], heldout, atol=1e-5)
    assert audit.estimates()["loss"].value == pytest.approx(heldout.mean(), abs=1e-5)
    loaded = Audit(3)
    loaded.load_state_dict(stored(audit.state_dict())[0])
    pd.testing.assert_frame_equal(loaded.examples(), table)


def run_on(audit, state, epochs):
    kind, loader = MULTI_CLASS, MULTI_CLASS.loader()
    model, optimizer = kind.start()
    run = StabilityLoop(model, optimizer, loader=loader, loss=kind.loss, studies=audit)
    if state:
        for item, own in zip((model, optimizer, run), state, strict=False):
            item.load_state_dict(own)
        torch.set_rng_state(state[-1])
    with run:
        for _ in range(epochs):
            for batch in loader:
                run.step(kind.step, batch)
            run.end_epoch()
        state = [model.state_dict(), optimizer.state_dict(), run.state_dict()]
        return stored([*state, torch.get_rng_state()])[0]


def test_a_resumed_run_ends_as_an_unbroken_one():
    whole, resumed = audited("multi-class")[0], Audit(3, stack=False)
    run_on(resumed, run_on(Audit(3, stack=False), None, 2), EPOCHS - 2)
    pd.testing.assert_frame_equal(resumed.examples(), whole.examples(), check_exact=True)
    assert resumed.history == whole.history


def test_folds_that_start_from_trained_weights_give_no_estimate():
    state, audit = run_on(Audit(3), None, 1), Audit(3, seed=1)
    state[2]["studies"] = [{}]
    with pytest.warns(StabilityWarning, match="already trained on these examples"):
        run_on(audit, state, 1)
    with pytest.raises(RuntimeError, match="give every fit the same audit"):
        audit.estimates()
    assert "There are no estimates" in audit.summary()


def test_a_finished_audit_can_be_pickled():
    audit = audited("regression")[0]
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(audit)).examples(), audit.examples())


class Stream(IterableDataset):
    def __iter__(self):
        return ((X[row], MULTI_CLASS.targets[row], f"row {row}") for row in range(SIZE))


def test_a_stream_is_audited_by_key():
    audit = Audit(3, example_key=lambda example: example[2])
    model = MULTI_CLASS.train(audit, epochs=EPOCHS, loader=DataLoader(Stream(), 30))
    table = audit.examples()
    assert table.index.tolist() == [f"row {row}" for row in range(SIZE)]
    np.testing.assert_allclose(table["train_loss"], MULTI_CLASS.each(model), atol=1e-5)
    assert table.index[table["is_label_issue"]].tolist() == [f"row {row}" for row in WRONG]


def test_only_the_examples_that_the_sampler_yields_have_rows():
    audit, rows = Audit(3), list(range(SIZE - 1, 0, -2))
    dataset = TensorDataset(X, MULTI_CLASS.targets)
    model = MULTI_CLASS.train(
        audit, loader=DataLoader(dataset, 15, sampler=SubsetRandomSampler(rows))
    )
    table = audit.examples()
    assert table.index.tolist() == sorted(rows)
    np.testing.assert_allclose(table["train_loss"], MULTI_CLASS.each(model)[1::2], atol=1e-5)


def test_groups_stay_in_one_fold_and_widen_the_interval():
    rows = torch.arange(SIZE).repeat_interleave(4)
    inputs = X[rows] + 1e-3 * torch.randn(len(rows), 6, generator=torch.Generator().manual_seed(0))
    kind = replace(MULTI_CLASS, inputs=inputs, targets=MULTI_CLASS.targets[rows])
    kind.train(audit := Audit(3, groups=rows), epochs=1)
    table = audit.examples()
    assert (table.groupby(rows.numpy())["fold"].nunique() == 1).all()
    assert audit.estimates()["loss"].error > 1.9 * table["heldout_loss"].sem()


def test_eval_dataset_is_what_gets_scored():
    audit = Audit(3, eval_dataset=TensorDataset(2 * X, MULTI_CLASS.targets))
    model = MULTI_CLASS.train(audit, epochs=1)
    expected = replace(MULTI_CLASS, inputs=2 * X).each(model)
    np.testing.assert_allclose(audit.examples()["train_loss"], expected, atol=1e-5)


def test_unlabelled_examples_are_left_out_and_never_flagged():
    targets = MULTI_CLASS.targets.where(torch.arange(SIZE) >= 3, -100)
    replace(MULTI_CLASS, targets=targets).train(audit := Audit(3), epochs=EPOCHS)
    table = audit.examples()
    assert table.loc[:2, ["heldout_loss", "label_score"]].isna().all(axis=None)
    assert table.index[table["is_label_issue"]].tolist() == WRONG
    assert audit.estimates()["loss"].value == pytest.approx(table["heldout_loss"].mean())
    assert "3 of 90 examples have no finite loss" in audit.summary()


def test_a_loss_of_whole_batches_gives_estimates_and_no_example_its_own():
    kind = replace(
        KINDS["regression"], terms=lambda out, y: F.mse_loss(out - out.mean(), y - y.mean())
    )
    kind.train(audit := Audit(3), epochs=2)
    assert audit.estimates()["loss"].value > 0
    assert audit.examples()["memorization"].isna().all()
    assert "no loss for each example" in audit.summary()


def test_past_the_limit_there_are_estimates_and_scores_but_no_probabilities(monkeypatch):
    monkeypatch.setattr("torchstab.measures.outputs.OUTPUT_LIMIT", 100)
    MULTI_CLASS.train(audit := Audit(3, stack=False), epochs=EPOCHS)
    expected = audited("multi-class")[0].estimates()
    for name, found in audit.estimates().items():
        assert found.value == pytest.approx(expected[name].value)
    assert sorted(audit.examples().nsmallest(len(WRONG), "label_score").index) == WRONG
    assert "only the probability of the label" in audit.summary()
    with pytest.raises(ValueError, match="only up to 268,435,456 examples times classes"):
        audit.probabilities()


class GoesNaN(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data *= 1e15
        return super().forward(x)


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_a_run_that_goes_nan_keeps_no_healthy_estimate():
    replace(MULTI_CLASS, network=lambda: GoesNaN(6, 3)).train(audit := Audit(3), epochs=2)
    assert all(math.isnan(found.value) for found in audit.estimates().values())
    assert not audit.examples()["is_label_issue"].any()


def test_a_metric_that_breaks_later_costs_the_audit_but_not_the_run():
    def metric(outputs, targets):
        assert outputs.abs().max() < 3, "too large"
        return outputs.mean()

    with pytest.warns(StabilityWarning, match="too large"):
        model = MULTI_CLASS.train(audit := Audit(3, metric=metric), epochs=EPOCHS)
    torch.testing.assert_close(model.state_dict(), audited("multi-class")[1].state_dict())
    with pytest.warns(StabilityWarning, match="not those that training ended with"):
        audit.estimates()


def test_many_flags_are_said_to_blur_the_estimate():
    targets = (CLASSES + (torch.arange(SIZE) % 5 == 0)) % 3
    replace(MULTI_CLASS, targets=targets).train(audit := Audit(3), epochs=EPOCHS)
    assert "noise" in audit.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be an integer of at least 2"),
        ({"folds": 91}, "91 folds need as many examples"),
        ({"metric": "f1"}, "metric must be a torchmetrics Metric"),
        ({"metric": lambda outputs, targets: outputs}, "metric= cannot be computed"),
        ({"eval_dataset": TensorDataset(X[:5], CLASSES[:5])}, "eval_dataset= has 5 examples"),
        ({"eval_dataset": TensorDataset(X[:, :2], CLASSES)}, "loss of eval_dataset= cannot"),
    ],
)
def test_bad_arguments_fail_before_training(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MULTI_CLASS.train(Audit(**options), epochs=0)


def test_a_run_without_a_loss_is_refused():
    run = StabilityLoop(*MULTI_CLASS.start(), loader=MULTI_CLASS.loader(), studies=Audit())
    with pytest.raises(UnsupportedSetupError, match="Audit needs a loss"), run:
        pass


def test_there_are_no_results_before_training():
    with pytest.raises(RuntimeError, match="Audit has no results"):
        Audit().estimates()
