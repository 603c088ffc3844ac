"""How a step's loss is taken, against the same loss written out."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from tests.callbacks.data_setups import TwoLoaders
from tests.callbacks.projects import (
    Augmented,
    Net,
    Points,
    Project,
    X,
    Y,
    fit,
    last,
    losses,
    shared_by_all,
    shuffled,
)
from tests.callbacks.training_setups import Gan
from torchstab import StabilityWarning, Swap
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

PROBE = range(200, 230)


class WrittenOut(Net):
    def loss(self, batch):
        return -self(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


class Summed(Net):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum")


class SummedByHand(Net):
    def loss(self, batch):
        return -self(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).sum()


class Squeezes(Net):
    def loss(self, batch):
        return -self(batch[0]).squeeze().log_softmax(1).gather(1, batch[1][:, None]).mean()


class TakesGradients(Net):
    def loss(self, batch):
        x = batch[0].requires_grad_()
        loss = F.cross_entropy(self(x), batch[1])
        return loss + 0 * torch.autograd.grad(loss, x, retain_graph=True)[0].sum()


class OwnLoss(Net):
    def per_example_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="none")


class AugmentsOnTheDevice(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            batch[0].add_(torch.randn_like(batch[0]))
        return batch


class OftenNegatesTheBatch(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [-batch[0], batch[1]] if self.trainer.training and torch.rand(()) < 0.95 else batch


class AugmentsByItsOwnGenerator(Net):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + self.rng.normal(), batch[1]] if self.trainer.training else batch


class AddsAPartInTraining(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [*batch, torch.rand(len(batch[0]))] if self.trainer.training else batch

    def loss(self, batch):
        return super().loss(batch[:2]) + 0 * batch[2].sum()


class RecodesLabelsInTraining(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0], batch[1] + self.trainer.training]

    def loss(self, batch):
        return super().loss([batch[0], batch[1] - 1])


class ValidatesOtherBatches(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        jittered = [batch[0] + 1e-6 * torch.randn_like(batch[0]), batch[1]]
        return jittered if self.trainer.training else batch["image"]


HOOKED = [
    AugmentsOnTheDevice,
    OftenNegatesTheBatch,
    AugmentsByItsOwnGenerator,
    AddsAPartInTraining,
    RecodesLabelsInTraining,
    ValidatesOtherBatches,
]


@pytest.mark.parametrize(
    "module", [Net, WrittenOut, Summed, SummedByHand, Squeezes, TakesGradients, OwnLoss, *HOOKED]
)
def test_loss_readings_are_each_examples_loss_in_eval_mode(module):
    monitor = StabilityMonitor(Swap(3, 7), probe=Points(PROBE))
    stopping = StabilityEarlyStopping(block=range(10), restore_best=False)
    main = fit(monitor, stopping, module=module).lightning_module
    changes = losses(monitor.shadows[0], PROBE) - losses(main, PROBE)
    own = losses(monitor.shadows[0], [3]) - losses(main, [3])
    assert last(monitor, "stability/max_loss_change") == pytest.approx(
        changes.abs().max().item(), rel=1e-3
    )
    assert last(monitor, "stability/swapped_example") == pytest.approx(own.item(), rel=1e-3)
    assert monitor.most_affected[0][0] == changes.abs().argmax()
    heldout = losses(stopping.shadows[0], range(10)).mean().item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-4)


def test_class_weights_count_as_they_do_in_training():
    weight = torch.tensor([1.0, 5.0, 0.2])

    class Weighted(Net):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], weight=weight)

    monitor = StabilityMonitor(probe=Points(PROBE))
    stopping = StabilityEarlyStopping(block=range(11), restore_best=False)
    main = fit(monitor, stopping, module=Weighted).lightning_module
    changes = losses(monitor.shadows[0], PROBE, weight=weight) - losses(main, PROBE, weight=weight)
    assert last(monitor, "stability/max_loss_change") == pytest.approx(
        changes.abs().max().item(), rel=1e-4
    )
    heldout = F.cross_entropy(stopping.shadows[0].eval()(X[:11]), Y[:11], weight=weight).item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-5)


@pytest.mark.parametrize("time_major", [True, False])
def test_a_language_models_losses_are_split_by_sequence(time_major):
    tokens = torch.randint(2000, (32, 13), generator=torch.Generator().manual_seed(0))

    class Predicts(Net):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(2000, 4), nn.Linear(4, 2000))

        def loss(self, batch):
            inputs, targets = (
                t.T if time_major else t for t in (batch[0][:, :-1], batch[0][:, 1:])
            )
            return F.cross_entropy(self(inputs % 2).flatten(0, 1), targets.flatten())

    monitor = StabilityMonitor(Swap(17, 5), probe=TensorDataset(tokens[16:]))
    main = Project(Predicts, lambda _: TensorDataset(tokens[:24])).fit(monitor).lightning_module
    changes = [main.loss([row]) - monitor.shadows[0].loss([row]) for row in tokens[16:].split(1)]
    expected = torch.stack(changes).abs().max().item()
    assert last(monitor, "stability/max_loss_change") == pytest.approx(expected, rel=1e-3)


def test_an_augmented_probe_still_takes_one_batched_pass():
    class Records(Net):
        def loss(self, batch):
            torch.shared_by_all.extend(
                [len(batch[0])] if not self.training and self.global_step else []
            )
            return super().loss(batch)

    monitor = StabilityMonitor(probe=Augmented(range(200, 208)))
    with shared_by_all([]) as sizes:
        Project(Records, Augmented).fit(monitor, max_epochs=1)
    assert sizes[:4] == [8, 1, 8, 1]  # The probe and the swapped example, for each model.
    assert sizes.count(1) == 2


def test_a_random_loss_gets_the_same_draws_in_both_models():
    class Noisy(Net):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0] + torch.randn_like(batch[0])), batch[1])

    monitor = StabilityMonitor(Swap(3, 3))
    fit(monitor, module=Noisy)
    for tag in ("parameter_distance", "max_loss_change", "swapped_example"):
        assert {value for _, value in monitor.history[f"stability/{tag}"]} == {0.0}


class Contrastive(Net):
    def loss(self, batch):
        embedded = self(batch[0])
        return F.cross_entropy(embedded @ self(batch[0].flip(1)).T, torch.arange(len(embedded)))


class MeanAsPerExample(Net):
    def per_example_loss(self, batch):
        return self(batch[0])


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Gan, "manual optimization"),
        (MeanAsPerExample, "shape"),
    ],
)
def test_without_a_loss_the_monitor_logs_distances_and_stopping_refuses(module, cause):
    monitor = StabilityMonitor()
    with pytest.warns(StabilityWarning, match=f"{cause}.*per_example_loss"):
        fit(monitor, module=module)
    assert last(monitor, "stability/parameter_distance") > 0
    assert "stability/max_loss_change" not in monitor.history
    with pytest.raises(ValueError, match=f"{cause}.*per_example_loss"):
        fit(StabilityEarlyStopping(), module=module)


def test_with_a_loss_over_the_batch_the_monitor_logs_distances_and_stopping_works():
    monitor, stopping = StabilityMonitor(), StabilityEarlyStopping()
    with pytest.warns(StabilityWarning, match="contrastive.*per_example_loss"):
        fit(monitor, stopping, module=Contrastive)
    assert "stability/max_loss_change" not in monitor.history
    assert stopping.best_step is not None


@pytest.mark.parametrize("module", [Contrastive, Gan, MeanAsPerExample])
def test_per_example_loss_is_a_remedy_that_works(module):
    class Remedied(module):
        def per_example_loss(self, batch):
            return batch[0].square().mean(1) + next(self.parameters()).sum()

    monitor, stopping = StabilityMonitor(), StabilityEarlyStopping(block=range(10))
    fit(monitor, stopping, module=Remedied, max_epochs=1)
    assert last(monitor, "stability/max_loss_change") > 0
    expected = stopping.shadows[0].per_example_loss([X[:10]]).mean().item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(expected, rel=1e-4)


def test_per_example_loss_is_the_remedy_for_several_loaders():
    class Without(TwoLoaders):
        per_example_loss = None

    def loaders(data):
        return {"a": shuffled(data), "b": shuffled(data, batch_size=8)}

    with pytest.raises(ValueError, match=r"several loaders.*per_example_loss"):
        Project(Without, loaders=loaders).fit(StabilityEarlyStopping())
    stopping = StabilityEarlyStopping(block=range(10), restore_best=False)
    Project(TwoLoaders, loaders=loaders).fit(stopping, max_epochs=1)
    heldout = losses(stopping.shadows[0], range(10)).mean().item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-4)


def test_a_loss_is_taken_under_mixed_precision():
    stopping = StabilityEarlyStopping(block=range(10), restore_best=False)
    fit(stopping, precision="bf16-mixed", max_epochs=1)
    heldout = losses(stopping.shadows[0], range(10)).mean().item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-2)


class SkipsAnEpoch(Net):
    def training_step(self, batch, batch_idx):
        return None if self.current_epoch == 1 else self.loss(batch)


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
def test_an_audit_goes_on_after_an_epoch_in_which_the_step_skips_every_batch():
    audit = StabilityAudit(2, stack=False)
    fit(audit, module=SkipsAnEpoch, max_epochs=3)
    assert [np.isnan(value) for _, value in audit.history["audit/loss"]] == [False, True, False]
    folds = zip(audit.shadows, audit.splits(), strict=True)
    heldout = torch.cat([losses(shadow, test.tolist()) for shadow, (_, test) in folds])
    assert audit.estimates()["loss"].value == pytest.approx(heldout.mean().item(), rel=1e-4)


class SkipsForGood(Net):
    def training_step(self, batch, batch_idx):
        return None if self.current_epoch >= 1 else self.loss(batch)


@pytest.mark.parametrize("module", [SkipsAnEpoch, SkipsForGood])
@pytest.mark.parametrize(
    "make", [StabilityAudit, StabilityMonitor, partial(StabilityEarlyStopping, restore_best=False)]
)
def test_a_run_whose_step_skips_the_last_epoch_gets_no_figures_and_is_not_called_nan(make, module):
    fit(study := make(), module=module, max_epochs=2)
    assert study.to_dict()["verdict"] == "gave no loss"
    assert "returned None" in study.summary()
    assert "Expect" not in study.summary()


def test_a_check_at_which_no_example_has_a_loss_reads_no_change_of_zero():
    fit(monitor := StabilityMonitor(), module=SkipsAnEpoch, max_epochs=2)
    assert np.isnan(last(monitor, "stability/max_loss_change"))


def test_weights_kept_from_before_a_skipped_epoch_have_their_figures():
    fit(stopping := StabilityEarlyStopping(), module=SkipsAnEpoch, max_epochs=2)
    assert stopping.to_dict()["verdict"] not in ("gave no loss", "went NaN")
    assert "Expect loss" in stopping.summary()


@pytest.mark.parametrize("metric", [None, MulticlassAccuracy(3)])
def test_stopping_goes_on_after_an_epoch_in_which_the_step_skips_every_batch(metric):
    stopping = StabilityEarlyStopping(block=range(10), metric=metric, restore_best=False)
    fit(stopping, module=SkipsAnEpoch, max_epochs=3)
    heldout = losses(stopping.shadows[0], range(10)).mean().item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-4)
