"""However late a shadow stops following the model, no wrong reading appears.

The shadow of a null swap must stay at distance 0, so any other reading of it is a wrong one.
"""

import os
import time
import types
import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from tests.callbacks.data_setups import Reloading
from tests.callbacks.projects import (
    QUIET,
    Linear,
    Net,
    Points,
    Project,
    Validated,
    X,
    Y,
    assert_same_weights,
    seed_all,
    shuffled,
    swapped_rows,
    with_validation,
)
from tests.callbacks.training_setups import optimized, plateau, sgd
from torchstab import Monitor, StabilityLoop, StabilityWarning, Swap
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
SWAP, NULL = Swap(17, 5), Swap(3, 3)


def distances(monitor):
    return {value for _, value in monitor.history["stability/parameter_distance"]}


def assert_ends_unharmed(project, message):
    monitor = StabilityMonitor(NULL)
    with pytest.warns(StabilityWarning, match=message):
        trainer = project.fit(monitor)
    assert distances(monitor) == {0.0}
    assert_same_weights(trainer.lightning_module, project.fit().lightning_module)


def assert_follows(project):
    monitor = StabilityMonitor(SWAP)
    assert_same_weights(project.fit(monitor).lightning_module, project.fit().lightning_module)
    assert_same_weights(monitor.shadows[0], project.fit(rows=swapped_rows(SWAP)).lightning_module)


class Configured(Validated):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(scale=1.0)
        self.net.scale = torch.tensor(1.0)

    def loss(self, batch):
        noise = getattr(self.trainer.datamodule, "noise", 1.0)
        return super().loss(batch) * self.config.scale * self.net.scale * noise


CHANGES = {
    "rate": lambda m: m.trainer.optimizers[0].param_groups[0].update(lr=0.01),
    "weights": lambda m: m.net[0].weight.data.mul_(0.9),
    "freezing": lambda m: m.net[0].requires_grad_(False),
    "momentum": lambda m: m.trainer.optimizers[0].state.clear(),
    "setting": lambda m: setattr(m.config, "scale", 0.5),
    "tensor": lambda m: setattr(m.net, "scale", torch.tensor(0.5)),
    "dropout": lambda m: setattr(m.net[3], "p", 0.5),
}


def acting_once(hook, step, act):
    def method(self, *args):
        if self.global_step == step and self.trainer.state.stage != "sanity_check":
            act(self)
        return getattr(Configured, hook)(self, *args)

    return Project(type("Acts", (Configured,), {hook: method}), loaders=with_validation)


@pytest.mark.parametrize(
    ("hook", "step", "change"),
    [
        ("on_train_epoch_end", 12, "rate"),
        ("on_train_epoch_end", 6, "setting"),
        ("on_train_epoch_start", 12, "momentum"),
        ("on_validation_epoch_end", 12, "weights"),
        ("on_train_batch_start", 8, "freezing"),
        ("on_train_batch_end", 9, "weights"),
        ("on_train_batch_end", 9, "tensor"),
        ("loss", 8, "weights"),
        ("loss", 8, "rate"),
    ],
)
def test_a_change_on_the_first_process_alone_ends_the_readings(hook, step, change):
    def act(module):
        if module.trainer.is_global_zero and module.training | ("validation" in hook):
            CHANGES[change](module)

    assert_ends_unharmed(acting_once(hook, step, act), "first process")


def test_so_does_a_change_in_a_function_for_rank_zero_only():
    act = rank_zero_only(CHANGES["weights"])
    assert_ends_unharmed(acting_once("on_train_batch_end", 9, act), r"changed net\.0\.weight")


def test_distances_logged_since_a_step_began_to_read_the_clock_are_withdrawn():
    class Late(Net):
        def loss(self, batch):
            return super().loss(batch) * (1 + (self.global_step > 7) * os.urandom(1)[0] / 256)

    monitor = StabilityMonitor(NULL)
    with pytest.warns(StabilityWarning, match="the clock"):
        Project(Late).fit(monitor)
    assert distances(monitor) == {0.0}


