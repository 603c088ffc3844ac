"""ProximalPoint calls a closure many times per step, with the side effects of one call."""

import copy
import random
from types import ModuleType, SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CatMetric, MeanMetric

from tests.optim.harness import OPTIMIZERS, closure_of, network, regression, train, weights
from tests.optim.lightning_harness import Regressor, fit
from torchstab.callbacks import StabilityMonitor
from torchstab.optim import ProximalPoint
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist

build = OPTIMIZERS["ProximalPoint"]


def test_every_call_sees_the_same_draws_and_the_streams_advance_once():
    own = random.Random()

    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random(), own.random()

    def seed():
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        own.seed(0)

    x, seen = torch.ones(3, requires_grad=True), []
    optimizer = build([x])
    seed()
    optimizer.step(closure_of(optimizer, lambda: seen.append(draw()) or x.cosh().sum()))
    following = draw()
    seed()
    assert len(seen) == optimizer.last_solve.evaluations > 2
    assert set(seen) == {draw()}
    assert following == draw()


def test_buffers_end_as_after_one_forward_pass_at_the_start():
    model = nn.Sequential(
        nn.BatchNorm1d(4, affine=False),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        nn.BatchNorm1d(4),
        network(),
    )
    model.register_buffer("constant", torch.ones(1).expand(3))
    optimizer = build(model.parameters())
    for _ in range(2):
        other = copy.deepcopy(model)
        other(regression()[0])
        train(model, optimizer, 1)
        assert optimizer.last_solve.evaluations > 2
        assert_close(dict(model.named_buffers()), dict(other.named_buffers()), rtol=0, atol=0)


def test_lazy_layers_keep_their_masks_and_count_one_batch():
    model = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    masks = []
    model[2].register_forward_hook(lambda module, inputs, output: masks.append(output == 0))
    optimizer = build(model.parameters())
    train(model, optimizer, 1)
    solved = masks[-optimizer.last_solve.evaluations :]
    assert len(solved) > 2
    assert all(torch.equal(mask, solved[0]) for mask in solved)
    assert model[1].num_batches_tracked == 1


def test_a_frozen_backbone_held_by_another_object_is_found():
    head, owner = network(), SimpleNamespace(backbone=nn.BatchNorm1d(4).requires_grad_(False))
    optimizer = build(head.parameters())
    optimizer.step(closure_of(optimizer, lambda: head(owner.backbone(regression()[0])).std()))
    assert optimizer.last_solve.evaluations > 2
    assert owner.backbone.num_batches_tracked == 1


def test_a_model_out_of_the_closures_sight_must_be_passed():
    hidden = ModuleType("hidden")
    hidden.model = nn.Sequential(nn.BatchNorm1d(4), network())
    optimizer = build(hidden.model.parameters())
    closure = closure_of(optimizer, lambda: hidden.model(regression()[0]).square().mean())
    with pytest.raises(ValueError, match="model=model"):
        optimizer.step(closure)
    hidden.model[0].reset_running_stats()
    optimizer.step(closure, model=hidden.model)
    assert hidden.model[0].num_batches_tracked == 1


def test_an_error_in_a_later_call_leaves_the_weights_as_they_were():
    model = network()
    optimizer = build(model.parameters())
    before, calls = weights(model), iter(range(2))
    with pytest.raises(StopIteration):
        optimizer.step(
            closure_of(optimizer, lambda: (model(regression()[0]).sum(), next(calls))[0])
        )
    assert torch.equal(weights(model), before)


def test_micro_batches_inside_the_closure_are_one_batch_without_zero_grad():
    whole, pieces = network(torch.float64), network(torch.float64)
    train(whole, build(whole.parameters()), 1)
    inputs, targets = regression(dtype=torch.float64)

    def closure():
        losses = [nn.functional.mse_loss(pieces(inputs[i::2]), targets[i::2]) / 2 for i in (0, 1)]
        for loss in losses:
            loss.backward()
        return sum(losses).item()

    build(pieces.parameters()).step(closure)
    assert_close(weights(pieces), weights(whole))


