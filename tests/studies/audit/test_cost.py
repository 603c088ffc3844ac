"""Most checks score the model on one fold, and the results are still of every example."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassF1Score

from tests.studies.audit.runs import Kind
from torchstab import Audit, StabilityWarning, Stopping
from torchstab.studies import heldout
from torchstab.studies.audit import study

SIZE, FOLDS = 90, 3
_generator = torch.Generator().manual_seed(0)
X = torch.randn(SIZE, 6, generator=_generator)
Y = (X[:, :3] + torch.randn(SIZE, 3, generator=_generator)).argmax(1)


def network():
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 3))


KIND = Kind(Y, network, F.cross_entropy, X, lr=0.01)


@pytest.fixture
def many_examples(monkeypatch):
    for module in (heldout, study):
        monkeypatch.setattr(module, "FEW_EXAMPLES", 0)


def test_the_model_is_scored_in_full_only_at_every_third_check(many_examples, monkeypatch):
    sizes, of_model = [], heldout.HeldOut.of_model

    def counted(*args, **options):
        table = of_model(*args, **options)
        sizes.append(len(table))
        return table

    monkeypatch.setattr(heldout.HeldOut, "of_model", counted)
    KIND.train(audit := Audit(FOLDS), epochs=7)
    assert sizes == [30, 30, 90, 30, 30, 90, 30]
    assert len(audit.history["audit/loss"]) == len(audit.history["audit/gap"]) == 7


@pytest.mark.parametrize("stops", [False, True])
def test_the_results_are_those_of_checks_that_score_everything(stops, request):
    def results():
        audit = Audit(FOLDS, metric=MulticlassF1Score(3))
        stopping = Stopping(patience=3, smooth=False)
        model = KIND.train(audit, *[stopping] * stops, epochs=40 if stops else 7)
        assert not stops or stopping.stopped_epoch > stopping.best_epoch
        return audit, model

    expected, _ = results()
    request.getfixturevalue("many_examples")
    audit, model = results()
    np.testing.assert_allclose(audit.examples()["train_loss"], KIND.each(model), atol=1e-5)
    for name, estimate in expected.estimates().items():
        assert vars(audit.estimates()[name]) == pytest.approx(vars(estimate), nan_ok=True)


def test_the_training_loss_between_full_checks_allows_for_how_hard_the_first_fold_is(request):
    def curve():
        replace(KIND, lr=1e-4).train(audit := Audit(FOLDS), epochs=6)
        return audit, [value for _, value in audit.history["audit/train_loss"]]

    audit, expected = curve()
    by_fold = audit.examples().groupby("fold")["train_loss"].mean()
    request.getfixturevalue("many_examples")
    assert curve()[1] == pytest.approx(expected, abs=abs(by_fold[0] - by_fold.mean()) / 4)


def test_a_run_that_breaks_off_says_what_the_gap_rests_on(many_examples):
    class Breaks(Kind):
        def step(self, *args):
            if len(audit.history.get("audit/loss", ())) == 4:
                raise KeyboardInterrupt
            super().step(*args)

    with pytest.raises(KeyboardInterrupt):
        Breaks(**vars(KIND)).train(audit := Audit(FOLDS), epochs=7)
    with pytest.warns(StabilityWarning, match="its last check"):
        table = audit.examples()
    assert table["heldout_loss"].notna().all()
    assert (table["train_loss"].notna() == (table["fold"] == 0)).all()
    assert "first fold alone" in " ".join(audit.summary().split())
