"""What a check is judged by, against separate runs and closed forms."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import nn
from torch.nn.utils import prune
from torchmetrics import Accuracy

from tests.callbacks.projects import shared_by_all
from tests.studies.stopping.runs import cross_entropy, mlp, points, squared_error, train, values
from torchstab import Audit, Stopping


def outputs_of_a_separate_run(stopping, data, epochs, make=mlp, **options):
    """The block's outputs after each epoch of a run without the block, and its targets."""
    (swap,), (x, y), model = stopping.swaps, data, make()
    block = list(swap.indices)
    optimizer, found = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(epochs):
        for rows in torch.arange(len(x)).split(60):
            batch = rows[~torch.isin(rows, torch.tensor(block))]
            optimizer.zero_grad()
            options.get("loss", cross_entropy)(model, (x[batch], y[batch])).backward()
            optimizer.step()
        found.append(model(x[block]).detach().double())
    return found, y[block]


def latest_within_noise(losses):
    lowest = min(losses, key=lambda each: each.mean())
    rises = [each - lowest for each in losses]
    return max(
        check
        for check, rise in enumerate(rises)
        if rise.mean() <= 1.5 * rise.std() / math.sqrt(len(rise))
    )


def test_a_classifier_is_judged_after_its_best_temperature():
    stopping, model = Stopping(), mlp()
    weights = train(stopping, model, epochs=60)
    logits, labels = outputs_of_a_separate_run(stopping, points(), len(weights))
    temperatures = [
        minimize_scalar(lambda t, z=z: F.cross_entropy(z / t, labels).item(), bounds=(0.01, 100)).x
        for z in logits
    ]
    losses = [
        F.cross_entropy(z / t, labels, reduction="none")
        for z, t in zip(logits, temperatures, strict=True)
    ]
    kept, lowest = latest_within_noise(losses), np.argmin([each.mean() for each in losses])
    assert values(stopping, "score") == pytest.approx(
        [each.mean().item() for each in losses], rel=1e-4
    )
    assert stopping.best_epoch == kept > np.argmin(values(stopping, "heldout_loss"))
    assert stopping.stopped_epoch == lowest + max(10, lowest + 1)
    assert stopping.temperature == pytest.approx(temperatures[kept], rel=1e-2)
    assert (
        stopping.best_score == values(stopping, "best_score")[-1] == values(stopping, "score")[kept]
    )
    torch.testing.assert_close(model.state_dict(), weights[kept], rtol=0, atol=0)


def test_regression_has_the_same_rule_and_no_temperature():
    x = points()[0]
    data = x, 5 + x[:, 0] + 0.5 * points(seed=1)[0][:, 0]
    stopping, make = Stopping(), lambda: mlp(outputs=1)
    epochs = len(train(stopping, make(), data, squared_error, epochs=80))
    outputs, targets = outputs_of_a_separate_run(stopping, data, epochs, make, loss=squared_error)
    assert stopping.best_epoch == latest_within_noise([(z[:, 0] - targets) ** 2 for z in outputs])
    assert stopping.temperature == 1.0


def test_a_metric_is_protected_from_noise_and_keeps_its_sign():
    stopping = Stopping(metric=Accuracy("multiclass", num_classes=2))
    train(stopping, mlp())
    scores, margins = values(stopping, "heldout_metric"), values(stopping, "score_margin")
    assert stopping.best_epoch > np.argmax(scores)
    assert stopping.best_score == scores[stopping.best_epoch]
    assert max(scores) - stopping.best_score < margins[stopping.best_epoch]
    assert "held-out metric" in stopping.summary()


def test_the_model_is_scored_on_only_a_part_of_a_large_block():
    def loss(model, batch):
        torch.shared_by_all.append(0 if model.training else len(batch[0]))
        return cross_entropy(model, batch)

    with shared_by_all([]) as scored:
        train(Stopping(block=600), mlp(), points(1200), loss, epochs=1)
    scored = scored[scored.index(0) :]  # The loss is tried out before the first step.
    assert 8 * 600 < sum(scored) < 8 * 600 * 1.25


WEIGHT = [0.0]


class Penalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.weight = mlp(outputs=1), 0.0
        self.register_buffer("buffer", torch.zeros(()))