def test_autocast_around_the_step_does_not_reuse_stale_weights():
    model, exact = network(), network()
    with torch.autocast("cpu"):
        losses = train(model, build(model.parameters()), 3)
    assert losses == pytest.approx(train(exact, build(exact.parameters()), 3), rel=0.03)


def test_another_optimizers_parameters_get_one_gradient():
    model, plain = network(), network()
    train(model, build(model[2].parameters()), 1)
    train(plain, torch.optim.SGD(plain.parameters()), 1)
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)


class ClipsByHand(Regressor):
    def on_before_optimizer_step(self, optimizer):
        self.network[0].weight.grad.data.clamp_(-1e-3, 1e-3)


class StepsWithoutClosure(Regressor):
    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (Regressor, {"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        (Regressor, {"gradient_clip_val": 1e6}, "clipping"),
        (Regressor, {"gradient_clip_val": 1e6, "gradient_clip_algorithm": "value"}, "clipping"),
        (ClipsByHand, {}, "clipping"),
        (StepsWithoutClosure, {}, "needs a closure"),
        (
            Regressor,
            {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0))},
            "16-mixed",
        ),
    ],
)
@pytest.mark.parametrize("monitored", [False, True])
def test_set_ups_that_break_the_closure_are_refused_before_any_step(
    kind, options, cause, monitored
):
    module = kind(build)
    module.automatic_optimization = kind is not StepsWithoutClosure
    with pytest.raises(ValueError, match=cause):
        fit(module, callbacks=[StabilityMonitor()] * monitored, **copy.deepcopy(options))
    assert torch.equal(weights(module), weights(network()))


def test_a_batch_that_training_step_skips_is_skipped():
    class Skips(Regressor):
        def training_step(self, batch, batch_idx):
            return None if batch_idx else super().training_step(batch, batch_idx)

    skipping, single = Skips(build), Regressor(build)
    Closure.warning_cache.clear()  # Lightning gives this warning once in a process.
    with pytest.warns(UserWarning, match="returned `None`"):
        fit(skipping)
    fit(single, max_steps=1)
    assert torch.equal(weights(skipping), weights(single))


def test_logs_metrics_and_outputs_see_each_batch_once_before_its_step():
    class Reports(Regressor):
        def __init__(self):
            super().__init__(build)
            self.mean, self.all = MeanMetric(), CatMetric()
            self.expected, self.logged, self.outputs = [], [], []

        def on_train_batch_start(self, batch, batch_idx):
            self.expected.append(nn.functional.mse_loss(self.network(batch[0]), batch[1]).item())

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.mean(loss)
            self.all.update(loss.detach())
            self.log_dict({"mean": self.mean}, on_epoch=True)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.outputs.append(outputs["loss"].item())
            metrics = self.trainer.callback_metrics
            self.logged += [metrics["loss_step"].item(), metrics["mean_step"].item()]

    module = Reports()
    metrics = fit(module).callback_metrics
    expected = pytest.approx(module.expected)
    assert module.outputs == module.all.compute().tolist() == expected
    assert module.logged[::2] == expected
    assert module.logged[1::2] == expected
    for name in ("loss_epoch", "mean_epoch"):
        assert metrics[name].item() == pytest.approx(np.mean(module.expected))
    assert "log" not in vars(module)


def test_bf16_mixed_trains():
    module = Regressor(build)
    metrics = fit(module, precision="bf16-mixed", max_epochs=2).callback_metrics
    assert metrics["loss_epoch"] < 0.1 * regression()[1].var()


def test_it_trains_a_cnn_in_lightning():
    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                *(nn.Conv2d(1, 6, 4, stride=4), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()),
                *(nn.Dropout(0.2), nn.Linear(6 * 49, 10)),
            )

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.layers(batch[0] / 255), batch[1])

        def configure_optimizers(self):
            return ProximalPoint(self.parameters(), lr=0.5)

    torch.manual_seed(0)
    module = Classifier()
    data = DataLoader(TensorDataset(*load_fashion_mnist("train")), batch_size=100)
    fit(module, data)
    assert module.layers[1].num_batches_tracked == len(data)
    images, labels = load_fashion_mnist("test")
    assert (module.layers.eval()(images / 255).argmax(1) == labels).float().mean() > 0.65