@pytest.mark.parametrize("applied", [True, False])
def test_a_plain_loop_is_checked_too(applied):
    seed_all()
    model, loader, monitor = nn.Linear(6, 3), shuffled(Points()), Monitor(NULL)
    optimizer, users = sgd(model.parameters()), id(model)

    def shrink(model, optimizer):
        model.weight.data.mul_(0.5 if id(model) == users and epoch == 1 else 1)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        if not applied:
            shrink(model, optimizer)

    loop = StabilityLoop(model, optimizer, loader=loader, studies=monitor, log_every_n_steps=1)
    with warnings.catch_warnings(record=True, action="always") as caught, loop as run:
        for epoch in range(3):  # noqa: B007
            for batch in loader:
                run.step(step, batch)
            if applied:
                run.apply(shrink)
            run.end_epoch()
    assert any("differs from the model in 'weight'" in str(each.message) for each in caught)
    assert distances(monitor) == {0.0}


def test_logging_saving_timing_and_a_bar_on_the_first_process_end_nothing(tmp_path):
    class Ordinary(Validated):
        best = float("inf")

        def on_train_epoch_start(self):
            self.started = time.perf_counter()
            if self.trainer.is_global_zero:
                self.bar, self.seen = tqdm(total=6), []

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.trainer.is_global_zero:
                self.bar.update()
                self.seen.append(outputs["loss"].item())
            self.report()

        @rank_zero_only
        def report(self):
            self.reported = self.global_step

        def on_train_epoch_end(self):
            loss = self.trainer.callback_metrics["val_loss"]
            if self.trainer.is_global_zero and loss < self.best:
                self.best = loss
                torch.save(self.state_dict(), tmp_path / "best.pt")
                self.trainer.save_checkpoint(tmp_path / "best.ckpt")

    project = Project(Ordinary, loaders=with_validation)
    assert_follows(project)
    project.fit(audit := StabilityAudit(2))
    assert len(audit.history["audit/loss"]) == 3


@pytest.mark.parametrize(
    ("hook", "change"),
    [
        ("on_train_batch_end", lambda t, m, *_: CHANGES["weights"](m)),
        ("on_train_batch_start", lambda t, m, batch, _: batch[0].mul_(2)),
        ("on_after_backward", lambda t, m: m.net[0].weight.grad.data.mul_(2)),
        ("on_before_zero_grad", lambda t, m, _: CHANGES["freezing"](m)),
        ("on_train_epoch_start", lambda t, m: CHANGES["dropout"](m)),
        ("on_train_epoch_end", lambda t, m: CHANGES["rate"](m)),
        ("on_train_epoch_end", lambda t, m: CHANGES["setting"](m)),
        ("on_train_epoch_end", lambda t, m: CHANGES["momentum"](m)),
        ("on_train_epoch_end", lambda t, m: setattr(t.datamodule, "noise", 0.5)),
    ],
)
def test_a_callback_that_changes_training_is_mirrored_from_then_on(hook, change):
    def from_second_epoch(trainer, *args):
        if trainer.current_epoch >= 1:
            change(trainer, *args)

    class Unvalidated(Configured):
        validation_step = L.LightningModule.validation_step

    callbacks = lambda: [LambdaCallback(**{hook: from_second_epoch})]  # noqa: E731
    assert_follows(Project(Unvalidated, loaders=Reloading, callbacks=callbacks))


