"""The live bound as users get it: from StabilityMonitor, in a Lightning fit."""

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from torchstab import bounds
from torchstab.callbacks import StabilityMonitor
from torchstab.optim import NAG, SGLD, HeavyBall, PowerDecayLR, ProximalPoint

N = 16
FEATURES = F.normalize(torch.randn(N, 4, generator=torch.Generator().manual_seed(0)))
DATA = TensorDataset(FEATURES, (FEATURES[:, :1] > 0).float())


class Classifier(lightning.LightningModule):
    def __init__(self, build=torch.optim.SGD, hidden=False):
        super().__init__()
        torch.manual_seed(0)
        self.build = build
        first = [nn.Linear(4, 4), nn.ReLU()] if hidden else []
        self.layers = nn.Sequential(*first, nn.Linear(4, 1, bias=False))

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.build(self.parameters(), 0.3)
        return [optimizer], [{"scheduler": PowerDecayLR(optimizer), "interval": "step"}]


def fit(module, monitor=None, epochs=5, batch_size=N, checkpoint=None, shuffle=False):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [monitor] if monitor else []
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(module, DataLoader(DATA, batch_size, shuffle), ckpt_path=checkpoint)
    return trainer


def values(monitor, name):
    return [value for _, value in monitor.history[f"stability/{name}"]]


@pytest.mark.parametrize(
    ("build", "function", "options"),
    [
        (torch.optim.SGD, bounds.gd_stability, {"smoothness": 0.25}),
        (lambda p, lr: SGLD(p, lr, 0.01), bounds.sgd_stability, {"smoothness": 0.25}),
        (NAG, bounds.nag_stability, {"smoothness": 0.25}),
        (HeavyBall, bounds.heavy_ball_stability, {"smoothness": 0.25, "momentum": 0.9}),
        (
            lambda p, lr: ProximalPoint(p, lr, tol=1e-10),
            bounds.proximal_stability,
            {"inner_error": 1e-10},
        ),
    ],
)
def test_the_logged_bound_follows_the_schedule_and_lies_above_the_curve(build, function, options):
    monitor = StabilityMonitor(2, lipschitz="estimate")
    fit(Classifier(build), monitor)
    rates = [0.3 / step**0.5 for step in range(1, 6)]
    expected = [function(rates, T, examples=N, lipschitz=1, **options) for T in range(1, 6)]
    logged = values(monitor, "distance_bound")
    assert logged == pytest.approx([bound.distance for bound in expected], rel=1e-3)
    assert (torch.tensor(values(monitor, "parameter_distance_max")) < torch.tensor(logged)).all()
    assert values(monitor, "max_loss_change")[-1] < values(monitor, "loss_bound")[-1]
    assert expected[0].status in monitor.summary()


def test_estimating_the_constants_leaves_the_training_as_it_was():
    plain, monitored = Classifier(), Classifier()
    fit(plain, batch_size=4)
    fit(monitored, StabilityMonitor(lipschitz="estimate"), batch_size=4)
    torch.testing.assert_close(monitored.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("convex", [None, True])
def test_a_network_gets_only_the_reference(convex):
    monitor = StabilityMonitor(lipschitz="estimate", convex=convex)
    fit(Classifier(hidden=True), monitor, epochs=2)
    assert len(values(monitor, "convex_reference")) == 2
    assert not [tag for tag in monitor.history if "bound" in tag]
    assert "not convex" in monitor.summary()


@pytest.mark.parametrize("shuffle", [True, False])
def test_minibatches_have_a_bound_only_if_they_are_drawn_at_random(shuffle):
    monitor = StabilityMonitor(lipschitz="estimate")
    fit(Classifier(), monitor, epochs=2, batch_size=4, shuffle=shuffle)
    assert ("stability/distance_bound" in monitor.history) == shuffle
    assert ("is proved" in monitor.summary()) == shuffle
    assert ("fixed order" in monitor.summary()) != shuffle


def test_a_resumed_run_continues_the_bound(tmp_path):
    whole, first, second = (StabilityMonitor(lipschitz="estimate") for _ in range(3))
    fit(Classifier(NAG), whole)
    fit(Classifier(NAG), first, epochs=2).save_checkpoint(tmp_path / "half.ckpt")
    fit(Classifier(NAG), second, checkpoint=tmp_path / "half.ckpt")
    assert values(second, "distance_bound") == values(whole, "distance_bound")
