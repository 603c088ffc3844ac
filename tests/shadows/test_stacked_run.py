import copy

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, Subset, TensorDataset

from torchstab.callbacks import StabilityMonitor
from torchstab.optim import NAG, SGLD, HeavyBall, PowerDecayLR, ProximalPoint
from torchstab.stacked import StackedRun
from torchstab.swaps import Swap


def dataset(size, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(size, 3, generator=generator, dtype=torch.float64)
    return TensorDataset(features, (features.sum(dim=1) > 0).long())


DATA, SPARE = dataset(12, 0), dataset(3, 1)
SWAPS = [Swap(1, 5), Swap(7, 2, source=SPARE), Swap([0, 9], [3, 4]), Swap(2, 2)]
BATCHES = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], None, [7, 7, 1, 0]]


class Centre(nn.Module):
    """Rebinds its buffer, where BatchNorm writes into its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(dim=0)
        return x - self.mean


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 2)]
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(Centre(), *layers).double()


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def separate_run(build, swap):
    model, data = network(), copy.deepcopy(DATA)
    for old, new in swap.pairs.items():
        data.tensors[0][old], data.tensors[1][old] = (swap.source or DATA)[new]
    optimizer = build([p for p in model.parameters() if p.requires_grad])
    schedule = PowerDecayLR(optimizer)
    for batch in BATCHES:

        def closure(batch=batch):
            optimizer.zero_grad()
            value = loss(model, data[batch] if batch else data.tensors)
            value.backward()
            return value

        optimizer.step(closure)
        schedule.step()
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.5),
        lambda p: torch.optim.Adam(p, 0.01),
        lambda p: torch.optim.AdamW(p, 0.01),
        lambda p: torch.optim.Adagrad(p, 0.01),
        lambda p: torch.optim.RMSprop(p, 0.01),
        lambda p: NAG(p, 0.1),
        lambda p: HeavyBall(p, 0.1, weight_decay=0.1),
        lambda p: SGLD(p, 0.1, 0.01, weight_decay=0.1, seed=3),
        lambda p: SGLD([{"params": p[:2], "lr": 0.02}, {"params": p[2:]}], 0.1, 1, maximize=True),
        lambda p: ProximalPoint(p, 0.1, l1=0.01, tol=1e-18, max_iter=100),
    ],
)
def test_every_model_equals_a_separate_run_with_dropout_and_batch_norm(build):
    run = StackedRun(network(), loss, DATA, SWAPS, build)
    schedule = PowerDecayLR(run.optimizer)
    for batch in BATCHES:
        run.step(batch)
        schedule.step()
    models = [separate_run(build, swap) for swap in [Swap(0, 0), *SWAPS]]
    for number, model in enumerate(models):
        torch.testing.assert_close(run.model(number).state_dict(), model.state_dict())
    vectors = torch.stack([parameters_to_vector(model.parameters()) for model in models]).detach()
    torch.testing.assert_close(run.distances(), (vectors[1:] - vectors[0]).norm(dim=1))
    assert run.distances()[:3].min() > 1e-4
    assert run.distances()[3] < 1e-12


@pytest.mark.parametrize("build", [lambda p: NAG(p, 0.1), lambda p: SGLD(p, 0.1, 0.01, seed=3)])
def test_the_readings_are_those_of_the_callback(build):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.network[4].p = 0  # A DataLoader draws from the stream that dropout uses.

        def training_step(self, batch, batch_idx):
            return loss(self.network, batch)

        def configure_optimizers(self):
            return build([p for p in self.parameters() if p.requires_grad])

    def example_losses(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    module, monitor = Module(), StabilityMonitor(SWAPS[:3], probe=SPARE)
    run = StackedRun(module.network, loss, DATA, SWAPS[:3], build)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[monitor], **quiet)
    trainer.fit(module, DataLoader(DATA, batch_size=4))
    for last_step in (2, 5, 8):
        for batch in BATCHES[:3]:
            run.step(batch)
        losses = run.evaluate(example_losses, SPARE.tensors)
        expected = {
            "parameter_distance": run.distances().mean(),
            "parameter_distance_max": run.distances().max(),
            "max_loss_change": (losses[1:] - losses[0]).abs().max(),
        }
        for tag, value in expected.items():
            assert dict(monitor.history[f"stability/{tag}"])[last_step] == pytest.approx(
                value.item()
            )


def test_a_swap_not_yet_met_has_no_distance():
    run = StackedRun(network(), loss, DATA, SWAPS, sgd)
    run.step(torch.tensor([1, 1, 0, 9]))
    assert run.hits.tolist() == [2, 0, 2, 0]
    assert run.distances().isnan().tolist() == [False, True, False, True]


def test_evaluating_uses_eval_mode_and_changes_nothing():
    model = network()
    model[2].eval()
    runs = [StackedRun(model, loss, DATA, SWAPS, sgd) for _ in range(2)]
    for run in runs:
        torch.manual_seed(1)
        run.step()
        if run is runs[0]:
            expected = [loss(run.model(number).eval(), SPARE.tensors) for number in range(5)]
            torch.testing.assert_close(run.evaluate(loss, SPARE.tensors), torch.stack(expected))
        run.step()
    assert torch.equal(runs[0].distances(), runs[1].distances())
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_a_step_returns_each_models_loss_before_it():
    model = network().eval()
    run = StackedRun(model, loss, DATA, [Swap(1, 5)], lambda p: ProximalPoint(p, 1))
    expected = torch.stack([loss(model, DATA[[0, 1]]), loss(model, DATA[[0, 5]])])
    torch.testing.assert_close(run.step([0, 1]), expected)


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    model[1].weight = model[0].weight
    run = StackedRun(model, loss, DATA, SWAPS, sgd)
    run.step()
    loss(model, DATA.tensors).backward()
    sgd(model.parameters()).step()
    torch.testing.assert_close(run.model().state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": torch.optim.LBFGS}, "LBFGS keeps the models apart"),
        ({"optimizer": torch.optim.Adafactor}, "Adafactor keeps the models apart"),
        ({"optimizer": lambda p: sgd(network().parameters())}, "parameters that it is given"),
        ({"dataset": Subset(DATA, [0, 1])}, "TensorDataset"),
        ({"swaps": []}, "at least one Swap"),
        ({"swaps": [Swap(12, 0)]}, "from 0 to 11"),
        ({"swaps": [Swap(0, 3, source=SPARE)]}, "from 0 to 2"),
        ({"swaps": [Swap(0, 0, source=TensorDataset(torch.ones(1, 3)))]}, "same shapes"),
        ({"loss": lambda model, batch: model(batch[0])}, "one number"),
    ],
)
def test_what_cannot_be_stacked_is_refused(change, message):
    arguments = {"loss": loss, "dataset": DATA, "swaps": SWAPS, "optimizer": sgd} | change
    with pytest.raises(ValueError, match=message):
        StackedRun(network(), **arguments).step()


@pytest.mark.parametrize("batch", [[], [12], [-1], [0.5]])
def test_a_bad_batch_is_refused(batch):
    with pytest.raises(ValueError, match="from 0 to 11"):
        StackedRun(network(), loss, DATA, SWAPS, sgd).step(batch)


def test_evaluation_goes_through_the_models_own_eval():
    class Switches(nn.Linear):
        scale = 1.0

        def eval(self):
            self.scale = 0.0
            return super().eval()

    model = Switches(3, 2).double()
    run = StackedRun(model, loss, DATA, SWAPS[:1], lambda parameters: NAG(parameters, lr=0.1))
    assert not run.evaluate(lambda m, batch: m.scale * m(batch[0]), DATA.tensors).any()
