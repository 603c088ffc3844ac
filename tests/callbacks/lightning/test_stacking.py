"""Stacked folds equal those that Lightning's own loop trains, up to rounding."""

import dataclasses
from unittest import mock

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.projects import (
    Linear,
    Net,
    Project,
    Validated,
    assert_same_weights,
    with_validation,
)
from tests.callbacks.test_guarantees import SETUPS
from tests.callbacks.training_setups import Deterministic, optimized
from torchstab.callbacks import StabilityAudit
from torchstab.callbacks.lightning import stacking

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
STACKED = "The 3 folds trained as one stack."


def assert_folds_are_unstacked_folds(project, tolerance=2e-4):
    """The guarantee tests show that unstacked folds are separate runs."""
    audit, unstacked = StabilityAudit(3, **project.options), StabilityAudit(3, **project.options)
    model = project.fit(audit).lightning_module
    with mock.patch.object(stacking, "plain_step_obstacle", return_value="of this test"):
        assert_same_weights(model, project.fit(unstacked).lightning_module)
    found, expected = ([fold.state_dict() for fold in each.shadows] for each in (audit, unstacked))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return audit


class Counts(Net):
    """Reads, at each epoch's end, a metric that only the steps update."""

    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanMetric()
        self.scale = 1.0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("error", self.error(loss))
        return {"loss": loss * (1 + self.global_step % 3 + batch_idx) / 5}

    def on_train_epoch_end(self):
        self.scale = float(self.error.compute())
        self.net[4].weight.data.mul_(min(self.scale, 1.5))


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02, weight_decay=0.01)


STACKABLE = {
    name: SETUPS[name]
    for name in (
        "accumulation_and_clipping",
        "nag",
        "float64",
        "unfrozen_later",
        "validation_inside_epochs",
        "logging_and_torchmetrics",
    )
} | {
    "clipping_by_value": Project(
        trainer={"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    ),
    "adam_with_a_step_schedule": Project(
        optimized(
            adam,
            lambda m, o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 18),
            Linear,
            interval="step",
        )
    ),
    "metric_and_counters": Project(Counts),
}


@pytest.mark.parametrize("name", STACKABLE)
def test_a_stack_gives_what_lightnings_loop_gives(name):
    assert STACKED in assert_folds_are_unstacked_folds(STACKABLE[name]).summary()


def test_a_stack_keeps_mixed_precision():
    project = Project(Linear, trainer={"precision": "bf16-mixed"})
    assert STACKED in assert_folds_are_unstacked_folds(project, tolerance=2e-2).summary()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_stack_gives_what_lightnings_loop_gives_on_cuda():
    assert_folds_are_unstacked_folds(Project(trainer={"accelerator": "cuda", "devices": 1}), 1e-3)


def from_epoch_one(change):
    class Changes(Net):
        factor = 1.0

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return change(self, loss) if self.current_epoch and self.training else loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    return Project(Changes)


def remember(module, loss):
    factor, module.factor = module.factor, 1 / (1 + loss.detach())
    return factor * loss


BEST = {}


def remember_outside(module, loss):
    if module.global_step == 6:
        BEST["loss"] = loss.detach()
    return loss / BEST["loss"]


class Rescales(Net):
    scale = 1.0

    def on_train_epoch_end(self):
        self.scale = float(self.net[4].weight.detach().norm())

    def loss(self, batch):
        return self.scale * super().loss(batch)


class ReadsValidation(Validated):
    def training_step(self, batch, batch_idx):
        factor = self.trainer.callback_metrics.get("val_loss", 1) if self.current_epoch else 1
        return factor * self.loss(batch)


class HooksLate(Net):
    def on_train_epoch_end(self):
        self.net[4].weight.register_hook(lambda gradient: gradient / 2)


class OwnRate(Net):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.net[4].bias[0].abs().item() / 4


def step_the_scheduler(module, loss):
    module.lr_schedulers().step()
    return loss


def penalize(module, loss):
    return loss + 0.01 * sum(p.abs().sum() for p in module.parameters() if p.requires_grad)


def reverse_the_gradient(module, loss):
    if loss.requires_grad:
        loss.register_hook(lambda gradient: -gradient / 10)
    return loss


LATE = {
    "branch": from_epoch_one(lambda m, loss: loss if loss > 1 else 2 * loss),
    "skipped_step": from_epoch_one(lambda m, loss: None if m.global_step == 6 else loss),
    "attribute": from_epoch_one(remember),
    "global": from_epoch_one(remember_outside),
    "scheduler": from_epoch_one(step_the_scheduler),
    "penalty": from_epoch_one(penalize),
    "gradient_hook": from_epoch_one(reverse_the_gradient),
    "own_attribute": Project(Rescales),
    "logged_metric": Project(ReadsValidation, loaders=with_validation),
    "parameter_hook": Project(HooksLate),
    "own_rate": Project(OwnRate),
}


@pytest.mark.parametrize("name", LATE)
def test_a_stack_loses_nothing_that_a_step_begins_to_do_late(name):
    assert STACKED in assert_folds_are_unstacked_folds(LATE[name]).summary()


def shrink(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.9)


def replace_the_step(module):
    optimizer = module.trainer.optimizers[0]

    def step(closure=None):
        type(optimizer).step(optimizer, closure)
        shrink(optimizer)

    optimizer.step = step


@pytest.mark.parametrize(
    ("install", "cause"),
    [
        (lambda m: m.trainer.optimizers[0].register_step_post_hook(shrink), "step has hooks"),
        (replace_the_step, "step has hooks"),
        (
            lambda m: setattr(m, "on_before_optimizer_step", shrink),
            "on_before_optimizer_step runs at every step",
        ),
    ],
)
def test_folds_leave_the_stack_for_a_hook_that_is_added_late(install, cause):
    class Installs(Net):
        def on_train_epoch_end(self):
            install(self)

    summary = assert_folds_are_unstacked_folds(Project(Installs)).summary()
    assert "partly one by one, because" in summary
    assert cause in summary


@pytest.mark.parametrize(
    ("project", "cause"),
    [
        (SETUPS["ema_teacher"], "on_train_batch_end runs at every step"),
        (SETUPS["fp16_with_skipped_steps"], "gradient scaler"),
        (SETUPS["sgld"], "SGLD is not known to update each weight independently"),
    ],
)
def test_what_is_never_stacked_stays_bit_for_bit(project, cause):
    summary = assert_folds_are_unstacked_folds(project, tolerance=0).summary()
    assert "folds trained one by one, because" in summary
    assert cause in summary


def test_one_argument_turns_stacking_off():
    project = Project(options={"stack": False})
    assert "stack" not in assert_folds_are_unstacked_folds(project, tolerance=0).summary()


def test_a_checkpoint_inside_an_epoch_holds_each_folds_optimizer(tmp_path):
    project = dataclasses.replace(SETUPS["in_order"], module=Deterministic)

    def resumed(stack):
        saver = ModelCheckpoint(
            tmp_path / str(stack), "{step}", save_top_k=-1, every_n_train_steps=9
        )
        project.fit(StabilityAudit(3, stack=stack), saver, enable_checkpointing=True)
        audit = StabilityAudit(3, stack=stack)
        project.fit(audit, ckpt_path=tmp_path / f"{stack}/step=9.ckpt")
        return [shadow.state_dict() for shadow in audit.shadows]

    torch.testing.assert_close(resumed(True), resumed(False), atol=2e-4, rtol=2e-4)