def test_a_callback_that_logs_a_schedulers_metric_is_mirrored():
    class Scores(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("score", module.net[0].weight.norm())

    module = optimized(sgd, plateau, monitor="score", strict=False)
    assert_follows(Project(module, callbacks=lambda: [Scores()]))


class Remembers(L.Callback):
    def __init__(self, change):
        self.change, self.norms = change, []

    def on_train_epoch_end(self, trainer, module):
        self.norms.append(module.net[0].weight.norm().item())
        if len(self.norms) == 2:
            self.change(module)


class ReadsMetrics(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.callback_metrics["train_loss"] < 100 and trainer.current_epoch == 1:
            CHANGES["rate"](module)


@pytest.mark.parametrize(
    "make",
    [lambda: Remembers(CHANGES["rate"]), lambda: Remembers(CHANGES["setting"]), ReadsMetrics],
)
def test_a_callback_that_acts_on_what_it_saw_of_the_model_is_named(make):
    project = Project(Configured, loaders=with_validation, callbacks=lambda: [make()])
    assert_ends_unharmed(project, rf"mirror=\[{type(make()).__name__}\]")


def test_such_a_callback_may_leave_notes_that_training_does_not_read():
    assert_follows(Project(callbacks=lambda: [Remembers(lambda m: setattr(m, "note", 1))]))


def test_an_average_is_found_by_the_weights_that_it_keeps_whatever_puts_it_in():
    class Average(L.Callback):
        mean = None

        def on_train_batch_end(self, trainer, module, *args):
            now = nn.utils.parameters_to_vector(module.parameters()).detach()
            self.mean = now if self.mean is None else 0.9 * self.mean + 0.1 * now

        def on_train_end(self, trainer, module):
            nn.utils.vector_to_parameters(self.mean.clone(), module.parameters())

    project, audit = Project(Linear, callbacks=lambda: [Average()]), StabilityMonitor(SWAP)
    model = project.fit(audit).lightning_module
    other = project.fit(rows=swapped_rows(SWAP)).lightning_module
    assert_same_weights(audit.shadows[0], other)
    changes = (
        F.cross_entropy(model(X[:24]), Y[:24], reduction="none")
        - F.cross_entropy(other(X[:24]), Y[:24], reduction="none")
    ).abs()
    largest = audit.history["stability/max_loss_change"][-1][1]
    assert any(largest == pytest.approx(change, rel=1e-4) for change in changes.tolist())


def test_noise_that_appears_only_after_skipped_steps_is_still_noise(monkeypatch):
    monkeypatch.setattr("torchstab.shadows.control.kernels_may_vary", lambda *_: True)

    class Unrepeatable(Net):
        def on_after_backward(self):
            generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
            for parameter in self.parameters():
                parameter.grad *= 1 + 0.05 * torch.randn(parameter.shape, generator=generator)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**23)
    monitor = StabilityMonitor(NULL)
    Project(Unrepeatable).fit(monitor, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() < 2.0**19
    assert monitor.history["stability/noise_floor"][-1][1] > 0


class Convolutional(L.LightningModule):
    def __init__(self, optimizer, decays_alone=False):
        import torchvision

        super().__init__()
        self.net = torchvision.models.resnet50(num_classes=10)
        self.optimizer, self.decays_alone = optimizer, decays_alone

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_epoch_end(self):
        if self.decays_alone and self.current_epoch == 1 and self.trainer.is_global_zero:
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Attends(Convolutional):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        layers = [nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(4)]
        self.net = nn.Sequential(nn.Flatten(1, 2), *layers, nn.Flatten(), nn.Linear(192 * 64, 10))


def fit_on_cuda(module, precision, *callbacks):
    data = TensorDataset(torch.randn(256, 3, 64, 64), torch.randint(10, (256,)))
    settings = QUIET | {"accelerator": "cuda", "devices": 1, "precision": precision}
    L.Trainer(callbacks=list(callbacks), **settings).fit(module, DataLoader(data, 16, shuffle=True))


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-3),
    "signs": lambda parameters: torch.optim.Rprop(parameters, 1e-4, step_sizes=(1e-6, 1e-3)),
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.gpu
@needs_cuda
@pytest.mark.filterwarnings("ignore:The held-out loss only tracks")
@pytest.mark.parametrize("module", [Convolutional, Attends])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_kernel_noise_on_cuda_loses_no_shadow(module, optimizer, precision):
    seed_all()
    monitor, stopping = StabilityMonitor(SWAP), StabilityEarlyStopping(train_to_end=True)
    fit_on_cuda(module(OPTIMIZERS[optimizer]), precision, monitor, stopping)
    assert monitor.history["stability/parameter_distance"][-1][0] == 47


@pytest.mark.gpu
@needs_cuda
def test_a_late_fault_is_told_from_kernel_noise_on_cuda():
    module = Convolutional(OPTIMIZERS["adamw"], decays_alone=True)
    with pytest.warns(StabilityWarning, match="lr"):
        fit_on_cuda(module, "bf16-mixed", StabilityMonitor(SWAP))
