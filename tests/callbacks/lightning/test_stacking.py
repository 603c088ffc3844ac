"""Stacked folds equal separate runs up to rounding, and leave the stack when they could not."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.callbacks.projects import (
    Linear,
    Net,
    Project,
    Validated,
    assert_same_weights,
    swapped_rows,
    with_validation,
)
from tests.callbacks.test_guarantees import SETUPS
from tests.callbacks.training_setups import Deterministic, optimized
from torchstab.callbacks import StabilityAudit

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
STACKED = "The 3 folds trained as one stack."


def assert_folds_are_separate_runs(project, tolerance=2e-4, **options):
    audit = StabilityAudit(3, **project.options)
    model = project.fit(audit, **options).lightning_module
    assert_same_weights(model, project.fit(**options).lightning_module)
    for swap, shadow in list(zip(audit.swaps, audit.shadows, strict=True))[1:]:
        separate = project.fit(rows=swapped_rows(swap), **options).lightning_module
        torch.testing.assert_close(
            shadow.state_dict(), separate.state_dict(), atol=tolerance, rtol=tolerance
        )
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
        "augmentation",
        "accumulation_and_clipping",
        "nag",
        "heavy_ball",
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
def test_a_stack_gives_what_separate_runs_give(name):
    assert STACKED in assert_folds_are_separate_runs(STACKABLE[name]).summary()


def test_a_stack_keeps_mixed_precision():
    project = Project(Linear, trainer={"precision": "bf16-mixed"})
    assert STACKED in assert_folds_are_separate_runs(project, tolerance=2e-2).summary()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_stack_gives_what_separate_runs_give_on_cuda():
    assert_folds_are_separate_runs(Project(trainer={"accelerator": "cuda", "devices": 1}), 1e-3)


def from_epoch_one(change):
    class Changes(Net):
        factor = 1.0

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return change(self, loss) if self.current_epoch and self.training else loss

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


@pytest.mark.parametrize(
    ("project", "cause"),
    [
        (from_epoch_one(lambda m, loss: loss if loss > 1 else 2 * loss), "cannot be stacked"),
        (from_epoch_one(lambda m, loss: None if m.global_step == 6 else loss), "no loss"),
        (from_epoch_one(remember), "changes factor"),
        (from_epoch_one(remember_outside), "outside the module"),
        (Project(Rescales), "uses scale"),
        (Project(ReadsValidation, loaders=with_validation), "logged metrics"),
        (SETUPS["hook_that_reads_the_training_set"], "its own state outside"),
        (Project(HooksLate), "has hooks"),
        (Project(OwnRate), "differ in lr"),
    ],
)
def test_folds_go_on_one_by_one_from_the_step_that_a_stack_cannot_follow(project, cause):
    summary = assert_folds_are_separate_runs(project).summary()
    assert "as one stack up to step 6, then one by one" in summary
    assert cause in summary


class Halves(torch.autograd.Function):
    """Has a rule for `vmap` that is not what it does alone."""

    forward = staticmethod(lambda x: x / 2)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: gradient / 2)
    vmap = staticmethod(lambda _, dimensions, x: (x, dimensions[0]))


class Miscomputed(Net):
    def forward(self, x):
        return Halves.apply(self.net(x))


class Wide(Linear):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 2**16), nn.ReLU(), nn.Linear(2**16, 3))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]) / 100, batch[1])


@pytest.mark.parametrize(
    ("project", "cause"),
    [
        (Project(Miscomputed), "did not give what they gave"),
        (Project(Wide, trainer={"max_epochs": 1}), "as fast for a model of this size"),
        (SETUPS["ema_teacher"], "on_train_batch_end runs at every step"),
        (SETUPS["fp16_with_skipped_steps"], "gradient scaler"),
        (SETUPS["sgld"], "optimizer mixes"),
        (SETUPS["plateau_on_training"], "reads what the step logs"),
        (SETUPS["unmirrored_that_draws"], "other random numbers"),
    ],
)
def test_what_is_never_stacked_stays_bit_for_bit(project, cause):
    summary = assert_folds_are_separate_runs(project, tolerance=0).summary()
    assert "folds trained one by one, because" in summary
    assert cause in summary


def test_one_argument_turns_stacking_off():
    project = Project(options={"stack": False})
    assert "stack" not in assert_folds_are_separate_runs(project, tolerance=0).summary()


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