@pytest.mark.parametrize(
    ("read", "write"),
    [
        (lambda model: model.weight, lambda model, value: setattr(model, "weight", value)),
        (lambda model: model.buffer, lambda model, value: model.buffer.fill_(value)),
        (lambda model: WEIGHT[0], lambda model, value: WEIGHT.__setitem__(0, value)),
    ],
    ids=["attribute", "buffer", "global"],
)
def test_an_early_check_does_not_win_because_its_objective_was_easier(read, write):
    def loss(model, batch):
        output = model.net(batch[0])[:, 0]
        return ((output - batch[1]).square() + read(model) * output.square()).mean()

    x, model, stopping = points(240)[0], Penalized(), Stopping()
    write(model, 0.0)
    ramp = lambda model, epoch: write(model, min(epoch / 25, 1.0))  # noqa: E731
    train(stopping, model, (x, x[:, 0]), loss, epochs=40, after_epoch=ramp)
    assert np.argmin(values(stopping, "heldout_loss")) < 10
    assert stopping.best_epoch >= 25
    # Under the final objective, the best output is half the target.
    assert (model.net(x)[:, 0] @ x[:, 0] / x[:, 0].square().sum()).item() == pytest.approx(
        0.5, abs=0.03
    )
    assert "objective changed" in stopping.reason


def test_batch_norm_and_unfreezing_are_no_change_of_objective():
    model = nn.Sequential(mlp(outputs=8).requires_grad_(False), nn.BatchNorm1d(8), nn.Linear(8, 2))
    stopping = Stopping()
    train(
        stopping,
        model,
        after_epoch=lambda model, epoch: model.requires_grad_() if epoch == 8 else 0,
    )
    assert "objective" not in stopping.reason


def parity(size, seed):
    x = torch.randint(2, (size, 12), generator=torch.Generator().manual_seed(seed)) * 2.0 - 1
    return x, (x[:, :4].prod(1) > 0).long()


@pytest.mark.parametrize(
    "kind", ["classes", pytest.param("values", marks=pytest.mark.slow), "other"]
)
def test_a_plateau_before_learning_is_sat_out(kind):
    x, y = parity(480, 0)
    losses = {
        "classes": cross_entropy,
        "values": lambda model, batch: F.mse_loss(model(batch[0])[:, 1], batch[1] + 3.0),
        "other": lambda model, batch: (model(batch[0])[:, 1] - 2 * batch[1] + 1).square().mean(),
    }
    stopping, model = Stopping(patience=3), mlp(12)
    train(stopping, model, (x, y), losses[kind], epochs=50, lr=0.015)
    x, y = parity(500, 1)
    output = model(x)[:, 1] - (model(x)[:, 0] if kind == "classes" else 0)
    assert ((output > output.mean()) == y).float().mean() > 0.9


def test_a_model_that_samples_and_has_no_target_can_still_be_seen_to_learn():
    def loss(model, batch):
        return (model(batch[0]) + 2 * torch.randn(10) - batch[0]).square().mean()

    stopping = Stopping()
    train(stopping, mlp(outputs=10), loss=loss, epochs=8)
    assert "untrained" not in stopping.reason


def test_a_model_that_never_beats_an_untrained_one_is_left_alone():
    stopping, model = Stopping(), mlp()
    weights = train(stopping, model, (points(240)[0], points(240, seed=1)[1]), epochs=25)
    assert (stopping.stopped_epoch, stopping.kept_step, stopping.best_epoch) == (None, None, 24)
    assert "untrained" in stopping.reason
    torch.testing.assert_close(model.state_dict(), weights[-1], rtol=0, atol=0)


def test_a_restore_does_not_undo_pruning():
    def after_epoch(model, epoch):
        if epoch == 14:
            prune.l1_unstructured(model[0], "weight", 0.5)

    stopping, model = Stopping(metric="loss", smooth=False, patience=20), mlp()
    train(stopping, model, epochs=25, after_epoch=after_epoch)
    assert np.argmin(values(stopping, "score")) < 14 <= stopping.best_epoch < 24
    assert (model[0].weight == 0).float().mean() == 0.5
    assert "pruned" in stopping.reason


def test_examples_without_a_loss_are_left_out_and_counted():
    x, y = points()
    y[:4] = -100
    stopping = Stopping(block=range(40))
    train(stopping, mlp(), (x, y), epochs=8)
    expected = F.cross_entropy(stopping.shadows[0](x[4:40]), y[4:40]).item()
    assert values(stopping, "heldout_loss")[-1] == pytest.approx(expected, rel=1e-5)
    assert "4 of the 40 scored examples had no loss" in stopping.reason


def test_beside_an_audit_the_rule_judges_by_its_folds():
    stopping, audit = Stopping(metric="loss"), Audit(folds=3)
    train([stopping, audit], mlp())
    assert stopping.shadows == []
    assert values(stopping, "score") == pytest.approx([x for _, x in audit.history["audit/loss"]])
    assert stopping.best_score == pytest.approx(audit.estimates()["loss"].value)
    assert stopping.stopped_epoch > stopping.best_epoch
